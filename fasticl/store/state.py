"""The states of a cell. `Folder.read` determines them for `status`, the tables, the estimate and resuming alike."""

from enum import StrEnum
from typing import NamedTuple

from fasticl.store.cellfile import Arrays, Record


class CellState(StrEnum):
    """The state of a cell. The values appear in the `status` column of cells.csv."""

    WAITING = "waiting"  # the cell has no file yet
    TRAINING = "training"  # the cell has a checkpoint
    UNTESTED = "untested"  # trained, but the task's evaluation code has changed since the cell was evaluated
    DAMAGED = "damaged"  # a file is missing or fails a check, so the cell is trained again from the start
    DONE = "done"
    DIVERGED = "diverged"


FINISHED = (CellState.DONE, CellState.DIVERGED)


class CellFiles(NamedTuple):
    """A cell's state and the contents of its file. `record` is None if the cell is waiting or damaged."""

    id: str
    state: CellState
    record: Record | None = None
    arrays: Arrays = {}  # noqa: RUF012
    damage: str = ""  # what is wrong with a damaged cell, as a message that names the file

    @property
    def step(self) -> int:
        return self.record.step if self.record else 0

    @property
    def needs_training(self) -> bool:
        return self.state not in (*FINISHED, CellState.UNTESTED)
