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
from fasticl.backends.choose import BACKENDS, by_shape, checked, choose, make_stack, stack_key
from fasticl.backends.cpu import cpu_stack
from fasticl.backends.stack import Engine, Stack
from fasticl.grid.cell import Cell
from fasticl.grid.machine import cores
from fasticl.process import in_float32
from fasticl.training.loop import train_stack
from fasticl.training.worker import Orders, Watch
from fasticl.training.writer import Write, at_once, in_background

_TIMINGS = threading.Lock()
_SIGNAL_SECONDS = 0.1  # on Windows, a thread hears Ctrl-C only between waits
_FILES_WAITING = 4  # for each model of a stack: what one halt may hand to the writer


@in_float32()
def train_cells(cells: Sequence[Cell], orders: Orders, watch: Watch, threads: int | None = None) -> None:
    native: deque[tuple[Engine, Cell]] = deque()
    for group in by_shape(cells):
        engine = choose(orders.backend, orders.precision, group[0])
        if engine.backend == "cpu":
            native.extend((engine, cell) for cell in group)
        elif not watch.stop.is_set():
            with torch_threads(threads or cores()):
                _train_group(engine, group, orders, watch)
    if native:
        usable = thread_count(*max(native, key=lambda pair: memory.model_bytes(*pair)), threads)
        count, busy = min(usable, len(native)), set[int]()
        # Each thread has a core to itself, so PyTorch must not spread a task's sampling over them all.
        with torch_threads(1), ThreadPoolExecutor(count, "fasticl", torch.set_num_threads, (1,)) as pool:
            workers = [pool.submit(_work_through, native, usable, busy, orders, watch) for _ in range(count)]
            try:
                cpu_stack.build_samplers()  # beside the model's kernels
                watch.meanwhile()
                while wait(workers, _SIGNAL_SECONDS).not_done:
                    pass
                for worker in workers:
                    worker.result()
            except BaseException:
                watch.stop.set()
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


def _run(stack: Stack, cells: Sequence[Cell], orders: Orders, watch: Watch, write: Write = at_once) -> None:
    train_stack(stack, cells, orders, watch, write)
    with _TIMINGS:
        for part, seconds in stack.seconds.items():
            watch.seconds[part] += seconds
    stack.seconds.clear()


def _work_through(queue: deque[tuple[Engine, Cell]], usable: int, busy: set[int], orders: Orders, watch: Watch) -> None:
    """The cores of workers that have run out of cells are shared among those that are still `busy`."""
    key, stack = None, None
    busy.add(threading.get_ident())
    try:
        while not watch.stop.is_set():
            try:
                engine, cell = queue.popleft()
            except IndexError:
                return
            if stack is None or stack_key(cell) != key:
                key, stack = stack_key(cell), make_stack(engine, cell, 1)
                stack.threads = lambda: usable // len(busy)
            _run(stack, [cell], orders, watch)
    except BaseException:
        watch.stop.set()  # the other threads write their checkpoints and end
        raise
    finally:
        busy.remove(threading.get_ident())


def _train_group(engine: Engine, cells: list[Cell], orders: Orders, watch: Watch) -> None:
    began = time.perf_counter()
    engine = memory.halving(1, lambda _: checked(engine, cells, watch), watch.say)
    watch.seconds["kernels"] += time.perf_counter() - began
    for part in BACKENDS[engine.backend].divide(engine, cells):
        work = partial(_train_in_stacks, engine, part, orders, watch)
        memory.halving(memory.stack_size(engine, part[0], len(part)), work, watch.say)


def _train_in_stacks(engine: Engine, cells: list[Cell], orders: Orders, watch: Watch, size: int) -> None:
    """Takes the cells off the list as they end. A plain loop's state changes in place, so it is written at once."""
    stack = make_stack(engine, cells[0], size)
    stack.voice = watch
    with nullcontext(at_once) if engine.backend == "plain" else in_background(_FILES_WAITING * size) as write:
        while cells and not watch.stop.is_set():
            _run(stack, cells[:size], orders, watch, write)
            del cells[:size]
