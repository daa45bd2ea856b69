"""Runs an evaluation's jobs on stacks of one model: on every core for the `cpu` backend, or else in turn."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue

import torch

from fasticl.backends.choose import make_stack
from fasticl.backends.stack import Stack
from fasticl.grid.cell import Cell
from fasticl.training.local import thread_count, torch_threads

Job = Callable[[Stack], None]
_SIGNAL_SECONDS = 0.1  # on Windows, Ctrl-C is handled only between waits, so each wait is short


def run_in_turn(jobs: Sequence[Job], stack: Stack) -> Generator[None, None, None]:
    """Runs the jobs on this thread, and yields after each one."""
    for job in jobs:
        yield job(stack)


class _Shares:
    """Gives each thread a run of consecutive jobs, because neighbours share cached prompts and baselines."""

    def __init__(self, jobs: Sequence[Job], count: int) -> None:
        self._shares = [deque(jobs[len(jobs) * i // count : len(jobs) * (i + 1) // count]) for i in range(count)]
        self._lock = threading.Lock()

    def take(self, thread: int) -> Job | None:
        """Returns the thread's next job, or else the last job of the longest share, or None if none is left."""
        with self._lock:
            if own := self._shares[thread]:
                return own.popleft()
            return longest.pop() if (longest := max(self._shares, key=len)) else None


def run_on_every_core(jobs: Sequence[Job], stack: Stack, cell: Cell) -> Generator[None, None, None]:
    """Runs the jobs on threads that each have a stack like `stack`, and yields as each job ends.

    Closing the generator stops the threads. PyTorch uses one thread in each, so no result depends on their number.
    """
    count = min(thread_count(stack.engine, cell), len(jobs))
    shares, stop = _Shares(jobs, count), threading.Event()
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def raise_if_stopped() -> None:
        if stop.is_set():
            raise CancelledError

    def work(thread: int) -> None:
        try:
            own = make_stack(stack.engine, cell, 1) if thread else stack
            own.between_pieces = raise_if_stopped
            while not stop.is_set() and (job := shares.take(thread)):
                job(own)
                outcomes.put(None)
        except BaseException as error:
            outcomes.put(error)

    with torch_threads(1), ThreadPoolExecutor(count, "fasticl", torch.set_num_threads, (1,)) as pool:
        try:
            for thread in range(count):
                pool.submit(work, thread)
            left = len(jobs)
            while left:
                with suppress(Empty):
                    if error := outcomes.get(timeout=_SIGNAL_SECONDS):
                        raise error
                    left -= 1
                    yield
        finally:
            stop.set()
