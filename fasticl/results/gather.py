"""Reads the cells' files into frames. The index of each is the cell's place in the list of ids."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fasticl.settings.schema import TRAIN_SET, Columns, TableForm, named_scores
from fasticl.store.cellfile import MARKS, Record
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest

FINISHED = ("done", "diverged")
_MOST_LOOSE_ROWS = 5_000  # Python's numbers take four times the memory of a frame's


class Rows:
    """A frame that grows by a cell at a time. Cells that an older release tested may lack some columns."""

    def __init__(self) -> None:
        self._parts: list[pd.DataFrame] = []
        self._owners: list[int] = []
        self._columns: Columns = defaultdict(list)

    def add(self, owner: int, columns: Columns, step: int | None = None) -> None:
        if count := len(next(iter(columns.values()), ())):
            columns = columns if step is None else {"step": [step] * count, **columns}
            if columns.keys() != self._columns.keys() or len(self._owners) > _MOST_LOOSE_ROWS:
                self._pack()
            self._owners += [owner] * count
            for name, values in columns.items():
                self._columns[name] += values

    def _pack(self) -> None:
        if self._owners:
            self._parts.append(pd.DataFrame(self._columns, self._owners))
            self._owners, self._columns = [], defaultdict(list)

    def frame(self, columns: Sequence[str] = ()) -> pd.DataFrame:
        """`columns` are those of a frame with no rows."""
        self._pack()
        return pd.concat(self._parts) if self._parts else pd.DataFrame(columns=columns, dtype=float)


@dataclass
class Gathered:
    facts: pd.DataFrame  # of every cell: its status, step, parameters, back end, precision and marks
    tables: dict[str, pd.DataFrame]  # of the tests of the cells that are done
    scores: pd.DataFrame  # of their last tests
    history: pd.DataFrame  # the scores of every test, by cell and step
    damaged: list[str]


def _status(record: Record | str | None, version: str) -> str:
    if not isinstance(record, Record):
        return "damaged" if record else "waiting"
    is_tested = any(test["step"] == record.step for test in record.tests_of(version))
    return "untested" if record.state == "done" and not is_tested else record.state


def _facts(record: Record | str | None, status: str) -> tuple[Any, ...]:
    if not isinstance(record, Record):
        return status, 0, np.nan, None, "", None, *(False for _ in MARKS)
    marks = record.tests[-1].get("marks", {}) if status == "done" else {}
    return (
        status,
        record.step,
        record.size,
        record.backends,
        record.precision,
        record.fallback or None,
        *(marks.get(mark, False) for mark in MARKS),
    )


def _add_tests(
    tables: dict[str, Rows], owner: int, record: Record, tests: list[dict[str, Any]], form: TableForm
) -> None:
    for test in tests:
        for name, columns in test["tables"].items():
            by_step = form.by_step or name == TRAIN_SET
            if by_step or test is tests[-1]:
                tables[name].add(owner, columns, test["step"] if by_step else None)
        if not form.by_step and len(record.tests) > 1:
            tables["training"].add(owner, test["tables"]["results"], test["step"])


def gather(folder: Folder, manifest: Manifest, cell_ids: Sequence[str]) -> Gathered:
    """Only finished cells give results, so a table never mixes in a model that is still training."""
    form, version = manifest.schema.form, manifest.tests_version
    tables: dict[str, Rows] = defaultdict(Rows, results=Rows())
    facts, damaged = [], []
    scores: dict[int, dict[str, float]] = {}
    history: dict[tuple[int, int], dict[str, float]] = {}
    for owner, (_, record, _) in enumerate(folder.survey(cell_ids)):
        status = _status(record, version)
        facts.append(_facts(record, status))
        if isinstance(record, str):
            damaged.append(record)
        elif record and status == "done":
            tests = record.tests_of(version)
            _add_tests(tables, owner, record, tests, form)
            each = [named_scores(test["tables"]["results"], form.key) | test.get("scores", {}) for test in tests]
            scores[owner] = each[-1] | record.scores
            history |= {(owner, test["step"]): own for test, own in zip(tests, each) if len(tests) > 1}
    no_results = [*(["step"] if form.by_step else []), form.key, form.value]
    return Gathered(
        facts=pd.DataFrame(facts, columns=["status", "step", "parameters", "backend", "precision", "fallback", *MARKS]),
        tables={name: rows.frame(no_results if name == "results" else ()) for name, rows in tables.items()},
        scores=pd.DataFrame(list(scores.values()), list(scores), dtype=float),
        history=pd.DataFrame(
            list(history.values()), pd.MultiIndex.from_tuples(history, names=[None, None]), dtype=float
        ),
        damaged=damaged,
    )


def final_losses(folder: Folder, cell_ids: Sequence[str]) -> pd.Series:
    """Each finished cell's loss on unseen prompts: its last training ones, or those held out from a finite set."""
    losses = {}
    for owner, (_, record, arrays) in enumerate(folder.survey(cell_ids, whole=True)):
        if isinstance(record, Record) and record.state in FINISHED:
            losses[owner] = _final_loss(record, arrays["losses"]) if record.state == "done" else np.inf
    return pd.Series(losses, dtype=float)


def _final_loss(record: Record, losses: NDArray[np.float32]) -> float:
    if record.tests and TRAIN_SET in record.tests[-1]["tables"]:
        return record.tests[-1]["tables"][TRAIN_SET]["held_out_loss"][0]
    return float(losses[-max(record.step // 50, 20) :].mean(dtype=float))


def loss_curves(folder: Folder, cell_ids: Sequence[str], points: int | None) -> pd.DataFrame:
    """Each cell's training loss as far as it has come: at every step, or as its mean over that many log-spaced spans.

    A span is known by the step that ends it.
    """
    rows = Rows()
    for owner, (_, record, arrays) in enumerate(folder.survey(cell_ids, whole=True)):
        if isinstance(record, Record) and record.step:
            rows.add(owner, _thinned(arrays["losses"], points))
    return rows.frame(["step", "loss"])


def _thinned(losses: NDArray[np.float32], points: int | None) -> Columns:
    steps = len(losses)
    ends = np.unique(np.geomspace(1, steps, points).round().astype(int)) if points else np.arange(1, steps + 1)
    starts = np.concatenate([[0], ends[:-1]])
    return {"step": ends.tolist(), "loss": (np.add.reduceat(losses.astype(float), starts) / (ends - starts)).tolist()}
