"""Stores tuned tiles on disk, one file for each choice, together with the cases that they passed."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import triton

from fasticl_kernels.gpu.tuning import Tiles

SIZES = {"BLOCK_ROWS": (16, 32, 64, 128), "BLOCK_N": (16, 32, 64, 128), "num_warps": (2, 4, 8)}
_STAGES = range(1, 5)


class Entry(NamedTuple):
    """The contents of one file."""

    gpu: str
    triton: str
    tiles: Tiles
    cases: list[str]  # each as `Case.encode` writes it


class TileFile(NamedTuple):
    """The place where one choice's tiles are stored, for one GPU and this version of Triton."""

    folder: Path
    gpu: str
    choice: str
    default: Tiles

    @property
    def path(self) -> Path:
        identity = json.dumps([self.gpu, triton.__version__, self.choice, self.default])  # new defaults get a new file
        return self.folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"

    def read(self) -> Tiles | None:
        """Returns the stored tiles, or None if the file is missing, or holds anything that tuning cannot produce."""
        entry, allowed = _entry(self.path), SIZES | {"num_stages": _STAGES}
        if entry is None or entry.tiles.keys() != self.default.keys():
            return None
        is_possible = all(
            isinstance(size, int) and size in (self.default[name], *allowed.get(name, ()))
            for name, size in entry.tiles.items()
        )
        return entry.tiles if is_possible else None

    def write_once(self, tiles: Tiles, cases: list[str]) -> Tiles:
        """Stores tiles that have passed `cases`, unless others are stored already. Returns the stored tiles."""
        if stored := self.read():
            return stored
        with suppress(OSError):  # FileExistsError for all but the first of several processes
            self.folder.mkdir(exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self.folder) as draft:
                json.dump(Entry(self.gpu, triton.__version__, tiles, cases)._asdict(), draft)
                draft.flush()
                if self.path.exists() and self.read() is None:
                    self.path.unlink()
                os.link(draft.name, self.path)
        return self.read() or tiles

    def forget(self, tiles: Tiles) -> None:
        """Deletes the file if it holds these tiles."""
        if self.read() == tiles:
            with suppress(OSError):
                self.path.unlink()


def stored_cases(folder: Path, gpu: str) -> list[str]:
    """Returns the cases of all the tiles that are stored for this GPU and this version of Triton."""
    entries = filter(None, map(_entry, sorted(folder.glob("*.json"))))
    ours = [entry for entry in entries if (entry.gpu, entry.triton) == (gpu, triton.__version__)]
    return list(dict.fromkeys(case for entry in ours for case in entry.cases))


def _entry(path: Path) -> Entry | None:
    """Reads a file. Returns None if it is missing or damaged, or names no case that its tiles have passed."""
    try:
        stored = json.loads(path.read_text())
        entry = Entry(stored["gpu"], stored["triton"], dict(stored["tiles"]), list(map(str, stored["cases"])))
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return entry if entry.cases else None
