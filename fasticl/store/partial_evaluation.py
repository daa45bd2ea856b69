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

_DIGITS = 32
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0)


def _digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:_DIGITS]


class PartialEvaluation:
    """The rows that an evaluation has computed so far. A key is any JSON value that identifies one model's rows."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._lines: dict[bytes, bytes] = {}  # parsed on demand, since a caller may want only one of them
        with suppress(OSError):
            self._lines = {line[:_DIGITS]: line[_DIGITS:] for line in path.read_bytes().split(b"\n")}

    def get(self, key: Any) -> Columns | None:
        """Returns the rows that an earlier command kept under this key, unless they are missing or damaged."""
        try:
            return msgspec.convert(json.loads(self._lines[_digest(key).encode()]), Columns)
        except (KeyError, ValueError, RecursionError, msgspec.ValidationError):
            return None

    def add(self, key: Any, rows: Columns) -> None:
        """Keeps the rows. If the disk is full, storing the finished evaluation will report that."""
        line = f"\n{_digest(key)} {json.dumps(msgspec.to_builtins(rows))}"  # the newline ends any damaged line
        with self._lock, suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            with open(os.open(self._path, _APPEND, 0o666), "wb") as file:
                file.write(line.encode())
