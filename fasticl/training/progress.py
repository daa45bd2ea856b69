"""Reports a run's progress: as a bar on a terminal, as lines in a pipe, and in progress.json for `fasticl status`."""

import json
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from tqdm import tqdm

from fasticl.backends.stack import Logger
from fasticl.errors import RunFolderError
from fasticl.grid.cell import Cell
from fasticl.settings.setting import format_duration
from fasticl.store.cellfile import Record, recent_loss
from fasticl.store.files import atomic_write
from fasticl.store.folder import Folder
from fasticl.store.state import CellFiles
from fasticl.training.evaluation_feed import EvaluationFeed
from fasticl.training.heartbeat import doing, log, mark_shown
from fasticl.training.worker import Callback, Report

_LINE_SECONDS = 8.0  # the interval between printed lines. It is shorter than the silence that the heartbeat reports
_FILE_SECONDS = 2.0  # the interval between writes of progress.json


def step_cost(cell: Cell) -> int:
    """Returns a number that is roughly proportional to the arithmetic of one training step."""
    return cell["batch"] * cell.layout.tokens * max(cell.model.size, 1)


class ConsoleLogger(Logger):
    """Shows a backend's messages and progress on stderr, unless `quiet`."""

    def __init__(self, quiet: bool) -> None:
        super().__init__()
        self._quiet = quiet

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
            items = tqdm(items, what, total, leave=False, delay=1, bar_format="{desc}: |{bar}| {n}/{total}")
        next_line = time.monotonic() + 1
        with doing(what):
            for done, item in enumerate(items, 1):
                if time.monotonic() >= next_line and self._has_bars:
                    mark_shown()
                elif time.monotonic() >= next_line:
                    self.log(f"{what}: {done}/{total}")
                    next_line = time.monotonic() + _LINE_SECONDS
                yield item


class Progress(ConsoleLogger, Callback):
    """The callback of the main process, which shows the progress of all cells and estimates the time left.

    Local workers call `reached`. Workers in other processes are followed through their checkpoints, with `poll`.

    `write_partial` is offered the chance to write the outputs while some cells are finished and others are not. It
    takes the seconds of training so far, and returns whether it took that chance. `feed`, if it is set, gets each new
    evaluation. An error in its callback stops the training, and is kept in `callback_error`.
    """

    def __init__(
        self,
        folder: Folder,
        quiet: bool,
        meanwhile: Callable[[], None],
        write_partial: Callable[[float], bool] = lambda seconds: False,
        is_local: bool = True,
    ) -> None:
        super().__init__(quiet)
        self._folder, self._lock = folder, threading.RLock()
        self._meanwhile, self._write_partial, self._is_local = meanwhile, write_partial, is_local
        self._bar: tqdm | None = None
        self._steps: dict[str, int] = {}  # the current step of each unfinished cell
        self._losses: dict[str, float] = {}  # the recent training loss of each cell that is under way
        self._last_loss = math.nan  # of the cell that was reported last
        self.feed: EvaluationFeed | None = None
        self.callback_error: Exception | None = None
        self._fallbacks: set[str] = set()  # the reasons for other processes' fallbacks that have been logged
        self._first: tuple[float, int] | None = None  # the time of the first report, and the work done by then
        self._earlier_seconds = 0.0  # the training time of earlier rounds of --refine or --decide
        self._has_new_results = True  # since the outputs were written. The folder may start with finished cells

    def meanwhile(self) -> None:
        self._meanwhile()

    def idle(self) -> None:
        """Delivers evaluations and lets the outputs be written, but only on the thread that began training."""
        self.deliver_evaluations()
        is_useful = self._steps and self._has_new_results and not self.stop.is_set()
        if is_useful and threading.current_thread() is self._thread:
            finished = self._finished
            if self._write_partial(self._earlier_seconds + time.monotonic() - self._began_at):
                with self._lock:
                    self._has_new_results = self._finished != finished

    def deliver_evaluations(self) -> None:
        """Calls the user's callback. Its first error stops training, and its second one ends the calls."""
        while self.feed and threading.current_thread() is self._thread:
            try:
                return self.feed.deliver()
            except Exception as error:
                self.feed = None if self.callback_error else self.feed
                self.callback_error = self.callback_error or error
                self.stop.set()

    def reporting_silences(self) -> AbstractContextManager[None]:
        """Returns a block in which the heartbeat says why no step is being reported."""
        return doing("Training", lambda _: self._show_silence())

    def _show_silence(self) -> None:
        cause = "compiling or evaluating" if self._is_local else "waiting for the workers"
        with self._lock:
            silence = format_duration(time.monotonic() - self._reached_at)
            self._display(f"{self._finished}/{self._cells} cells, {cause} for {silence}", is_line_due=True)

    def begin(self, cells: Sequence[Cell], steps: dict[str, int], finished: int) -> None:
        """Starts reporting. `steps` has the current step of each of `cells`, and `finished` counts the other cells."""
        self._steps, self._finished, self._cells = dict(steps), finished, finished + len(cells)
        # A cell that was stopped in its last evaluation has no steps left.
        self._total = max(sum((cell["steps"] - steps[cell.id]) * step_cost(cell) for cell in cells), 1)
        self._done, self._first = 0, None
        self._thread, self._began_at = threading.current_thread(), time.monotonic()
        self._printed_at = self._written_at = self._polled_at = self._reached_at = self._began_at
        if self.feed:
            self.feed.begin(self._folder, cells)
        if self._has_bars:
            self._bar = tqdm(total=1.0, bar_format="{percentage:3.0f}% |{bar}| {desc}", dynamic_ncols=True, leave=False)
        self._write(None)

    def reached(self, cell: Cell, report: Report) -> None:
        with self._lock:
            if cell.id not in self._steps:
                return
            if self.feed:
                self.feed.collect(cell, report)
            step = cell["steps"] if report.finished else report.step
            self._done += (step - self._steps[cell.id]) * step_cost(cell)
            self._steps[cell.id] = step
            self._losses[cell.id] = self._last_loss = recent_loss(report.losses)
            if report.finished:
                self._finished += 1
                del self._steps[cell.id], self._losses[cell.id]
                self._has_new_results = True
            self._reached_at = time.monotonic()
            self._show(self._reached_at)
        if not report.finished:  # the other cells of a stack may be about to finish too
            self.idle()

    def poll(self, folder: Folder, cells: Sequence[Cell], force: bool = False) -> None:
        """Updates the progress of other processes from their checkpoints.

        Unless forced, it does so every few seconds.
        """
        if force or time.monotonic() - self._polled_at >= _LINE_SECONDS / 2:
            unfinished = {cell.id: cell for cell in cells if cell.id in self._steps}
            for files in folder.survey(unfinished):
                if files.record:
                    self._log_fallback(files.record)
                    self._poll_cell(unfinished[files.id], files)
            self._polled_at = self._polled_at if force else time.monotonic()
        if not force:
            self.idle()

    def _poll_cell(self, cell: Cell, files: CellFiles) -> None:
        """Reports a cell if its file has changed. Only then are the arrays of a large file read."""
        if files.step != self._steps.get(cell.id) or not files.needs_training:
            files = files if files.arrays else self._folder.read(cell.id)
            if files.record:
                self.reached(
                    cell, Report(files.step, not files.needs_training, files.arrays["losses"], files.record.tests)
                )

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
        losses = [loss for loss in [*self._losses.values()] or [self._last_loss] if math.isfinite(loss)]
        if losses:
            text += f", training loss {' to '.join(dict.fromkeys(f'{end(losses):.3g}' for end in (min, max)))}"
        self._display(text, is_line_due=now - self._printed_at >= _LINE_SECONDS)
        if now - self._written_at >= _FILE_SECONDS:
            self._written_at = now
            self._write(left)

    def _display(self, text: str, is_line_due: bool) -> None:
        """Shows the text beside the bar. Without a bar, it prints the text only if a line is due."""
        if self._bar is not None:
            self._bar.set_description_str(text, refresh=is_line_due)
            self._bar.update(min(self._done / self._total, 1) - self._bar.n)
            mark_shown()
        elif is_line_due:
            self.log(f"{self._done / self._total:4.0%}  {text}")
        if is_line_due:
            self._printed_at = time.monotonic()

    def _write(self, left: float | None, error: str | None = None) -> None:
        state = {
            "time": time.time(),
            "seconds_left": left,
            "steps": {cell_id: self._steps[cell_id] for cell_id in self._losses},
            "losses": {cell_id: loss for cell_id, loss in self._losses.items() if math.isfinite(loss)},
            "error": error,
        }
        with suppress(RunFolderError):  # a full disk is reported by the checkpoint that it stops
            atomic_write(self._folder.path / "progress.json", json.dumps(state))

    def end(self, error: str | None = None) -> None:
        """Stops reporting, and leaves any error in progress.json for `fasticl status`."""
        self._earlier_seconds += time.monotonic() - self._began_at
        with self._lock:  # the heartbeat may be updating the bar
            if self._bar is not None:
                self._bar.close()
            self._bar = None
        self._losses.clear()
        self._write(None, error)
