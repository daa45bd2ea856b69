"""The options of `train` and `train-grid` that say how to run, not what."""

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any

from fasticl.errors import SettingsError
from fasticl.grid.grid import Grid
from fasticl.settings import catalog
from fasticl.settings.setting import Setting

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
class Options:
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

    def __post_init__(self) -> None:
        for setting in _SETTINGS:
            if getattr(self, setting.name) is not None:
                setattr(self, setting.name, setting.one(getattr(self, setting.name)))
        if not isinstance(self.out, str | os.PathLike | None):
            raise SettingsError("'out' must be a path in quotes.")
        if not isinstance(self.slurm, dict | None):
            raise SettingsError("'slurm' must be a table.")


def path_for(grid: Grid, out: str | os.PathLike[str] | None) -> str | os.PathLike[str]:
    """By default the same for the same task and preset, so that a command that is run again carries on."""
    if not isinstance(grid, Grid):
        raise SettingsError(
            f"This takes one fasticl.Grid, not a {type(grid).__name__}. Train several in turn, to one folder."
        )
    if out is None and grid.listed is not None:
        raise SettingsError("--from needs --out, another folder for the new cells.")
    return os.path.join("runs", f"{grid.task.name}-{grid.preset}") if out is None else out


def baseline_names(given: Any) -> tuple[Any, ...]:
    """From a switch, for all or none, or from a list of names."""
    if isinstance(given, list | tuple):
        return Setting("baselines", "choice", "", choices=catalog.BASELINES).values(given) if given else ()
    return catalog.BASELINES if Setting("baselines", "switch", True).one(given or False) else ()


def eval_options(name: str = "eval", prompts: Any = None, baselines: Any = True, **questions: Any) -> dict[str, Any]:
    """As JSON can hold them."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(own) for key, own in value.items()}
        value = value.tolist() if hasattr(value, "tolist") else value
        return (
            [plain(own) for own in value]
            if isinstance(value, list | tuple | range)
            else "inf"
            if value == math.inf
            else value
        )

    return plain({"name": name, "prompts": prompts, "baselines": baseline_names(baselines), **questions})


RUN_OPTIONS = tuple(field.name for field in dataclasses.fields(Options))
