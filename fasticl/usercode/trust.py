"""Records which code the user has trained with or approved, and where the user keeps it.

The records are in the user's data folder. They are never in a run folder, which may come from someone else.
"""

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
    with suppress(OSError):  # with a read-only home folder, the user has to approve the code each time
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_bytes(content)


def approve(source: Source) -> None:
    """Records that the user trusts exactly these bytes."""
    _write(_record(source.digest), os.fsencode(source.path))


def is_approved(source: Source) -> bool:
    return os.path.exists(_record(source.digest))


def remember_home(run: Path, class_name: str, source: Source) -> None:
    """Records the folder that holds the original of a run's code. Data files there are not copied with the code."""
    _write(_home_record(run, class_name), os.fsencode(source.root))


def home_of(run: Path, class_name: str) -> Path | None:
    """Returns the folder that `remember_home` recorded, or None, as for a run that was copied, moved or received."""
    try:
        return Path(os.fsdecode(_home_record(run, class_name).read_bytes()))
    except OSError:
        return None
