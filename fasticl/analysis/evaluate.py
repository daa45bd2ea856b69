"""New questions to stored models: other settings of the task, and earlier steps."""

import dataclasses
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from fasticl.analysis.questions import Examiner, read_questions, with_nearest
from fasticl.analysis.run_data import RunData
from fasticl.analysis.stored import stored_cells
from fasticl.backends.choose import choose, make_stack, stack_key
from fasticl.backends.stack import FIRST_TEST_STEP, Engine, Stack
from fasticl.errors import FolderError, SettingsError
from fasticl.grid.cell import Cell
from fasticl.grid.grid import canonical
from fasticl.models.base import Counters
from fasticl.optimisers.base import State
from fasticl.settings import catalog
from fasticl.settings.setting import MOST_CELLS, Setting, describe, suggest
from fasticl.store.cellfile import DamagedFileError, read_cell
from fasticl.tasks.base import Probe, Task
from fasticl.tasks.prompts import Layout
from fasticl.tasks.regression import Regression
from fasticl.usercode import blaming


def table_names(name: str) -> tuple[str, str]:
    """For `--name`: the table of answers, and that of each cell's nearest baseline."""
    if not re.fullmatch(r"[\w-]{1,100}", name):
        raise SettingsError(f"--name {name}: use letters, digits, - and _ only.")
    answers = name if name == "eval" or name.startswith("eval-") else f"eval-{name}"
    return answers, answers.replace("eval", "nearest", 1)


def _changed(cell: Cell, changes: dict[str, Any]) -> tuple[Task, Layout]:
    if not changes:
        return cell.task, cell.layout
    with blaming(type(cell.task), "sample"):
        task = cell.task.replace(**changes)
        task.check_seed(cell["seed"])
        return task, task.layout()


def read_changes(given: Any, cells: list[Cell]) -> list[dict[str, Any]]:
    """Each combination of `--set`'s values, checked against every shape of model."""
    known = cells[0].task_component.settings
    if not isinstance(given, dict):
        raise SettingsError("'set' must be a table of the task's settings, like { length = 64 }.")
    given = canonical(given)
    for name in given.keys() - known.keys():
        raise SettingsError(
            f"--set {name}: task {cells[0].task_component.name} has no such setting. {suggest(name, known)}"
        )
    sweeps = {name: known[name].values(values) for name, values in given.items()}
    every = list(itertools.islice(itertools.product(*sweeps.values()), 10 * MOST_CELLS // len(cells) + 1))
    if len(every) * len(cells) > 10 * MOST_CELLS:
        raise SettingsError(f"That is over {10 * MOST_CELLS:,} rows. Ask fewer questions at once.")
    changes = [dict(zip(sweeps, values)) for values in every]
    for cell, change in itertools.product({cell.model: cell for cell in cells}.values(), changes):
        layout = _changed(cell, change)[1]
        if layout[2:6] != cell.layout[2:6]:
            raise SettingsError(
                f"--set {describe(change)} changes the size of a token or of an output, which a model cannot."
            )
        if layout.tokens != cell.layout.tokens and not cell.model.takes(layout):
            raise SettingsError(
                f"--set {describe(change)} makes {layout.tokens} tokens, and {cell['model']} has positions for "
                f"{cell.layout.tokens}. Models without learned positions take any length, as with --positions rope."
            )
    return changes


def _models(
    run: RunData, cells: dict[str, Cell], steps: tuple[Any, ...], backend: str
) -> Iterator[tuple[str, int, Stack]]:
    """Each finished cell at each step, loaded. Those that share prompts and baselines come one after another."""
    key, stack, missing = None, None, 0
    ordered = sorted(cells, key=lambda i: (cells[i]["seed"], cells[i].settings.get("phi", 0)))
    for cell_id, step in itertools.product(ordered, steps):
        cell = cells[cell_id]
        step = cell["steps"] if step is None else step
        try:
            stored = read_cell(run.folder.cell(cell_id), cell_id)
            if stored and stored[0].state == "done" and step != cell["steps"]:
                stored = read_cell(run.folder.snapshot(cell_id, step), cell_id)
                missing += stored is None
            elif stored and stored[0].state != "done":
                stored = None
        except DamagedFileError as error:
            raise FolderError(f"{error}. Delete {run.folder.cell(cell_id)}, and run train-grid again.") from None
        if stored:
            if stack is None or key != stack_key(cell):
                chosen = choose(backend, "fp32", cell)
                key, stack = stack_key(cell), make_stack(Engine(chosen.backend, chosen.device), cell, 1)
            stack.load([cell], [State(*[torch.from_numpy(stored[1]["params"])] * 3)])
            yield cell_id, step, stack
    if missing:
        kept = sorted({step for cell in cells.values() for step in cell.snapshot_steps()})
        cause = f"{missing} of the snapshots that --step asks for are not there"
        cause += f". The run kept steps {', '.join(map(str, kept))}." if kept else ". Train with --snapshots."
        if stack is None:
            raise FolderError(cause)
        warnings.warn(f"{cause} The table leaves them out.", stacklevel=2)


def _probe(stack: Stack, layout: Layout, prompts: int) -> Probe:
    """A stack's kernels have one length, so prompts of another go through the plain module."""
    probe, model = stack.probe(0, prompts), stack.model
    if layout == stack.layout:
        return probe
    forward = model.one_by_one(stack.engine.device, layout)
    weights = model.views(stack.state(0).params[None].to(probe.device))

    @torch.no_grad()
    def predict(inputs: Tensor) -> Tensor:
        pieces = enumerate(inputs.split(max((1 << 18) // layout.tokens**2, 1)), FIRST_TEST_STEP)
        seeds = torch.tensor([probe.seed], device=probe.device)
        return torch.cat(
            [forward(weights, x[None], Counters(seeds, seeds.new_tensor(step), False))[0] for step, x in pieces]
        )

    return probe._replace(predict=predict)


def evaluate(run: RunData, options: dict[str, Any], backend: str) -> tuple[pd.DataFrame, list[str]]:
    """Writes the table of answers, and returns it with its columns of questions. `options` are `Run.evaluate`'s."""
    given = dict(options)
    (name, nearest_name), prompts, baselines = (
        table_names(given.pop("name")),
        given.pop("prompts"),
        given.pop("baselines"),
    )
    if prompts is not None:
        prompts = dataclasses.replace(catalog.SETTINGS["test_prompts"], name="prompts").one(prompts)
    steps = Setting("step", "count", 0, low=0).values(given.pop("step")) if "step" in given else (None,)
    cells = stored_cells(run, run.cell_ids)
    changes = read_changes(given.pop("set", {}), list(cells.values()))
    asked = read_questions(given, list(cells.values()))
    run.need_cells()

    examiner, rows = Examiner(asked, baselines), {cell_id: list[dict[str, Any]]() for cell_id in cells}
    for cell_id, step, stack in _models(run, cells, steps, backend):
        cell = cells[cell_id]
        for change in changes:
            place = run.manifest.place(cell_id) | ({} if steps == (None,) else {"step": step})
            place |= {f"set_{setting}": value for setting, value in change.items()}
            task, layout = _changed(cell, change)
            if isinstance(task, Regression) and (seen := max(asked.get("context", (0,)))) >= task.examples:
                task, layout = _changed(cell, change | {"examples": seen + 1})
            probe = _probe(stack, layout, prompts or cell["test_prompts"])
            if isinstance(task, Regression):
                found = list(examiner.rows(task, probe))
            else:
                results = task.evaluate(probe).tables["results"]
                found = [dict(zip(results, row)) for row in zip(*results.values())]
            rows[cell_id] += [place | row for row in found]
    table = pd.DataFrame([row for own in rows.values() for row in own])
    if table.empty:
        raise run.nothing_finished()
    table = with_nearest(table[[*run.manifest.axes, *(column for column in table if column not in run.manifest.axes)]])
    run.write_table(name, table)
    if "nearest" in table:
        distances = table.groupby(run.axes, dropna=False, sort=False)[list(table.filter(like="distance_"))].mean()
        run.write_table(nearest_name, with_nearest(distances.reset_index()))
    questions = [*(f"set_{setting}" for setting in changes[0]), *asked, "context", "step", "test"]
    return table, [column for column in dict.fromkeys(questions) if column in table]
