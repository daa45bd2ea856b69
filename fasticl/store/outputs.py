"""Writes and deletes a run folder's outputs: its tables, figures and report.

written.json records the digest of each output, so that a file that the user wrote or edited is never lost.
"""

import hashlib
import itertools
import os
import warnings
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec

from fasticl.store.files import atomic_write, cannot_write, delete, read_json, retry, write_json

LEDGER = "written.json"  # maps each output's name to the digests of its last few versions
_Name = Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.(csv|png|pdf|html|md)\Z")]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


class Outputs:
    """The outputs of a run folder. Get one from `Folder.outputs`, which holds the lock that protects them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        fix = "Delete it with the folder's tables and figures, and `fasticl plot` writes them again."
        ledger = read_json(folder / LEDGER, dict[_Name, list[str]], fix) or {}
        self._ledger = {name: digests for name, digests in ledger.items() if (folder / name).is_file()}

    def write(self, files: dict[str, bytes]) -> list[Path]:
        """Writes the files and returns their paths. If a user's file has one of the names, that output is renamed."""
        names = {name: self._free_name(name, data) for name, data in files.items()}
        for name, other in names.items():
            if other != name:
                warnings.warn(f"{self._folder / name} is your own file, so fasticl writes {other}.", stacklevel=2)
        files = {names[name]: data for name, data in files.items()}
        self._set_aside_edited(files)
        for name, data in files.items():  # recorded first, so that a kill never leaves an unrecorded output
            self._ledger[name] = [*self._ledger.get(name, [])[-3:], _digest(data)]
        write_json(self._folder / LEDGER, self._ledger)
        for name, data in files.items():
            atomic_write(self._folder / name, data)
        return [self._folder / name for name in files]

    def withdraw(self, stems: Collection[Any] | None = None, keeping: Collection[str] = ()) -> None:
        """Deletes outputs that are about to be out of date.

        With `stems`, only the outputs with those stems are deleted. The files named in `keeping` stay, and so does the
        figure of a cell's attention maps.
        """
        names = [name for name in self._ledger if not name.startswith("attention.") and name not in keeping]
        if stems is not None:
            names = [name for name in names if Path(name).stem.removesuffix("-fasticl") in stems]
        self._set_aside_edited(names)
        for name in names:
            delete(self._folder / name)
            del self._ledger[name]

    def holds(self, files: dict[str, bytes]) -> bool:
        """Whether `files` are exactly the CSV tables that were last written to the folder."""
        tables = {name: digests[-1:] for name, digests in self._ledger.items() if name.endswith(".csv")}
        return tables == {self._free_name(name, data): [_digest(data)] for name, data in files.items()}

    def _free_name(self, name: str, data: bytes) -> str:
        """Returns the name under which an output can be written without overwriting a user's file."""
        path = self._folder / name
        if name in self._ledger or not os.path.lexists(path) or self._has_digest(path, [_digest(data)]):
            return name
        return self._free_name(f"{path.stem}-fasticl{path.suffix}", data)

    def _has_digest(self, path: Path, digests: list[str]) -> bool:
        """Whether the path is a readable file that has one of these digests."""
        return path.is_file() and os.access(path, os.R_OK) and _digest(path.read_bytes()) in digests

    def _set_aside_edited(self, names: Collection[str]) -> None:
        """Moves any of these outputs that the user has edited to a new folder under replaced/."""
        paths = [self._folder / name for name in names if name in self._ledger]
        edited = [path for path in paths if path.exists() and not self._has_digest(path, self._ledger[path.name])]
        if not edited:
            return
        candidates = (self._folder / "replaced" / str(number) for number in itertools.count(1))
        backup = next(backup for backup in candidates if not backup.exists())
        for path in edited:
            try:
                backup.mkdir(parents=True, exist_ok=True)
                retry(partial(path.rename, backup / path.name))
            except OSError as error:
                raise cannot_write(path, error) from None
        listing = ", ".join(path.name for path in edited)
        warnings.warn(f"You may have edited these files, so they were moved to {backup}: {listing}.", stacklevel=2)
