"""`Recipe`: a grid, with the questions, figures and claims that make it an experiment."""

import dataclasses
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fasticl import catalog
from fasticl.errors import SettingsError
from fasticl.grid import Grid, canonical
from fasticl.presets import default_preset
from fasticl.recipes.reading import read_toml
from fasticl.settings import Setting, keyword, suggest

if TYPE_CHECKING:
    from fasticl.recipes.claims import Verdict
    from fasticl.run import Run

_FOLDER = Path(__file__).parent
_SECTIONS = ("description", "eval", "figure", "claim", *catalog.PRESETS)
_EVAL_KEYS = (
    "name",
    "prompts",
    "baselines",
    "noise_var",
    "pole_only",
    *(setting.name for setting in catalog.QUESTIONS),
)
# Options of train-grid that say how to run, not what.
RUN_OPTIONS = (
    "out", "backend", "precision", "executor", "workers", "slurm", "refine", "resolution", "budget",
    "checkpoint_every", "tensorboard",
)  # fmt: skip
_CHOICES = {"backend": catalog.BACKENDS, "precision": catalog.PRECISIONS, "executor": catalog.EXECUTORS}
_TYPES: dict[str, Any] = {"str": str, "bool": bool, "float": int | float, "list": list, "dict": dict}


def _tidy(table: dict[str, Any]) -> dict[str, Any]:
    if len({keyword(key) for key in table}) < len(table):
        raise SettingsError("A key is given twice, in different cases. Keep one.")
    return canonical({keyword(key): value for key, value in table.items()})


def _build(cls: Any, table: Any, what: str) -> Any:
    """A dataclass from a TOML table, refusing unknown keys, missing ones and wrong types."""
    if not isinstance(table, dict):
        raise SettingsError(f"A {what} must be a table of keys and values, not {table!r}.")
    fields, table = {field.name: field for field in dataclasses.fields(cls)}, _tidy(table)
    for key, value in table.items():
        if key not in fields:
            raise SettingsError(f"A {what} has no key '{key}'. {suggest(key, fields)}")
        kind = re.split(r"\W", getattr(fields[key].type, "__name__", str(fields[key].type)))[0]
        value = table[key] = [value] if kind == "list" and isinstance(value, str) else value
        if isinstance(value, str) and (kind in ("float", "bool") or key == "against"):
            value = table[key] = Setting(key, "switch" if kind == "bool" else "real", 0).one(value)
        if isinstance(value, str) and key in ("table", "relation"):
            value = table[key] = keyword(value)
        if not isinstance(value, _TYPES.get(kind, object)):
            raise SettingsError(f"A {what}'s '{key}' must be a {kind}, not {value!r}.")
    for name, field in fields.items():
        if name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise SettingsError(f"A {what} needs the key '{name}'.")
    return cls(**table)


class Recipe:
    """A TOML file, or a built-in one by name. Keyword arguments override its settings. docs/recipes.md has the keys."""

    def __init__(self, source: str | os.PathLike[str], preset: str | None = None, **overrides: Any) -> None:
        self.path = Recipe.find(source)
        table = read_toml(self.path)
        try:
            self._load(self.path, _tidy(table), preset, canonical(overrides))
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
        layers = {name: _tidy(layer) for name, layer in layers.items()}
        if not any(
            ":" in str(part.get(role, ""))
            for part in (table, overrides, *layers.values())
            for role in ("task", "model")
        ):
            known = [*catalog.SETTINGS, *_SECTIONS, *RUN_OPTIONS, "task", "model", "preset", "seeds"]
            for key in (key for part in (table, *layers.values()) for key in part if key not in known):
                raise SettingsError(f"there is no key '{key}'. {suggest(key, known)}")
        chosen = preset or table.get("preset") or default_preset(overrides.get("backend", table.get("backend", "auto")))
        chosen = Setting("preset", "choice", "", choices=catalog.PRESETS).one(chosen)

        merged: dict[str, Any] = {}
        for layer in (table, layers[chosen], overrides):
            if layer.keys() & {"seed", "seeds"}:  # either replaces the other
                merged = {key: value for key, value in merged.items() if key not in ("seed", "seeds")}
            merged |= layer
        for role in {"task", "model"} & merged.keys() - overrides.keys():  # a user's file lies beside the recipe
            merged[role] = _beside(path, merged[role])
        self.description = str(merged.get("description", ""))
        self._read_sections(*(merged.get(name, []) for name in ("eval", "figure", "claim")))
        self._options = {key: merged[key] for key in RUN_OPTIONS if key in merged}
        for key in {"refine", "tensorboard"} & self._options.keys():
            self._options[key] = Setting(key, "switch", False).one(self._options[key])
        for key, choices in _CHOICES.items():
            if key in self._options:
                self._options[key] = Setting(key, "choice", "", choices=choices).one(self._options[key])
        for key, kind in (("out", str | os.PathLike), ("slurm", dict)):
            if key in self._options and not isinstance(self._options[key], kind):
                raise SettingsError(f"'{key}' must be {'a table' if kind is dict else 'a path in quotes'}.")
        settings = {key: value for key, value in merged.items() if key not in (*_SECTIONS, *RUN_OPTIONS, "preset")}
        if "model" in overrides:
            settings = _without_other_models(settings, overrides)
        self.grid = Grid(preset=chosen, **settings)
        self._options.setdefault("out", os.path.join("runs", f"{path.stem}-{chosen}"))
        if self._evals:
            from fasticl.analysis.evaluate import read_questions

            for asked in self._evals:
                read_questions({k: v for k, v in asked.items() if k not in _EVAL_KEYS[:3]}, self.grid._cells)

    def _read_sections(self, *sections: Any) -> None:
        from fasticl.figures.charts import Chart
        from fasticl.recipes.claims import Claim, Measure

        evals, figures, claims = ([section] if not isinstance(section, list) else section for section in sections)
        if not all(isinstance(table, dict) for table in (*evals, *figures, *claims)):
            raise SettingsError("eval, figure and claim are sections: write [[eval]], [[figure]] or [[claim]].")
        self._evals = [_tidy(asked) for asked in evals]
        for key in (key for asked in self._evals for key in asked if key not in _EVAL_KEYS):
            raise SettingsError(f"[[eval]] has no key '{key}'. {suggest(key, _EVAL_KEYS)}")
        for asked in (asked for asked in self._evals if "baselines" in asked):
            asked["baselines"] = Setting("baselines", "switch", True).one(asked["baselines"])
        self._charts = [_build(Chart, table, "[[figure]]") for table in figures]
        self._claims = [_build(Claim, table, "[[claim]]") for table in claims]
        for claim in self._claims:
            claim.measure = _build(Measure, claim.measure, "claim's measure")
            if not isinstance(claim.against, int | float):
                claim.against = _build(Measure, claim.against, "claim's measure")

    def run(self, quiet: bool = False) -> "Run":
        """Trains what is missing, asks the recipe's questions, and draws its figures."""
        from fasticl.training.train import train

        run = train(self.grid, **self._options, draw=False, quiet=quiet)
        for asked in self._evals:
            run.evaluate(**asked, backend=self._options.get("backend", "auto"))
        with run._folder.writing():
            run._manifest = type(run._manifest).read(run.path)
            before, run._manifest.figures = run._manifest.figures, [dataclasses.asdict(chart) for chart in self._charts]
            run._write_figures()  # first, so that a figure that cannot be drawn is not stored
            if before != run._manifest.figures:
                run._manifest.write(run.path)
        return run

    def verdicts(self, run: "Run") -> "list[Verdict]":
        """For each claim: its text, our result with its interval, and whether it holds."""
        return [claim.judge(run) for claim in self._claims]


def _beside(recipe: Path, given: Any) -> Any:
    if isinstance(given, list):
        return [_beside(recipe, one) for one in given]
    if not isinstance(given, str):
        return given
    return ",".join(str(recipe.parent / one.strip()) if ":" in one else one for one in given.split(","))


def _without_other_models(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """`--model mamba` on a recipe that sets heads drops heads, since the user did not ask for them."""
    from fasticl import components
    from fasticl.grid import listed

    kept = {name for one in listed(overrides["model"]) for name in components.find("model", one).settings}
    dropped = {setting.name for setting in catalog.MODEL} - kept - overrides.keys()
    return {key: value for key, value in settings.items() if key not in dropped}
