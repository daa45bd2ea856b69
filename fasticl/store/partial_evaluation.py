"""Keeps the results of an unfinished `fasticl eval`, so that the same command can resume it.

They are in answers/NAME.partial, which no table reads. Each line has the rows of one model, under a digest of all that
those rows depend on. Lines are only appended, so a kill can damage only the last one.
"""

import hashlib
import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from fasticl.settings.schema import Columns

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0)


def _digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


class PartialEvaluation:
    """The rows that an evaluation has computed so far. A key is any JSON value that identifies one model's rows."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._rows: dict[str, Columns] = {}
        with suppress(OSError):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, RecursionError, msgspec.ValidationError):
                    self._rows |= msgspec.convert(json.loads(line), dict[str, Columns])

    def get(self, key: Any) -> Columns | None:
        """Returns the rows that an earlier command kept under this key, if any."""
        return self._rows.get(_digest(key))

    def add(self, key: Any, rows: Columns) -> None:
        """Keeps the rows. If the disk is full, storing the finished evaluation will report that."""
        line = "\n" + json.dumps({_digest(key): msgspec.to_builtins(rows)})  # which also ends any damaged line
        with self._lock, suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            with open(os.open(self._path, _APPEND, 0o666), "wb") as file:
                file.write(line.encode())
