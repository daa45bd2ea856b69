"""Checks that grids may be added to a run folder, and gives their cells ids there.

The functions here change a manifest in memory, and write nothing.
"""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import msgspec

from fasticl.errors import RunFolderError
from fasticl.grid.axes import DECIDED_BY, find_columns
from fasticl.grid.cell import Cell, Settings
from fasticl.grid.components import Component
from fasticl.grid.equivalent import distinct, merged
from fasticl.grid.fingerprint import verified_fingerprint
from fasticl.grid.grid import Grid
from fasticl.grid.short_runs import SCALED_SETTINGS
from fasticl.settings import catalog
from fasticl.settings.schema import Schema
from fasticl.settings.setting import format_value, option_name
from fasticl.store.code import FolderCode, stored_code
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest, StoredCell, key_of


def components_of(grids: Sequence[Grid]) -> list[Component]:
    """Returns the grids' task, followed by each of their models and of the user's optimisers."""
    models = {name: pairing.model for grid in grids for name, pairing in grid.pairings.items()}
    optimisers = {name: optimiser for grid in grids for name, optimiser in grid.optimisers.items()}
    return [grids[0].task, *models.values(), *optimisers.values()]


def check_task_and_preset(folder: Folder, manifest: Manifest, grid: Grid) -> None:
    """Raises if the folder holds another task or preset than the grid's."""
    if manifest.task != grid.task.name:
        raise _mismatch_error(folder, f"holds task {manifest.task}, not {grid.task.name}")
    if manifest.preset != grid.preset:
        cause = f"holds the {manifest.preset} preset, not {grid.preset}"
        default = "" if grid.preset_is_given else ", which is the default"
        raise _mismatch_error(folder, cause + default, f", or pass --preset {manifest.preset} to resume it")


def register_grids(folder: Folder, grids: Sequence[Grid], code: FolderCode) -> tuple[Manifest, list[tuple[Cell, ...]]]:
    """Checks that the grids fit the folder, and returns its updated manifest and each grid's cells.

    The manifest gains the grids' code and defaults, but not their cells, which `CellRegistry` adds. The cells that are
    returned use the folder's defaults.
    """
    task, preset = grids[0].task, grids[0].preset
    schema = Schema.of(task.cls)
    new = Manifest(task=task.name, preset=preset, schema=schema, fits_short_runs=True)
    manifest = folder.manifest() if folder.is_run() else new
    check_task_and_preset(folder, manifest, grids[0])
    _register_code(manifest, components_of(grids), code)
    manifest.schema = schema
    cells = cells_in_folder(manifest, grids)
    for cell in (cell for group in cells for cell in group):
        verified_fingerprint(cell)  # fails if the copy of the user's code computes other numbers than the original
    if manifest.cell_ids:
        _check_for_forgotten_options(folder, manifest, grids, [cell for group in cells for cell in group])
    manifest.follows |= {name: rule for grid in grids for name, rule in grid.follows.items()}
    return manifest, cells


def cells_in_folder(manifest: Manifest, grids: Sequence[Grid]) -> list[tuple[Cell, ...]]:
    """Returns each grid's cells under the manifest's defaults, after adding any missing model or setting to those."""
    for grid in grids:
        for model, pairing in grid.pairings.items():
            newer = {name: setting.default for name, setting in pairing.settings.items()}
            manifest.defaults[model] = newer | manifest.defaults.get(model, grid.defaults[model])
    pairings = {model: pairing for grid in grids for model, pairing in grid.pairings.items()}
    stored = [
        Cell(pairings[cell.model], manifest.settings(cell_id), cell.origin, cell_id)
        for cell_id, cell in manifest.cells.items()
        if cell.model in pairings and not cell.removed
    ]
    return [merged(grid.cells_under(manifest.defaults, manifest.fits_short_runs), stored) for grid in grids]


def _mismatch_error(folder: Folder, cause: str, fix: str = "") -> RunFolderError:
    return RunFolderError(f"{folder.path} {cause}. Choose another --out folder{fix}.")


def _register_code(manifest: Manifest, components: list[Component], code: FolderCode) -> None:
    """Records the user-defined code in the manifest, and raises if it would train the stored cells differently.

    If only the task's evaluation has changed, the manifest gets a new `tests_version`, so the cells are evaluated
    again.
    """
    if not any(component.code for component in components):
        return
    task, given = components[0], {(component.role, component.name) for component in components}

    def is_at_hand(cell_id: str) -> bool:
        settings = manifest.settings(cell_id)
        parts = [(role, settings[role]) for role in ("model", "optimiser")]
        return all(part in given or manifest.code_of(*part) is None for part in parts)

    cells = code.cells(manifest, filter(is_at_hand, manifest.cells))
    if task.code and (manifest.task_code is None or code.evaluation_changed(manifest, cells)):
        cells = code.cells(manifest, manifest.cells)
        history = f"{manifest.tests_version} {task.code.testing}"
        manifest.tests_version = hashlib.sha256(history.encode()).hexdigest()[:8]
    for cell in cells:
        manifest.cells[cell.id].fingerprint = verified_fingerprint(cell)
    manifest.task_code = stored_code(task)
    for role, entries in (("model", manifest.model_code), ("optimiser", manifest.optimiser_code)):
        entries |= {part.name: stored for part in components if part.role == role and (stored := stored_code(part))}


def _values_by_setting(cells: Iterable[Settings]) -> dict[tuple[str, str], set[Any]]:
    """Maps each (model, setting) to the values that it has in these cells. The models are under ("", "model")."""
    values = defaultdict(set)
    for model, name, value in {(cell["model"], name, value) for cell in cells for name, value in cell.items()}:
        values["" if name == "model" else model, name].add(value)
    return values


def _check_for_forgotten_options(folder: Folder, manifest: Manifest, grids: Sequence[Grid], cells: list[Cell]) -> None:
    """Raises if the new cells share no value with the stored cells in a setting that is not yet an axis.

    Without this check, forgetting an option would silently train a second grid in the same folder.
    """
    if all(bool(manifest.cells[cell_id].origin) != bool(cells[0].origin) for cell_id in manifest.cell_ids):
        raise _mismatch_error(folder, "holds cells that started from other weights")
    rules = {name: rule for grid in grids for name, rule in grid.follows.items()}
    stored = [manifest.effective(cell_id) for cell_id in manifest.cell_ids]
    axes, dependents = find_columns(stored, manifest.schema.axes, manifest.follows)
    old, new = _values_by_setting(stored), _values_by_setting(cell.effective for cell in cells)
    # Another optimiser may bring other defaults, so it is reported before them.
    for model, name in sorted(old.keys() & new.keys(), key=lambda key: (key[0], key[1] != "optimiser", key[1])):
        is_adjusted = name in (*SCALED_SETTINGS, *dependents) or any(
            name in dict(grid.corrected.keys()) for grid in grids
        )
        deciding = ("optimiser",) if name in catalog.OPTIMISER_ARGUMENTS else DECIDED_BY.get(name, ())
        follows_a_change = any(old[model, other] != new[model, other] for other in deciding)
        if name in rules or name in axes or (is_adjusted and follows_a_change):
            continue
        if name in dependents and name in manifest.follows and not any(name in grid.sweeps for grid in grids):
            raise _mismatch_error(
                folder, f"was trained with {option_name(name)} {manifest.follows[name]}", ", or pass that option again"
            )
        if not old[model, name] & new[model, name]:
            stored_text, given_text = (
                ",".join(sorted(format_value(value) or "''" for value in side[model, name])) for side in (old, new)
            )
            can_sweep = name not in ("snapshots", *catalog.THOROUGHNESS)
            both = f", or sweep both with {option_name(name)} {stored_text},{given_text}" if can_sweep else ""
            raise _mismatch_error(
                folder,
                f"was trained with {option_name(name)} {stored_text}, not {given_text}",
                f", pass {option_name(name)} {stored_text}{both}",
            )


class CellRegistry:
    """Finds a manifest's cells by their settings, and adds the ones that are missing."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._index: dict[Hashable, list[str]] = manifest.index()

    def precision_of(self, cell_id: str) -> str:
        """Returns the precision that the cell was trained in, or else the one that was requested, or else ""."""
        record = self._folder.record(cell_id)
        return record.precision if record else self._manifest.cells[cell_id].precision

    def find(self, entry: StoredCell) -> str | None:
        """Returns the id of the matching cell, or None. An entry with no precision matches a cell of any precision."""
        found = self._index.get(key_of(entry), [])
        if not found and entry.origin:  # the folder may have stored only the id of the origin, with no history
            by_id = msgspec.structs.replace(entry, origin=msgspec.structs.replace(entry.origin, history=[]))
            found = self._index.get(key_of(by_id), [])
        if not entry.precision:
            return next(iter(found), None)
        by_precision = {self.precision_of(cell_id): cell_id for cell_id in found}
        return by_precision.get(entry.precision) or by_precision.get("")

    def add(self, entry: StoredCell, wanted_id: str) -> str:
        """Adds the entry unless the manifest has it, and returns its id. A new one gets `wanted_id` if it is free."""
        cell_id = self.find(entry)
        if cell_id is None:
            cell_id = self._manifest.free_id(wanted_id)
            self._manifest.cells[cell_id] = entry
            self._index.setdefault(key_of(entry), []).append(cell_id)
        stored = self._manifest.cells[cell_id]
        stored.precision = entry.precision or stored.precision
        if entry.origin and entry.origin.history:
            stored.origin = msgspec.structs.replace(entry.origin, folder="")
        return cell_id

    def add_cells(self, cells: Iterable[Cell], precision: str | None) -> list[Cell]:
        """Adds the cells that are missing, and returns all the distinct cells with their ids in the folder."""
        registered = []
        for cell in distinct(cells):
            entry = self._manifest.entry(cell.settings, cell.inactive, cell.origin)
            entry.precision, entry.fingerprint = precision or "", verified_fingerprint(cell)
            cell_id = self.add(entry, cell.id)
            registered.append(cell if cell_id == cell.id else dataclasses.replace(cell, id=cell_id))
        return registered
