"""Builds the grid for `--from` and `Run.continued`, whose cells warm-start from the cells of another run folder."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fasticl.errors import RunFolderError, SettingsError
from fasticl.grid.cell import Cell, Origin, Pairing, Settings
from fasticl.grid.derived_settings import DerivedSettings, source_of
from fasticl.grid.equivalent import distinct
from fasticl.grid.grid import Grid, expand, joined_sweeps, read_given, read_pairing_sweeps, take_optimisers
from fasticl.grid.short_runs import scaled_to_steps
from fasticl.process import in_float32
from fasticl.results.results import Results
from fasticl.results.select import absent_values
from fasticl.runs.stored_cells import matching_best
from fasticl.settings import catalog
from fasticl.settings.setting import as_list, format_settings, format_value, option_name
from fasticl.store.code import FolderCode
from fasticl.store.folder import Folder


class ContinuedGrid(Grid):
    """A grid whose cells each start from the weights and the settings of a stored cell.

    A given setting in which the stored cells differ selects among them. Any other given setting replaces the stored
    value, and may be swept.
    """

    @in_float32()
    def __init__(
        self, results: Results, code: FolderCode, where: Settings, keep_optimiser: bool, settings: Settings
    ) -> None:
        manifest = results.manifest
        self._source, self._where, self._given = results.folder.path.absolute(), where, settings
        cell_ids, changes = _select_sources(results, where, settings)
        sources = code.cells(manifest, cell_ids)
        self.task, self.preset, self.preset_is_given = sources[0].pairing.task, manifest.preset, True
        self.pairings = {source["model"]: source.pairing.with_optimiser(None) for source in sources}
        self.defaults = {
            model: {name: setting.default for name, setting in pairing.settings.items()} | manifest.defaults[model]
            for model, pairing in self.pairings.items()
        }
        changes, optimisers = take_optimisers(changes)
        pairs = [
            (source, source.pairing.with_optimiser(optimiser))
            for source in sources
            for optimiser in optimisers or [source.pairing.optimiser]
        ]
        pairings = dict.fromkeys(pairing for _, pairing in pairs)
        changes, rules = read_given(changes, pairings)
        inherited = {name: rule for name, rule in manifest.follows.items() if name not in changes}
        self.follows = inherited | rules
        rules |= {name: rule for name, rule in inherited.items() if source_of(rule) in changes}
        sweeps = {pairing: read_pairing_sweeps(changes, pairing) for pairing in pairings}
        self.sweeps = joined_sweeps(sweeps.values(), optimisers)
        self._pairs = [
            (source, cell)
            for source, pairing in pairs
            for cell in _warm_started(
                source, pairing, _origin(results.folder, source, keep_optimiser), sweeps[pairing], rules
            )
        ]
        self._warmup_is_given = "warmup" in changes
        self._set_cells(self.cells_under(self.defaults, fits=True))

    def cells_under(self, defaults: Mapping[str, Settings], fits: bool) -> tuple[Cell, ...]:
        """Returns the cells, which take their defaults from the stored cells and so ignore `defaults`.

        With `fits`, an inherited warm-up is shortened, but only if it is longer than the new run.
        """

        def warmup_is_too_long(cell: Cell) -> bool:
            warms_up = not cell.first_step or cell["schedule"] != "inverse-sqrt"
            return fits and warms_up and not self._warmup_is_given and cell["warmup"] > cell["steps"]

        return distinct(
            scaled_to_steps(cell, source.settings | {"steps": max(source["steps"], source["warmup"])}, ["warmup"])
            if warmup_is_too_long(cell)
            else cell
            for source, cell in self._pairs
        )

    def options(self, folder: Path = Path()) -> list[str]:
        """Returns the command-line words that describe this grid, with the source's path relative to `folder`."""
        pairs = [("--from", os.path.relpath(self._source, folder))]
        pairs += [("--from-where", f"{name}={_format_values(value)}") for name, value in self._where.items()]
        pairs += [(option_name(name), _format_values(value)) for name, value in self._given.items()]
        return [word for pair in pairs for word in pair]


def _format_values(value: Any) -> str:
    return ",".join(format_value(getattr(one, "__name__", one)) for one in as_list(value))


def _select_sources(results: Results, where: Settings, settings: Settings) -> tuple[list[str], Settings]:
    """Returns the ids of the cells to warm-start from, and those of the given settings that replace stored values."""
    candidates = matching_best(results, where)
    given = catalog.canonical(settings, candidates.columns)
    if fixed := given.keys() & {"task", "preset"}:
        raise SettingsError(f"With --from, {option_name(min(fixed))} is taken from the stored run. Leave it out.")
    if "seeds" in given and "seed" not in given:
        given["seed"] = range(catalog.SEEDS.one(given.pop("seeds")))
    selectors = {
        name: given[name]
        for name in given
        if name == "model" or (name in candidates and candidates[name].nunique() > 1)
    }
    sources = matching_best(results, where | selectors) if selectors else candidates
    for name, wanted in selectors.items():
        if missing := absent_values(sources[name].dropna().unique().tolist(), name, wanted):
            raise SettingsError(
                f"The stored cells differ in {name}, so {option_name(name)} selects among them, and none has "
                f"{missing[0]}. To change it, first select one value with --from-where {name}=VALUE."
            )
    changes = {name: value for name, value in given.items() if name not in selectors}
    return [results.cell_ids[index] for index in sources.index], changes


def _origin(folder: Folder, source: Cell, keep_optimiser: bool) -> Origin:
    """Returns the record of earlier training for the cells that warm-start from `source`."""
    record, arrays = folder.read_weights(source.id, None)
    if keep_optimiser and "mean" not in arrays:
        raise RunFolderError(
            f"{folder.cell(source.id)} kept no optimiser state. Leave out --keep-optimiser, or give it to the "
            "first run too, in a new folder."
        )
    stage: Settings = source.effective | {"precision": record.precision, "keep_optimiser": keep_optimiser}
    for name in ("snapshots", *catalog.THOROUGHNESS):  # these settings do not affect the weights
        stage.pop(source.pairing.built_in_names.get(name, ""), None)
    return Origin(
        id=source.id,
        steps=source.steps_before + source["steps"],
        optimiser_steps=source.first_step + source["steps"] if keep_optimiser else 0,
        folder=str(folder.path.absolute()),
        history=[*(source.origin.stages if source.origin else ()), stage],
    )


def _warm_started(
    source: Cell, pairing: Pairing, origin: Origin, sweeps: dict[str, Any], rules: DerivedSettings
) -> Iterator[Cell]:
    """Yields the new cells for one stored cell, and raises if one could not load its weights or optimiser state."""
    base = source.settings | {"snapshots": ""}
    if (
        pairing.optimiser_defaults.get("optimiser") != source["optimiser"]
    ):  # the stored optimiser's settings do not apply
        dropped = source.pairing.optimiser_names.values()
        base = {name: value for name, value in base.items() if name not in dropped} | pairing.optimiser_defaults
    base = pairing.optimiser_defaults | base
    for cell in expand(pairing, base, sweeps, rules, origin):
        if cell.model.shapes != source.model.shapes:
            changed = [
                name for name in cell.settings if cell[name] != source.settings.get(name) and name != "snapshots"
            ]
            raise SettingsError(
                f"{format_settings(cell.settings, changed)} changes the shapes of the model's parameters, so the "
                "stored weights cannot be loaded. Leave it out, or train from scratch."
            )
        if origin.optimiser_steps and cell["optimiser"] != source["optimiser"]:
            raise SettingsError(
                "A different --optimiser cannot use the stored optimiser state. Leave out --keep-optimiser."
            )
        yield cell
