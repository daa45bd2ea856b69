"""Defines `Grid`, which expands swept settings into cells."""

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
from fasticl.grid.components import Component
from fasticl.grid.condition_warnings import warn_of_conditions
from fasticl.grid.derived_settings import DerivedSettings, apply_rules, find_rules, source_of
from fasticl.grid.equivalent import corrections, distinct, merged
from fasticl.grid.short_runs import SCALED_SETTINGS, check_warmup_ends, scaled_to_steps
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
    """A set of models to train, with one cell for every combination of the given settings.

    The preset supplies each setting that you leave out. Creating a grid validates it but trains nothing: pass it to
    `fasticl.train` for that. A grid cannot be changed after it is created.

    `len(grid)` is the number of cells, and iterating over a grid yields each cell's settings as a dictionary.
    Combinations that describe the same model are merged into one cell.

    Args:
        task: The name of a built-in task, a `"file.py:Name"`, or a subclass of `fasticl.Task`.
        model: The name of a built-in model, a `"file.py:Name"`, or a subclass of `torch.nn.Module`. Give a list to
            sweep several. The default is `"transformer"`, or `"hybrid"` if you give the setting `blocks`.
        preset: `"laptop"`, `"small"` or `"paper"`. The default is `"laptop"` on every machine.
        **settings: Settings of the task, the model and the training. Each takes one value, a sequence of values, or
            a sweep in the syntax of the command line, such as `"15:180:15"`. `seeds=K` gives seeds 0 to K-1.
            `optimiser` also takes a `"file.py:Name"` or a subclass of `torch.optim.Optimizer`.

    Raises:
        SettingsError: If a name is unknown, a value is invalid, the settings cannot be used together, or the grid
            would have more than a million cells.
        UserCodeError: If a user-defined task, model or optimiser cannot be loaded, or fails fasticl's checks.

    Example:
        >>> grid = fasticl.Grid("cap", phi="60:180:60", n=[4, "inf"], seeds=2, preset="laptop")
        >>> len(grid)
        12
        >>> grid.axes
        ['phi', 'n', 'seed']
        >>> first = next(iter(grid))
        >>> first["phi"], first["n"], first["width"]  # the width comes from the preset
        (60.0, 4, 16)
    """

    def __init__(self, task: Any = "cap", *, model: Any = None, preset: str | None = None, **settings: Any) -> None:
        if preset is not None:
            preset = choice("preset", preset, catalog.PRESETS)
        if all(isinstance(part, str) and ":" not in part for part in [task, *as_list(model or "")]):
            given = catalog.canonical(settings)
            if not any(map(components.names_a_class, as_list(given.get("optimiser", "")))):
                read_sweeps(given, catalog.SETTINGS)  # fail before torch is imported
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
        self.preset: str = preset or catalog.DEFAULT_PRESET
        self.preset_is_given = preset is not None
        self.defaults = {name: _preset_defaults(self.preset, pairing) for name, pairing in self.pairings.items()}

        settings, optimisers = take_optimisers(settings)
        pairings = [pairing.with_optimiser(one) for pairing in self.pairings.values() for one in optimisers or [None]]
        given, self.follows = read_given(settings, pairings)
        sweeps = {pairing: read_pairing_sweeps(given, pairing) for pairing in pairings}
        self.sweeps = joined_sweeps(sweeps.values(), optimisers)
        self._as_given = distinct(
            self._fitted(cell, self.defaults)
            for pairing in pairings
            for cell in expand(
                pairing, self.defaults[pairing.model.name] | pairing.optimiser_defaults, sweeps[pairing], self.follows
            )
        )
        self._set_cells(self._as_given)

    def _set_cells(self, as_given: Sequence[Cell]) -> None:
        """Merges equivalent cells into `self.cells`, and warns about given values that have no effect."""
        self.cells = merged(as_given)
        # Maps each (setting, value) that was replaced in some cell to the reason.
        self.corrected = {(name, cell[name]): why for cell in as_given for name, (_, why) in corrections(cell).items()}
        check_warmup_ends(self.cells)
        _warn_of_inactive_settings(self.cells, self.sweeps)
        warn_of_conditions(self.cells)
        for (name, value), why in self.corrected.items():
            if name in self.sweeps:
                warnings.warn(
                    f"{option_name(name)} {format_value(value)} has no effect, and makes no more cells, {why}.",
                    stacklevel=5,
                )

    @property
    def optimisers(self) -> dict[str, Component]:
        """The user's optimisers among the cells, by name."""
        return {one.name: one for pairing in {cell.pairing for cell in self.cells} if (one := pairing.optimiser)}

    @property
    def columns(self) -> VaryingColumns:
        return find_columns((cell.effective for cell in self.cells), self.task.cls.axes, self.follows)

    @property
    def axes(self) -> list[str]:
        """The settings that tell cells apart, as tables name them: the task's own axes, `seed`, and any swept ones."""
        return self.columns.axes

    def _fitted(self, cell: Cell, defaults: Mapping[str, Settings]) -> Cell:
        """Scales the cell's warm-up and curriculum to its steps, unless the user gave them or a rule reads them."""
        given = {*self.sweeps, *self.follows, *map(source_of, self.follows.values())}
        names = (cell.pairing.built_in_names.get(argument) for argument in SCALED_SETTINGS)
        return scaled_to_steps(cell, defaults[cell["model"]], [name for name in names if name and name not in given])

    def cells_under(self, defaults: Mapping[str, Settings], fits: bool) -> tuple[Cell, ...]:
        """Returns the cells, before merging, that the grid would have with other preset values.

        A run folder keeps the preset values that it was created with. `defaults` holds those values for each model, and
        `fits` says whether the warm-up and the curriculum are scaled down for short runs.
        """
        if fits and all(current.items() <= defaults[model].items() for model, current in self.defaults.items()):
            return self._as_given
        others = {
            model: {name: defaults[model][name] for name in current if name not in self.sweeps}
            for model, current in self.defaults.items()
        }

        def under_others(cell: Cell) -> Iterator[Cell]:
            kept = {name: cell[name] for name in cell.pairing.optimiser_defaults}
            return expand(cell.pairing, cell.settings | others[cell["model"]] | kept, {}, self.follows)

        cells = itertools.chain.from_iterable(map(under_others, self._as_given))
        return distinct(self._fitted(cell, defaults) if fits else cell for cell in cells)

    def options(self, folder: Path = Path()) -> list[str]:
        """Returns the options of `train-grid` that describe this grid when the command is run in `folder`.

        A user-defined class is given by its name alone, without its file.
        """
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
        """Yields each cell's settings, including those that come from the preset."""
        return (dict(cell.settings) for cell in self.cells)

    def __repr__(self) -> str:
        return f"<Grid of {len(self)} cells: {shlex.join(self.options())}>"


def _preset_defaults(preset: str, pairing: Pairing) -> Settings:
    """Returns the value that each setting of a task and a model has if the user does not give it."""
    values = preset_values(preset, pairing.task.name, pairing.model.name)
    defaults = {name: setting.default for name, setting in pairing.settings.items()}
    return defaults | {
        name: values[argument] for argument, name in pairing.built_in_names.items() if argument in values
    }


def take_optimisers(settings: Mapping[str, Any]) -> tuple[Settings, list[Component | None]]:
    """Takes the user's optimisers out of the given settings, and returns the other settings and those optimisers.

    The list starts with None if `optimiser` also names built-in ones, and is empty if `optimiser` is not given.
    """
    settings, optimisers = dict(settings), dict[str | None, Component | None]()
    for key in [key for key in settings if "optimiser" in catalog.canonical({key: None})]:
        named = [one for one in as_list(settings[key]) if components.names_a_class(one)]
        if not named:
            return settings, [None]
        if built_in := [one for one in as_list(settings.pop(key)) if one not in named]:
            settings[key], optimisers[None] = built_in, None
        for component in (components.find("optimiser", one) for one in dict.fromkeys(named)):
            if optimisers.setdefault(component.name, component) is not component:
                raise SettingsError(f"--optimiser names two classes called {component.name}. Rename one.")
    return settings, list(optimisers.values())


def read_pairing_sweeps(given: Settings, pairing: Pairing) -> Sweeps:
    """Calls `read_sweeps` for one pairing. Any value of `optimiser` in `given` is for the built-in optimisers."""
    kept = {name: value for name, value in given.items() if name != "optimiser" or not pairing.optimiser}
    return read_sweeps(kept, pairing.settings)


def joined_sweeps(sweeps: Iterable[Sweeps], optimisers: Sequence[Component | None]) -> Sweeps:
    """Joins the sweeps of a grid's pairings, with the names of the user's optimisers."""
    joined = {name: values for each in sweeps for name, values in each.items()}
    names = [optimiser.name for optimiser in optimisers if optimiser]
    return joined | ({"optimiser": (*joined.get("optimiser", ()), *names)} if names else {})


def read_given(settings: Mapping[str, Any], pairings: Iterable[Pairing]) -> tuple[Settings, DerivedSettings]:
    """Returns the given settings under their canonical names, and the rules of those that are derived.

    It raises `SettingsError` for a setting that neither the task nor any of the models has.
    """
    pairings = list(pairings)
    known = {name: setting for pairing in pairings for name, setting in pairing.settings.items()}
    given = catalog.canonical(settings, [*known, "seeds"])
    if foreign := [name for name in given if name in catalog.SETTINGS and name not in known]:
        models = " or ".join(dict.fromkeys(pairing.model.name for pairing in pairings))
        raise SettingsError(
            f"{option_name(foreign[0])} is not a setting of task {pairings[0].task.name} or model {models}. "
            "Leave it out, or choose another --task or --model."
        )
    reject_unknown(given, [*known, "seeds"], "There is no setting")
    return given, find_rules(given, known)


def read_sweeps(given: Settings, known: Mapping[str, Setting]) -> Sweeps:
    """Parses each given setting that `known` has into its values, and refuses a grid of too many cells."""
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
    """Yields a validated cell for each combination of the swept values. `base` supplies the other settings."""
    sweeps = dict(sweeps)
    for argument, most_thorough in catalog.THOROUGHNESS.items():
        if (name := pairing.built_in_names.get(argument)) in sweeps:
            sweeps[name] = (most_thorough(sweeps[name]),)
    # Seeds go outermost: neighbouring cells then share test prompts, and the seeds' diagrams finish in turn.
    names = sorted(sweeps, key=lambda name: (name != "seed", name))
    for values in itertools.product(*(sweeps[name] for name in names)):
        settings = {"model": pairing.model.name} | base | dict(zip(names, values))
        cell = Cell(pairing, apply_rules(rules, settings, pairing.settings), origin)
        cell.check()
        yield cell


def _warn_of_inactive_settings(cells: Sequence[Cell], sweeps: Sweeps) -> None:
    for name in sweeps.keys() & {*catalog.ACTS_IF, *catalog.THOROUGHNESS, *catalog.OPTIMISER_ARGUMENTS}:
        with_setting = [cell for cell in cells if cell.pairing.built_in_names.get(name) == name]
        if with_setting and name in catalog.THOROUGHNESS and len(sweeps[name]) > 1:
            warnings.warn(
                f"{option_name(name)} changes only how a model is evaluated, so each model is trained once and "
                f"evaluated with {option_name(name)} {with_setting[0][name]}. To evaluate stored models in other ways, "
                "use `fasticl eval`.",
                stacklevel=6,
            )
        elif with_setting and all(name in cell.inactive for cell in with_setting):
            optimiser = with_setting[0].pairing.optimiser if name in catalog.OPTIMISER_ARGUMENTS else None
            condition = f"the constructor of {optimiser.name} has it" if optimiser else catalog.ACTS_IF[name].words
            warnings.warn(
                f"{option_name(name)} has no effect, and makes no more cells, unless {condition}.", stacklevel=6
            )
