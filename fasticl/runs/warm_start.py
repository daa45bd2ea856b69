"""The grid whose cells go on from stored ones."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fasticl.errors import RunFolderError, SettingsError
from fasticl.grid.cell import Cell, Origin, Settings
from fasticl.grid.derived_settings import DerivedSettings, leader_of
from fasticl.grid.equivalent import distinct
from fasticl.grid.grid import Grid, expand, read_given, read_sweeps
from fasticl.grid.short_runs import fitted
from fasticl.process import in_float32
from fasticl.results.results import Results
from fasticl.results.select import not_among
from fasticl.runs.stored_cells import matching_best
from fasticl.settings import catalog
from fasticl.settings.setting import as_list, format_settings, format_value, option_name
from fasticl.store.code import FolderCode
from fasticl.store.folder import Folder


class ContinuedGrid(Grid):
    """A setting in which the stored cells differ picks among them. Any other replaces theirs, and may be swept."""

    @in_float32()
    def __init__(
        self, results: Results, code: FolderCode, where: Settings, keep_optimiser: bool, settings: Settings
    ) -> None:
        manifest = results.manifest
        self._source, self._where, self._given = results.folder.path.absolute(), where, settings
        cell_ids, changes = _pick_sources(results, where, settings)
        sources = code.cells(manifest, cell_ids)
        self.task, self.preset = sources[0].pairing.task, manifest.preset
        self.pairings = {source["model"]: source.pairing for source in sources}
        self.defaults = {
            model: {name: setting.default for name, setting in pairing.settings.items()} | manifest.defaults[model]
            for model, pairing in self.pairings.items()
        }
        changes, rules = read_given(changes, self.pairings.values())
        inherited = {name: rule for name, rule in manifest.follows.items() if name not in changes}
        self.follows = inherited | rules
        rules |= {name: rule for name, rule in inherited.items() if leader_of(rule) in changes}
        sweeps = {model: read_sweeps(changes, pairing.settings) for model, pairing in self.pairings.items()}
        self.sweeps = {name: values for model_sweeps in sweeps.values() for name, values in model_sweeps.items()}
        self._going_on = [
            (source, cell)
            for source in sources
            for cell in _going_on(
                source, _origin(results.folder, source, keep_optimiser), sweeps[source["model"]], rules
            )
        ]
        self._warm_up_is_given = "warmup" in changes
        self._set_cells(self.cells_under(self.defaults, fits=True))

    def cells_under(self, defaults: Mapping[str, Settings], fits: bool) -> tuple[Cell, ...]:
        """No preset has a say in them. A stored warm-up is fitted only to a run that it would outlast."""

        def is_outlasted(cell: Cell) -> bool:
            warms_up = not cell.first_step or cell["schedule"] != "inverse-sqrt"
            return fits and warms_up and not self._warm_up_is_given and cell["warmup"] > cell["steps"]

        return distinct(
            fitted(cell, source.settings | {"steps": max(source["steps"], source["warmup"])}, ["warmup"])
            if is_outlasted(cell)
            else cell
            for source, cell in self._going_on
        )

    def options(self, folder: Path = Path()) -> list[str]:
        pairs = [("--from", os.path.relpath(self._source, folder))]
        pairs += [("--from-where", f"{name}={_text(value)}") for name, value in self._where.items()]
        pairs += [(option_name(name), _text(value)) for name, value in self._given.items()]
        return [word for pair in pairs for word in pair]


def _text(value: Any) -> str:
    return ",".join(map(format_value, as_list(value)))


def _pick_sources(results: Results, where: Settings, settings: Settings) -> tuple[list[str], Settings]:
    """The ids of the cells to go on from, and the settings that are to change."""
    among = matching_best(results, where)
    given = catalog.canonical(settings, among.columns)
    if fixed := given.keys() & {"task", "preset"}:
        raise SettingsError(f"With --from, {option_name(min(fixed))} is that of the stored run. Leave it out.")
    if "seeds" in given and "seed" not in given:
        given["seed"] = range(catalog.SEEDS.one(given.pop("seeds")))
    picking = {name: given[name] for name in given if name == "model" or (name in among and among[name].nunique() > 1)}
    sources = matching_best(results, where | picking) if picking else among
    for name, wanted in picking.items():
        if lacking := not_among(sources[name].dropna().unique().tolist(), name, wanted):
            raise SettingsError(
                f"The stored cells differ in {name}, so {option_name(name)} picks among them, and none has {lacking[0]}. "
                f"To change it, pick one value with --from-where {name}=VALUE."
            )
    changes = {name: value for name, value in given.items() if name not in picking}
    return [results.cell_ids[index] for index in sources.index], changes


def _origin(folder: Folder, source: Cell, keep_optimiser: bool) -> Origin:
    record, arrays = folder.read_weights(source.id, None)
    if keep_optimiser and "mean" not in arrays:
        raise RunFolderError(
            f"{folder.cell(source.id)} kept no optimiser state. Leave out --keep-optimiser, or give it to the "
            "first run too, in a new folder."
        )
    stage: Settings = source.effective | {"precision": record.precision, "keep_optimiser": keep_optimiser}
    for name in ("snapshots", *catalog.THOROUGHNESS):  # they leave the weights as they are
        stage.pop(source.pairing.built_in_names.get(name, ""), None)
    return Origin(
        id=source.id,
        steps=source.steps_before + source["steps"],
        optimiser_steps=source.first_step + source["steps"] if keep_optimiser else 0,
        folder=str(folder.path.absolute()),
        history=[*(source.origin.stages if source.origin else ()), stage],
    )


def _going_on(source: Cell, origin: Origin, sweeps: dict[str, Any], rules: DerivedSettings) -> Iterator[Cell]:
    for cell in expand(source.pairing, source.settings | {"snapshots": ""}, sweeps, rules, origin):
        if cell.model.shapes != source.model.shapes:
            changed = [name for name in cell.settings if cell[name] != source[name] and name != "snapshots"]
            raise SettingsError(
                f"{format_settings(cell.settings, changed)} changes the model's parameters, so it cannot go on from these."
            )
        if origin.optimiser_steps and cell["optimiser"] != source["optimiser"]:
            raise SettingsError("Another --optimiser cannot use the stored state. Leave out --keep-optimiser.")
        yield cell
