"""The file locks that keep two commands from writing to one run folder."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from fasticl.errors import RunFolderError
from fasticl.store.files import cannot_write

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


class LockedError(RunFolderError):
    """Another process holds the lock."""


def _acquire(path: Path, seconds: float) -> BaseFileLock:
    busy = f"Another fasticl process is working in {path.parent}. Wait for it, stop it, or choose another --out."
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=seconds)
        return lock
    except Timeout:
        raise LockedError(busy) from None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    lock = SoftFileLock(f"{path}.owner")  # reclaimed if its owner ran on this machine and has died
    try:
        lock.acquire(timeout=seconds)
        return lock
    except Timeout:
        raise LockedError(
            f"{busy} This file system has no flock: if that process was killed, delete {lock.lock_file}."
        ) from None


@contextmanager
def holding(folder: Path, name: str, seconds: float) -> Iterator[None]:
    """Holds the lock file `name` in the folder, waiting up to `seconds` for it.

    The lock uses flock, which the system releases if the process dies. A file system without flock gets a marker file.
    """
    try:
        lock = _acquire(folder / name, seconds)
    except OSError as error:
        raise cannot_write(folder, error) from None
    try:
        yield
    finally:
        lock.release()
