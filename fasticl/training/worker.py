"""The configuration that a training worker is given, and the callback through which it reports and is stopped."""

import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fasticl.backends.stack import Logger
from fasticl.grid.cell import Cell
from fasticl.store.folder import Folder

if sys.platform == "win32":
    HANG_UP = signal.SIGBREAK  # Ctrl-Break, or the window is closed
else:
    HANG_UP = signal.SIGHUP


@dataclass(frozen=True)
class WorkerConfig:
    """Everything that a worker needs besides its cells. It is pickled for workers in other processes."""

    folder: Folder
    backend: str = "auto"
    precision: str | None = None
    checkpoint_seconds: float = 40.0
    tensorboard_axes: tuple[str, ...] | None = None  # the settings that name a cell's log; None disables TensorBoard
    keep_optimiser: bool = False
    tests_version: str = ""  # the version of the task's evaluation code, which is stored with each evaluation


class Report(NamedTuple):
    """How far a cell has got."""

    step: int
    finished: bool
    losses: NDArray[Any]  # the training loss of each step so far
    evaluations: list[dict[str, Any]]  # as in `Record.tests`


class Callback(Logger):
    """Receives a worker's progress, and tells the worker when to stop. This base class keeps only the timings."""

    def __init__(self) -> None:
        super().__init__()
        self.interrupted = False  # whether a signal set `stop`
        self.interrupted_twice = False  # whether a second Ctrl-C asked to stop at once
        self.seconds: dict[str, float] = defaultdict(float)  # the time spent on each part of the work

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Makes Ctrl-C, SIGTERM and a hang-up set `stop` within a block, so that workers write their checkpoints.

        A second Ctrl-C raises KeyboardInterrupt at once.
        """

        def handle(number: int, frame: object) -> None:
            if self.interrupted and number == signal.SIGINT:
                self.interrupted_twice = True
                raise KeyboardInterrupt
            self.interrupted = True
            self.stop.set()

        main = threading.current_thread() is threading.main_thread()
        hang_up = [HANG_UP] if signal.getsignal(HANG_UP) != signal.SIG_IGN else []  # nohup ignores it
        before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM, *hang_up) if main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def reached(self, cell: Cell, report: Report) -> None:
        """Reports a cell's progress. It may be called from any thread."""

    def idle(self) -> None:
        """Called often by the thread that started the training, at moments when it may spend time on other work."""

    def meanwhile(self) -> None:
        """Called once on the thread that waits for the CPU workers, to use the time in which their kernels compile."""
