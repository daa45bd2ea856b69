"""Writes a stack's files while training goes on."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

Write = Callable[[Callable[[], None]], None]  # does the job that it is given, after all that it was given before


def at_once(job: Callable[[], None]) -> None:
    job()


@contextmanager
def in_background(most_waiting: int) -> Iterator[Write]:
    """All is written when the block ends, unless Ctrl-C ends it. A job's error is raised by a later call.

    No job runs after one that has failed, so a cell's file is never ahead of its snapshots.
    """
    waiting: deque[Future[None]] = deque()

    def after(earlier: Future[None] | None, job: Callable[[], None]) -> None:
        if earlier is not None:
            earlier.result()
        job()

    def write(job: Callable[[], None]) -> None:
        waiting.append(pool.submit(after, waiting[-1] if waiting else None, job))
        while waiting and (waiting[0].done() or len(waiting) > most_waiting):
            waiting.popleft().result()

    with ThreadPoolExecutor(1, "fasticl-writer") as pool:
        try:
            yield write
        except KeyboardInterrupt:
            pool.shutdown(cancel_futures=True)
            waiting.clear()
            raise
        finally:
            for job in waiting:
                job.result()
