"""The state of a cell. `status`, the tables, the estimate and resuming all take it from `Folder.survey`."""

from enum import StrEnum
from typing import NamedTuple

from fasticl.store.cellfile import Arrays, Record


class CellState(StrEnum):
    """The values are those of the column `status`."""

    WAITING = "waiting"  # it has no file yet
    TRAINING = "training"
    UNTESTED = "untested"  # it is trained, but the task's tests have changed since it was evaluated
    DAMAGED = "damaged"  # one of its files is missing or fails a check, so it is trained again from the start
    DONE = "done"
    DIVERGED = "diverged"


FINISHED = (CellState.DONE, CellState.DIVERGED)


class CellFiles(NamedTuple):
    """What a folder has of one cell. A cell that is waiting or damaged has no record."""

    id: str
    state: CellState
    record: Record | None = None
    arrays: Arrays = {}  # noqa: RUF012
    damage: str = ""

    @property
    def step(self) -> int:
        return self.record.step if self.record else 0

    @property
    def needs_training(self) -> bool:
        return self.state not in (*FINISHED, CellState.UNTESTED)
