"""The lock that keeps a second command out of a run folder."""

import errno
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from fasticl.errors import FolderError

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


class LockedError(FolderError):
    """Another process holds the folder."""


def acquire(folder: Path, seconds: float) -> BaseFileLock:
    """Holds the folder with flock, which the system lets go if the process dies, or else with a marker file."""
    busy = f"Another fasticl process is training in {folder}. Wait for it, stop it, or choose another --out."
    lock: BaseFileLock = FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        lock.acquire(timeout=seconds)
        return lock
    except Timeout:
        raise LockedError(busy) from None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    lock = SoftFileLock(folder / ".lock.owner")  # taken over if its process was on this machine and has died
    try:
        lock.acquire(timeout=seconds)
        return lock
    except Timeout:
        raise LockedError(
            f"{busy} This file system has no flock: if that process was killed, delete {lock.lock_file}."
        ) from None
