"""Decides whether a cell can use a fast path: a hand-written kernel for its model, task or optimiser.

Each fast path is a row of a backend's table, and lists the settings that it implements. A cell that changes any other
setting from its default takes the general path. A new setting can therefore slow a run down, but cannot be ignored.
"""

from collections.abc import Container
from typing import Any, Generic, TypeVar

from fasticl.grid.cell import Cell, Settings
from fasticl.settings import catalog
from fasticl.settings.setting import format_value, option_name
from fasticl.tasks.prompts import MAX_ONE_HOT

T = TypeVar("T")
_OPTIMISER_SETTINGS = [setting.name for setting in catalog.OPTIMISER]
# The training loop handles these settings on every path. A model's fast path must declare any other training setting.
_LOOP_SETTINGS = "seed steps batch optimiser lr warmup schedule decay test_prompts evals snapshots"
_IN_THE_STEP = [
    setting.name for setting in catalog.TRAINING if setting.name not in (*_LOOP_SETTINGS.split(), *_OPTIMISER_SETTINGS)
]


class FastPath(Generic[T]):
    """A row of a backend's table: an implementation, `code`, and the settings that it supports.

    `settings` names, separated by spaces, those that are supported at any value. `choices` lists the supported values
    of the others. A setting of kind "choice" must be in `choices`, because it can gain new values.
    """

    def __init__(self, code: T, settings: str, **choices: Container[Any]) -> None:
        self.code, self.settings, self.choices = code, set(settings.split()), choices

    def first_unsupported(self, settings: Settings) -> str | None:
        """Return the first unsupported setting as an option, such as "--norm rms", or None if there is none."""
        for name, value in settings.items():
            setting = catalog.SETTINGS[name]
            at_any_value = name in self.settings and setting.kind != "choice"
            declared = at_any_value or value in self.choices.get(name, ())
            if not declared and value != setting.default:
                return f"{option_name(name)} {format_value(value)}"
        return None


def why_no_model_path(paths: dict[str, FastPath[T]], cell: Cell) -> str | None:
    """Return why the cell's model must take the general path, or None if it can use its row of `paths`."""
    if cell["model"] not in paths:
        return f"{'your own model' if cell.pairing.model.code else cell['model']} has no fused kernels"
    if cell.layout.picks or (cell.layout.symbols and cell.layout.features > MAX_ONE_HOT):
        return "the fused kernels take small vocabularies, and the same positions to read in every prompt"
    unsupported = paths[cell["model"]].first_unsupported(
        dict(cell.model.settings) | {name: cell[name] for name in _IN_THE_STEP}
    )
    return unsupported and f"the fused kernels do not implement {unsupported}"


def task_path(paths: dict[str, FastPath[T]], cell: Cell) -> T | None:
    """Return the code of the row for the cell's task, or None if no row supports the task with its settings."""
    path = paths.get(cell.pairing.task.name)
    return path.code if path and not path.first_unsupported(cell.task_arguments) else None


def optimiser_path(paths: dict[str, FastPath[T]], cell: Cell) -> T | None:
    """Return the code of the row for the cell's optimiser, or None if no row supports it with its settings."""
    path = paths.get(cell["optimiser"])
    return (
        path.code if path and not path.first_unsupported({name: cell[name] for name in _OPTIMISER_SETTINGS}) else None
    )
