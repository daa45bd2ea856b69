"""Reads the cells' files into frames. The index of each is the cell's place in the list of ids."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fasticl.settings.schema import NO_NEAREST, TRAIN_SET, Columns, TableForm, named_scores
from fasticl.store.cellfile import CONVERGENCE_FLAGS, Record
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.store.state import FINISHED, CellFiles, CellState

_MAX_LOOSE_ROWS = 5_000  # Python's numbers take four times the memory of a frame's


class Rows:
    """A frame that grows by a cell at a time. Cells that an older release tested may lack some columns."""

    def __init__(self) -> None:
        self._parts: list[pd.DataFrame] = []
        self._owners: list[int] = []
        self._columns: Columns = defaultdict(list)

    def add(self, cell_index: int, columns: Columns, **constants: Any) -> None:
        """`constants` are further columns, which have one value in all these rows and come first."""
        if count := len(next(iter(columns.values()), ())):
            columns = {name: [value] * count for name, value in constants.items()} | columns
            if columns.keys() != self._columns.keys() or len(self._owners) > _MAX_LOOSE_ROWS:
                self._pack()
            self._owners += [cell_index] * count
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


def _facts(cell: CellFiles) -> tuple[Any, ...]:
    if (record := cell.record) is None:
        return cell.state.value, 0, np.nan, None, "", None, *(False for _ in CONVERGENCE_FLAGS)
    marks = record.tests[-1].get("marks", {}) if cell.state == CellState.DONE else {}
    training = record.step, record.size, record.backends, record.precision, record.fallback or None
    return cell.state.value, *training, *(marks.get(mark, False) for mark in CONVERGENCE_FLAGS)


def _add_tests(
    tables: dict[str, Rows], cell_index: int, record: Record, tests: list[dict[str, Any]], form: TableForm
) -> None:
    for test in tests:
        constants = {NO_NEAREST: test[NO_NEAREST]} if NO_NEAREST in test else {}
        for name, columns in test["tables"].items():
            if form.by_step or name == TRAIN_SET:
                tables[name].add(cell_index, columns, step=test["step"], **constants)
            elif test is tests[-1]:
                tables[name].add(cell_index, columns, **constants)
        if not form.by_step and len(record.tests) > 1:
            tables["training"].add(cell_index, test["tables"]["results"], step=test["step"], **constants)


def gather(folder: Folder, manifest: Manifest, cell_ids: Sequence[str]) -> Gathered:
    """Only finished cells give results, so a table never mixes in a model that is still training."""
    form, version = manifest.schema.form, manifest.tests_version
    tables: dict[str, Rows] = defaultdict(Rows, results=Rows())
    facts, damaged = [], []
    scores: dict[int, dict[str, float]] = {}
    history: dict[tuple[int, int], dict[str, float]] = {}
    for cell_index, cell in enumerate(folder.survey(cell_ids, version)):
        facts.append(_facts(cell))
        if cell.damage:
            damaged.append(cell.damage)
        elif (record := cell.record) and cell.state == CellState.DONE:
            tests = record.tests_of(version)
            _add_tests(tables, cell_index, record, tests, form)
            each = [named_scores(test["tables"]["results"], form.key) | test.get("scores", {}) for test in tests]
            scores[cell_index] = each[-1] | record.scores
            history |= {(cell_index, test["step"]): own for test, own in zip(tests, each) if len(tests) > 1}
    no_results = [*(["step"] if form.by_step else []), form.key, form.value]
    return Gathered(
        facts=pd.DataFrame(
            facts, columns=["status", "step", "parameters", "backend", "precision", "fallback", *CONVERGENCE_FLAGS]
        ),
        tables={name: rows.frame(no_results if name == "results" else ()) for name, rows in tables.items()},
        scores=pd.DataFrame(list(scores.values()), list(scores), dtype=float),
        history=pd.DataFrame(
            list(history.values()), pd.MultiIndex.from_tuples(history, names=[None, None]), dtype=float
        ),
        damaged=damaged,
    )


def final_losses(folder: Folder, cell_ids: Sequence[str], version: str) -> pd.Series:
    """Each finished cell's loss on unseen prompts: its last training ones, or those held out from a finite set."""
    losses = {}
    for cell_index, cell in enumerate(folder.survey(cell_ids, version, whole=True)):
        if cell.record and cell.state in FINISHED:
            losses[cell_index] = (
                _final_loss(cell.record, cell.arrays["losses"]) if cell.state == CellState.DONE else np.inf
            )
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
    for cell_index, cell in enumerate(folder.survey(cell_ids, whole=True)):
        if cell.step:
            rows.add(cell_index, _thinned(cell.arrays["losses"], points))
    return rows.frame(["step", "loss"])


def _thinned(losses: NDArray[np.float32], points: int | None) -> Columns:
    steps = len(losses)
    ends = np.unique(np.geomspace(1, steps, points).round().astype(int)) if points else np.arange(1, steps + 1)
    starts = np.concatenate([[0], ends[:-1]])
    return {"step": ends.tolist(), "loss": (np.add.reduceat(losses.astype(float), starts) / (ends - starts)).tolist()}
