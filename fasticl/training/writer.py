"""Runs a stack's file writes, either at once or in a background thread while training continues."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

Write = Callable[[Callable[[], None]], None]  # runs the job that it is given, after all earlier jobs


def at_once(job: Callable[[], None]) -> None:
    """The `Write` that runs each job immediately, on the caller's thread."""
    job()


@contextmanager
def in_background(max_queued: int) -> Iterator[Write]:
    """Yields a `Write` that runs jobs in order on another thread, and blocks while over `max_queued` are waiting.

    All jobs have run when the block ends, unless Ctrl-C ends it. A job's error is raised by a later call, or at the end
    of the block. No job runs after one that has failed, so a cell's file is never ahead of its snapshots.
    """
    waiting: deque[Future[None]] = deque()

    def after(earlier: Future[None] | None, job: Callable[[], None]) -> None:
        if earlier is not None:
            earlier.result()
        job()

    def write(job: Callable[[], None]) -> None:
        waiting.append(pool.submit(after, waiting[-1] if waiting else None, job))
        while waiting and (waiting[0].done() or len(waiting) > max_queued):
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
