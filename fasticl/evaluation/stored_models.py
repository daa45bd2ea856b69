"""Puts the questions of an `eval` to stored models, and keeps each one's answers."""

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
    """Some rows, end to end. A column that only some of them have is NaN in the others."""
    return pd.concat([pd.DataFrame(), *map(pd.DataFrame, parts)]).to_dict("list")


def _ask_cell(
    folder: Folder, stack: Stack, cell: Cell, steps: list[int], questions: EvaluationRequest
) -> Iterator[Columns]:
    for step in steps:
        load_stored(stack, cell, folder, *folder.read_weights(cell.id, None if step == cell["steps"] else step))
        no_nearest = cache(partial(has_no_nearest, stack, step))
        for rows in questions.rows(stack, step):
            if distance_columns(rows):
                rows[NO_NEAREST] = [no_nearest()] * max(map(len, rows.values()))
            yield rows


@in_float32()
def evaluate_folder(
    results: Results, code: FolderCode, options: dict[str, Any], cell_ids: Sequence[str], backend: str
) -> StoredEvaluation:
    """Cells that are not the best are asked too, so that every view of the folder has its answers."""
    cells = code.cells(results.manifest, cell_ids)
    if code.evaluation_changed(results.manifest, cells):
        raise RunFolderError(
            f"The tests of {results.manifest.task} have changed since {results.folder.path} was tested. "
            "Run its train-grid again first: that tests the stored models, and trains none."
        )
    questions = EvaluationRequest(options, cells)
    if len(cell_ids) == len(results.done):  # cells that are added later may be of a model with no heads
        questions.check_applicable()
    questions.warn_of_inactive_settings(cells[0])
    steps = steps_at_hand(results.folder.snapshot_steps(), cells, questions.steps)
    answers = StoredEvaluation(options, results.manifest.tests_version, questions.keys)
    for group in by_shape(cells):
        stack = stack_for_evaluation(backend, "fp32", group[0])
        for cell in group:
            answers.by_cell[cell.id] = concatenate_columns(
                _ask_cell(results.folder, stack, cell, steps[cell.id], questions)
            )
    return answers


def set_recipe_evaluations(folder: Folder, recipe: str, evals: list[dict[str, Any]]) -> None:
    """Makes these the recipe's evaluations. It keeps the answers that the folder has, and touches no other's."""
    with folder.outputs() as outputs:
        every = folder.evaluations()
        outdated = [name for name, own in every.items() if own.recipe == recipe and own.options not in evals]
        posed = [own.options for own in every.values() if own.recipe == recipe]
        new = [options for options in evals if options not in posed]
        if outdated or new:
            outputs.withdraw()
        for name in outdated:
            folder.delete_evaluation(name)
            del every[name]
        for options in new:
            same = next((own for own in every.values() if own.options == options), StoredEvaluation(options, ""))
            name = name_for_recipe(table_name(options["name"]), recipe, every)
            every[name] = msgspec.structs.replace(same, recipe=recipe)
            folder.write_evaluation(name, every[name])


def _ask_those_that_can(
    results: Results, code: FolderCode, options: dict[str, Any], cell_ids: Sequence[str], backend: str
) -> list[StoredEvaluation]:
    """A cell that cannot take the questions, as one with no pool cannot take --arc, is given no rows."""
    try:
        return [evaluate_folder(results, code, options, cell_ids, backend)]
    except SettingsError as error:
        if len(cell_ids) > 1:
            return [own for one in cell_ids for own in _ask_those_that_can(results, code, options, [one], backend)]
        warnings.warn(f"The evaluation '{options['name']}' has no rows for some cells. {error}", stacklevel=2)
        return [StoredEvaluation(options, results.manifest.tests_version, by_cell={cell_ids[0]: {}})]


def evaluate_missing(folder: Folder, code: FolderCode, backend: str, log: Callable[[str], None]) -> None:
    """Puts each `eval` of the folder to the cells that have no answer, or none from today's tests."""
    if not folder.evaluations():
        return
    results = Results(folder)
    for name, answers in results.evaluations.items():
        if answers.options is None or not (cell_ids := results.unevaluated(answers)):
            continue
        if answers.has_users_probe or answers.tests_version != results.manifest.tests_version:
            cell_ids, answers.by_cell, answers.keys = list(results.done), {}, []
        log(f"Asking {pluralise(len(cell_ids), 'cell')} the questions of {name}.csv.")
        try:
            for new in _ask_those_that_can(results, code, answers.options, cell_ids, backend):
                answers.by_cell |= new.by_cell
                answers.keys, answers.tests_version = max(new.keys, answers.keys, key=len), new.tests_version
        except FasticlError as error:
            warnings.warn(f"{name}.csv cannot be brought up to date: {error}", stacklevel=2)
            continue
        with folder.outputs():
            folder.write_evaluation(name, answers)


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
