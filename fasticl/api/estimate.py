"""What a grid will cost, from timing a few real steps. Nothing is written."""

import os
import time
from typing import NamedTuple

import psutil
from joblib import cpu_count

from fasticl.api.options import Options
from fasticl.api.train import folder_for
from fasticl.backends.choose import by_shape, choose, fresh_stack
from fasticl.backends.memory import check_memory, model_bytes, stack_size
from fasticl.backends.stack import Engine
from fasticl.grid.cell import Cell
from fasticl.grid.grid import Grid
from fasticl.store.cellfile import Record
from fasticl.store.manifest import Manifest
from fasticl.training import local
from fasticl.training.progress import step_cost


class Estimate(NamedTuple):
    cells: int  # still to train
    seconds: float  # of training steps on this machine
    memory_bytes: int


def _seconds_per_model_step(engine: Engine, cell: Cell, size: int) -> float:
    stack = fresh_stack(engine, [cell] * size)
    stack.advance(0, 1)
    began, step = time.perf_counter(), 1
    while time.perf_counter() - began < 0.5:
        step += stack.advance(step, 2 * step).shape[1]
    return (time.perf_counter() - began) / ((step - 1) * size)


def estimate(
    grid: Grid, out: str | os.PathLike[str] | None = None, *,
    backend: str = "auto", precision: str | None = None, workers: int | None = None,
) -> Estimate:  # fmt: skip
    """The time and memory that `train` would need here. One shape of each model is timed, and the others scaled."""
    options, folder = Options(out, backend, precision, workers=workers), folder_for(grid, out)
    if folder.is_run():
        Manifest.read(folder.path).admit(grid, folder.path)
    left = {}
    for cell, (_, record, _) in zip(grid.cells, folder.survey(cell.id for cell in grid.cells)):
        if isinstance(record, Record):
            left[cell.id] = cell["steps"] - record.step if record.state == "training" else 0
    waiting = [cell for cell in grid.cells if left.get(cell.id, 1)]
    seconds, memory, own = 0.0, 0, psutil.Process().memory_info().rss
    rates: dict[str, float] = {}
    for group in by_shape(waiting):
        cell = group[0]
        engine = choose(options.backend, options.precision, cell)
        check_memory(engine, cell)
        size = stack_size(engine, cell, len(group))
        threads = local.thread_count(engine, cell, len(waiting), options.workers) if engine.backend == "cpu" else 1
        if cell["model"] not in rates:
            with local.torch_threads(1 if engine.backend == "cpu" else cpu_count()):
                rates[cell["model"]] = _seconds_per_model_step(engine, cell, size) / step_cost(cell)
        seconds += rates[cell["model"]] * step_cost(cell) * sum(left.get(c.id, c["steps"]) for c in group) / threads
        memory = max(memory, size * threads * model_bytes(engine, cell))
    return Estimate(len(waiting), seconds, own + memory)
