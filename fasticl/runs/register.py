"""What may be added to a run folder, and under which names. It changes a manifest in memory, and writes nothing."""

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
from fasticl.grid.short_runs import FITTED
from fasticl.settings import catalog
from fasticl.settings.schema import Schema
from fasticl.settings.setting import format_value, option_name
from fasticl.store.code import FolderCode, stored_code
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest, StoredCell, key_of


def components_of(grids: Sequence[Grid]) -> list[Component]:
    """The task, then each model."""
    models = {name: pairing.model for grid in grids for name, pairing in grid.pairings.items()}
    return [grids[0].task, *models.values()]


def register_grids(folder: Folder, grids: Sequence[Grid], code: FolderCode) -> tuple[Manifest, list[tuple[Cell, ...]]]:
    """The folder's manifest with the grids' code and defaults, and each grid's cells as they are in that folder."""
    task, preset = grids[0].task, grids[0].preset
    schema = Schema.of(task.cls)
    new = Manifest(task=task.name, preset=preset, schema=schema, fits_short_runs=True)
    manifest = folder.manifest() if folder.is_run() else new
    if manifest.task != task.name:
        raise _refusal(folder, f"holds task {manifest.task}, not {task.name}")
    if manifest.preset != preset:
        raise _refusal(
            folder, f"holds the {manifest.preset} preset, not {preset}", f", or pass --preset {manifest.preset}"
        )
    _accept_code(manifest, components_of(grids), code)
    manifest.schema = schema
    cells = cells_in_folder(manifest, grids)
    for cell in (cell for group in cells for cell in group):
        verified_fingerprint(cell)  # a copy of a user's code that acts differently is refused before it is stored
    if manifest.cell_ids:
        _refuse_a_forgotten_option(folder, manifest, grids, [cell for group in cells for cell in group])
    manifest.follows |= {name: rule for grid in grids for name, rule in grid.follows.items()}
    return manifest, cells


def cells_in_folder(manifest: Manifest, grids: Sequence[Grid]) -> list[tuple[Cell, ...]]:
    """Each grid's cells under the manifest's defaults, which gain any model or setting that they lack."""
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


def _refusal(folder: Folder, cause: str, fix: str = "") -> RunFolderError:
    return RunFolderError(f"{folder.path} {cause}. Choose another --out folder{fix}.")


def _accept_code(manifest: Manifest, components: list[Component], code: FolderCode) -> None:
    """Refuses code that would train the stored cells otherwise. Other tests get a new version."""
    task, *models = components
    if not (task.code or any(model.code for model in models)):
        return
    at_hand = {model.name for model in models} | (manifest.defaults.keys() - manifest.model_code.keys())
    cells = code.cells(manifest, [cell_id for cell_id, cell in manifest.cells.items() if cell.model in at_hand])
    if task.code and (manifest.task_code is None or code.evaluation_changed(manifest, cells)):
        cells = code.cells(manifest, manifest.cells)
        manifest.tests_version = hashlib.sha256(f"{manifest.tests_version} {task.code.testing}".encode()).hexdigest()[
            :8
        ]
    for cell in cells:
        manifest.cells[cell.id].fingerprint = verified_fingerprint(cell)
    manifest.task_code = stored_code(task)
    manifest.model_code |= {model.name: stored for model in models if (stored := stored_code(model))}


def _values(cells: Iterable[Settings]) -> dict[tuple[str, str], set[Any]]:
    """By model and setting. The models themselves are under no model."""
    values = defaultdict(set)
    for model, name, value in {(cell["model"], name, value) for cell in cells for name, value in cell.items()}:
        values["" if name == "model" else model, name].add(value)
    return values


def _refuse_a_forgotten_option(folder: Folder, manifest: Manifest, grids: Sequence[Grid], cells: list[Cell]) -> None:
    """A new axis must pass through the old cells. Otherwise a forgotten option would quietly train a second grid."""
    if all(bool(manifest.cells[cell_id].origin) != bool(cells[0].origin) for cell_id in manifest.cell_ids):
        raise _refusal(folder, "holds cells that started from other weights")
    rules = {name: rule for grid in grids for name, rule in grid.follows.items()}
    stored = [manifest.effective(cell_id) for cell_id in manifest.cell_ids]
    axes, dependents = find_columns(stored, manifest.schema.axes, manifest.follows)
    old, new = _values(stored), _values(cell.effective for cell in cells)
    for model, name in sorted(old.keys() & new.keys()):
        is_adjusted = name in (*FITTED, *dependents) or any(name in dict(grid.corrected.keys()) for grid in grids)
        goes_with_another = any(old[model, other] != new[model, other] for other in DECIDED_BY.get(name, ()))
        if name in rules or name in axes or (is_adjusted and goes_with_another):
            continue
        if name in dependents and name in manifest.follows and not any(name in grid.sweeps for grid in grids):
            raise _refusal(
                folder, f"was trained with {option_name(name)} {manifest.follows[name]}", ", or give the same"
            )
        if not old[model, name] & new[model, name]:
            was, asked = (
                ",".join(sorted(format_value(value) or "''" for value in side[model, name])) for side in (old, new)
            )
            can_sweep = name not in ("snapshots", *catalog.THOROUGHNESS)
            both = f", or sweep both with {option_name(name)} {was},{asked}" if can_sweep else ""
            raise _refusal(
                folder,
                f"was trained with {option_name(name)} {was}, not {asked}",
                f", pass {option_name(name)} {was}{both}",
            )


class CellRegistry:
    """Finds a manifest's cells by their settings, and adds those that it lacks."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._index: dict[Hashable, list[str]] = manifest.index()

    def precision_of(self, cell_id: str) -> str:
        record = self._folder.record(cell_id)
        return record.precision if record else self._manifest.cells[cell_id].precision

    def find(self, entry: StoredCell) -> str | None:
        """Where no precision is asked for, any will do."""
        found = self._index.get(key_of(entry), [])
        if not found and entry.origin:  # the folder may know the origin by its id alone
            by_id = msgspec.structs.replace(entry, origin=msgspec.structs.replace(entry.origin, history=[]))
            found = self._index.get(key_of(by_id), [])
        if not entry.precision:
            return next(iter(found), None)
        by_precision = {self.precision_of(cell_id): cell_id for cell_id in found}
        return by_precision.get(entry.precision) or by_precision.get("")

    def add(self, entry: StoredCell, wanted_id: str) -> str:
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
        """The same cells, under the ids that they have in the folder."""
        entered = []
        for cell in distinct(cells):
            entry = self._manifest.entry(cell.settings, cell.inactive, cell.origin)
            entry.precision, entry.fingerprint = precision or "", verified_fingerprint(cell)
            cell_id = self.add(entry, cell.id)
            entered.append(cell if cell_id == cell.id else dataclasses.replace(cell, id=cell_id))
        return entered
