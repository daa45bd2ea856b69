"""Where things are in a run folder, who may write to it, and how far each cell has come."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fasticl.errors import FolderError
from fasticl.store.cellfile import Arrays, DamagedFileError, Record, read_cell
from fasticl.store.files import PARTIAL, cannot_write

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
    def writing(self) -> Iterator[None]:
        """Makes the folder, and holds it against other writers. The system lets go if the process dies."""
        lock = FileLock(self.path / ".lock")
        try:
            if self.path.is_file():
                raise FolderError(f"{self.path} is a file. Give a folder as --out.")
            if not self.is_run() and not (self.path / "cells").exists():
                for name in (name for name in _OUTPUTS if (self.path / name).exists()):
                    raise FolderError(
                        f"{self.path} is not a run folder, and its {name} would be overwritten. Choose another --out."
                    )
            (self.path / "cells").mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0.5)  # `status` holds it for an instant
        except Timeout:
            raise FolderError(
                f"Another fasticl process is training in {self.path}. Wait for it, stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise cannot_write(self.path, error) from None
        try:
            for folder in ("cells", "snapshots"):
                for leftover in (self.path / folder).glob(f".*{PARTIAL}"):
                    leftover.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    def in_use(self) -> bool:
        try:
            with FileLock(self.path / ".lock", timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # a read-only copy
            return False
