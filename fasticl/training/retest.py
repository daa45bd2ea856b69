"""Tests stored weights again, when a user's tests have changed and the training has not."""

from collections.abc import Sequence

from fasticl.backends.choose import by_shape, stack_for_tests
from fasticl.backends.stack import Stack
from fasticl.grid.cell import Cell
from fasticl.store.cellfile import Record, write_cell
from fasticl.store.folder import Folder
from fasticl.training.examining import examine
from fasticl.training.orders import Orders
from fasticl.training.saved import load_stored


def _stale_steps(folder: Folder, record: Record, version: str) -> list[int]:
    """Of its tests of another version, those whose weights are still there. The others are in no table."""
    steps = [test["step"] for test in record.tests if test not in record.tests_of(version)]
    kept = [step for step in steps if step == record.step or folder.snapshot(record.id, step).exists()]
    return [] if record.state == "diverged" else kept


def cells_to_test(folder: Folder, cell_ids: Sequence[str], version: str) -> list[str]:
    records = (record for _, record, _ in folder.survey(cell_ids) if isinstance(record, Record))
    return [record.id for record in records if _stale_steps(folder, record, version)]


def test_again(cells: Sequence[Cell], orders: Orders) -> None:
    for group in by_shape(cells):
        stack = stack_for_tests(orders.backend, orders.precision, group[0])
        for cell in group:
            _test_cell(stack, cell, orders)


def _test_cell(stack: Stack, cell: Cell, orders: Orders) -> None:
    _, record, arrays = next(orders.folder.survey([cell.id], whole=True))
    if not isinstance(record, Record):
        return
    tests = {test["step"]: test for test in record.tests}
    for step in _stale_steps(orders.folder, record, orders.tests_version):
        stored = (record, arrays) if step == record.step else orders.folder.read_weights(cell.id, step)
        load_stored(stack, cell, orders.folder, *stored)
        ((_, outcome),) = examine(stack, {0: arrays["losses"]}, step, orders.tests_version)
        tests[step] = outcome.test
    record.tests = list(tests.values())
    record.scores = record.tests[-1].get("scores", {})
    write_cell(orders.folder.cell(cell.id), record, arrays)
