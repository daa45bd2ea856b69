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


def gather(folder: Folder, manifest: Manifest) -> Gathered:
    """Reads only finished cells, so a table never mixes in a model that is still training."""
    columns: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    owners: dict[str, list[int]] = defaultdict(list)  # each row's cell
    places, scores, marks, diverged, damaged, unfinished = [], [], [], [], [], 0
    by_step = manifest.task.by_step
    for cell_id, record, _ in folder.survey(in_order(manifest)):
        if not isinstance(record, Record) or record.state == "training":
            damaged += [record] if isinstance(record, str) else []
            unfinished += 1
            continue
        places.append(manifest.place(cell_id))
        scores.append(record.scores if record.state == "done" else {})
        marked = record.tests[-1].get("marks", {}) if record.state == "done" else {}
        marks.append([marked.get(mark, False) for mark in MARKS])
        if record.state == "diverged":
            diverged.append({**places[-1], "step": record.step})
            continue
        for test in record.tests:
            for name, table in test["tables"].items():
                rows = len(next(iter(table.values())))
                stepped = {"step": [test["step"]] * rows, **table}
                found = {name: stepped} if by_step else {name: table} if test is record.tests[-1] else {}
                if not by_step and len(record.tests) > 1:
                    found["training"] = stepped
                for target, values in found.items():
                    owners[target] += [len(places) - 1] * rows
                    for column, entries in values.items():
                        columns[target][column] += entries

    cells = pd.DataFrame(places, columns=manifest.axes)
    tables = {
        name: pd.concat([cells.take(owners[name]).reset_index(drop=True), pd.DataFrame(columns.pop(name))], axis=1)
        for name in owners
    }
    task = manifest.task
    tables.setdefault("results", pd.DataFrame(columns=[*manifest.row_names, task.value]))
    needed = [*task.phases.values(), *(score for score, _ in task.criteria.values())]
    names = list(dict.fromkeys([*(name for own in scores for name in own), *needed]))
    table = pd.concat([cells, pd.DataFrame(scores, columns=names, dtype=float)], axis=1)
    table[list(MARKS)] = np.array(marks, dtype=bool).reshape(-1, len(MARKS))
    return Gathered(tables, table, diverged, damaged, unfinished)


def thin_curve(losses: NDArray[np.float32], points: int) -> tuple[list[int], list[float]]:
    """The mean loss over log-spaced spans of steps, with the step at which each ends."""
    if not len(losses):
        return [], []
    ends = np.unique(np.geomspace(1, len(losses), points).round().astype(int))
    starts = np.concatenate([[0], ends[:-1]])
    return ends.tolist(), (np.add.reduceat(losses.astype(float), starts) / (ends - starts)).tolist()


def loss_table(folder: Folder, manifest: Manifest, points: int = 60) -> pd.DataFrame:
    """Each cell's training loss, as far as it has come."""
    rows = [
        {**manifest.place(cell_id), "step": step, "loss": loss}
        for cell_id, record, arrays in folder.survey(in_order(manifest), whole=True)
        if isinstance(record, Record)
        for step, loss in zip(*thin_curve(arrays["losses"], points))
    ]
    return pd.DataFrame(rows, columns=[*manifest.axes, "step", "loss"])
