"""Defines `RecipeDefinition`, which reads a recipe file into its grids, evaluations, figures and claims."""

import os
import re
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from fasticl.errors import FasticlError, RecipeError, SettingsError
from fasticl.grid import components
from fasticl.grid.cell import Settings
from fasticl.grid.grid import Grid
from fasticl.recipes.reading import build, read_toml, sections
from fasticl.runs.options import RUN_OPTIONS, TrainOptions, eval_options
from fasticl.settings import catalog
from fasticl.settings.setting import as_list, choice, reject_unknown, suggest
from fasticl.store.evaluations import table_name
from fasticl.store.manifest import StoredRecipe

if TYPE_CHECKING:
    from fasticl.runs.train import GridTraining

_FOLDER = Path(__file__).parent
_SECTIONS = ("description", "eval", "figure", "claim", "variants", *catalog.PRESETS)
_ROLES = ("task", "model", "optimiser")  # the keys that can name a class
_KEYS = (*catalog.SETTINGS, *_SECTIONS, *RUN_OPTIONS, "task", "model", "preset", "seeds")
_EVAL_KEYS = (
    "name",
    "prompts",
    "baselines",
    "set",
    "step",
    "probe",
    "ablate",
    "where",
    *catalog.EVALUATION_ALIASES,
    *(setting.name for setting in catalog.EVALUATION_SETTINGS),
)


class RecipeDefinition:
    """A parsed recipe. Its public subclass, `fasticl.Recipe`, adds the methods that run it.

    `source` is a TOML file or the name of a built-in recipe, and keyword arguments override the file's keys.
    docs/reference/recipe-file.md lists the keys.
    """

    def __init__(self, source: str | os.PathLike[str], /, preset: str | None = None, **overrides: Any) -> None:
        self.path = RecipeDefinition.find(source)
        table = read_toml(self.path)
        try:
            self._load(catalog.canonical(table, _KEYS), preset, catalog.canonical(overrides, _KEYS))
        except SettingsError as error:
            raise RecipeError(f"{self.path.name}: {error}") from None

    @staticmethod
    def built_in() -> dict[str, Path]:
        """Lists the built-in recipes.

        Returns:
            A dictionary that maps each recipe's name to the path of its TOML file.

        Example:
            >>> fasticl.Recipe.built_in()["cap-transition"].name
            'cap-transition.toml'
        """
        return {path.stem: path for path in sorted(_FOLDER.glob("*.toml"))}

    @staticmethod
    def find(source: str | os.PathLike[str]) -> Path:
        """Returns a recipe's path. Text with no dot or slash names a built-in recipe, and anything else is a path."""
        if not isinstance(source, str) or re.search(r"[./\\]", source):
            return Path(source).expanduser()
        if source not in RecipeDefinition.built_in():
            raise RecipeError(f"There is no recipe '{source}'. {suggest(source, RecipeDefinition.built_in())}")
        return RecipeDefinition.built_in()[source]

    def _load(self, table: dict[str, Any], preset: str | None, overrides: Settings) -> None:
        from fasticl.figures.chart import Chart
        from fasticl.recipes.claims import Claim

        given_preset = preset or table.get("preset")
        preset, merged = _merged(table, preset, overrides)
        for role in (merged.keys() & _ROLES) - overrides.keys():  # file.py:Name is relative to the recipe
            files = [str(self.path.parent / one.strip()) if ":" in str(one) else one for one in as_list(merged[role])]
            merged[role] = files[0] if len(files) == 1 and role == "task" else files
        self.description = str(merged.get("description", ""))
        self.evals = [catalog.canonical(section, _EVAL_KEYS) for section in sections(merged, "eval")]
        self.charts = [build(Chart, keys, "[[figure]]") for keys in sections(merged, "figure")]
        self.claims = [build(Claim, keys, "[[claim]]") for keys in sections(merged, "claim")]
        merged.setdefault("out", os.path.join("runs", f"{self.path.stem}-{preset}"))
        self.options = TrainOptions(**{key: merged[key] for key in RUN_OPTIONS if key in merged})
        settings = {key: value for key, value in merged.items() if key not in (*_SECTIONS, *RUN_OPTIONS, "preset")}
        if "model" in overrides:
            settings = _without_other_models(settings, overrides)
        self._settings, self._variant_tables, self._overridden = settings, merged.get("variants", {}), set(overrides)
        self.grid = Grid(preset=preset if given_preset else None, **settings)
        self.variants = _variants(self.grid, settings, self._variant_tables)
        self._check_evals()

    @property
    def grids(self) -> list[Grid]:
        """The recipe's own grid, followed by the grid of each variant."""
        return list(self.variants.values()) or [self.grid]

    @property
    def eval_options(self) -> list[dict[str, Any]]:
        """The options of each `[[eval]]` section, with their defaults filled in."""
        return [eval_options(**section) for section in self.evals]

    def _check_evals(self) -> None:
        import pandas as pd

        from fasticl.evaluation.request import EvaluationRequest
        from fasticl.results.select import matching

        for section in self.evals:
            reject_unknown(section, _EVAL_KEYS, "[[eval]] has no key")
            options, cells = eval_options(**section), self.grid.cells
            if "where" in options:
                every = [cell for grid in self.grids for cell in grid.cells]
                chosen = matching(pd.DataFrame([cell.effective for cell in every]), options["where"])
                cells = tuple(every[index] for index in chosen.index)
            EvaluationRequest(options, cells).check_applicable()
        names = [table_name(str(options["name"])).lower() for options in self.eval_options]
        if len(set(names)) < len(names):
            raise SettingsError("two [[eval]] sections have the same name. Give each a `name` of its own.")

    @property
    def name(self) -> str:
        """The name of the recipe's file, without its extension."""
        return self.path.stem

    def grids_on(self, seeds: Sequence[int]) -> list[Grid]:
        """Returns `grids` with these seeds in place of the recipe's own."""
        settings = {name: value for name, value in self._settings.items() if name != "seeds"} | {"seed": list(seeds)}
        with warnings.catch_warnings(action="ignore"):  # loading the recipe has already given these warnings
            grid = Grid(preset=self.grid.preset, **settings)
            return list(_variants(grid, settings, self._variant_tables).values()) or [grid]

    def training(self, quiet: bool) -> "GridTraining":
        """Returns the `GridTraining` that trains the recipe's grids and runs its evaluations."""
        from fasticl.runs.train import GridTraining

        parts = StoredRecipe(self.name, list(self.variants), msgspec.to_builtins(self.charts), self.eval_options)
        return GridTraining(self.grids, self.options, quiet, parts)

    def check(self, may_be_open: bool = True) -> None:
        """Raises `RecipeError` for a figure or a claim that would fail after training.

        Two faults are allowed if the user's overrides cause them, and only leave a claim undecided. One is a selector
        that matches no rows. The other, if `may_be_open` is true, is an axis that a claim neither selects nor averages
        over.
        """
        from fasticl.recipes.validation import NoRowsError, check_axes, validate_recipe
        from fasticl.runs.plan import plan_training

        if not (self.claims or self.charts):
            return
        plan = plan_training(self.grids, self.options, list(self.variants))
        try:
            check_axes(self.claims, plan, self._overridden if may_be_open else set())
            if self.path.parent != _FOLDER:  # the test suite validates the built-in recipes
                validate_recipe(self.claims, self.charts, self.eval_options, plan)
        except NoRowsError:
            if not (self._overridden - set(RUN_OPTIONS) and self._is_valid_without_overrides()):
                raise
        except SettingsError as error:  # such as an unknown table or column
            raise RecipeError(str(error)) from None

    def _is_valid_without_overrides(self) -> bool:
        with suppress(FasticlError), tempfile.TemporaryDirectory() as empty, warnings.catch_warnings(action="ignore"):
            RecipeDefinition(self.path, self.grid.preset, out=empty).check()
            return True
        return False


def _merged(table: dict[str, Any], preset: str | None, overrides: Settings) -> tuple[str, dict[str, Any]]:
    """Returns the preset and the recipe's keys. The preset's section overrides the top level, and `overrides` both."""
    if not table:
        raise SettingsError('the file has no settings. Add some, like phi = "15:180:15".')
    layers = {}
    for name in catalog.PRESETS:
        if not isinstance(table.get(name, {}), dict):
            raise SettingsError(f"'{name}' must be a section, [{name}], of settings for that preset.")
        layers[name] = catalog.canonical(table.get(name, {}), _KEYS)
    parts = [table, *layers.values()]
    named = [one for part in (*parts, overrides) for role in _ROLES for one in as_list(part.get(role, ""))]
    if not any(map(components.names_a_class, named)):
        reject_unknown([key for part in parts for key in part], _KEYS, "there is no key")
    preset = choice("preset", preset or table.get("preset") or catalog.DEFAULT_PRESET, catalog.PRESETS)
    merged: dict[str, Any] = {}
    for layer in (table, layers[preset], overrides):
        if layer.keys() & {"seed", "seeds"}:  # either key replaces the other
            merged = {key: value for key, value in merged.items() if key not in ("seed", "seeds")}
        merged |= layer
    return preset, merged


def _variants(base: Grid, settings: Settings, tables: Any) -> dict[str, Grid]:
    """Returns the grid of each variant by name, after the recipe's own as 'preset'. It is empty without variants."""
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise SettingsError("variants is a section of named changes: write [variants], then wide = { width = 64 }.")
    if "preset" in tables:
        raise SettingsError("'preset' is the name of the recipe's own grid. Give that variant another name.")
    if not tables:
        return {}
    changes = {name: catalog.canonical(table, _KEYS) for name, table in tables.items()}
    grids = {"preset": base} | {name: Grid(preset=base.preset, **settings | change) for name, change in changes.items()}
    known = {name for grid in grids.values() for cell in grid.cells for name in cell.settings}
    varied = list(dict.fromkeys(name for change in changes.values() for name in catalog.canonical(change, known)))
    counts = {}
    for name in varied:
        counts[name] = max(len({cell.settings.get(name) for cell in grid.cells} - {None}) for grid in grids.values())
    distinguishing = {
        tuple(grid.cells[0].settings.get(name) for name in varied if counts[name] == 1) for grid in grids.values()
    }
    if unclear := [
        name for name in varied if not counts[name] or (counts[name] > 1 and len(distinguishing) < len(grids))
    ]:
        raise SettingsError(
            f"variants change '{unclear[0]}', so it must be a setting with one value in each variant, unless another "
            "such setting tells the variants apart."
        )
    return grids


def _without_other_models(settings: Settings, overrides: Settings) -> Settings:
    """Drops the recipe's model settings that the overriding models do not have.

    For example, `--model mamba` drops a recipe's `heads` instead of failing, because the user did not give that
    setting.
    """
    kept = {name for one in as_list(overrides["model"]) for name in components.find("model", one).settings}
    dropped = {setting.name for setting in catalog.MODEL} - kept - overrides.keys()
    return {key: value for key, value in settings.items() if key not in dropped}
