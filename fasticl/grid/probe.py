"""A few numbers that follow from what a user's code does in a cell. They catch a change that its text does not show."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from fasticl.grid.cell import Cell
from fasticl.grid.components import Component
from fasticl.process import seeded

if TYPE_CHECKING:
    from fasticl.models.blueprint import Blueprint
    from fasticl.tasks.base import Task
    from fasticl.tasks.prompts import Layout

Sketch = list[tuple[float, float]]  # of each of some tensors: its norm, and a sum that depends on where its values are
_TOLERANCE = 1e-4  # of a tensor's size: another machine rounds otherwise


def _sketch(*tensors: Any) -> Sketch:
    import torch

    flats = [tensor.detach().double().flatten().nan_to_num(0, 0, 0) for tensor in tensors if tensor is not None]
    return [(float(flat.norm()), float(flat @ torch.arange(len(flat)).double().cos())) for flat in flats]


def alike(ours: Sketch, theirs: Sketch) -> bool:
    """As far as both go."""
    return all(math.dist(a, b) <= _TOLERANCE * max(a[0], b[0]) for a, b in zip(ours, theirs))


def _if_repeatable(sketch: Callable[[], Sketch]) -> Sketch:
    """Code that draws its own random numbers would seem to change every time, so only its text is compared."""
    first = sketch()
    return first if alike(first, sketch()) else []


@lru_cache(maxsize=4096)
def _probe_task(component: Component, task: "Task", layout: "Layout", steps: int) -> dict[str, Sketch]:
    """`component` is part of the cache's key, since what a class reads may have changed between two grids."""
    import torch

    from fasticl.tasks.random import Random
    from fasticl.tasks.testing import stand_in
    from fasticl_kernels.philox import Stream

    def tests() -> Sketch:
        tables, scores = task.evaluate(stand_in(layout, 8), layout)
        columns = [values for name, values in tables["results"].items() if name != "test"]
        return _sketch(*map(torch.tensor, [*columns, list(scores.values())]))

    drawn = [task.draw(Random(0, Stream.TRAIN, range(step, step + 1), 8)) for step in (0, steps - 1, steps // 2)]
    tensors = [tensor for prompts in drawn for tensor in (prompts.packed, prompts.targets, prompts.mask)]
    return {"task": _sketch(*tensors), "tests": _if_repeatable(tests)}


@lru_cache(maxsize=4096)
def probe_model(blueprint: "Blueprint") -> Sketch:
    """Its output as it starts; and in training mode with shaken weights, since zeros hide what lies behind them."""
    import torch

    from fasticl.models.running import at_step
    from fasticl.tasks.random import Random
    from fasticl_kernels.philox import Stream

    layout = blueprint.layout
    inputs = layout._replace(picks=False).random_inputs(2, torch.Generator().manual_seed(0))
    packed = layout.random_inputs(2, torch.Generator().manual_seed(0))
    shake = 0.05 * Random(0, Stream.INIT, range(1), 1).normal(1 << 14)[0]

    @torch.no_grad()
    def outputs() -> Sketch:
        module, offset = blueprint.module(), 0
        with seeded(0):
            start = module.eval()(inputs.clone())
        for values in (parameter for parameter in module.parameters() if parameter.requires_grad):
            values.add_(shake[torch.arange(offset, offset + values.numel()) % len(shake)].view(values.shape))
            offset += values.numel()
        with at_step(module, True, 2) as calls, calls:
            return _sketch(start, calls.read(module, packed.clone(), layout))

    try:
        return _if_repeatable(outputs)
    except (RuntimeError, IndexError, AssertionError, ValueError):  # it takes only inputs like its task's
        return []


def probe_cell(cell: Cell) -> dict[str, Sketch]:
    """Of its 'task' in training, its 'tests' and its 'model', where these are a user's."""
    task, model = cell.pairing.task, cell.pairing.model
    of_task = _probe_task(task, cell.task, cell.layout, cell["steps"]) if task.code else {}
    return of_task | ({"model": probe_model(cell.blueprint)} if model.code else {})
