"""Writes the tables and figures of the finished cells while a long run trains, and when Ctrl-C stops it."""

import time
from collections.abc import Callable
from contextlib import suppress

from fasticl.errors import FasticlError
from fasticl.process import GLOBAL_STATE
from fasticl.store.folder import Folder
from fasticl.store.lock import LockedError
from fasticl.training.heartbeat import doing

INTERVAL_SECONDS = 120.0  # the least training time before the first drawing, and between two drawings
TRAINING_PER_DRAWING = 50  # a drawing is followed by this many times as much training, so it costs at most 2%
_DRAWING = "Drawing the figures of the finished cells"


class PartialOutputs:
    """The outputs of a folder whose cells are not all finished. With `draw` off, they have no figures."""

    def __init__(self, folder: Folder, log: Callable[[str], None]) -> None:
        self._folder, self._log = folder, log
        self.draw = True
        self.are_written = False  # whether this command has written them, and no final outputs since
        self._due = INTERVAL_SECONDS  # in seconds of training
        self._failures: set[str] = set()

    def write_if_due(self, trained_seconds: float) -> bool:
        """Writes the outputs if the run has trained for long enough since the last time. Returns whether it tried."""
        if trained_seconds < self._due:
            return False
        began, is_first = time.monotonic(), not self.are_written
        try:
            self._write()
        except LockedError:  # another command is writing the outputs, and training must not wait for it
            self._due = trained_seconds + INTERVAL_SECONDS
            return False
        if is_first and self.are_written:
            self._log(f"{self._folder.path} has the results so far. They are updated as more cells finish.")
        took = time.monotonic() - began
        self._due = trained_seconds + took + max(INTERVAL_SECONDS, TRAINING_PER_DRAWING * took)
        return True

    def write_after_interrupt(self) -> None:
        """Writes the tables, and then the figures, which take longer and which another Ctrl-C may therefore skip."""
        from fasticl.runs.publish import publish

        with suppress(FasticlError):
            results, _ = publish(self._folder, draw=False)
            if self.draw and len(results.finished):
                del results  # its memory is needed for the figures
                self._log(f"{_DRAWING} in {self._folder.path}. Press Ctrl-C again to skip them.")
                self._write()

    def _write(self) -> None:
        """Writes the outputs. It raises `LockedError` if they are in use, and only logs any other failure."""
        try:
            from fasticl.runs.publish import publish_partial

            # Drawing changes the warning filters, which the workers change only while they hold this lock.
            with doing(_DRAWING), GLOBAL_STATE:
                self.are_written |= publish_partial(self._folder, self.draw)
        except LockedError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, FasticlError) else repr(error)
            if cause not in self._failures:
                self._failures.add(cause)
                self._log(f"The results so far could not be drawn, which does not affect training: {cause}")
