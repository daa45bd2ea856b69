"""A grid: the cells that a set of swept settings makes."""

import itertools
import math
import shlex
from collections.abc import Iterator
from typing import Any

from fasticl.errors import SettingsError
from fasticl.grid import components
from fasticl.grid.cell import Cell, snapshot_steps
from fasticl.grid.components import Component
from fasticl.grid.machine import default_preset
from fasticl.settings import catalog
from fasticl.settings.presets import preset_values
from fasticl.settings.setting import MOST_CELLS, Setting, Value, choice, flag, show, suggest

Sweeps = dict[str, tuple[Value, ...]]


def canonical(settings: dict[str, Any]) -> dict[str, Any]:
    """The same settings under their own names: dashes become underscores, and aliases are resolved."""
    named: dict[str, Any] = {}
    for given, value in settings.items():
        name = catalog.ALIASES.get(given.replace("-", "_"), given.replace("-", "_"))
        if name in named:
            raise SettingsError(f"{flag(name)} is given twice, under two spellings. Keep one.")
        named[name] = value
    return named


def _read(given: dict[str, Any], known: dict[str, Setting]) -> Sweeps:
    """Reads the given settings that `known` has, and refuses a grid too large to list."""
    sweeps: Sweeps = {}
    for name, value in given.items():
        if name == "seeds":
            sweeps["seed"] = tuple(range(catalog.SEEDS.one(value)))
        elif name == "snapshots":  # a list of steps, not a sweep
            sweeps[name] = (value.replace(" ", "") if isinstance(value, str) else _steps_text(value),)
        elif name in known:
            sweeps[name] = known[name].values(value)
    size = math.prod(len(values) for values in sweeps.values())
    if size > MOST_CELLS:
        sizes = " x ".join(f"{len(values):,} {name}" for name, values in sweeps.items() if len(values) > 1)
        raise SettingsError(f"That is {size:,} cells ({sizes}); the most is {MOST_CELLS:,}. Sweep fewer values.")
    return sweeps


def _steps_text(steps: Any) -> str:
    return ",".join(map(str, Setting("snapshots", "count", 0, low=0).values(steps)))


def listed(given: Any) -> list[Any]:
    if isinstance(given, str):
        return given.split(",")
    return list(given) if isinstance(given, list | tuple) else [given]


class Grid:
    """Every combination of the given settings; the preset fills in the rest.

    A setting takes a value, a sequence, or text as on the command line:

        Grid(phi="15:180:15", n=[4, 64, "inf"], seeds=4)

    `task` and `model` take a built-in name, 'file.py:Name' or a class; `model` may be a list.
    """

    def __init__(
        self, task: Any = "cap", *, model: Any = "transformer", preset: str | None = None, **settings: Any
    ) -> None:
        given = canonical(settings)
        if "seeds" in given and "seed" in given:
            raise SettingsError("--seeds K means seeds 0 to K-1, and --seed lists them. Give one of the two.")
        if preset is not None:
            preset = choice("preset", preset, catalog.PRESETS)
        if all(isinstance(part, str) and ":" not in part for part in [task, *listed(model)]):
            _read(given, catalog.SETTINGS)  # most bad input stops here, before torch is imported
        self.task = components.find("task", task)
        self.models = {found.name: found for found in (components.find("model", one) for one in listed(model))}
        if not self.models:
            raise SettingsError("The list of models is empty. Name at least one.")
        self.preset: str = preset or default_preset()
        users_last = sorted(self.models.values(), key=lambda model: bool(model.fingerprint))  # so their names win
        known = {name: setting for model in users_last for name, setting in self._settings_of(model).items()}
        for name in given.keys() - known.keys() - {"seeds"}:
            if name in catalog.SETTINGS:
                raise SettingsError(
                    f"{flag(name)} is not a setting of task {self.task.name} or model {' or '.join(self.models)}. "
                    "Leave it out, or choose another --task or --model."
                )
            raise SettingsError(f"There is no setting '{name}'. {suggest(name, [*known, 'seeds'])}")
        self.sweeps = _read(given, known)
        self.defaults = {name: self._preset_defaults(model) for name, model in self.models.items()}
        self.cells = _expand(self)
        self.varied: list[str] = []  # settings in which the other grids of a recipe differ from this one

    def _settings_of(self, model: Component) -> dict[str, Setting]:
        both = self.task.settings.keys() & model.settings.keys()
        for name in both if self.task.fingerprint and model.fingerprint else both - catalog.ADDED:
            raise SettingsError(
                f"Task {self.task.name} and model {model.name} both have a setting '{name}'. Rename one."
            )
        own = self.task.settings if self.task.fingerprint else {}
        return self.task.settings | model.settings | own | {setting.name: setting for setting in catalog.TRAINING}

    def _preset_defaults(self, model: Component) -> dict[str, Value]:
        preset = preset_values(self.preset, self.task.name, model.name)
        (snapshots,) = self.sweeps.get("snapshots", ("",))
        if self.preset == "laptop" and snapshots and not str(snapshots).startswith("log:"):
            last = snapshot_steps(str(snapshots), 10**8)[-1]
            if int(preset["steps"]) < last <= 10_000:  # the first release trained this long, so programs may ask for it
                preset["steps"] = 10_000
        own = {name for component in (self.task, model) if component.fingerprint for name in component.settings}
        return {
            name: setting.default if name in own else preset.get(name, setting.default)
            for name, setting in self._settings_of(model).items()
        }

    @property
    def axes(self) -> list[str]:
        """The settings that tell cells apart, as the tables name them: the task's own axes, seed, and all swept."""
        swept = [name for name, values in {"model": self.models, **self.sweeps}.items() if len(values) > 1]
        return list(dict.fromkeys([*self.task.cls.axes, "seed", *swept, *self.varied]))

    def __len__(self) -> int:
        return len(self.cells)

    def __iter__(self) -> Iterator[dict[str, Value]]:
        """Each cell's resolved settings."""
        return (dict(cell.settings) for cell in self.cells)

    def __repr__(self) -> str:
        return f"<Grid of {len(self)} cells: {shlex.join(options_of(self))}>"


def _expand(grid: Grid) -> list[Cell]:
    cells = []
    taken = catalog.ADDED & {name for model in grid.models.values() if model.fingerprint for name in model.settings}
    for name, model in grid.models.items():
        swept = (grid.sweeps.keys() & grid.defaults[name].keys()) - (set() if model.fingerprint else taken)
        # Seeds go outermost: neighbouring cells then share test prompts, and each seed's diagram ends in turn.
        names = sorted(swept, key=lambda name: (name != "seed", name))
        for values in itertools.product(*(grid.sweeps[name] for name in names)):
            cells.append(Cell(grid.task, model, grid.defaults[name] | dict(zip(names, values))))
            cells[-1].check()
    return cells


def adopt_defaults(grid: Grid, defaults: dict[str, dict[str, Value]]) -> None:
    """Takes a folder's record of the preset, so that a run carries on though a later release changes the preset."""
    merged = {
        name: values | catalog.as_released(values) | defaults[name] if name in defaults else values
        for name, values in grid.defaults.items()
    }
    if merged != grid.defaults:
        grid.defaults = merged
        grid.cells = _expand(grid)


def options_of(grid: Grid) -> list[str]:
    """The options of `train-grid` that make this grid."""
    words = ["--task", grid.task.source or grid.task.name, "--preset", grid.preset]
    words += ["--model", ",".join(model.source or model.name for model in grid.models.values())]
    for name, values in grid.sweeps.items():
        if name == "seed" and values == tuple(range(len(values))):
            words += ["--seeds", str(len(values))]
        else:
            exact = (show(v) if not isinstance(v, float) or float(show(v)) == v else repr(v) for v in values)
            words += [flag(name), ",".join(exact)]
    return words
