"""Finds the cells that a folder lacks, and hands them to an executor."""

import time
from collections.abc import Callable, Sequence

from fasticl.errors import Detached, FasticlError
from fasticl.grid.cell import Cell
from fasticl.settings.setting import counted, duration
from fasticl.store.cellfile import Record
from fasticl.training.job import Orders
from fasticl.training.progress import Progress

Executor = Callable[[Sequence[Cell], Orders, Progress], None]


def complete(cells: Sequence[Cell], orders: Orders, progress: Progress, execute: Executor) -> None:
    """Trains those of `cells` that are not finished."""
    steps = {}
    for cell_id, record, _ in orders.folder.survey((cell.id for cell in cells), whole=True):
        if isinstance(record, str):
            progress.say(f"{record}; training it again.")
        if not isinstance(record, Record) or record.state == "training":
            steps[cell_id] = record.step if isinstance(record, Record) else 0
    waiting = [cell for cell in cells if cell.id in steps]
    if not waiting:
        progress.say(f"All {len(cells)} cells are already trained.")
        return
    finished, resumed = len(cells) - len(waiting), sum(map(bool, steps.values()))
    from_checkpoints = f", {resumed} of them from checkpoints" if resumed else ""
    already = f"; {finished} are already trained" if finished else ""
    progress.say(f"Training {counted(len(waiting), 'cell')}{from_checkpoints}{already}.")
    began, error = time.monotonic(), None
    progress.begin(waiting, steps, finished)
    try:
        with progress.catching_signals():
            execute(waiting, orders, progress)
    except Detached:
        raise
    except Exception as failure:
        if progress.interrupted:  # Ctrl-C reaches a running compiler too
            raise KeyboardInterrupt from failure
        error = str(failure) if isinstance(failure, FasticlError) else repr(failure)
        raise
    finally:
        progress.end(error)
    if progress.interrupted:
        raise KeyboardInterrupt
    progress.say(f"Trained in {duration(time.monotonic() - began)}.")
