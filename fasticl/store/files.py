"""Writes that either happen whole or not at all."""

import errno
import os
import uuid
from pathlib import Path

from fasticl.errors import FolderError

PARTIAL = ".partial"


def write_whole(path: Path, data: bytes | str) -> None:
    """Writes under a temporary name, then renames, so that a kill or a full disk leaves the old file as it was."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.write(data.encode() if isinstance(data, str) else data)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from error


def cannot_write(path: Path, error: OSError) -> FolderError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = (
        "Free some space and run the same command: it carries on." if full else "Choose a folder that you can write to."
    )
    return FolderError(f"Cannot write {path}: {error.strerror or error}. {fix}")
