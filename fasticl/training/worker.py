"""What a worker is told, and how it is stopped and heard."""

import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fasticl.backends.stack import Logger
from fasticl.grid.cell import Cell
from fasticl.store.folder import Folder

if sys.platform == "win32":
    HANG_UP = signal.SIGBREAK  # Ctrl-Break, or the window is closed
else:
    HANG_UP = signal.SIGHUP


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker needs besides its cells."""

    folder: Folder
    backend: str = "auto"
    precision: str | None = None
    checkpoint_seconds: float = 40.0
    tensorboard_axes: tuple[str, ...] | None = None
    keep_optimiser: bool = False
    tests_version: str = ""


class Callback(Logger):
    """How a worker hears that it should stop, and tells how far it is. This one keeps only the timings."""

    def __init__(self) -> None:
        super().__init__()
        self.interrupted = False  # whether a signal set `stop`
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C, SIGTERM and a hang-up set `stop`, so checkpoints are written. A second Ctrl-C does not wait."""

        def handle(number: int, frame: object) -> None:
            if self.interrupted and number == signal.SIGINT:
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

    def reached(self, cell: Cell, step: int, finished: bool) -> None:
        """Called from any thread."""

    def meanwhile(self) -> None:
        """Called on the waiting thread while workers start. Their kernels may be compiling, on one core."""
