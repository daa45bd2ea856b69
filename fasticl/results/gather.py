"""Reads the cells' files into data frames, which are indexed by each cell's position in the list of cell ids."""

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

_MAX_BUFFERED_ROWS = 5_000  # rows held in lists, which take four times the memory of a frame


class Rows:
    """Builds a frame one cell at a time. Cells that an older release evaluated may lack some columns."""

    def __init__(self) -> None:
        self._parts: list[pd.DataFrame] = []
        self._cell_indices: list[int] = []
        self._columns: Columns = defaultdict(list)

    def add(self, cell_index: int, columns: Columns, **constants: Any) -> None:
        """Appends one cell's rows. `constants` are further columns, which come first and have a single value."""
        if count := len(next(iter(columns.values()), ())):
            columns = {name: [value] * count for name, value in constants.items()} | columns
            if columns.keys() != self._columns.keys() or len(self._cell_indices) > _MAX_BUFFERED_ROWS:
                self._pack()
            self._cell_indices += [cell_index] * count
            for name, values in columns.items():
                self._columns[name] += values

    def _pack(self) -> None:
        if self._cell_indices:
            self._parts.append(pd.DataFrame(self._columns, self._cell_indices))
            self._cell_indices, self._columns = [], defaultdict(list)

    def frame(self, columns: Sequence[str] = ()) -> pd.DataFrame:
        """Returns all the rows. `columns` names the frame's columns in case there are no rows."""
        self._pack()
        return pd.concat(self._parts) if self._parts else pd.DataFrame(columns=columns, dtype=float)


@dataclass
class Gathered:
    """What `gather` reads from the cells' files."""

    facts: pd.DataFrame  # each cell's status, step, parameter count, backend, precision and convergence flags
    tables: dict[str, pd.DataFrame]  # the evaluation results of the cells that are done, by table name
    scores: pd.DataFrame  # the scores of each such cell's last evaluation
    history: pd.DataFrame  # the scores of every evaluation, by cell and step
    damaged: list[str]  # a message for each damaged cell


def _facts(cell: CellFiles) -> tuple[Any, ...]:
    """Returns one cell's row of `Gathered.facts`."""
    if (record := cell.record) is None:
        return cell.state.value, 0, np.nan, None, "", None, *(False for _ in CONVERGENCE_FLAGS)
    flags = record.tests[-1].get("marks", {}) if cell.state == CellState.DONE else {}
    training = record.step, record.size, record.backends, record.precision, record.fallback or None
    return cell.state.value, *training, *(flags.get(flag, False) for flag in CONVERGENCE_FLAGS)


def _add_evaluations(
    tables: dict[str, Rows], cell_index: int, record: Record, evaluations: list[dict[str, Any]], form: TableForm
) -> None:
    """Adds one cell's evaluation results to the tables.

    A table without a step column gets only the last evaluation, and the table `training` then gets all of them.
    """
    for evaluation in evaluations:
        constants = {NO_NEAREST: evaluation[NO_NEAREST]} if NO_NEAREST in evaluation else {}
        for name, columns in evaluation["tables"].items():
            if form.by_step or name == TRAIN_SET:
                tables[name].add(cell_index, columns, step=evaluation["step"], **constants)
            elif evaluation is evaluations[-1]:
                tables[name].add(cell_index, columns, **constants)
        if not form.by_step and len(record.tests) > 1:
            tables["training"].add(cell_index, evaluation["tables"]["results"], step=evaluation["step"], **constants)


def gather(folder: Folder, manifest: Manifest, cell_ids: Sequence[str]) -> Gathered:
    """Reads the given cells. Only finished cells give results, so no table includes a partly trained model."""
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
            evaluations = record.evaluations_of(version)
            _add_evaluations(tables, cell_index, record, evaluations, form)
            all_scores = [
                named_scores(evaluation["tables"]["results"], form.key) | evaluation.get("scores", {})
                for evaluation in evaluations
            ]
            scores[cell_index] = all_scores[-1] | record.scores
            history |= {
                (cell_index, evaluation["step"]): step_scores
                for evaluation, step_scores in zip(evaluations, all_scores)
                if len(evaluations) > 1
            }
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


def evaluations_under_way(folder: Folder, manifest: Manifest, cell_ids: Sequence[str]) -> pd.DataFrame:
    """Returns the results of every evaluation in the checkpoints of the cells that are partly trained."""
    rows, form = Rows(), manifest.schema.form
    for cell_index, cell in enumerate(folder.survey(cell_ids)):
        if cell.record and cell.state == CellState.TRAINING:
            for evaluation in cell.record.evaluations_of(manifest.tests_version):
                constants = {NO_NEAREST: evaluation[NO_NEAREST]} if NO_NEAREST in evaluation else {}
                rows.add(cell_index, evaluation["tables"]["results"], step=evaluation["step"], **constants)
    return rows.frame(["step", form.key, form.value])


def final_losses(folder: Folder, cell_ids: Sequence[str], version: str) -> pd.Series:
    """Returns each finished cell's loss on unseen prompts, or inf if it diverged.

    This is the mean loss of the last training steps, or the held-out loss if the training set is finite.
    """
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
    """Returns each cell's training loss so far, at every step or averaged over `points` log-spaced spans.

    Each span is labelled with its last step.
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
