"""The options of `train` and `train-grid` that say how to run, not what."""

import dataclasses
import os
import warnings
from dataclasses import dataclass
from typing import Any

from fasticl.errors import SettingsError
from fasticl.grid.grid import Grid
from fasticl.settings import catalog
from fasticl.settings.setting import Setting, as_list, format_value, option_name
from fasticl.store.folder import Folder

_SETTINGS = (
    Setting("backend", "choice", "auto", choices=catalog.BACKENDS),
    Setting("precision", "choice", "bf16", choices=catalog.PRECISIONS),
    Setting("executor", "choice", "local", choices=catalog.EXECUTORS),
    Setting("workers", "count", 1, low=1, high=100_000),
    Setting("refine", "switch", False),
    Setting("resolution", "real", 5.0, low=0, open_low=True),
    Setting("budget", "count", 1, low=1),
    Setting("checkpoint_every", "real", 40.0, low=0, high=60),
    Setting("tensorboard", "switch", False),
    Setting("keep_optimiser", "switch", False),
)


@dataclass
class TrainOptions:
    """Values may be given as text, and are read as on the command line."""

    out: str | os.PathLike[str] | None = None
    backend: str = "auto"
    precision: str | None = None
    executor: str = "local"
    workers: int | None = None
    slurm: dict[str, Any] | None = None
    refine: bool = False
    resolution: float | None = None
    budget: int | None = None
    checkpoint_every: float = 40.0
    tensorboard: bool = False
    keep_optimiser: bool = False
    along: Any = None
    criterion: str | None = None
    best_of: str | None = None
    trust: bool = False

    def __post_init__(self) -> None:
        for setting in _SETTINGS:
            if getattr(self, setting.name) is not None:
                setattr(self, setting.name, setting.one(getattr(self, setting.name)))
        if not isinstance(self.out, str | os.PathLike | None):
            raise SettingsError("'out' must be a path in quotes.")
        if isinstance(self.out, str) and not self.out.strip():
            raise SettingsError("--out is empty. Name a folder, or leave it out.")
        if not isinstance(self.slurm, dict | None):
            raise SettingsError("'slurm' must be a table.")
        if self.budget is not None and not self.refine:
            raise SettingsError("--budget needs --refine.")
        if self.resolution is not None and not self.refine:
            warnings.warn("--resolution has no effect without --refine.", stacklevel=3)

    @property
    def view(self) -> dict[str, Any]:
        return {"along": self.along, "criterion": self.criterion, "best_of": self.best_of}

    def command_line(self) -> list[str]:
        """Those that bear on the cells and the tables, as on the command line."""
        words = [option_name(name) for name in ("refine", "keep_optimiser") if getattr(self, name)]
        for name in ("resolution", "budget", *self.view, "backend", "precision"):
            if getattr(self, name) not in (None, "auto"):
                words += [option_name(name), ",".join(map(format_value, as_list(getattr(self, name))))]
        return words


RUN_OPTIONS = tuple(
    field.name for field in dataclasses.fields(TrainOptions) if field.name != "trust"
)  # no file gives it


def folder_for(grid: Grid, out: str | os.PathLike[str] | None) -> Folder:
    """By default the same for the same task and preset, so that a command that is run again carries on."""
    if not isinstance(grid, Grid):
        raise SettingsError(
            f"This takes one fasticl.Grid, not a {type(grid).__name__}. Train several in turn, to one folder."
        )
    if out is None and grid.cells[0].origin:
        raise SettingsError("--from needs --out, another folder for the new cells.")
    return Folder(os.path.join("runs", f"{grid.task.name}-{grid.preset}") if out is None else out)


def to_json_value(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [to_json_value(item) for item in value] if isinstance(value, list | tuple | range) else value


def eval_options(
    name: str | None = None, prompts: Any = None, baselines: Any = True, **questions: Any
) -> dict[str, Any]:
    """`baselines` is a switch, for all or none, or a list of names. A probe's table is named after it."""
    name = str(questions.get("probe") or "eval").strip() if name is None else name
    if isinstance(baselines, list | tuple):
        names = Setting("baselines", "choice", "", choices=catalog.BASELINES).values(baselines) if baselines else ()
    else:
        names = catalog.BASELINES if Setting("baselines", "switch", True).one(baselines or False) else ()
    return to_json_value({"name": name, "prompts": prompts, "baselines": names, **questions})
