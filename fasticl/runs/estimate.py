"""Estimates the time and memory that training needs, by timing a few real steps and a small evaluation."""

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
from fasticl.training.heartbeat import doing
from fasticl.training.progress import step_cost

_TIMED_SHAPES = 5  # shapes that are timed for each architecture. The others are interpolated between them
_TIMED_BATCH, _TIMED_PROMPTS = 256, 64
_USUAL_STACK = 6  # the number of seeds that a claim starts with


class Estimate(NamedTuple):
    """The expected cost of training the unfinished cells of a grid on this machine."""

    cells: int  # that are still to be trained, or to be evaluated again
    seconds: float  # for training and evaluation on this machine
    memory_bytes: int  # at the peak


class _Timing(NamedTuple):
    """The measured speed of the cells of one shape."""

    engine: Engine
    models_per_stack: int
    parallel_stacks: int
    step_seconds: float  # what one training step of one model adds to the run's wall time
    prompt_seconds: float  # what one test prompt of one model adds to it


def _seconds(engine: Engine, cell: Cell, size: int, threads: int, logger: Logger) -> tuple[float, float]:
    """Times a stack of `size` copies of the cell, and returns the seconds per model of a step and of a test prompt."""
    batch = min(cell["batch"], _TIMED_BATCH)
    timed = cell.replace(batch=batch, lr=1e-20)  # so that it cannot diverge, which would skip its steps

    def evaluate(prompts: int) -> None:
        stack.cells = [timed.replace(test_prompts=prompts)] * size
        list(evaluate_stack(stack, dict.fromkeys(range(size), np.ones(1, np.float32)), 0, ""))

    with local.torch_threads(1 if engine.backend == "cpu" else cores()):
        stack = fresh_stack(engine, [timed] * size, logger)
        stack.threads = lambda: threads
        stack.advance(0, 1)
        began, step = time.perf_counter(), 1
        while time.perf_counter() - began < 0.4:
            step += stack.advance(step, 2 * step).shape[1]
        step_seconds = (time.perf_counter() - began) / ((step - 1) * size)
        evaluate(2)  # untimed, since the first evaluation builds what later ones reuse
        prompts = min(cell["test_prompts"], _TIMED_PROMPTS if step_seconds > 0.02 else 8 * _TIMED_PROMPTS)
        began = time.perf_counter()
        evaluate(prompts)
    return step_seconds * cell["batch"] / batch, (time.perf_counter() - began) / (prompts * size)


def _measure_timing(cell: Cell, same_shape: int, waiting: int, options: TrainOptions, logger: Logger) -> _Timing:
    """Times cells of this shape, with the same memory checks, backend verification and retries as in training.

    `waiting` is the number of cells to be trained, and `same_shape` is how many of them have this cell's shape.
    """
    engine = choose(options.backend, options.precision, cell)
    check_memory(engine, cell)
    engine = halve_on_out_of_memory(1, lambda _: verify_engine(engine, [cell], logger), logger.log)
    threads = local.thread_count(engine, cell, options.workers) if engine.backend == "cpu" else 1
    parallel_stacks = 1 if cell.user_optimiser else min(threads, waiting)  # such an optimiser's steps take turns

    def measure(size: int) -> _Timing:
        step_seconds, prompt_seconds = _seconds(engine, cell, size, threads // parallel_stacks, logger)
        return _Timing(engine, size, parallel_stacks, step_seconds / parallel_stacks, prompt_seconds / parallel_stacks)

    return halve_on_out_of_memory(stack_size(engine, cell, same_shape), measure, lambda _: None)


class CellCosts:
    """Estimates what one more cell adds to the time of a run that keeps this machine busy. Each shape is timed once."""

    def __init__(self, options: TrainOptions, logger: Logger) -> None:
        self._options, self._logger, self._timings = options, logger, dict[Hashable, _Timing]()

    @in_float32()
    def seconds(self, cell: Cell) -> float:
        """Returns the time that the cell's training and evaluations add to the run."""
        key = cell.pairing.task.name, stack_key(cell)
        if key not in self._timings:
            with doing(f"Compiling and timing model shape {len(self._timings) + 1}"):
                self._timings[key] = _measure_timing(cell, _USUAL_STACK, sys.maxsize, self._options, self._logger)
        timing, evaluations = self._timings[key], len(cell.evaluation_steps())
        return timing.step_seconds * cell["steps"] + timing.prompt_seconds * cell["test_prompts"] * evaluations


@in_float32()
@doing("Compiling and timing the models for an estimate")
def estimate_grids(grids: Sequence[Grid], options: TrainOptions, logger: Logger | None = None) -> Estimate:
    """Estimates the cost of the grids' cells that are not finished in the run folder. Nothing is written there."""
    results, cells = plan_training(grids, options, [])
    stored = results.folder.survey(cells, results.manifest.tests_version)
    steps_left = {
        cells[files.id]: cells[files.id]["steps"] - files.step for files in stored if files.state not in FINISHED
    }
    waiting = list(steps_left)
    by_model = defaultdict(list)
    for group in sorted(by_shape(waiting), key=lambda group: step_cost(group[0])):
        by_model[group[0]["model"]].append(group)

    seconds, memory, process_bytes = 0.0, 0, psutil.Process().memory_info().rss
    for groups in by_model.values():
        costs, timings = [], []
        for group in (groups[i] for i in sorted({round(x) for x in np.linspace(0, len(groups) - 1, _TIMED_SHAPES)})):
            cell, timing = group[0], _measure_timing(group[0], len(group), len(waiting), options, logger or Logger())
            costs.append(step_cost(cell))
            timings.append((timing.step_seconds, timing.prompt_seconds))
            cell_bytes = model_bytes(timing.engine, cell) + evaluation_bytes(cell)
            memory = max(memory, timing.parallel_stacks * timing.models_per_stack * cell_bytes)
        for cell in (cell for group in groups for cell in group):
            step_seconds, prompt_seconds = (np.interp(step_cost(cell), costs, column) for column in zip(*timings))
            evaluations = len(cell.evaluation_steps())
            seconds += step_seconds * steps_left[cell] + prompt_seconds * cell["test_prompts"] * evaluations
    return Estimate(len(waiting), float(seconds), process_bytes + memory)
