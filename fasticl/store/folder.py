"""Where things are in a run folder, who may write to it, and how far each cell has come."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fasticl.errors import FolderError, QueueError
from fasticl.store import lock
from fasticl.store.cellfile import Arrays, DamagedFileError, Record, read_cell
from fasticl.store.files import cannot_write
from fasticl.store.jobs import Jobs
from fasticl_kernels import scratch

_OUTPUTS = ("results.csv", "phases.csv", "boundary.csv", "phase-diagram.png", "phase-diagram.pdf", "report.html")


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def cell(self, cell_id: str) -> Path:
        return self.path / "cells" / f"{cell_id}.safetensors"

    def snapshot(self, cell_id: str, step: int) -> Path:
        return self.path / "snapshots" / f"{cell_id}-{step}.safetensors"

    def is_run(self) -> bool:
        return os.path.exists(self.path / "run.json")

    def survey(self, cell_ids: Iterable[str], whole: bool = False) -> Iterator[tuple[str, Record | str | None, Arrays]]:
        """Each cell's record and arrays; in place of the record, None if it has not begun, or what is wrong."""
        for cell_id in cell_ids:
            try:
                record, arrays = read_cell(self.cell(cell_id), cell_id, whole) or (None, {})
                yield cell_id, record, arrays
            except DamagedFileError as error:
                yield cell_id, str(error), {}

    @contextmanager
    def writing(self, join_jobs: bool = False) -> Iterator[None]:
        """Makes the folder, and holds it against other writers.

        Live Slurm jobs count as writers, except for a caller that will `join_jobs` and leave their cells to them.
        """
        try:
            if self.path.is_file():
                raise FolderError(f"{self.path} is a file. Give a folder as --out.")
            if not self.is_run() and not (self.path / "cells").exists():
                for name in (name for name in _OUTPUTS if (self.path / name).exists()):
                    raise FolderError(
                        f"{self.path} is not a run folder, and its {name} would be overwritten. Choose another --out."
                    )
            (self.path / "cells").mkdir(parents=True, exist_ok=True)
            held = lock.acquire(self.path, seconds=0.5)  # `status` holds it for an instant
        except OSError as error:
            raise cannot_write(self.path, error) from None
        try:
            jobs = Jobs.read(self.path)
            if jobs and (alive := jobs.alive()):
                if not join_jobs:
                    raise jobs.busy(alive)
            else:
                if jobs:
                    jobs.forget()
                for folder in ("cells", "snapshots"):  # only trainers write here, and there is none on any machine
                    for leftover in (self.path / folder).glob(scratch.PATTERN):
                        leftover.unlink(missing_ok=True)
            everything = (Path(parent, name) for parent, _, names in os.walk(self.path) for name in names)
            scratch.remove_abandoned(everything)  # commands that take no lock may be writing
            yield
        finally:
            held.release()

    def locked(self) -> bool:
        """Whether a command is training here."""
        try:
            lock.acquire(self.path, seconds=0).release()
        except lock.LockedError:
            return True
        except OSError:  # a read-only copy
            pass
        return False

    def in_use(self) -> bool:
        """Whether a command or a Slurm job may write here."""
        try:
            return self.locked() or bool((jobs := Jobs.read(self.path)) and jobs.alive())
        except QueueError:
            return True
