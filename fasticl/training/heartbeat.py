"""Writes progress messages to stderr, and says what a command is still doing whenever it has been silent for long.

Work is labelled with `doing`. Within `heartbeat`, a thread reports the innermost label after each silence, so a single
long call, such as a compilation, needs no messages of its own. This module does not import PyTorch.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from fasticl.settings.setting import format_duration

SILENCE_SECONDS = 9.0  # the longest time for which nothing is shown


@dataclass(eq=False)
class _Activity:
    what: str
    show: Callable[[str], None]
    began: float


_activities: list[_Activity] = []  # the innermost is last
_shown_at = 0.0  # the value of `time.monotonic()` when the user last saw something
_BEATING = threading.Lock()  # held while the thread runs, so that nested blocks share one thread


def mark_shown() -> None:
    """Records that the user has just seen progress, which postpones the next report."""
    global _shown_at
    _shown_at = time.monotonic()


def log(message: str, quiet: bool = False) -> None:
    """Prints a line on stderr, above any progress bar."""
    if not quiet:
        from tqdm import tqdm

        mark_shown()
        with suppress(OSError):  # a closed pipe or terminal must not end a run
            tqdm.write(message, file=sys.stderr)
            sys.stderr.flush()


@contextmanager
def doing(what: str, show: Callable[[str], None] = log) -> Iterator[None]:
    """Labels the work of a block with a phrase such as "Drawing the figures". It can also be used as a decorator.

    It prints nothing itself. If a `heartbeat` reports this block, it passes its line to `show`.
    """
    activity = _Activity(what, show, time.monotonic())
    _activities.append(activity)
    try:
        yield
    finally:
        _activities.remove(activity)


def _report_silences(ended: threading.Event) -> None:
    while not ended.wait(max(_shown_at + SILENCE_SECONDS - time.monotonic(), 0)):
        if (now := time.monotonic()) >= _shown_at + SILENCE_SECONDS:
            mark_shown()
            for activity in _activities[-1:]:
                activity.show(f"{activity.what}, {format_duration(now - activity.began)} so far.")


@contextmanager
def heartbeat(what: str, quiet: bool = False) -> Iterator[None]:
    """Labels a block as `doing` does and, unless `quiet`, reports the innermost label after each silence."""
    with doing(what):
        if quiet or not _BEATING.acquire(blocking=False):
            yield
            return
        ended = threading.Event()
        thread = threading.Thread(target=_report_silences, args=(ended,), name="fasticl-heartbeat", daemon=True)
        try:
            mark_shown()
            thread.start()
            yield
        finally:
            ended.set()
            _BEATING.release()
            if thread.is_alive():
                thread.join()
