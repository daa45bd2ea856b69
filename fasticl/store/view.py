"""view.json: how a folder's tables and figures were last asked for, so that whatever writes one of them agrees."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from fasticl.errors import FolderError
from fasticl.store.files import write_whole


@dataclass
class Asked:
    """One `eval`."""

    options: dict[str, Any]
    cells: str  # a digest of those that it was answered for


@dataclass
class View:
    along: list[str] = field(default_factory=list)  # the axes of boundaries, if not the usual ones
    criterion: tuple[str, float] | None = None  # a score and its level, before the task's own
    best_of: str = ""  # only this setting's best value is shown
    threshold: float | None = None  # of the last `plot`
    evals: dict[str, Asked] = field(default_factory=dict)  # by table

    @classmethod
    def read(cls, folder: Path) -> "View":
        path = folder / "view.json"
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except FileNotFoundError:
            return cls()
        except (OSError, msgspec.DecodeError) as error:
            raise FolderError(f"{path} is damaged ({error}). Delete it: it holds no results.") from None

    def write(self, folder: Path) -> None:
        if self != View.read(folder):
            write_whole(folder / "view.json", msgspec.json.format(msgspec.json.encode(asdict(self))))
