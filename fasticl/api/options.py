"""The options of `train` and `train-grid` that say how to run, not what."""

import dataclasses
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
    Setting("resolution", "real", 5.0, low=0.001, high=180),
    Setting("budget", "count", 1, low=1),
    Setting("checkpoint_every", "real", 40.0, low=0, high=60),
    Setting("tensorboard", "switch", False),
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
    resolution: float = 5.0
    budget: int | None = None
    checkpoint_every: float = 40.0
    tensorboard: bool = False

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
    return os.path.join("runs", f"{grid.task.name}-{grid.preset}") if out is None else out


def baseline_names(given: Any) -> tuple[Any, ...]:
    """From a switch, for all or none, or from a list of names."""
    if isinstance(given, list | tuple):
        return Setting("baselines", "choice", "", choices=catalog.BASELINES).values(given) if given else ()
    return catalog.BASELINES if Setting("baselines", "switch", True).one(given or False) else ()


RUN_OPTIONS = tuple(field.name for field in dataclasses.fields(Options))
