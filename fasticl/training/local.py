"""Trains cells on this machine.

The `cpu` backend trains one model on each core. Every other backend trains one stack of models at a time.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from fasticl.backends import memory
from fasticl.backends.choose import BACKENDS, by_shape, choose, make_stack, stack_key, verify_engine
from fasticl.backends.cpu import cpu_stack
from fasticl.backends.stack import Engine, Stack
from fasticl.grid.cell import Cell
from fasticl.grid.machine import cores
from fasticl.process import in_float32
from fasticl.training.loop import train_stack
from fasticl.training.worker import Callback, WorkerConfig
from fasticl.training.writer import Write, at_once, in_background

_TIMINGS_LOCK = threading.Lock()
_SIGNAL_SECONDS = 0.1  # on Windows, Ctrl-C is handled only between waits, so each wait is short
_QUEUED_WRITES_PER_MODEL = 4  # writes that may be queued for each model, which is as many as one step can produce


@in_float32()
def train_cells(cells: Sequence[Cell], config: WorkerConfig, callback: Callback, threads: int | None = None) -> None:
    """Trains the cells until they are finished or `callback.stop` is set, using up to `threads` cores."""
    cpu_cells: deque[tuple[Engine, Cell]] = deque()
    for group in by_shape(cells):
        engine = choose(config.backend, config.precision, group[0])
        if engine.backend == "cpu":
            cpu_cells.extend((engine, cell) for cell in group)
        elif not callback.stop.is_set():
            with torch_threads(threads or cores()):
                _train_group(engine, group, config, callback)
    if cpu_cells:
        usable = thread_count(*max(cpu_cells, key=lambda pair: memory.model_bytes(*pair)), threads)
        count, busy = min(usable, len(cpu_cells)), set[int]()
        # Each thread has a core to itself, so PyTorch must not spread a task's sampling over them all.
        with torch_threads(1), ThreadPoolExecutor(count, "fasticl", torch.set_num_threads, (1,)) as pool:
            workers = [pool.submit(_cpu_worker, cpu_cells, usable, busy, config, callback) for _ in range(count)]
            try:
                cpu_stack.build_samplers()  # compiled while the workers compile the model's kernels
                callback.meanwhile()
                while wait(workers, _SIGNAL_SECONDS).not_done:
                    callback.idle()
                for worker in workers:
                    worker.result()
            except BaseException:
                callback.stop.set()
                raise


def thread_count(engine: Engine, largest: Cell, threads: int | None = None) -> int:
    """Returns the number of models to train at once on the CPU, as the cores and the free memory allow."""
    fit = memory.free_bytes(engine) // memory.model_bytes(engine, largest)
    return max(1, min(threads or cores(), fit))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Sets PyTorch's number of threads within a block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _run(stack: Stack, cells: Sequence[Cell], config: WorkerConfig, callback: Callback, write: Write = at_once) -> None:
    """Trains the cells in the stack, and moves the stack's timings to the callback."""
    train_stack(stack, cells, config, callback, write)
    with _TIMINGS_LOCK:
        for part, seconds in stack.seconds.items():
            callback.seconds[part] += seconds
    stack.seconds.clear()


def _cpu_worker(
    queue: deque[tuple[Engine, Cell]], usable: int, busy: set[int], config: WorkerConfig, callback: Callback
) -> None:
    """Trains cells from the queue one at a time, until it is empty. Each CPU worker thread runs this.

    `busy` holds the threads that are still working. They share the `usable` cores, so the last cells get the cores of
    workers that have finished.
    """
    key, stack = None, None
    busy.add(threading.get_ident())
    try:
        while not callback.stop.is_set():
            try:
                engine, cell = queue.popleft()
            except IndexError:
                return
            if stack is None or stack_key(cell) != key:
                key, stack = stack_key(cell), make_stack(engine, cell, 1)
                stack.threads = lambda: usable // len(busy)
            _run(stack, [cell], config, callback)
    except BaseException:
        callback.stop.set()  # the other threads write their checkpoints and end
        raise
    finally:
        busy.remove(threading.get_ident())


def _train_group(engine: Engine, cells: list[Cell], config: WorkerConfig, callback: Callback) -> None:
    """Trains cells of one shape. It verifies the engine first, and halves the stack whenever memory runs out."""
    began = time.perf_counter()
    engine = memory.halve_on_out_of_memory(1, lambda _: verify_engine(engine, cells, callback), callback.log)
    callback.seconds["kernels"] += time.perf_counter() - began
    for part in BACKENDS[engine.backend].divide(engine, cells):
        work = partial(_train_in_stacks, engine, part, config, callback)
        memory.halve_on_out_of_memory(memory.stack_size(engine, part[0], len(part)), work, callback.log)


def _train_in_stacks(engine: Engine, cells: list[Cell], config: WorkerConfig, callback: Callback, size: int) -> None:
    """Trains the cells in stacks of `size`.

    Finished cells are removed from `cells`, so that a retry with a smaller size skips them. A plain loop changes its
    state in place, so its files cannot be written in the background.
    """
    stack = make_stack(engine, cells[0], size)
    stack.logger = callback
    with nullcontext(at_once) if engine.backend == "plain" else in_background(_QUEUED_WRITES_PER_MODEL * size) as write:
        while cells and not callback.stop.is_set():
            callback.idle()
            _run(stack, cells[:size], config, callback, write)
            del cells[:size]
