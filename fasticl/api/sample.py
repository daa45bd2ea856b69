"""Defines `sample_prompts`, which formats a grid's training prompts as text."""

import math

from fasticl.grid.cell import Cell
from fasticl.grid.grid import Grid
from fasticl.process import in_float32
from fasticl.settings.setting import Setting, format_settings
from fasticl.tasks.hooks import task_context
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.random import Random
from fasticl.tasks.training_set import TrainingSet
from fasticl_kernels.philox import Stream


def _training_prompts(cell: Cell, count: int, step: int) -> Prompts:
    """Returns at least `count` of the cell's training prompts, starting with the first of that step."""
    if not cell.train_prompts:
        return cell.task.draw(Random(cell["seed"], Stream.TRAIN, range(step, step + 1), count))
    steps = range(step, step + math.ceil(count / cell["batch"]))
    return TrainingSet(cell.task, cell.layout, cell["seed"], cell.train_prompts).batches(steps, cell["batch"])


@in_float32()
def sample_prompts(grid: Grid, count: int = 2, step: int = 0) -> str:
    """Formats some of each cell's training prompts as text, so that you can check a task before you train on it.

    This is the Python form of `fasticl sample`.

    Args:
        grid: The cells whose prompts to show.
        count: The number of prompts for each cell, from 1 to 10,000.
        step: The training step whose first prompts to show.

    Returns:
        The prompts, each under a heading that names its cell.

    Raises:
        SettingsError: If `count` or `step` is out of range.
        UserCodeError: If a user-defined task fails.

    Example:
        >>> print(fasticl.sample_prompts(fasticl.Grid("mqar", preset="laptop"), count=1))
        seed=0 step=0, prompt 0:
        ...
    """
    count = Setting("count", "count", 2, low=1, high=10_000).one(count)
    step = Setting("step", "count", 0, low=0, high=10**8).one(step)
    parts, axes = [], grid.axes
    for cell in grid.cells:
        prompts, label = _training_prompts(cell, count, step), format_settings(cell.effective, axes)
        with task_context(cell.task):
            texts = [cell.task.format_prompt(prompts, row) for row in range(count)]
        parts += [f"{label} step={step}, prompt {row}:\n{text}" for row, text in enumerate(texts)]
    return "\n\n".join(parts)
