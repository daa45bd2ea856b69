"""Evaluates the stored models of a run folder, and keeps the folder's stored evaluations up to date."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import msgspec
import pandas as pd

from fasticl.backends.choose import by_shape, stack_for_evaluation
from fasticl.backends.stack import Stack
from fasticl.errors import FasticlError, RunFolderError, SettingsError
from fasticl.evaluation import reevaluate
from fasticl.evaluation.request import EvaluationRequest
from fasticl.evaluation.snapshots import steps_at_hand
from fasticl.grid.cell import Cell
from fasticl.process import in_float32
from fasticl.results.results import Results
from fasticl.settings.schema import NO_NEAREST, Columns, distance_columns
from fasticl.settings.setting import pluralise
from fasticl.store.code import FolderCode
from fasticl.store.evaluations import StoredEvaluation, name_for_recipe, table_name
from fasticl.store.folder import Folder
from fasticl.training.checkpoint import load_stored
from fasticl.training.evaluation import has_no_nearest


def concatenate_columns(parts: Iterable[Columns]) -> Columns:
    """Concatenates the rows of several tables. A column that a table lacks is NaN in that table's rows."""
    return pd.concat([pd.DataFrame(), *map(pd.DataFrame, parts)]).to_dict("list")


def _evaluate_cell(
    folder: Folder, stack: Stack, cell: Cell, steps: list[int], request: EvaluationRequest
) -> Iterator[Columns]:
    """Loads the cell's weights at each step into the stack, and yields the rows of its evaluation."""
    for step in steps:
        load_stored(stack, cell, folder, *folder.read_weights(cell.id, None if step == cell["steps"] else step))
        no_nearest = cache(partial(has_no_nearest, stack, step))
        for rows in request.rows(stack, step):
            if distance_columns(rows):
                rows[NO_NEAREST] = [no_nearest()] * max(map(len, rows.values()))
            yield rows


@in_float32()
def evaluate_folder(
    results: Results, code: FolderCode, options: dict[str, Any], cell_ids: Sequence[str], backend: str
) -> StoredEvaluation:
    """Evaluates the given cells with the options of `Run.evaluate`, and returns the results without storing them.

    Callers include the cells that `--best-of` hides, so that the results serve every view of the folder.
    """
    cells = code.cells(results.manifest, cell_ids)
    if code.evaluation_changed(results.manifest, cells):
        raise RunFolderError(
            f"The evaluation code of {results.manifest.task} has changed since {results.folder.path} was evaluated. "
            "Run its train-grid again first: that evaluates the stored models, and trains none."
        )
    request = EvaluationRequest(options, cells)
    if len(cell_ids) == len(results.done):  # cells that are added later may be of a model with no heads
        request.check_applicable()
    request.warn_of_inactive_settings(cells[0])
    steps = steps_at_hand(results.folder.snapshot_steps(), cells, request.steps)
    stored = StoredEvaluation(options, results.manifest.tests_version, request.keys)
    for group in by_shape(cells):
        stack = stack_for_evaluation(backend, "fp32", group[0])
        for cell in group:
            stored.by_cell[cell.id] = concatenate_columns(
                _evaluate_cell(results.folder, stack, cell, steps[cell.id], request)
            )
    return stored


def set_recipe_evaluations(folder: Folder, recipe: str, evals: list[dict[str, Any]]) -> None:
    """Makes `evals` the recipe's evaluations in the folder, and deletes any others that the recipe had.

    It reuses stored results that have the same options, and does not change evaluations that are not the recipe's.
    """
    with folder.outputs() as outputs:
        evaluations = folder.evaluations()
        outdated = [
            name
            for name, evaluation in evaluations.items()
            if evaluation.recipe == recipe and evaluation.options not in evals
        ]
        existing = [evaluation.options for evaluation in evaluations.values() if evaluation.recipe == recipe]
        new = [options for options in evals if options not in existing]
        if outdated or new:
            outputs.withdraw()
        for name in outdated:
            folder.delete_evaluation(name)
            del evaluations[name]
        for options in new:
            same = next(
                (evaluation for evaluation in evaluations.values() if evaluation.options == options),
                StoredEvaluation(options, ""),
            )
            name = name_for_recipe(table_name(options["name"]), recipe, evaluations)
            evaluations[name] = msgspec.structs.replace(same, recipe=recipe)
            folder.write_evaluation(name, evaluations[name])


def _evaluate_where_possible(
    results: Results, code: FolderCode, options: dict[str, Any], cell_ids: Sequence[str], backend: str
) -> list[StoredEvaluation]:
    """Evaluates the cells. One that cannot take the options, such as `--arc` without a pool, gets no rows."""
    try:
        return [evaluate_folder(results, code, options, cell_ids, backend)]
    except SettingsError as error:
        if len(cell_ids) > 1:
            return [
                evaluation
                for cell_id in cell_ids
                for evaluation in _evaluate_where_possible(results, code, options, [cell_id], backend)
            ]
        warnings.warn(f"The evaluation '{options['name']}' has no rows for some cells. {error}", stacklevel=2)
        return [StoredEvaluation(options, results.manifest.tests_version, by_cell={cell_ids[0]: {}})]


def evaluate_missing(folder: Folder, code: FolderCode, backend: str, log: Callable[[str], None]) -> None:
    """Completes each stored evaluation, by evaluating the cells whose results are missing or outdated."""
    if not folder.evaluations():
        return
    results = Results(folder)
    for name, stored in results.evaluations.items():
        if stored.options is None or not (cell_ids := results.unevaluated(stored)):
            continue
        if stored.has_user_defined_probe or stored.tests_version != results.manifest.tests_version:
            cell_ids, stored.by_cell, stored.keys = list(results.done), {}, []
        log(f"Evaluating {pluralise(len(cell_ids), 'cell')} for {name}.csv.")
        try:
            for new in _evaluate_where_possible(results, code, stored.options, cell_ids, backend):
                stored.by_cell |= new.by_cell
                stored.keys, stored.tests_version = max(new.keys, stored.keys, key=len), new.tests_version
        except FasticlError as error:
            warnings.warn(f"{name}.csv cannot be brought up to date: {error}", stacklevel=2)
            continue
        with folder.outputs():
            folder.write_evaluation(name, stored)


@in_float32()
def bring_up_to_date(folder: Folder, code: FolderCode) -> None:
    """Evaluates the cells that `restore` or `merge` has brought in, where their results are out of date."""
    manifest = folder.manifest()
    try:
        if cell_ids := reevaluate.cells_to_reevaluate(folder, manifest):
            reevaluate.evaluate_again(code.cells(manifest, cell_ids), folder, manifest.tests_version, "auto", None)
    except FasticlError as error:
        warnings.warn(f"Some cells are in no table until train-grid evaluates them again. {error}", stacklevel=2)
    evaluate_missing(folder, code, "auto", lambda _: None)
