"""Trains cells on this machine: on `cpu` a model for each core, and otherwise one stack at a time."""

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

_TIMINGS = threading.Lock()
_SIGNAL_SECONDS = 0.1  # on Windows, a thread hears Ctrl-C only between waits
_FILES_WAITING = 4  # for each model of a stack: what one halt may hand to the writer


@in_float32()
def train_cells(cells: Sequence[Cell], config: WorkerConfig, callback: Callback, threads: int | None = None) -> None:
    native: deque[tuple[Engine, Cell]] = deque()
    for group in by_shape(cells):
        engine = choose(config.backend, config.precision, group[0])
        if engine.backend == "cpu":
            native.extend((engine, cell) for cell in group)
        elif not callback.stop.is_set():
            with torch_threads(threads or cores()):
                _train_group(engine, group, config, callback)
    if native:
        usable = thread_count(*max(native, key=lambda pair: memory.model_bytes(*pair)), threads)
        count, busy = min(usable, len(native)), set[int]()
        # Each thread has a core to itself, so PyTorch must not spread a task's sampling over them all.
        with torch_threads(1), ThreadPoolExecutor(count, "fasticl", torch.set_num_threads, (1,)) as pool:
            workers = [pool.submit(_work_through, native, usable, busy, config, callback) for _ in range(count)]
            try:
                cpu_stack.build_samplers()  # beside the model's kernels
                callback.meanwhile()
                while wait(workers, _SIGNAL_SECONDS).not_done:
                    pass
                for worker in workers:
                    worker.result()
            except BaseException:
                callback.stop.set()
                raise


def thread_count(engine: Engine, largest: Cell, threads: int | None = None) -> int:
    fit = memory.free_bytes(engine) // memory.model_bytes(engine, largest)
    return max(1, min(threads or cores(), fit))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _run(stack: Stack, cells: Sequence[Cell], config: WorkerConfig, callback: Callback, write: Write = at_once) -> None:
    train_stack(stack, cells, config, callback, write)
    with _TIMINGS:
        for part, seconds in stack.seconds.items():
            callback.seconds[part] += seconds
    stack.seconds.clear()


def _work_through(
    queue: deque[tuple[Engine, Cell]], usable: int, busy: set[int], config: WorkerConfig, callback: Callback
) -> None:
    """The cores of workers that have run out of cells are shared among those that are still `busy`."""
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
    began = time.perf_counter()
    engine = memory.halve_on_out_of_memory(1, lambda _: verify_engine(engine, cells, callback), callback.log)
    callback.seconds["kernels"] += time.perf_counter() - began
    for part in BACKENDS[engine.backend].divide(engine, cells):
        work = partial(_train_in_stacks, engine, part, config, callback)
        memory.halve_on_out_of_memory(memory.stack_size(engine, part[0], len(part)), work, callback.log)


def _train_in_stacks(engine: Engine, cells: list[Cell], config: WorkerConfig, callback: Callback, size: int) -> None:
    """Takes the cells off the list as they end. A plain loop's state changes in place, so it is written at once."""
    stack = make_stack(engine, cells[0], size)
    stack.logger = callback
    with nullcontext(at_once) if engine.backend == "plain" else in_background(_FILES_WAITING * size) as write:
        while cells and not callback.stop.is_set():
            _run(stack, cells[:size], config, callback, write)
            del cells[:size]
