"""A grid: the cells that a set of swept settings makes. Once made, it never changes."""

import itertools
import math
import shlex
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fasticl.errors import SettingsError
from fasticl.grid import components
from fasticl.grid.axes import VaryingColumns, find_columns
from fasticl.grid.cell import Cell, Origin, Pairing, Settings
from fasticl.grid.derived_settings import DerivedSettings, apply_rules, find_rules, leader_of
from fasticl.grid.equivalent import corrections, distinct, merged
from fasticl.grid.machine import default_preset
from fasticl.grid.short_runs import FITTED, fitted, refuse_an_endless_warm_up
from fasticl.process import in_float32
from fasticl.settings import catalog
from fasticl.settings.presets import preset_values
from fasticl.settings.setting import (
    MAX_CELLS,
    Setting,
    Value,
    as_list,
    choice,
    format_value,
    option_name,
    reject_unknown,
)

Sweeps = dict[str, tuple[Value, ...]]


class Grid:
    """Every combination of the given settings; the preset fills in the rest.

    A setting takes a value, a sequence, or text as on the command line:

        Grid(phi="15:180:15", n=[4, 64, "inf"], seeds=4)

    `task` and `model` take a built-in name, 'file.py:Name' or a class; `model` may be a list. It is 'transformer' by
    default, and 'hybrid' if `blocks` is given.
    """

    def __init__(self, task: Any = "cap", *, model: Any = None, preset: str | None = None, **settings: Any) -> None:
        if preset is not None:
            preset = choice("preset", preset, catalog.PRESETS)
        if all(isinstance(part, str) and ":" not in part for part in [task, *as_list(model or "")]):
            read_sweeps(catalog.canonical(settings), catalog.SETTINGS)  # most bad input stops here, with no torch
        self._make(task, model, preset, settings)

    @in_float32()
    def _make(self, task: Any, model: Any, preset: str | None, settings: Settings) -> None:
        self.task = components.find("task", task)
        if model is None:
            model = "hybrid" if "blocks" in catalog.canonical(settings).keys() - self.task.settings else "transformer"
        models = [components.find("model", one) for one in as_list(model)]
        if not models:
            raise SettingsError("The list of models is empty. Name at least one.")
        self.pairings = {model.name: Pairing(self.task, model) for model in models}
        self.preset: str = preset or default_preset()
        self.defaults = {name: _preset_defaults(self.preset, pairing) for name, pairing in self.pairings.items()}

        given, self.follows = read_given(settings, self.pairings.values())
        sweeps = {name: read_sweeps(given, pairing.settings) for name, pairing in self.pairings.items()}
        self.sweeps = {name: values for model_sweeps in sweeps.values() for name, values in model_sweeps.items()}
        self._as_given = distinct(
            self._fitted(cell, self.defaults)
            for name, pairing in self.pairings.items()
            for cell in expand(pairing, self.defaults[name], sweeps[name], self.follows)
        )
        self._set_cells(self._as_given)

    def _set_cells(self, as_given: Sequence[Cell]) -> None:
        self.cells = merged(as_given)
        self.corrected = {(name, cell[name]): why for cell in as_given for name, (_, why) in corrections(cell).items()}
        refuse_an_endless_warm_up(self.cells)
        _warn_of_idle_settings(self.cells, self.sweeps)
        for (name, value), why in self.corrected.items():
            if name in self.sweeps:
                warnings.warn(
                    f"{option_name(name)} {format_value(value)} has no effect, and makes no more cells, {why}.",
                    stacklevel=5,
                )

    @property
    def columns(self) -> VaryingColumns:
        return find_columns((cell.effective for cell in self.cells), self.task.cls.axes, self.follows)

    @property
    def axes(self) -> list[str]:
        """The settings that tell cells apart, as the tables name them: the task's own axes, seed, and all swept."""
        return self.columns.axes

    def _fitted(self, cell: Cell, defaults: Mapping[str, Settings]) -> Cell:
        given = {*self.sweeps, *self.follows, *map(leader_of, self.follows.values())}
        names = (cell.pairing.built_in_names.get(argument) for argument in FITTED)
        return fitted(cell, defaults[cell["model"]], [name for name in names if name and name not in given])

    def cells_under(self, defaults: Mapping[str, Settings], fits: bool) -> tuple[Cell, ...]:
        """Its unmerged cells where the preset has these values, by model, and `fits` them to short runs or not."""
        if fits and all(ours.items() <= defaults[model].items() for model, ours in self.defaults.items()):
            return self._as_given
        others = {
            model: {name: defaults[model][name] for name in ours if name not in self.sweeps}
            for model, ours in self.defaults.items()
        }
        moved = (expand(one.pairing, one.settings | others[one["model"]], {}, self.follows) for one in self._as_given)
        cells = itertools.chain.from_iterable(moved)
        return distinct(self._fitted(cell, defaults) if fits else cell for cell in cells)

    def options(self, folder: Path = Path()) -> list[str]:
        """The options of `train-grid` that make this grid, run in `folder`, with a user's classes by name alone."""
        words = ["--task", self.task.name, "--preset", self.preset, "--model", ",".join(self.pairings)]
        for name, values in self.sweeps.items():
            if name == "seed" and values == tuple(range(len(values))):
                words += ["--seeds", str(len(values))]
            else:
                words += [option_name(name), ",".join(map(format_value, values))]
        return words + [word for name, rule in self.follows.items() for word in (option_name(name), rule)]

    def __len__(self) -> int:
        return len(self.cells)

    def __iter__(self) -> Iterator[dict[str, Value]]:
        """Each cell's resolved settings."""
        return (dict(cell.settings) for cell in self.cells)

    def __repr__(self) -> str:
        return f"<Grid of {len(self)} cells: {shlex.join(self.options())}>"


def _preset_defaults(preset: str, pairing: Pairing) -> Settings:
    values = preset_values(preset, pairing.task.name, pairing.model.name)
    defaults = {name: setting.default for name, setting in pairing.settings.items()}
    return defaults | {
        name: values[argument] for argument, name in pairing.built_in_names.items() if argument in values
    }


def read_given(settings: Mapping[str, Any], pairings: Iterable[Pairing]) -> tuple[Settings, DerivedSettings]:
    """The settings under their own names, and the rules among them. It refuses any that no cell would have."""
    pairings = list(pairings)
    known = {name: setting for pairing in pairings for name, setting in pairing.settings.items()}
    given = catalog.canonical(settings, [*known, "seeds"])
    if foreign := [name for name in given if name in catalog.SETTINGS and name not in known]:
        models = " or ".join(pairing.model.name for pairing in pairings)
        raise SettingsError(
            f"{option_name(foreign[0])} is not a setting of task {pairings[0].task.name} or model {models}. "
            "Leave it out, or choose another --task or --model."
        )
    reject_unknown(given, [*known, "seeds"], "There is no setting")
    return given, find_rules(given, known)


def read_sweeps(given: Settings, known: Mapping[str, Setting]) -> Sweeps:
    """The values of the given settings that `known` has. It refuses a grid too large to list."""
    if "seeds" in given and "seed" in given:
        raise SettingsError("--seeds K means seeds 0 to K-1, and --seed lists them. Give one of the two.")
    rules = find_rules(given, catalog.SETTINGS | dict(known))
    sweeps: Sweeps = {}
    for name, value in given.items():
        if name == "seeds":
            sweeps["seed"] = tuple(range(catalog.SEEDS.one(value)))
        elif name == "snapshots" and isinstance(value, str):  # a list of steps, not a sweep
            sweeps[name] = (value.replace(" ", ""),)
        elif name == "snapshots":
            sweeps[name] = (",".join(map(str, Setting(name, "count", 0, low=0).values(value))),)
        elif name in known and name not in rules:
            sweeps[name] = known[name].values(value)
    size = math.prod(len(values) for values in sweeps.values())
    if size > MAX_CELLS:
        sizes = " x ".join(f"{len(values):,} {name}" for name, values in sweeps.items() if len(values) > 1)
        raise SettingsError(f"That is {size:,} cells ({sizes}); the most is {MAX_CELLS:,}. Sweep fewer values.")
    return sweeps


def expand(
    pairing: Pairing, base: Settings, sweeps: Sweeps, rules: DerivedSettings, origin: Origin | None = None
) -> Iterator[Cell]:
    """A checked cell for each combination of the swept values."""
    sweeps = dict(sweeps)
    for argument, most_thorough in catalog.THOROUGHNESS.items():
        if (name := pairing.built_in_names.get(argument)) in sweeps:
            sweeps[name] = (most_thorough(sweeps[name]),)
    # Seeds go outermost: neighbouring cells then share test prompts, and each seed's diagram ends in turn.
    names = sorted(sweeps, key=lambda name: (name != "seed", name))
    for values in itertools.product(*(sweeps[name] for name in names)):
        settings = {"model": pairing.model.name} | base | dict(zip(names, values))
        cell = Cell(pairing, apply_rules(rules, settings, pairing.settings), origin)
        cell.check()
        yield cell


def _warn_of_idle_settings(cells: Iterable[Cell], sweeps: Sweeps) -> None:
    for name in sweeps.keys() & {*catalog.ACTS_IF, *catalog.THOROUGHNESS}:
        having = [cell for cell in cells if cell.pairing.built_in_names.get(name) == name]
        if having and name in catalog.THOROUGHNESS and len(sweeps[name]) > 1:
            warnings.warn(
                f"{option_name(name)} changes only how a model is tested, so each is trained once and tested with "
                f"{option_name(name)} {having[0][name]}. `fasticl eval` asks stored models other questions.",
                stacklevel=6,
            )
        elif having and all(name in cell.inactive for cell in having):
            condition = catalog.ACTS_IF[name].words
            warnings.warn(
                f"{option_name(name)} has no effect, and makes no more cells, unless {condition}.", stacklevel=6
            )
