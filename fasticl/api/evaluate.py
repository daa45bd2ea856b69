"""Puts the questions of an `eval` to stored models, and keeps each one's answers."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from fasticl.api.code import FolderCode
from fasticl.api.questions import Questions
from fasticl.api.snapshots import steps_at_hand
from fasticl.backends.choose import by_shape, stack_for_tests
from fasticl.backends.stack import Stack
from fasticl.errors import FasticlError, FolderError
from fasticl.grid.cell import Cell
from fasticl.process import in_float32
from fasticl.results.results import Results
from fasticl.settings.schema import Columns
from fasticl.settings.setting import counted
from fasticl.store.answers import Answers, table_name
from fasticl.store.folder import Folder
from fasticl.training.saved import load_stored


def _ask_cell(folder: Folder, stack: Stack, cell: Cell, steps: list[int], questions: Questions) -> Columns:
    columns: Columns = defaultdict(list)
    for step in steps:
        load_stored(stack, cell, folder, *folder.read_weights(cell.id, None if step == cell["steps"] else step))
        for rows in questions.answers(stack, step):
            before, count = (max(map(len, table.values()), default=0) for table in (columns, rows))
            for name in [*columns, *(name for name in rows if name not in columns)]:  # a baseline may serve only some
                columns[name] += [float("nan")] * (before - len(columns[name])) + rows.get(name, [float("nan")] * count)
    return dict(columns)


@in_float32()
def ask(results: Results, code: FolderCode, options: dict[str, Any], cell_ids: Sequence[str], backend: str) -> Answers:
    """Cells that are not the best are asked too, so that every view of the folder has its answers."""
    cells = code.cells(results.manifest, cell_ids)
    if code.tests_changed(results.manifest, cells):
        raise FolderError(
            f"The tests of {results.manifest.task} have changed since {results.folder.path} was tested. "
            "Run its train-grid again first: that tests the stored models, and trains none."
        )
    questions = Questions(options, cells)
    if len(cell_ids) == len(results.done):  # cells that are added later may be of a model with no heads
        questions.refuse_if_no_model_can_answer()
    questions.warn_of_idle_settings(cells[0])
    steps = steps_at_hand(results.folder, cells, questions.steps)
    answers = Answers(options, results.manifest.tests_version, questions.keys)
    for group in by_shape(cells):
        stack = stack_for_tests(backend, "fp32", group[0])
        for cell in group:
            answers.by_cell[cell.id] = _ask_cell(results.folder, stack, cell, steps[cell.id], questions)
    return answers


def pose(folder: Folder, options: dict[str, Any]) -> None:
    """Gives the folder an `eval` that no cell has answered yet, unless it has this very one."""
    with folder.outputs() as outputs:
        name = table_name(options["name"])
        stored = folder.answers().get(name)
        if stored is None or stored.options != options:
            outputs.withdraw()
            folder.write_answers(name, Answers(options, ""))


def ask_the_rest(folder: Folder, code: FolderCode, backend: str, say: Callable[[str], None]) -> None:
    """Puts each `eval` of the folder to the cells that have no answer, or none from today's tests."""
    if not folder.answers():
        return
    results = Results(folder)
    for name, old in results.answers.items():
        if old.options is None or not (cell_ids := results.unanswered(old)):
            continue
        say(f"Asking {counted(len(cell_ids), 'cell')} the questions of {name}.csv.")
        try:
            new = ask(results, code, old.options, cell_ids, backend)
        except FasticlError as error:
            warnings.warn(f"{name}.csv cannot be brought up to date: {error}", stacklevel=2)
            continue
        if old.tests_version == new.tests_version:
            new.by_cell |= old.by_cell
            new.keys = max(new.keys, old.keys, key=len)
        with folder.outputs():
            folder.write_answers(name, new)
