"""A fast path lists the settings that it implements. A cell with any other away from its default cannot take it.

So a setting that a fast path has never heard of costs speed, never a wrong answer.
"""

from collections.abc import Container
from typing import Any, Generic, TypeVar

from fasticl.grid.cell import Cell
from fasticl.settings import catalog
from fasticl.settings.setting import format_value, option_name
from fasticl.tasks.prompts import MAX_ONE_HOT

T = TypeVar("T")
Settings = dict[str, Any]
_OPTIMISER = [setting.name for setting in catalog.OPTIMISER]
# What the loop around a step looks after, on every path. Any other training setting is the model's path's to declare.
_LOOP = "seed steps batch optimiser lr warmup schedule decay test_prompts evals snapshots"
_IN_THE_STEP = [setting.name for setting in catalog.TRAINING if setting.name not in (*_LOOP.split(), *_OPTIMISER)]


class FastPath(Generic[T]):
    """`settings` are implemented at any value. A choice can gain values, so it is listed with those that are.

    So is a count of which only some values are.
    """

    def __init__(self, code: T, settings: str, **choices: Container[Any]) -> None:
        self.code, self.settings, self.choices = code, set(settings.split()), choices

    def lacks(self, settings: Settings) -> str | None:
        """The first of these settings that it does not implement, as an option."""
        for name, value in settings.items():
            setting = catalog.SETTINGS[name]
            always = name in self.settings and setting.kind != "choice"
            declared = always or value in self.choices.get(name, ())
            if not declared and value != setting.default:
                return f"{option_name(name)} {format_value(value)}"
        return None


def why_no_model_path(paths: dict[str, FastPath[T]], cell: Cell) -> str | None:
    """Why the cell's model must take the general path, if it must."""
    if cell["model"] not in paths:
        return f"{'your own model' if cell.pairing.model.code else cell['model']} has no fused kernels"
    if cell.layout.picks or (cell.layout.symbols and cell.layout.features > MAX_ONE_HOT):
        return "the fused kernels take small vocabularies, and the same positions to read in every prompt"
    lacking = paths[cell["model"]].lacks(dict(cell.model.settings) | {name: cell[name] for name in _IN_THE_STEP})
    return lacking and f"the fused kernels do not implement {lacking}"


def task_path(paths: dict[str, FastPath[T]], cell: Cell) -> T | None:
    path = paths.get(cell.pairing.task.name)
    return path.code if path and not path.lacks(cell.task_arguments) else None


def optimiser_path(paths: dict[str, FastPath[T]], cell: Cell) -> T | None:
    path = paths.get(cell["optimiser"])
    return path.code if path and not path.lacks({name: cell[name] for name in _OPTIMISER}) else None
