"""`Recipe`: a grid, with the questions, figures and claims that make it an experiment."""

import dataclasses
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fasticl.api.options import RUN_OPTIONS, Options, baseline_names, eval_options
from fasticl.errors import SettingsError
from fasticl.grid import components
from fasticl.grid.grid import Grid, canonical, listed
from fasticl.grid.machine import default_preset
from fasticl.recipes.reading import build, read_toml, tidy
from fasticl.settings import catalog
from fasticl.settings.setting import choice, show, suggest

if TYPE_CHECKING:
    from fasticl.analysis.claims import Verdict
    from fasticl.api.run import Run

_FOLDER = Path(__file__).parents[1] / "recipes"
_SECTIONS = ("description", "eval", "figure", "claim", "variants", *catalog.PRESETS)
_EVAL_OPTIONS = ("name", "prompts", "baselines", "set", "step")
_EVAL_KEYS = (*_EVAL_OPTIONS, *catalog.QUESTION_ALIASES, *(setting.name for setting in catalog.QUESTIONS))


class Recipe:
    """A TOML file, or a built-in one by name. Keyword arguments override its settings. docs/recipes.md has the keys."""

    def __init__(self, source: str | os.PathLike[str], preset: str | None = None, **overrides: Any) -> None:
        self.path = Recipe.find(source)
        table = read_toml(self.path)
        try:
            self._load(self.path, tidy(table), preset, canonical(overrides))
        except SettingsError as error:
            raise SettingsError(f"{self.path.name}: {error}") from None

    @staticmethod
    def built_in() -> dict[str, Path]:
        """The files of the built-in recipes, by name."""
        return {path.stem: path for path in sorted(_FOLDER.glob("*.toml"))}

    @staticmethod
    def find(source: str | os.PathLike[str]) -> Path:
        """Text with no dot or slash is the name of a built-in recipe; anything else is a path."""
        if not isinstance(source, str) or re.search(r"[./\\]", source):
            return Path(source).expanduser()
        if source not in Recipe.built_in():
            raise SettingsError(f"There is no recipe '{source}'. {suggest(source, Recipe.built_in())}")
        return Recipe.built_in()[source]

    def _load(self, path: Path, table: dict[str, Any], preset: str | None, overrides: dict[str, Any]) -> None:
        if not table:
            raise SettingsError('the file has no settings. Add some, like phi = "15:180:15".')
        layers = {name: table.get(name, {}) for name in catalog.PRESETS}
        for name, layer in layers.items():
            if not isinstance(layer, dict):
                raise SettingsError(f"'{name}' must be a section, [{name}], of settings for that preset.")
        layers = {name: tidy(layer) for name, layer in layers.items()}
        if not any(
            ":" in str(part.get(role, ""))
            for part in (table, overrides, *layers.values())
            for role in ("task", "model")
        ):
            known = [*catalog.SETTINGS, *_SECTIONS, *RUN_OPTIONS, "task", "model", "preset", "seeds"]
            for key in (key for part in (table, *layers.values()) for key in part if key not in known):
                raise SettingsError(f"there is no key '{key}'. {suggest(key, known)}")
        chosen = preset or table.get("preset") or default_preset(overrides.get("backend", table.get("backend", "auto")))
        chosen = choice("preset", chosen, catalog.PRESETS)

        merged: dict[str, Any] = {}
        for layer in (table, layers[chosen], overrides):
            if layer.keys() & {"seed", "seeds"}:  # either replaces the other
                merged = {key: value for key, value in merged.items() if key not in ("seed", "seeds")}
            merged |= layer
        for role in {"task", "model"} & merged.keys() - overrides.keys():  # a user's file lies beside the recipe
            merged[role] = _beside(path, merged[role])
        self.description = str(merged.get("description", ""))
        self._read_sections(*(merged.get(name, []) for name in ("eval", "figure", "claim")))
        merged.setdefault("out", os.path.join("runs", f"{path.stem}-{chosen}"))
        self.options = Options(**{key: merged[key] for key in RUN_OPTIONS if key in merged})
        settings = {key: value for key, value in merged.items() if key not in (*_SECTIONS, *RUN_OPTIONS, "preset")}
        if "model" in overrides:
            settings = _without_other_models(settings, overrides)
        self.grid = Grid(preset=chosen, **settings)
        self.variants = _variants(self.grid, settings, merged.get("variants", {}))
        if self.evals:
            from fasticl.analysis.evaluate import read_changes
            from fasticl.analysis.questions import read_questions

            for asked in self.evals:
                read_changes(asked.get("set", {}), self.grid.cells)
                read_questions({k: v for k, v in asked.items() if k not in _EVAL_OPTIONS}, self.grid.cells)

    def _read_sections(self, *sections: Any) -> None:
        from fasticl.analysis.claims import Claim
        from fasticl.figures.charts import Chart

        evals, figures, claims = ([section] if not isinstance(section, list) else section for section in sections)
        if not all(isinstance(table, dict) for table in (*evals, *figures, *claims)):
            raise SettingsError("eval, figure and claim are sections: write [[eval]], [[figure]] or [[claim]].")
        self.evals = [tidy(asked) for asked in evals]
        for key in (key for asked in self.evals for key in asked if key not in _EVAL_KEYS):
            raise SettingsError(f"[[eval]] has no key '{key}'. {suggest(key, _EVAL_KEYS)}")
        for asked in (asked for asked in self.evals if "baselines" in asked):
            baseline_names(asked["baselines"])
        self.charts = [build(Chart, table, "[[figure]]") for table in figures]
        self.claims = [build(Claim, table, "[[claim]]") for table in claims]

    @property
    def _grids(self) -> list[Grid]:
        return list(self.variants.values()) or [self.grid]

    def run(self, quiet: bool = False) -> "Run":
        """Trains what is missing, asks the recipe's questions, and draws its figures."""
        from fasticl.analysis.evaluate import table_names
        from fasticl.api.train import train
        from fasticl.figures import save_all
        from fasticl.store.manifest import Manifest
        from fasticl.store.view import Asked

        if self.path.parent != _FOLDER:
            from fasticl.api.rehearsal import check_columns

            check_columns(self._grids, self.evals, self.charts, self.claims)
        for grid in self._grids:
            run = train(grid, **vars(self.options), draw=False, quiet=quiet)
        for asked in self.evals:
            name, _ = table_names(asked.get("name", "eval"))
            answered = run.data.view.evals.get(name) == Asked(eval_options(**asked), run.data.digest)
            if not (answered and all((run.path / f"{name}.{kind}").exists() for kind in ("csv", "png", "pdf"))):
                run.evaluate(**asked, backend=self.options.backend)
        with run.data.folder.writing():
            manifest = run.data.manifest = Manifest.read(run.path)
            before = dataclasses.replace(manifest)
            manifest.figures = [dataclasses.asdict(chart) for chart in self.charts]
            manifest.variants = manifest.variants | {
                name: {axis: grid.cells[0].settings.get(axis) for axis in grid.varied}
                for name, grid in self.variants.items()
            }
            save_all(run.data)  # first, so that a figure that cannot be drawn is not stored
            if before != manifest:
                manifest.write(run.path)
        return run

    def verdicts(self, run: "Run") -> "list[Verdict]":
        """For each claim: its text, our result with its interval, whether it holds, and its `outcome`.

        They rest on the recipe's own cells, whatever else the folder holds.
        """
        from fasticl.analysis.run_data import RunData

        data = run.data
        free = {*self.grid.follows, *(data.along[:1] if self.options.refine else ())}  # --refine picks its own values

        def place(settings: dict[str, Any]) -> frozenset[tuple[str, str]]:
            return frozenset((axis, show(settings[axis])) for axis in run.axes if axis in settings and axis not in free)

        places = {place(cell.settings) for grid in self._grids for cell in grid.cells}
        own = {cell_id for cell_id in data.manifest.cells if place(data.manifest.settings(cell_id)) in places}
        if len(own) < len(data.manifest.cells):
            data = RunData(data.folder, data.classes, data.view, own)
        return [claim.judge(data) for claim in self.claims]


def _variants(base: Grid, settings: dict[str, Any], tables: Any) -> dict[str, Grid]:
    """The recipe's own grid as 'preset', and one more for each table of changes. With no tables, none."""
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise SettingsError("variants is a section of named changes: write [variants], then wide = { width = 64 }.")
    changes = {name: tidy(table) for name, table in tables.items()}
    grids = {name: Grid(preset=base.preset, **settings | own) for name, own in changes.items()}
    grids = {"preset": base} | grids if grids else {}
    for grid in grids.values():
        grid.varied = list(dict.fromkeys(name for own in changes.values() for name in own))
        for name in grid.varied:
            if len({cell.settings.get(name) for cell in grid.cells} - {None}) > 1 or name not in _known(grids):
                raise SettingsError(f"variants change '{name}', so it must be a setting with one value in each.")
    return grids


def _known(grids: dict[str, Grid]) -> set[str]:
    """A variant with another model may lack some of these settings."""
    return {name for grid in grids.values() for name in grid.cells[0].settings}


def _beside(recipe: Path, given: Any) -> Any:
    if isinstance(given, list):
        return [_beside(recipe, one) for one in given]
    if not isinstance(given, str):
        return given
    return ",".join(str(recipe.parent / one.strip()) if ":" in one else one for one in given.split(","))


def _without_other_models(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """`--model mamba` on a recipe that sets heads drops heads, since the user did not ask for them."""
    kept = {name for one in listed(overrides["model"]) for name in components.find("model", one).settings}
    dropped = {setting.name for setting in catalog.MODEL} - kept - overrides.keys()
    return {key: value for key, value in settings.items() if key not in dropped}
