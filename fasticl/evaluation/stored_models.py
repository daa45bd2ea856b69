"""Evaluates the stored models of a run folder, and keeps the folder's stored evaluations up to date."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any

import msgspec
import pandas as pd

from fasticl.backends.choose import by_shape, stack_for_evaluation
from fasticl.backends.stack import Logger, Stack
from fasticl.errors import FasticlError, RunFolderError, SettingsError
from fasticl.evaluation import reevaluate
from fasticl.evaluation.request import EvaluationRequest
from fasticl.evaluation.snapshots import steps_at_hand
from fasticl.evaluation.workers import run_in_turn, run_on_every_core
from fasticl.grid.cell import Cell
from fasticl.process import in_float32
from fasticl.results.results import Results
from fasticl.results.select import NoMatchError, matching
from fasticl.settings.schema import NO_NEAREST, Columns, distance_columns
from fasticl.settings.setting import pluralise
from fasticl.store.code import FolderCode
from fasticl.store.evaluations import StoredEvaluation, name_for_recipe, table_name
from fasticl.store.files import delete
from fasticl.store.folder import Folder
from fasticl.store.partial_evaluation import PartialEvaluation
from fasticl.training.checkpoint import load_stored
from fasticl.training.evaluation import has_no_nearest


def concatenate_columns(parts: Iterable[Columns]) -> Columns:
    """Concatenates the rows of several tables. A column that a table lacks is NaN in that table's rows."""
    return pd.concat([pd.DataFrame(), *map(pd.DataFrame, parts)]).to_dict("list")


def _model_rows(folder: Folder, stack: Stack, cell: Cell, step: int, request: EvaluationRequest) -> Iterator[Columns]:
    """Loads the cell's weights at this step into the stack, and yields the rows of its evaluation."""
    load_stored(stack, cell, folder, *folder.read_weights(cell.id, None if step == cell["steps"] else step))
    no_nearest = cache(partial(has_no_nearest, stack, step))
    for rows in request.rows(stack, step):
        if distance_columns(rows):
            rows[NO_NEAREST] = [no_nearest()] * max(map(len, rows.values()))
        yield rows


def _sharing_order(cell: Cell) -> tuple[int, str]:
    """A sort key that brings together the cells that share prompts and baselines, so that those stay in the caches."""
    return cell["seed"], repr({name: value for name, value in cell.task_arguments.items() if name != "n"})


class _FolderEvaluation:
    """Computes the rows of each stored model, which is a cell at one step, and keeps them in the folder as it goes."""

    def __init__(
        self, folder: Folder, name: str, stored: StoredEvaluation, request: EvaluationRequest, backend: str
    ) -> None:
        self._folder, self._stored, self._request, self._backend = folder, stored, request, backend
        can_resume = not (stored.has_user_defined_probe or folder.is_read_only())
        self._kept = PartialEvaluation(folder.partial_evaluation(name)) if can_resume else None
        self._rows: dict[tuple[str, int], Columns] = {}

    def _key(self, cell: Cell, step: int) -> list[Any]:
        """Returns all that a model's rows depend on. The time of its file stands for its weights."""
        path = self._folder.cell(cell.id) if step == cell["steps"] else self._folder.snapshot(cell.id, step)
        written = path.stat().st_mtime_ns if path.exists() else None
        return [self._backend, self._stored.options, self._stored.tests_version, cell.id, step, written]

    def _evaluate(self, cell: Cell, step: int, stack: Stack) -> None:
        key = self._key(cell, step)
        rows = self._rows[cell.id, step] = concatenate_columns(
            _model_rows(self._folder, stack, cell, step, self._request)
        )
        if self._kept:
            self._kept.add(key, rows)

    def _evaluate_each(self, cells: Sequence[Cell], steps: Mapping[str, list[int]]) -> Generator[None, None, None]:
        """Evaluates the cells at their steps, and yields after each model."""
        for group in by_shape(sorted((cell for cell in cells if steps[cell.id]), key=_sharing_order)):
            jobs = [partial(self._evaluate, cell, step) for cell in group for step in steps[cell.id]]
            stack = stack_for_evaluation(self._backend, "fp32", group[0])
            if stack.engine.backend == "cpu" and not self._request.needs_plain_copy(group[0]):
                yield from run_on_every_core(jobs, stack, group[0])
            else:
                yield from run_in_turn(jobs, stack)

    def run(self, cells: Sequence[Cell], steps: Mapping[str, list[int]], logger: Logger) -> dict[str, Columns]:
        """Evaluates the models whose rows an interrupted command did not keep, and returns every cell's rows."""
        for cell in cells:
            for step in steps[cell.id]:
                if self._kept and (rows := self._kept.get(self._key(cell, step))) is not None:
                    self._rows[cell.id, step] = rows
        left = {cell.id: [step for step in steps[cell.id] if (cell.id, step) not in self._rows] for cell in cells}
        count = sum(map(len, left.values()))
        if self._rows:
            logger.log(f"Resuming an interrupted evaluation: {pluralise(len(self._rows), 'model')} done, {count} left.")
        with closing(self._evaluate_each(cells, left)) as evaluated:
            for _ in logger.track(evaluated, count, "Evaluating the stored models"):
                pass
        parts = {cell.id: [self._rows[cell.id, step] for step in steps[cell.id]] for cell in cells}
        return {cell_id: rows[0] if len(rows) == 1 else concatenate_columns(rows) for cell_id, rows in parts.items()}


def _chosen(results: Results, where: Mapping[str, Any] | None, cell_ids: Sequence[str]) -> list[str]:
    """Returns those of the cells that `--where` selects. A stored evaluation may select none of them."""
    try:
        selected = {results.cell_ids[index] for index in matching(results.all_cells.frame, where or {}).index}
    except NoMatchError:
        return []
    return [cell_id for cell_id in cell_ids if cell_id in selected]


@in_float32()
def evaluate_folder(
    results: Results,
    code: FolderCode,
    name: str,
    options: dict[str, Any],
    cell_ids: Sequence[str],
    backend: str,
    logger: Logger,
) -> StoredEvaluation:
    """Evaluates the given cells with the options of `Run.evaluate`, and returns the results without storing them.

    Callers include the cells that `--best-of` hides, so that the results serve every view of the folder. Once they
    have stored the results as the table `name`, they delete its `Folder.partial_evaluation`.
    """
    is_first, chosen = len(cell_ids) == len(results.done), _chosen(results, options.get("where"), cell_ids)
    stored = StoredEvaluation(options, results.manifest.tests_version, by_cell={cell_id: {} for cell_id in cell_ids})
    if not chosen:
        return stored
    cells = code.cells(results.manifest, chosen)
    if code.evaluation_changed(results.manifest, cells):
        raise RunFolderError(
            f"The evaluation code or test data of {results.manifest.task} has changed since {results.folder.path} was "
            "evaluated. Run its train-grid again first: that evaluates the stored models, and trains none."
        )
    request = EvaluationRequest(options, cells)
    if is_first:  # cells that are added later may be of a model with no heads
        request.check_applicable()
    request.warn_of_skipped_cells()
    request.warn_of_inactive_settings(cells[0])
    steps = steps_at_hand(results.folder.snapshot_steps(), cells, request.steps)
    stored.keys = request.keys
    stored.by_cell |= _FolderEvaluation(results.folder, name, stored, request, backend).run(cells, steps, logger)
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
    evaluate: Callable[[Sequence[str]], StoredEvaluation],
    options: dict[str, Any],
    cell_ids: Sequence[str],
    version: str,
) -> list[StoredEvaluation]:
    """Evaluates the cells. One that cannot take the options, such as `--arc` without a pool, gets no rows."""
    try:
        return [evaluate(cell_ids)]
    except SettingsError as error:
        if len(cell_ids) > 1:
            return [
                evaluation
                for cell_id in cell_ids
                for evaluation in _evaluate_where_possible(evaluate, options, [cell_id], version)
            ]
        warnings.warn(f"The evaluation '{options['name']}' has no rows for some cells. {error}", stacklevel=2)
        return [StoredEvaluation(options, version, by_cell={cell_ids[0]: {}})]


def evaluate_missing(folder: Folder, code: FolderCode, backend: str, logger: Logger) -> None:
    """Completes each stored evaluation, by evaluating the cells whose results are missing or outdated."""
    if not folder.evaluations():
        return
    results = Results(folder)
    for name, stored in results.evaluations.items():
        if stored.options is None or not (cell_ids := results.unevaluated(stored)):
            continue
        if stored.has_user_defined_probe or stored.tests_version != results.manifest.tests_version:
            cell_ids, stored.by_cell, stored.keys = list(results.done), {}, []
        logger.log(f"Evaluating {pluralise(len(cell_ids), 'cell')} for {name}.csv.")
        evaluate = partial(evaluate_folder, results, code, name, stored.options, backend=backend, logger=logger)
        try:
            for new in _evaluate_where_possible(evaluate, stored.options, cell_ids, results.manifest.tests_version):
                stored.by_cell |= new.by_cell
                stored.keys, stored.tests_version = max(new.keys, stored.keys, key=len), new.tests_version
        except FasticlError as error:
            warnings.warn(f"{name}.csv cannot be brought up to date: {error}", stacklevel=2)
            continue
        with folder.outputs():
            folder.write_evaluation(name, stored)
            delete(folder.partial_evaluation(name))


@in_float32()
def bring_up_to_date(folder: Folder, code: FolderCode) -> None:
    """Evaluates the cells that `restore` or `merge` has brought in, where their results are out of date."""
    manifest = folder.manifest()
    try:
        if cell_ids := reevaluate.cells_to_reevaluate(folder, manifest):
            reevaluate.evaluate_again(code.cells(manifest, cell_ids), folder, manifest.tests_version, "auto", None)
    except FasticlError as error:
        warnings.warn(f"Some cells are in no table until train-grid evaluates them again. {error}", stacklevel=2)
    evaluate_missing(folder, code, "auto", Logger())
