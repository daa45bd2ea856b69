"""Finds a recipe's faults before it trains, by making its tables from untrained stand-ins and reading them."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fasticl.backends.choose import by_shape
from fasticl.errors import SettingsError
from fasticl.evaluation.request import EvaluationRequest
from fasticl.evaluation.snapshots import steps_at_hand
from fasticl.evaluation.stored_models import concatenate_columns
from fasticl.figures.chart import Chart
from fasticl.recipes.claims import HOW_TO_CLOSE, Claim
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


class NoRowsError(SettingsError):
    """A selector of a recipe picks nothing."""


def _findings(shift: float, task: Task, layout: Layout) -> EvaluationResults:
    """Of a stand-in whose outputs are moved by `shift`."""
    probe = placeholder_predictor(layout, _PROMPTS)

    def predict(inputs: Tensor) -> Tensor:
        outputs = probe.predict(inputs)
        return outputs + shift * outputs.new_tensor(range(1, layout.outputs + 1))

    return task.evaluate(probe._replace(predict=predict), layout)


class _PlaceholderFolder(Folder):
    """A plan's folder, as if stand-ins had finished all its cells."""

    def __init__(self, plan: Plan, shift: float) -> None:
        super().__init__(plan.results.folder.path)
        self._cells, self._findings = plan.cells, cache(partial(_findings, shift))

    def read(self, cell_id: str, tests_version: str | None = None, whole: bool = True) -> CellFiles:
        cell = self._cells[cell_id]
        tables, scores = self._findings(cell.task, cell.layout)
        if cell.train_prompts:
            tables = tables | {TRAIN_SET: {name: [1.0] for name in TRAIN_SET_SCORES}}
            scores = dict.fromkeys(TRAIN_SET_SCORES, 1.0) | scores
        found = {"version": tests_version, "tables": tables, "scores": scores}
        tests = [found | {"step": step} for step in sorted(cell.evaluation_steps())]
        record = Record(cell_id, [], [("all", [cell.model.size])], cell["steps"], "done", tests=tests, scores=scores)
        return CellFiles(cell_id, CellState.DONE, record, {"losses": np.broadcast_to(np.float32(1), cell["steps"])})


def _stand_in_results(plan: Plan, shift: float = 0) -> Results:
    results = Results(_PlaceholderFolder(plan, shift), plan.results.view, plan.cells, plan.results.manifest)
    results.evaluations = {}
    return results


def _stand_in_answers(plan: Plan, options: dict[str, Any]) -> StoredEvaluation:
    """Baselines are slow, so of each shape only the first and the last cell are asked. The others repeat the first."""
    cells = list(plan.cells.values())
    questions = EvaluationRequest(options | {"prompts": 2}, cells)
    steps = steps_at_hand({cell.id: cell.snapshot_steps() for cell in cells}, cells, questions.steps)
    answers = StoredEvaluation(options, plan.results.manifest.tests_version, questions.keys)
    for group in by_shape(cells):
        asked = {
            cell.id: concatenate_columns(
                rows for step in steps[cell.id] for rows in questions.untrained_rows(cell, step)
            )
            for cell in {group[0], group[-1]}
        }
        answers.by_cell |= dict.fromkeys((cell.id for cell in group), asked[group[0].id]) | asked
    return answers


def _check_table(results: Results, reader: str, name: str, columns: Sequence[str], where: Mapping[str, Any]) -> None:
    """The table and its columns must exist, and each value in `where` must pick some row."""
    reject_unknown([name], results.makers(), f"{reader} names a table")
    table = results.table(name).having(columns)
    if table.frame.empty:  # its rows depend on how training turns out
        return
    where = {key: given for key, given in where.items() if key in (*table.keys, *table.cells) and key != "backend"}
    each = [{key: one} for key, given in where.items() for one in (given if isinstance(given, list) else [given])]
    for selector in (*each, where):
        if results.select(name, selector).frame.empty:
            raise NoRowsError(
                f"{reader} picks {format_settings(selector)}, which no row of {name} will have. Correct it."
            )


def _check_direction(reader: str, measure: Measure, stand_ins: list[Results]) -> None:
    """Only where no model could change the column. Two poor models often have the same accuracy, so not for that."""
    means = [measure.means(results, pd.Index(measure.cells(results).row_cell_indices)) for results in stand_ins]
    if measure.column.endswith(("accuracy", "error")) or means[0].empty or not all(map(means[0].equals, means)):
        return
    first, last = means[0].groupby(level=1).mean().iloc[[0, -1]]
    if first != last and (last > first) != measure.rising:
        does, fix = ("falls", "Delete `rising`") if measure.rising else ("rises", "Add `rising = true`")
        cause = f"{measure.column} {does} along {measure.along}"
        raise SettingsError(f"{reader} looks for a crossing the wrong way: {cause}. {fix}.")


def _refuse_open_keys(claim: Claim, keys: Sequence[str]) -> None:
    if keys:
        spanned = " and ".join(keys)
        raise SettingsError(f"The claim '{claim.says}' would span several values of {spanned}. {HOW_TO_CLOSE}")


def check_axes(claims: Sequence[Claim], plan: Plan, may_be_open: set[str]) -> None:
    """An axis that the user has added for this run `may_be_open`."""
    for claim in claims:
        axes = [axis for measure in claim.measures for axis in measure.open_axes(plan.results)]
        _refuse_open_keys(claim, [axis for axis in dict.fromkeys(axes) if axis not in may_be_open])


def validate_recipe(claims: Sequence[Claim], charts: Sequence[Chart], evals: list[dict[str, Any]], plan: Plan) -> None:
    results, shifted = _stand_in_results(plan), [_stand_in_results(plan, shift) for shift in (1, -30)]
    with warnings.catch_warnings(action="ignore"):  # the real run gives them
        results.evaluations = {table_name(options["name"]): _stand_in_answers(plan, options) for options in evals}
        for chart in charts:
            _check_table(results, f"The figure '{chart.name}'", chart.table, chart.columns, chart.where)
        for claim in claims:
            reader = f"The claim '{claim.says}'"
            _check_table(results, reader, "cells", [*claim.control, *claim.needs], claim.control)
            for measure in claim.measures:
                _check_table(results, reader, measure.table, measure.columns, measure.where)
                if rows := measure.rows(results, pd.Index(measure.cells(results).row_cell_indices[:1])):
                    _refuse_open_keys(claim, [key for key in rows.open_keys() if key not in measure.spanned])
                if measure.along in results.cells.axes and not (measure.open_axes(results) or measure.over):
                    _check_direction(reader, measure, [results, *shifted])
