"""What a grid will cost, from timing a few real steps and a small test. Nothing is written."""

import sys
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import psutil

from fasticl.backends.choose import by_shape, choose, fresh_stack, stack_key, verify_engine
from fasticl.backends.memory import check_memory, evaluation_bytes, halve_on_out_of_memory, model_bytes, stack_size
from fasticl.backends.stack import Engine, Logger
from fasticl.grid.cell import Cell
from fasticl.grid.grid import Grid
from fasticl.grid.machine import cores
from fasticl.process import in_float32
from fasticl.runs.options import TrainOptions
from fasticl.runs.plan import plan_training
from fasticl.store.state import FINISHED
from fasticl.training import local
from fasticl.training.evaluation import evaluate_stack
from fasticl.training.progress import step_cost

_TIMED_SHAPES = 5  # of each model; the others lie between these
_TIMED_BATCH, _TIMED_PROMPTS = 256, 64
_USUAL_STACK = 6  # one claim's seeds


class Estimate(NamedTuple):
    cells: int  # still to train, or to evaluate again
    seconds: float  # of training and testing on this machine
    memory_bytes: int


class _Timing(NamedTuple):
    engine: Engine
    size: int  # of a stack
    at_once: int  # stacks
    stepping: float  # what one model's step adds to the run
    testing: float  # likewise, a test prompt


def _seconds(engine: Engine, cell: Cell, size: int, threads: int, logger: Logger) -> tuple[float, float]:
    """For one model: of a step, and of a test prompt."""
    batch = min(cell["batch"], _TIMED_BATCH)
    timed = cell.replace(batch=batch, lr=1e-20)  # a diverged model takes no steps

    def test(prompts: int) -> None:
        stack.cells = [timed.replace(test_prompts=prompts)] * size
        list(evaluate_stack(stack, dict.fromkeys(range(size), np.ones(1, np.float32)), 0, ""))

    with local.torch_threads(1 if engine.backend == "cpu" else cores()):
        stack = fresh_stack(engine, [timed] * size, logger)
        stack.threads = lambda: threads
        stack.advance(0, 1)
        began, step = time.perf_counter(), 1
        while time.perf_counter() - began < 0.4:
            step += stack.advance(step, 2 * step).shape[1]
        stepping = (time.perf_counter() - began) / ((step - 1) * size)
        test(2)  # the first builds what the others share
        prompts = min(cell["test_prompts"], _TIMED_PROMPTS if stepping > 0.02 else 8 * _TIMED_PROMPTS)
        began = time.perf_counter()
        test(prompts)
    return stepping * cell["batch"] / batch, (time.perf_counter() - began) / (prompts * size)


def _timing(cell: Cell, alike: int, waiting: int, options: TrainOptions, logger: Logger) -> _Timing:
    """Behind the same safety nets as training. Of the `waiting` cells, so many are `alike` in shape."""
    engine = choose(options.backend, options.precision, cell)
    check_memory(engine, cell)
    engine = halve_on_out_of_memory(1, lambda _: verify_engine(engine, [cell], logger), logger.log)
    threads = local.thread_count(engine, cell, options.workers) if engine.backend == "cpu" else 1
    at_once = min(threads, waiting)

    def measure(size: int) -> _Timing:
        stepping, testing = _seconds(engine, cell, size, threads // at_once, logger)
        return _Timing(engine, size, at_once, stepping / at_once, testing / at_once)

    return halve_on_out_of_memory(stack_size(engine, cell, alike), measure, lambda _: None)


class CellCosts:
    """What one more cell adds to the time of a run that keeps this machine busy. Each shape is timed once."""

    def __init__(self, options: TrainOptions) -> None:
        self._options, self._timings = options, dict[Hashable, _Timing]()

    @in_float32()
    def seconds(self, cell: Cell) -> float:
        key = cell.pairing.task.name, stack_key(cell)
        if key not in self._timings:
            self._timings[key] = _timing(cell, _USUAL_STACK, sys.maxsize, self._options, Logger())
        timing = self._timings[key]
        return timing.stepping * cell["steps"] + timing.testing * cell["test_prompts"] * len(cell.evaluation_steps())


@in_float32()
def estimate_grids(grids: Sequence[Grid], options: TrainOptions, logger: Logger | None = None) -> Estimate:
    results, cells = plan_training(grids, options, [])
    stored = results.folder.survey(cells, results.manifest.tests_version)
    left = {cells[own.id]: cells[own.id]["steps"] - own.step for own in stored if own.state not in FINISHED}
    waiting = list(left)
    by_model = defaultdict(list)
    for group in sorted(by_shape(waiting), key=lambda group: step_cost(group[0])):
        by_model[group[0]["model"]].append(group)

    seconds, memory, own = 0.0, 0, psutil.Process().memory_info().rss
    for groups in by_model.values():
        costs, timings = [], []
        for group in (groups[i] for i in sorted({round(x) for x in np.linspace(0, len(groups) - 1, _TIMED_SHAPES)})):
            cell, timing = group[0], _timing(group[0], len(group), len(waiting), options, logger or Logger())
            costs.append(step_cost(cell))
            timings.append((timing.stepping, timing.testing))
            memory = max(
                memory, timing.at_once * timing.size * (model_bytes(timing.engine, cell) + evaluation_bytes(cell))
            )
        for cell in (cell for group in groups for cell in group):
            stepping, testing = (np.interp(step_cost(cell), costs, column) for column in zip(*timings))
            seconds += stepping * left[cell] + testing * cell["test_prompts"] * len(cell.evaluation_steps())
    return Estimate(len(waiting), float(seconds), own + memory)
