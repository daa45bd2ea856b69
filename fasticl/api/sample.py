"""Training prompts, as a person reads them."""

import math

from fasticl.grid.cell import Cell
from fasticl.grid.grid import Grid
from fasticl.process import in_float32
from fasticl.settings.setting import Setting, format_settings
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.random import Random
from fasticl.tasks.training_set import TrainingSet
from fasticl_kernels.philox import Stream


def _prompts(cell: Cell, count: int, step: int) -> Prompts:
    if not cell.train_prompts:
        return cell.task.draw(Random(cell["seed"], Stream.TRAIN, range(step, step + 1), count))
    steps = range(step, step + math.ceil(count / cell["batch"]))
    return TrainingSet(cell.task, cell.layout, cell["seed"], cell.train_prompts).batches(steps, cell["batch"])


@in_float32()
def sample_prompts(grid: Grid, count: int = 2, step: int = 0) -> str:
    """The first `count` prompts that each cell sees at a step."""
    count = Setting("count", "count", 2, low=1, high=10_000).one(count)
    step = Setting("step", "count", 0, low=0, high=10**8).one(step)
    parts, axes = [], grid.axes
    for cell in grid.cells:
        prompts, place = _prompts(cell, count, step), format_settings(cell.effective, axes)
        parts += [
            f"{place} step={step}, prompt {row}:\n{cell.task.format_prompt(prompts, row)}" for row in range(count)
        ]
    return "\n\n".join(parts)
