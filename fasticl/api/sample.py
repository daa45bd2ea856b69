"""Training prompts, as a person reads them."""

from fasticl.grid.grid import Grid
from fasticl.process import in_float32
from fasticl.settings.setting import Setting, describe
from fasticl.tasks.random import Random
from fasticl_kernels.philox import Stream


@in_float32()
def sample_prompts(grid: Grid, count: int = 2, step: int = 0) -> str:
    """The first `count` prompts that each cell sees at a step."""
    count = Setting("count", "count", 2, low=1, high=10_000).one(count)
    step = Setting("step", "count", 0, low=0, high=10**8).one(step)
    parts, axes = [], grid.axes
    for cell in grid.cells:
        prompts = cell.task.draw(Random(cell["seed"], Stream.TRAIN, range(step, step + 1), count))
        place = describe(cell.effective, axes)
        parts += [f"{place} step={step}, prompt {row}:\n{cell.task.spell(prompts, row)}" for row in range(count)]
    return "\n\n".join(parts)
