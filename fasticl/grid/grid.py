"""A grid: the cells that a set of swept settings makes."""

import itertools
import math
import re
import shlex
import warnings
from collections.abc import Iterator
from typing import Any

from fasticl.errors import SettingsError
from fasticl.grid import components
from fasticl.grid.cell import Cell, Origin, snapshot_steps
from fasticl.grid.components import Component
from fasticl.grid.machine import default_preset
from fasticl.settings import catalog
from fasticl.settings.presets import preset_values
from fasticl.settings.setting import MOST_CELLS, Setting, Value, choice, flag, show, suggest

Sweeps = dict[str, tuple[Value, ...]]
_FOLLOWS = re.compile(r"([a-z_][\w-]*)(?:([*/])(\d+(?:\.\d+)?))?")  # like width/16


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


def _take_followers(given: dict[str, Any]) -> dict[str, str]:
    """Takes out the numbers that are given as another setting, times or over a constant."""
    found = {}
    for name, value in list(given.items()):
        match = _FOLLOWS.fullmatch(value.replace(" ", "")) if isinstance(value, str) else None
        leader = match[1].replace("-", "_") if match else ""
        numeric = name in catalog.SETTINGS and catalog.SETTINGS[name].kind in ("count", "pool", "real")
        if (
            match
            and leader != name
            and (match[2] or numeric)
            and (leader in catalog.SETTINGS or (match[2] and leader in given))
        ):
            if match[2] == "/" and not float(match[3]):
                raise SettingsError(f"{flag(name)} {value}: that divides by zero.")
            found[name] = leader + (match[2] + match[3] if match[2] else "")
            del given[name]
    return found


def followed(grid: "Grid", model: Component, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, with those that follow another worked out."""
    known, settings = _settings_of(grid, model), dict(settings)
    for name, rule in grid.follows.items():
        if name in known and (match := _FOLLOWS.fullmatch(rule)):
            leader, sign, number = match.groups()
            if leader in grid.follows or not isinstance(settings.get(leader), int | float):
                raise SettingsError(f"{flag(name)} {rule}: {leader} must be a number that {model.name} is given.")
            value = settings[leader] / float(number) if sign == "/" else settings[leader] * float(number or 1)
            try:
                settings[name] = known[name].one(float(show(value)))
            except SettingsError as error:
                raise SettingsError(f"With {flag(leader)} {show(settings[leader])}, {rule} makes {error}") from None
    return settings


def _warn_of_idle_settings(grid: "Grid") -> None:
    own = {name for part in (grid.task, *grid.models.values()) if part.fingerprint for name in part.settings}
    for name in sorted(grid.sweeps.keys() & catalog.NEEDS.keys() - own):
        other, acts, values = catalog.NEEDS[name]
        idle = [not acts(cell[other]) for cell in grid.cells if name in cell.settings and other not in own]
        swept = len(grid.sweeps[name]) > 1
        if any(idle) and (swept or all(idle)):
            copies = ", so the same model is trained under several labels" if swept else ""
            warnings.warn(f"{flag(name)} has no effect unless {flag(other)} is {values}{copies}.", stacklevel=3)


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
        self.follows = _take_followers(given)  # settings that are worked out from another
        if preset is not None:
            preset = choice("preset", preset, catalog.PRESETS)
        if all(isinstance(part, str) and ":" not in part for part in [task, *listed(model)]):
            _read(given, catalog.SETTINGS)  # most bad input stops here, before torch is imported
        self.task = components.find("task", task)
        self.models = {found.name: found for found in (components.find("model", one) for one in listed(model))}
        if not self.models:
            raise SettingsError("The list of models is empty. Name at least one.")
        self.preset: str = preset or default_preset()
        self.sweeps = read_settings(self, given)
        self.defaults = {name: self._preset_defaults(model) for name, model in self.models.items()}
        self.listed: list[tuple[dict[str, Any], Origin]] | None = None  # the cells, if they go on from stored ones
        self.words: list[str] = []  # the options that make those
        self.cells = _expand(self)
        _warn_of_idle_settings(self)
        self.varied: list[str] = []  # settings in which the other grids of a recipe differ from this one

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
            for name, setting in _settings_of(self, model).items()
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


def _settings_of(grid: Grid, model: Component) -> dict[str, Setting]:
    task, both = grid.task, grid.task.settings.keys() & model.settings.keys()
    for name in both if task.fingerprint and model.fingerprint else both - catalog.ADDED:
        raise SettingsError(f"Task {task.name} and model {model.name} both have a setting '{name}'. Rename one.")
    own = task.settings if task.fingerprint else {}
    return task.settings | model.settings | own | {setting.name: setting for setting in catalog.TRAINING}


def read_settings(grid: Grid, given: dict[str, Any]) -> Sweeps:
    """Refuses any that neither the grid's task nor one of its models has."""
    users_last = sorted(grid.models.values(), key=lambda model: bool(model.fingerprint))  # so their names win
    known = {name: setting for model in users_last for name, setting in _settings_of(grid, model).items()}
    for name in {*given, *grid.follows} - known.keys() - {"seeds"}:
        if name in catalog.SETTINGS:
            raise SettingsError(
                f"{flag(name)} is not a setting of task {grid.task.name} or model {' or '.join(grid.models)}. "
                "Leave it out, or choose another --task or --model."
            )
        raise SettingsError(f"There is no setting '{name}'. {suggest(name, [*known, 'seeds'])}")
    return _read(given, known)


def setting_of(grid: Grid, name: str) -> Setting | None:
    return next((known[name] for model in grid.models.values() if name in (known := _settings_of(grid, model))), None)


def _expand(grid: Grid) -> list[Cell]:
    if grid.listed is not None:
        return [Cell(grid.task, grid.models[settings["model"]], settings, origin) for settings, origin in grid.listed]
    cells = []
    taken = catalog.ADDED & {name for model in grid.models.values() if model.fingerprint for name in model.settings}
    for name, model in grid.models.items():
        swept = (grid.sweeps.keys() & grid.defaults[name].keys()) - (set() if model.fingerprint else taken)
        # Seeds go outermost: neighbouring cells then share test prompts, and each seed's diagram ends in turn.
        names = sorted(swept, key=lambda name: (name != "seed", name))
        for values in itertools.product(*(grid.sweeps[name] for name in names)):
            settings = grid.defaults[name] | dict(zip(names, values))
            cells.append(Cell(grid.task, model, followed(grid, model, settings) if grid.follows else settings))
            cells[-1].check()
    return cells


def adopt(
    grid: Grid, task: Component, models: dict[str, Component], defaults: dict[str, dict[str, Value]], sweeps: Sweeps
) -> None:
    """Takes a folder's names for the code and the values, and its record of the preset, so that its cells are found."""
    merged = {
        name: values | catalog.as_released(values) | defaults[name] if name in defaults else values
        for name, values in grid.defaults.items()
    }
    if (task, models, merged, sweeps) != (grid.task, grid.models, grid.defaults, grid.sweeps):
        grid.task, grid.models, grid.defaults, grid.sweeps = task, models, merged, sweeps
        grid.cells = _expand(grid)


def options_of(grid: Grid) -> list[str]:
    """The options of `train-grid` that make this grid."""
    if grid.listed is not None:
        return grid.words
    words = ["--task", grid.task.source or grid.task.name, "--preset", grid.preset]
    words += ["--model", ",".join(model.source or model.name for model in grid.models.values())]
    for name, values in grid.sweeps.items():
        if name == "seed" and values == tuple(range(len(values))):
            words += ["--seeds", str(len(values))]
        else:
            exact = (show(v) if not isinstance(v, float) or float(show(v)) == v else repr(v) for v in values)
            words += [flag(name), ",".join(exact)]
    return words + [word for name, rule in grid.follows.items() for word in (flag(name), rule)]
