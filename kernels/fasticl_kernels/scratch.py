"""Temporary files whose names include a host and process id, so that a killed process's files can be cleaned up."""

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
_ABANDONED_SECONDS = 24 * 3600  # long, because a process on another host cannot be checked and may be suspended


def _host() -> str:
    return f"{zlib.crc32(platform.node().encode()):08x}"


def temporary_path(path: Path) -> Path:
    """Returns a unique temporary path in the same folder as `path`, to be written and then renamed to `path`."""
    return path.with_name(f".{path.name}.{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")


def remove_abandoned(paths: Iterable[Path]) -> None:
    """Removes the paths that `beside` named, if their process has exited or they are more than a day old."""
    for path in paths:
        if not (name := _NAME.fullmatch(path.name)):
            continue
        with suppress(OSError):  # its writer has just renamed it, or it belongs to another user
            dead = name["host"] == _host() and not psutil.pid_exists(int(name["pid"]))
            if dead or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
