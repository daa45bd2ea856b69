"""Evaluates stored weights again, after a user-defined task's evaluation code has changed but its training has not."""

from collections.abc import Sequence

from fasticl.backends.choose import by_shape, stack_for_evaluation
from fasticl.backends.stack import Stack
from fasticl.grid.cell import Cell
from fasticl.store.cellfile import Record, write_cell
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.training.checkpoint import load_stored
from fasticl.training.evaluation import evaluate_stack


def _stale_steps(folder: Folder, record: Record, version: str) -> list[int]:
    """Returns the steps whose evaluation has another version, and whose weights are still stored.

    An outdated evaluation whose weights are gone cannot be repeated, and is left out of every table.
    """
    steps = [test["step"] for test in record.tests if test not in record.evaluations_of(version)]
    kept = [step for step in steps if step == record.step or folder.snapshot(record.id, step).exists()]
    return [] if record.state == "diverged" else kept


def cells_to_reevaluate(folder: Folder, manifest: Manifest) -> list[str]:
    """Returns the ids of the cells, finished or not, that have an outdated evaluation which can be repeated."""
    cells = folder.survey(manifest.cell_ids if manifest.task_code else ())
    return [cell.id for cell in cells if cell.record and _stale_steps(folder, cell.record, manifest.tests_version)]


def evaluate_again(cells: Sequence[Cell], folder: Folder, version: str, backend: str, precision: str | None) -> None:
    """Repeats the outdated evaluations of these cells, and rewrites their files."""
    for group in by_shape(cells):
        stack = stack_for_evaluation(backend, precision, group[0])
        for cell in group:
            _reevaluate_cell(stack, cell, folder, version)


def _reevaluate_cell(stack: Stack, cell: Cell, folder: Folder, version: str) -> None:
    _, _, record, arrays, _ = folder.read(cell.id)
    if record is None:
        return
    tests = {test["step"]: test for test in record.tests}
    for step in _stale_steps(folder, record, version):
        stored = (record, arrays) if step == record.step else folder.read_weights(cell.id, step)
        load_stored(stack, cell, folder, *stored)
        ((_, evaluation),) = evaluate_stack(stack, {0: arrays["losses"]}, step, version)
        tests[step] = evaluation.test
    record.tests = list(tests.values())
    record.scores = record.tests[-1].get("scores", {})
    write_cell(folder.cell(cell.id), record, arrays)
