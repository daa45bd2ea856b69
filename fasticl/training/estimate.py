"""What a grid will cost, from timing a few real steps. Nothing is written."""

import os
import time
from typing import NamedTuple

import psutil

from fasticl.cell import Cell
from fasticl.grid import Grid
from fasticl.store.cellfile import Record
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.training import engines, local
from fasticl.training.engines import Engine
from fasticl.training.job import initial_state
from fasticl.training.progress import step_cost
from fasticl.training.stack import make_stack
from fasticl.training.train import check_choices, default_folder


class Estimate(NamedTuple):
    cells: int  # still to train
    seconds: float  # of training steps on this machine
    memory_bytes: int


def _seconds_per_model_step(engine: Engine, cell: Cell, size: int) -> float:
    stack = make_stack(engine, cell, size)
    stack.load([cell] * size, [initial_state(cell.model, cell.layout, cell["seed"])] * size)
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
    check_choices(backend, precision)
    folder = Folder(default_folder(grid) if out is None else out)
    if folder.is_run():
        Manifest.read(folder.path).admit(grid, folder.path)
    left = {}
    for cell, (_, record, _) in zip(
        grid._cells, folder.survey(cell.id for cell in grid._cells) if folder.is_run() else ()
    ):
        if isinstance(record, Record):
            left[cell.id] = (cell["steps"] - record.step) * (record.state == "training")
    waiting = [cell for cell in grid._cells if left.get(cell.id, 1)]
    seconds, memory, own = 0.0, 0, psutil.Process().memory_info().rss
    rates: dict[str, float] = {}
    for group in local.by_shape(waiting):
        cell = group[0]
        engine = engines.choose(backend, precision, cell.model)
        engines.check_memory(engine, cell)
        size = engines.stack_size(engine, cell, len(group))
        threads = local.thread_count(engine, cell, len(waiting), workers) if engine.backend == "cpu" else 1
        if cell["model"] not in rates:
            with local.torch_threads(1 if engine.backend == "cpu" else engines.cores()):
                rates[cell["model"]] = _seconds_per_model_step(engine, cell, size) / step_cost(cell)
        seconds += rates[cell["model"]] * step_cost(cell) * sum(left.get(c.id, c["steps"]) for c in group) / threads
        memory = max(memory, size * threads * engines.model_bytes(engine, cell))
    return Estimate(len(waiting), seconds, own + memory)
