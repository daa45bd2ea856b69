"""Temporary files that are named after their process, so that a killed one's can be told from a live one's."""

import os
import platform
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

PATTERN = ".*.partial"
_NAME = re.compile(r"\..+\.(?:(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-)?[0-9a-f]{8}\.partial")
_ABANDONED_SECONDS = 24 * 3600  # another machine's process cannot be seen, and may be suspended for hours


def _host() -> str:
    return f"{zlib.crc32(platform.node().encode()):08x}"


def beside(path: Path) -> Path:
    """A new name for what will become `path`."""
    return path.with_name(f".{path.name}.{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")


def remove_abandoned(paths: Iterable[Path]) -> None:
    """Removes those of the files and folders that `beside` named and whose process has gone."""
    for path in paths:
        if not (name := _NAME.fullmatch(path.name)):
            continue
        with suppress(OSError):  # just renamed by its writer, or another user's
            dead = name["host"] == _host() and not psutil.pid_exists(int(name["pid"]))
            if dead or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
