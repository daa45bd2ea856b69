"""Reports a run's progress: as a bar on a terminal, as lines in a pipe, and in progress.json for `fasticl status`."""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from fasticl.errors import RunFolderError
from fasticl.grid.cell import Cell
from fasticl.settings.setting import format_duration
from fasticl.store.cellfile import Record
from fasticl.store.files import atomic_write
from fasticl.store.folder import Folder
from fasticl.training.worker import Callback

_LINE_SECONDS, _FILE_SECONDS = 10.0, 2.0  # the intervals between printed lines, and between writes of progress.json


def step_cost(cell: Cell) -> int:
    """Returns a number that is roughly proportional to the arithmetic of one training step."""
    return cell["batch"] * cell.layout.tokens * max(cell.model.size, 1)


def log(message: str, quiet: bool) -> None:
    if not quiet:
        with suppress(OSError):  # a closed pipe or terminal must not end a run
            tqdm.write(message, file=sys.stderr)
            sys.stderr.flush()


class Progress(Callback):
    """The callback of the main process, which shows the progress of all cells and estimates the time left.

    Local workers call `reached`. Workers in other processes are followed through their checkpoints, with `poll`.
    """

    def __init__(self, folder: Folder, quiet: bool, meanwhile: Callable[[], None]) -> None:
        super().__init__()
        self._folder, self._quiet, self._lock = folder, quiet, threading.RLock()
        self._meanwhile = meanwhile
        self._bar: tqdm | None = None
        self._steps: dict[str, int] = {}  # the current step of each unfinished cell
        self._begun: set[str] = set()
        self._fallbacks: set[str] = set()  # the reasons for other processes' fallbacks that have been logged
        self._first: tuple[float, int] | None = None  # the time of the first report, and the work done by then

    def log(self, message: str) -> None:
        log(message, self._quiet)

    @property
    def _has_bars(self) -> bool:
        is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        return not self._quiet and (sys.stderr.isatty() or is_notebook)

    def track(self, items: Iterable[Any], total: int, what: str) -> Iterator[Any]:
        """Yields the items and shows their progress.

        It shows nothing in the first second, so a warm cache is silent.
        """
        if self._has_bars:
            yield from tqdm(items, what, total, leave=False, delay=1, bar_format="{desc}: |{bar}| {n}/{total}")
            return
        next_line = time.monotonic() + 1
        for done, item in enumerate(items, 1):
            if time.monotonic() >= next_line:
                self.log(f"{what}: {done}/{total}")
                next_line = time.monotonic() + _LINE_SECONDS
            yield item

    def meanwhile(self) -> None:
        self._meanwhile()

    def begin(self, cells: Sequence[Cell], steps: dict[str, int], finished: int) -> None:
        """Starts reporting. `steps` has the current step of each of `cells`, and `finished` counts the other cells."""
        self._steps, self._finished, self._cells = dict(steps), finished, finished + len(cells)
        # A cell that was stopped in its last evaluation has no steps left.
        self._total = max(sum((cell["steps"] - steps[cell.id]) * step_cost(cell) for cell in cells), 1)
        self._done, self._first = 0, None
        self._printed_at = self._written_at = self._polled_at = time.monotonic()
        if self._has_bars:
            self._bar = tqdm(total=1.0, bar_format="{percentage:3.0f}% |{bar}| {desc}", dynamic_ncols=True, leave=False)
        self._write(None)

    def reached(self, cell: Cell, step: int, finished: bool) -> None:
        with self._lock:
            if cell.id not in self._steps:
                return
            step = cell["steps"] if finished else step
            self._done += (step - self._steps[cell.id]) * step_cost(cell)
            self._steps[cell.id] = step
            self._begun.add(cell.id)
            if finished:
                self._finished += 1
                del self._steps[cell.id]
                self._begun.remove(cell.id)
            self._show(time.monotonic())

    def poll(self, folder: Folder, cells: Sequence[Cell], force: bool = False) -> None:
        """Updates the progress of other processes from their checkpoints.

        Unless forced, it does so every few seconds.
        """
        if force or time.monotonic() - self._polled_at >= _LINE_SECONDS / 2:
            unfinished = {cell.id: cell for cell in cells if cell.id in self._steps}
            for files in folder.survey(unfinished):
                if files.record:
                    self._log_fallback(files.record)
                    self.reached(unfinished[files.id], files.step, not files.needs_training)
            self._polled_at = self._polled_at if force else time.monotonic()

    def _log_fallback(self, record: Record) -> None:
        if record.fallback and record.fallback not in self._fallbacks:
            self._fallbacks.add(record.fallback)
            self.log(f"A worker takes a slower path ({record.backend}): {record.fallback}.")

    def unfinished(self, cells: Sequence[Cell]) -> list[Cell]:
        return [cell for cell in cells if cell.id in self._steps]

    def _show(self, now: float) -> None:
        """Updates the bar or prints a line, and writes progress.json, each if it is due."""
        self._first = self._first or (now, self._done)  # the clock starts after compiling
        since, before = self._first
        left = (self._total - self._done) * (now - since) / (self._done - before) if self._done > before else None
        text = f"{self._finished}/{self._cells} cells" + (f", {format_duration(left)} left" if left is not None else "")
        if self._bar is not None:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(min(self._done / self._total, 1) - self._bar.n)
        elif now - self._printed_at >= _LINE_SECONDS:
            self._printed_at = now
            self.log(f"{self._done / self._total:4.0%}  {text}")
        if now - self._written_at >= _FILE_SECONDS:
            self._written_at = now
            self._write(left)

    def _write(self, left: float | None, error: str | None = None) -> None:
        state = {
            "time": time.time(),
            "seconds_left": left,
            "steps": {i: self._steps[i] for i in self._begun},
            "error": error,
        }
        with suppress(RunFolderError):  # a full disk is reported by the checkpoint that it stops
            atomic_write(self._folder.path / "progress.json", json.dumps(state))

    def end(self, error: str | None = None) -> None:
        """Stops reporting, and leaves any error in progress.json for `fasticl status`."""
        if self._bar is not None:
            self._bar.close()
        self._bar = None
        self._begun.clear()
        self._write(None, error)
