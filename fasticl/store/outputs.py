"""The tables, figures and report in a run folder. written.json has their digests, so no other file is ever touched."""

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

LEDGER = "written.json"
_Name = Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.(csv|png|pdf|html|md)\Z")]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


class Outputs:
    """`Folder.outputs` gives one, under a lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        fix = "Delete it with the folder's tables and figures, and `fasticl plot` writes them again."
        ledger = read_json(folder / LEDGER, dict[_Name, list[str]], fix) or {}
        self._ledger = {name: digests for name, digests in ledger.items() if (folder / name).is_file()}

    def write(self, files: dict[str, bytes]) -> list[Path]:
        """Returns where each file is. One whose name a user's own file has gets another."""
        names = {name: self._free_name(name, data) for name, data in files.items()}
        for name, other in names.items():
            if other != name:
                warnings.warn(f"fasticl did not write {self._folder / name}, so it writes {other}.", stacklevel=2)
        files = {names[name]: data for name, data in files.items()}
        self._set_aside_edited(files)
        for name, data in files.items():  # noted first, so that a kill leaves no file of ours unknown
            self._ledger[name] = [*self._ledger.get(name, [])[-3:], _digest(data)]
        write_json(self._folder / LEDGER, self._ledger)
        for name, data in files.items():
            atomic_write(self._folder / name, data)
        return [self._folder / name for name in files]

    def withdraw(self, stems: Collection[Any] | None = None) -> None:
        """Deletes what is about to be out of date: the files with these stems, or all but one cell's maps."""
        names = [name for name in self._ledger if not name.startswith("attention.")]
        if stems is not None:
            names = [name for name in names if Path(name).stem.removesuffix("-fasticl") in stems]
        self._set_aside_edited(names)
        for name in names:
            delete(self._folder / name)
            del self._ledger[name]

    def holds(self, files: dict[str, bytes]) -> bool:
        """Whether these are the very tables that the folder has."""
        tables = {name: digests[-1:] for name, digests in self._ledger.items() if name.endswith(".csv")}
        return tables == {self._free_name(name, data): [_digest(data)] for name, data in files.items()}

    def _free_name(self, name: str, data: bytes) -> str:
        path = self._folder / name
        if name in self._ledger or not os.path.lexists(path) or self._holds(path, [_digest(data)]):
            return name
        return self._free_name(f"{path.stem}-fasticl{path.suffix}", data)

    def _holds(self, path: Path, digests: list[str]) -> bool:
        return path.is_file() and os.access(path, os.R_OK) and _digest(path.read_bytes()) in digests

    def _set_aside_edited(self, names: Collection[str]) -> None:
        paths = [self._folder / name for name in names if name in self._ledger]
        edited = [path for path in paths if path.exists() and not self._holds(path, self._ledger[path.name])]
        if not edited:
            return
        places = (self._folder / "replaced" / str(number) for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        for path in edited:
            try:
                place.mkdir(parents=True, exist_ok=True)
                retry(partial(path.rename, place / path.name))
            except OSError as error:
                raise cannot_write(path, error) from None
        listing = ", ".join(path.name for path in edited)
        warnings.warn(f"These may hold changes of yours, so they are kept in {place}: {listing}.", stacklevel=2)
