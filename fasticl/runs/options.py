"""Validates the options of `train` and `evaluate` that are not settings of a cell."""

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
    """The options that say how and where to train a grid, which `fasticl.train` documents.

    A value may be given as text, which is parsed as on the command line.
    """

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
            raise SettingsError("'slurm' must be a dictionary (in TOML, a table) of Slurm options.")
        if self.budget is not None and not self.refine:
            raise SettingsError("--budget needs --refine.")
        if self.resolution is not None and not self.refine:
            warnings.warn("--resolution has no effect without --refine.", stacklevel=3)

    @property
    def view(self) -> dict[str, Any]:
        """The options that say how the results are presented, as arguments of `changed_view`."""
        return {"along": self.along, "criterion": self.criterion, "best_of": self.best_of}

    def command_line(self) -> list[str]:
        """Returns the options that affect the cells or the tables, as command-line words to record in run.json."""
        words = [option_name(name) for name in ("refine", "keep_optimiser") if getattr(self, name)]
        for name in ("resolution", "budget", *self.view, "backend", "precision"):
            if getattr(self, name) not in (None, "auto"):
                words += [option_name(name), ",".join(map(format_value, as_list(getattr(self, name))))]
        return words


# The options that a recipe file may set. `trust` is left out, because a file must not approve code for its reader.
RUN_OPTIONS = tuple(field.name for field in dataclasses.fields(TrainOptions) if field.name != "trust")


def folder_for(grid: Grid, out: str | os.PathLike[str] | None) -> Folder:
    """Returns the run folder for a grid.

    The default depends only on the task and the preset, so that repeating a command resumes it.
    """
    if not isinstance(grid, Grid):
        raise SettingsError(
            f"Expected one fasticl.Grid, not a {type(grid).__name__}. To train several grids, call train on each "
            "with the same folder."
        )
    if out is None and grid.cells[0].origin:
        raise SettingsError("--from needs --out, to name another folder for the new cells.")
    return Folder(os.path.join("runs", f"{grid.task.name}-{grid.preset}") if out is None else out)


def to_json_value(value: Any) -> Any:
    """Converts arrays, tensors, tuples and ranges to lists or Python numbers, also inside dictionaries and lists."""
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [to_json_value(item) for item in value] if isinstance(value, list | tuple | range) else value


def eval_options(name: str | None = None, prompts: Any = None, baselines: Any = True, **options: Any) -> dict[str, Any]:
    """Returns the options of an evaluation in the form in which a run folder stores them.

    `baselines` is a list of names, or a switch for all or none. `name` defaults to the probe's name, or else to 'eval'.
    """
    if not isinstance(options.get("where", {}), dict | None):
        raise SettingsError("'where' must be a table of the cells' settings, like { model = \"lstm\" }.")
    options = {key: value for key, value in options.items() if key != "where" or value}
    name = str(options.get("probe") or "eval").strip() if name is None else name
    if isinstance(baselines, list | tuple):
        names = Setting("baselines", "choice", "", choices=catalog.BASELINES).values(baselines) if baselines else ()
    else:
        names = catalog.BASELINES if Setting("baselines", "switch", True).one(baselines or False) else ()
    return to_json_value({"name": name, "prompts": prompts, "baselines": names, **options})
