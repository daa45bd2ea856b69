"""Gathers the cells' files into tables."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fasticl.settings.setting import span_range
from fasticl.store.cellfile import MARKS, Record
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest


@dataclass
class Gathered:
    tables: dict[str, pd.DataFrame]
    scores: pd.DataFrame  # a row for each finished cell, with NaN where it diverged; then its marks
    history: pd.DataFrame  # the scores of every test, with its step
    diverged: list[dict[str, Any]]
    damaged: list[str]
    unfinished: int

    @property
    def unsettled(self) -> pd.DataFrame:
        return self.scores[self.scores[list(MARKS)].any(axis=1)]


def in_order(manifest: Manifest) -> list[str]:
    """The cells' ids, sorted by their axes: the same however the folder came to hold them."""

    def key(value: Any) -> tuple[int, float, str]:
        if isinstance(value, str):
            return (0, span_range(value)[0], value) if re.fullmatch(r"\d+(-\d+)?", value) else (1, 0, value)
        return (2, 0, "") if value is None else (0, value, "")

    return sorted(manifest.cells, key=lambda i: [key(value) for value in map(manifest.settings(i).get, manifest.axes)])


def _scores(test: dict[str, Any], key: str) -> dict[str, float]:
    """The task's own scores, and each result of a named test as TEST_COLUMN."""
    results, found = test["tables"]["results"], {}
    for row, name in enumerate(results[key]):
        for column in (column for column in results if isinstance(name, str) and column != key):
            found[f"{name}_{column}"] = results[column][row]
        if f"{name}_accuracy" in found:
            found[f"{name}_error"] = 1 - found[f"{name}_accuracy"]
    return test.get("scores", {}) | {name: value for name, value in found.items() if not name.endswith("_se")}


def final_scores(record: Record, key: str) -> dict[str, float]:
    return record.scores | _scores(record.tests[-1], key)


class _Rows:
    """A table that grows by a cell at a time. Cells that were tested by other code may lack some columns."""

    def __init__(self) -> None:
        self.owners: list[int] = []
        self.columns: dict[str, list[Any]] = {}

    def add(self, owner: int, table: dict[str, list[Any]]) -> None:
        before, rows = len(self.owners), len(next(iter(table.values())))
        self.owners += [owner] * rows
        for column in [*self.columns, *(column for column in table if column not in self.columns)]:
            if column not in self.columns:
                self.columns[column] = [np.nan] * before
            self.columns[column] += table.get(column, [np.nan] * rows)

    def frame(self, cells: pd.DataFrame) -> pd.DataFrame:
        return pd.concat([cells.take(self.owners).reset_index(drop=True), pd.DataFrame(self.columns)], axis=1)


def gather(folder: Folder, manifest: Manifest, cell_ids: list[str]) -> Gathered:
    """Reads only finished cells, so a table never mixes in a model that is still training."""
    growing: dict[str, _Rows] = defaultdict(_Rows)
    places, scores, marks, diverged, damaged, unfinished = [], [], [], [], [], 0
    task, history = manifest.task, _Rows()
    for cell_id, record, _ in folder.survey(cell_ids):
        if not isinstance(record, Record) or record.state == "training":
            damaged += [record] if isinstance(record, str) else []
            unfinished += 1
            continue
        places.append(manifest.place(cell_id))
        done = record.state == "done"
        scores.append(final_scores(record, task.keys[0]) if done else {})
        marked = record.tests[-1].get("marks", {}) if done else {}
        marks.append([marked.get(mark, False) for mark in MARKS])
        if not done:
            diverged.append({**places[-1], "step": record.step})
        for test in record.tests if done else ():
            if len(record.tests) > 1:
                own = {"step": test["step"], **_scores(test, task.keys[0])}
                history.add(len(places) - 1, {name: [value] for name, value in own.items()})
            for name, table in test["tables"].items():
                stepped = {"step": [test["step"]] * len(next(iter(table.values()))), **table}
                if task.by_step or test is record.tests[-1]:
                    growing[name].add(len(places) - 1, stepped if task.by_step else table)
                if not task.by_step and name == "results" and len(record.tests) > 1:
                    growing["training"].add(len(places) - 1, stepped)

    cells = pd.DataFrame(places, columns=manifest.axes)
    tables = {name: rows.frame(cells) for name, rows in growing.items()}
    tables.setdefault("results", pd.DataFrame(columns=[*manifest.row_names, task.value]))
    needed = [*task.phases.values(), *(score for score, _ in task.criteria.values())]
    names = list(dict.fromkeys([*(name for own in scores for name in own), *needed]))
    names = [name for name in names if name not in manifest.axes]
    table = pd.concat([cells, pd.DataFrame(scores, columns=names, dtype=float)], axis=1)
    table[list(MARKS)] = np.array(marks, dtype=bool).reshape(-1, len(MARKS))
    return Gathered(tables, table, history.frame(cells), diverged, damaged, unfinished)


def tried_table(folder: Folder, manifest: Manifest, cell_ids: list[str], setting: str) -> pd.DataFrame:
    """Each finished cell's loss on its last training prompts, which it had not seen and which no test uses.

    At each place, the value of `setting` with the least mean over seeds is `chosen`. A diverged seed rules one out.
    """
    rows = {}
    for cell_id, record, arrays in folder.survey(cell_ids, whole=True):
        if isinstance(record, Record) and record.state != "training":
            last = arrays["losses"][-max(record.step // 50, 20) :]
            loss = float(last.mean(dtype=float)) if record.state == "done" else np.inf
            rows[cell_id] = manifest.place(cell_id) | {"loss": loss}
    table = pd.DataFrame(list(rows.values()), list(rows), [*manifest.axes, "loss"]).assign(place=0)
    others = ["place", *(axis for axis in manifest.axes if axis not in (setting, "seed"))]
    table["mean"] = table.groupby([*others, setting], dropna=False)["loss"].transform("mean")
    places = table.sort_values("mean", kind="stable").groupby(others, dropna=False)
    table["chosen"] = table[setting].isna() | (
        table[setting] == places[setting].transform("first").reindex(table.index)
    )
    return table.drop(columns=["place", "mean"])


def thin_curve(losses: NDArray[np.float32], points: int) -> tuple[list[int], list[float]]:
    """The mean loss over log-spaced spans of steps, with the step at which each ends."""
    if not len(losses):
        return [], []
    ends = np.unique(np.geomspace(1, len(losses), points).round().astype(int))
    starts = np.concatenate([[0], ends[:-1]])
    return ends.tolist(), (np.add.reduceat(losses.astype(float), starts) / (ends - starts)).tolist()


def loss_table(folder: Folder, manifest: Manifest, cell_ids: list[str], points: int = 60) -> pd.DataFrame:
    """Each cell's training loss, as far as it has come."""
    rows = [
        {**manifest.place(cell_id), "step": step, "loss": loss}
        for cell_id, record, arrays in folder.survey(cell_ids, whole=True)
        if isinstance(record, Record)
        for step, loss in zip(*thin_curve(arrays["losses"], points))
    ]
    return pd.DataFrame(rows, columns=[*manifest.axes, "step", "loss"])
