"""The code that this user has trained with or approved. The record is in their own data folder, never in a run's."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from fasticl.usercode.source import Source


def _record(name: str) -> Path:
    return platformdirs.user_data_path("fasticl") / "trusted" / name


def _home_record(run: Path, class_name: str) -> Path:
    return _record("home-" + hashlib.sha256(os.fsencode(run.resolve() / class_name)).hexdigest()[:32])


def _write(record: Path, content: bytes) -> None:
    with suppress(OSError):  # with a read-only home, the user is asked each time
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_bytes(content)


def approve(source: Source) -> None:
    _write(_record(source.digest), os.fsencode(source.path))


def is_approved(source: Source) -> bool:
    return os.path.exists(_record(source.digest))


def remember_home(run: Path, class_name: str, source: Source) -> None:
    """Notes where this user keeps the code of a run. Data files that it reads lie there, and are not copied."""
    _write(_home_record(run, class_name), os.fsencode(source.root))


def home_of(run: Path, class_name: str) -> Path | None:
    """None for a folder that has been copied, moved or received since."""
    try:
        return Path(os.fsdecode(_home_record(run, class_name).read_bytes()))
    except OSError:
        return None
