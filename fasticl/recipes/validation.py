"""Finds a recipe's faults before any training.

It builds the recipe's tables from untrained placeholder models, and tries every figure and claim on them.
"""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fasticl.backends.choose import by_shape
from fasticl.errors import RecipeError
from fasticl.evaluation.request import EvaluationRequest
from fasticl.evaluation.snapshots import steps_at_hand
from fasticl.evaluation.stored_models import concatenate_columns
from fasticl.figures.chart import Chart
from fasticl.recipes.claims import OPEN_AXIS_ADVICE, Claim
from fasticl.recipes.measures import Measure
from fasticl.results.results import Results
from fasticl.runs.plan import Plan
from fasticl.settings.schema import TRAIN_SET, TRAIN_SET_SCORES
from fasticl.settings.setting import format_settings, reject_unknown
from fasticl.store.cellfile import Record
from fasticl.store.evaluations import StoredEvaluation, table_name
from fasticl.store.folder import Folder
from fasticl.store.state import CellFiles, CellState
from fasticl.tasks.base import EvaluationResults, Task
from fasticl.tasks.evaluation import placeholder_predictor
from fasticl.tasks.prompts import Layout

_PROMPTS = 16


class NoRowsError(RecipeError):
    """A `where` or a `control` of a recipe selects no rows."""


def _placeholder_evaluation(shift: float, task: Task, layout: Layout) -> EvaluationResults:
    """Evaluates a placeholder model whose outputs are offset by multiples of `shift`."""
    predictor = placeholder_predictor(layout, _PROMPTS)

    def predict(inputs: Tensor) -> Tensor:
        outputs = predictor.predict(inputs)
        return outputs + shift * outputs.new_tensor(range(1, layout.outputs + 1))

    return task.evaluate(predictor._replace(predict=predict), layout)


class _PlaceholderFolder(Folder):
    """A view of a plan's run folder in which every cell appears finished, with a placeholder model's results."""

    def __init__(self, plan: Plan, shift: float) -> None:
        super().__init__(plan.results.folder.path)
        self._cells, self._evaluate = plan.cells, cache(partial(_placeholder_evaluation, shift))

    def read(self, cell_id: str, tests_version: str | None = None, whole: bool = True) -> CellFiles:
        cell = self._cells[cell_id]
        tables, scores = self._evaluate(cell.task, cell.layout)
        if cell.train_prompts and cell.data_seed is None:
            tables = tables | {TRAIN_SET: {name: [1.0] for name in TRAIN_SET_SCORES}}
            scores = dict.fromkeys(TRAIN_SET_SCORES, 1.0) | scores
        found = {"version": tests_version, "tables": tables, "scores": scores}
        evaluations = [found | {"step": step} for step in sorted(cell.evaluation_steps())]
        record = Record(
            cell_id, [], [("all", [cell.model.size])], cell["steps"], "done", tests=evaluations, scores=scores
        )
        return CellFiles(cell_id, CellState.DONE, record, {"losses": np.broadcast_to(np.float32(1), cell["steps"])})


def placeholder_results(plan: Plan, evals: Sequence[dict[str, Any]] = (), shift: float = 0) -> Results:
    """Returns a plan's tables as they would be for untrained models, with those of the evaluations `evals`."""
    results = Results(_PlaceholderFolder(plan, shift), plan.results.view, plan.cells, plan.results.manifest)
    results.evaluations = {
        table_name(options["name"]): _placeholder_stored_evaluation(plan, options) for options in evals
    }
    return results


def _placeholder_stored_evaluation(plan: Plan, options: dict[str, Any]) -> StoredEvaluation:
    """Returns the results of an `[[eval]]` section on untrained models.

    Baselines are slow, so only the first and the last cell of each model shape are evaluated. The other cells get the
    first one's rows.
    """
    cells = list(plan.cells.values())
    request = EvaluationRequest(options | {"prompts": 2}, cells)
    steps = steps_at_hand({cell.id: cell.snapshot_steps() for cell in cells}, cells, request.steps)
    evaluation = StoredEvaluation(options, plan.results.manifest.tests_version, request.keys)
    for group in by_shape(cells):
        rows_by_cell = {
            cell.id: concatenate_columns(rows for step in steps[cell.id] for rows in request.untrained_rows(cell, step))
            for cell in {group[0], group[-1]}
        }
        evaluation.by_cell |= dict.fromkeys((cell.id for cell in group), rows_by_cell[group[0].id]) | rows_by_cell
    return evaluation


def _check_table(results: Results, subject: str, name: str, columns: Sequence[str], where: Mapping[str, Any]) -> None:
    """Checks that the table and its columns exist, and that each value in `where` selects some row.

    `subject` names the figure or the claim in error messages.
    """
    reject_unknown([name], results.makers(), f"{subject} names a table")
    table = results.table(name).having(columns)
    if table.frame.empty:  # this table's rows depend on the outcome of training
        return
    where = {key: given for key, given in where.items() if key in (*table.keys, *table.cells) and key != "backend"}
    each = [{key: one} for key, given in where.items() for one in (given if isinstance(given, list) else [given])]
    for selector in (*each, where):
        if results.select(name, selector).frame.empty:
            raise NoRowsError(
                f"{subject} picks {format_settings(selector)}, which no row of {name} will have. Correct it."
            )


def _check_direction(subject: str, measure: Measure, placeholders: list[Results]) -> None:
    """Refuses a crossing that is sought in the wrong direction, if the column does not depend on the model.

    A column is taken not to depend on the model if it is equal for all the placeholders. Accuracies and errors are
    skipped, because two poor models often have the same accuracy.
    """
    means = [measure.means(results, pd.Index(measure.cells(results).row_cell_indices)) for results in placeholders]
    if measure.column.endswith(("accuracy", "error")) or means[0].empty or not all(map(means[0].equals, means)):
        return
    first, last = means[0].groupby(level=1).mean().iloc[[0, -1]]
    if first != last and (last > first) != measure.rising:
        does, fix = ("falls", "Delete `rising`") if measure.rising else ("rises", "Add `rising = true`")
        cause = f"{measure.column} {does} along {measure.along}"
        raise RecipeError(f"{subject} looks for a crossing the wrong way: {cause}. {fix}.")


def _refuse_open_keys(claim: Claim, keys: Sequence[str]) -> None:
    if keys:
        spanned = " and ".join(keys)
        raise RecipeError(f"The claim '{claim.says}' would span several values of {spanned}. {OPEN_AXIS_ADVICE}")


def check_axes(claims: Sequence[Claim], plan: Plan, may_be_open: set[str]) -> None:
    """Refuses a claim whose measure varies along an axis that it neither selects nor averages over.

    The axes in `may_be_open` are allowed, because the user added them for this run.
    """
    for claim in claims:
        axes = [axis for measure in claim.measures for axis in measure.open_axes(plan.results)]
        _refuse_open_keys(claim, [axis for axis in dict.fromkeys(axes) if axis not in may_be_open])


def validate_recipe(claims: Sequence[Claim], charts: Sequence[Chart], evals: list[dict[str, Any]], plan: Plan) -> None:
    """Tries every figure and claim on placeholder tables, and raises an error at the first fault."""
    with warnings.catch_warnings(action="ignore"):  # the real run gives the same warnings
        results = placeholder_results(plan, evals)
        shifted = [placeholder_results(plan, shift=shift) for shift in (1, -30)]
        for chart in charts:
            _check_table(results, f"The figure '{chart.name}'", chart.table, chart.columns, chart.where)
        for claim in claims:
            subject = f"The claim '{claim.says}'"
            _check_table(results, subject, "cells", [*claim.control, *claim.needs], claim.control)
            for measure in claim.measures:
                _check_table(results, subject, measure.table, measure.columns, measure.where)
                if rows := measure.rows(results, pd.Index(measure.cells(results).row_cell_indices[:1])):
                    _refuse_open_keys(claim, [key for key in rows.open_keys() if key not in measure.spanned])
                if measure.along in results.cells.axes and not (measure.open_axes(results) or measure.over):
                    _check_direction(subject, measure, [results, *shifted])
