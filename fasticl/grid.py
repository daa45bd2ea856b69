"""A grid: the cells that a set of swept settings makes."""

import itertools
import math
import shlex
from collections.abc import Iterator
from typing import Any

from fasticl import catalog, components
from fasticl.cell import Cell
from fasticl.components import Component
from fasticl.errors import SettingsError
from fasticl.presets import default_preset, preset_values
from fasticl.settings import MOST_CELLS, Setting, Value, flag, show, suggest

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
            preset = Setting("preset", "choice", "", choices=catalog.PRESETS).one(preset)
        if all(isinstance(part, str) and ":" not in part for part in [task, *listed(model)]):
            _read(given, catalog.SETTINGS)  # most bad input stops here, before torch is imported
        self._task = components.find("task", task)
        self._models = {found.name: found for found in (components.find("model", one) for one in listed(model))}
        if not self._models:
            raise SettingsError("The list of models is empty. Name at least one.")
        self.preset: str = preset or default_preset()
        known = {name: setting for model in self._models.values() for name, setting in self._settings_of(model).items()}
        for name in given.keys() - known.keys() - {"seeds"}:
            if name in catalog.SETTINGS:
                raise SettingsError(
                    f"{flag(name)} is not a setting of task {self._task.name} or model {' or '.join(self._models)}. "
                    "Leave it out, or choose another --task or --model."
                )
            raise SettingsError(f"There is no setting '{name}'. {suggest(name, [*known, 'seeds'])}")
        self._sweeps = _read(given, known)
        self._defaults = {name: self._preset_defaults(model) for name, model in self._models.items()}
        self._cells = self._expand(self._sweeps)

    def _settings_of(self, model: Component) -> dict[str, Setting]:
        for name in self._task.settings.keys() & model.settings.keys():
            raise SettingsError(
                f"Task {self._task.name} and model {model.name} both have a setting '{name}'. Rename one."
            )
        return self._task.settings | model.settings | {setting.name: setting for setting in catalog.TRAINING}

    def _preset_defaults(self, model: Component) -> dict[str, Value]:
        preset = preset_values(self.preset, self._task.name, model.name)
        own = {name for component in (self._task, model) if component.fingerprint for name in component.settings}
        return {
            name: setting.default if name in own else preset.get(name, setting.default)
            for name, setting in self._settings_of(model).items()
        }

    def _expand(self, sweeps: Sweeps) -> list[Cell]:
        cells = []
        for name, model in self._models.items():
            # Seeds go outermost: neighbouring cells then share test prompts, and each seed's diagram ends in turn.
            names = sorted(sweeps.keys() & self._defaults[name].keys(), key=lambda name: (name != "seed", name))
            for values in itertools.product(*(sweeps[name] for name in names)):
                cell = Cell(self._task, model, self._defaults[name] | dict(zip(names, values)))
                cell.check()
                cells.append(cell)
        return cells

    def _adopt(self, defaults: dict[str, dict[str, Value]]) -> None:
        """Takes a folder's record of the preset, so that a run carries on though a later release changes the preset."""
        merged = {name: values | defaults.get(name, {}) for name, values in self._defaults.items()}
        if merged != self._defaults:
            self._defaults = merged
            self._cells = self._expand(self._sweeps)

    def _command(self) -> list[str]:
        """The options of `train-grid` that make this grid."""
        words = ["--task", self._task.source or self._task.name, "--preset", self.preset]
        words += ["--model", ",".join(model.source or model.name for model in self._models.values())]
        for name, values in self._sweeps.items():
            if name == "seed" and values == tuple(range(len(values))):
                words += ["--seeds", str(len(values))]
            else:
                exact = (show(v) if not isinstance(v, float) or float(show(v)) == v else repr(v) for v in values)
                words += [flag(name), ",".join(exact)]
        return [shlex.quote(word) for word in words]

    @property
    def axes(self) -> list[str]:
        """The settings that tell cells apart, as the tables name them: the task's own axes, seed, and all swept."""
        swept = ["model"] * (len(self._models) > 1) + [name for name, values in self._sweeps.items() if len(values) > 1]
        return list(dict.fromkeys([*self._task.cls.axes, "seed", *swept]))  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return len(self._cells)

    def __iter__(self) -> Iterator[dict[str, Value]]:
        """Each cell's resolved settings."""
        return (dict(cell.settings) for cell in self._cells)

    def __repr__(self) -> str:
        return f"<Grid of {len(self)} cells: {' '.join(self._command())}>"
