"""Atomic writes, reads that are retried after transient errors, and the messages for files that cannot be used."""

import errno
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from fasticl.errors import RunFolderError
from fasticl.settings.setting import MAX_NESTING, reject_deep_nesting
from fasticl_kernels import scratch

_PAUSES_SECONDS = (0.01, 0.1, 0.5, 2, 5)
Result = TypeVar("Result")


class ReadOnlyError(RunFolderError):
    """The user has no permission to write to the run folder."""


def _is_in_use(error: OSError) -> bool:
    """Whether the error may mean that another program is using the file.

    Windows cannot replace or delete a file that another program has open, nor open one that is being replaced.
    """
    return sys.platform == "win32" and isinstance(error, PermissionError)


def retry(action: Callable[[], Result]) -> Result:
    """Calls `action`, and retries for a few seconds while a file is in use or its NFS handle is stale."""
    for pause in _PAUSES_SECONDS:
        try:
            return action()
        except OSError as error:
            if error.errno != errno.ESTALE and not _is_in_use(error):
                raise
        time.sleep(pause)
    return action()


def atomic_write(path: Path, data: bytes | str) -> None:
    """Writes under a temporary name, then renames, so that a kill or a full disk leaves the old file as it was."""
    temporary = scratch.temporary_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.write(data.encode() if isinstance(data, str) else data)
                file.flush()
                os.fsync(file.fileno())
            retry(lambda: temporary.replace(path))
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from error


def delete(path: Path) -> None:
    try:
        retry(lambda: path.unlink(missing_ok=True))
    except OSError as error:
        raise cannot_write(path, error) from None


def read_with_retry(path: Path, read: Callable[[BinaryIO], bytes] = lambda file: file.read()) -> bytes:
    """Opens the file and calls `read` on it, starting again after a transient error."""

    def open_and_read() -> bytes:
        with path.open("rb") as file:
            return read(file)

    try:
        return retry(open_and_read)
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
    raise RunFolderError(f"Cannot read {path}: its NFS handle is stale. Check the mount, and run the same command.")


def read_json(path: Path, kind: Any, fix: str) -> Any:
    """Reads a JSON file as the type `kind`, or returns None if there is no such file.

    Numbers may be NaN or Infinity, as Python writes them. `fix` is the advice that ends the error for an invalid file.
    """
    try:
        data = json.loads(read_with_retry(path))
        reject_deep_nesting(data)
        return msgspec.convert(data, kind, str_keys=True)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise cannot_read(path, error) from None
    except RecursionError:
        raise RunFolderError(f"{path} is nested more than {MAX_NESTING} deep. {fix}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise RunFolderError(f"{path} cannot be understood ({error}). {fix}") from None


def write_json(path: Path, data: Any) -> None:
    atomic_write(path, json.dumps(msgspec.to_builtins(data)) + "\n")


def cannot_read(path: Path, error: OSError) -> RunFolderError:
    return RunFolderError(f"Cannot read {path}: {error.strerror}. Fix its permissions, and run the same command.")


def cannot_write(path: Path, error: OSError) -> RunFolderError:
    if _is_in_use(error) and path.is_file() and os.access(path, os.W_OK):
        return RunFolderError(f"{path} is open in another program. Close it and run the same command to resume.")
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "Free some space and run the same command to resume." if is_full else "Choose a folder that you can write to."
    error_class = ReadOnlyError if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS) else RunFolderError
    return error_class(f"Cannot write {path}: {error.strerror or error}. {fix}")
