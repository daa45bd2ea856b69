"""Removes cells from a run folder. A removed cell is only flagged in the manifest, until it is purged or restored."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from fasticl.errors import SettingsError
from fasticl.results.results import Results
from fasticl.results.select import NoMatchError, matching
from fasticl.runs.register import CellRegistry
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.store.view import View


def _removed_ids(manifest: Manifest) -> list[str]:
    return [cell_id for cell_id, cell in manifest.cells.items() if cell.removed]


def cells_to_remove(folder: Folder, where: Mapping[str, Any]) -> pd.DataFrame:
    """Returns the axis values of the cells that `where` selects, indexed by cell id.

    The table is empty if those cells are already removed, as when an interrupted command is repeated.
    """
    results = Results(folder, View())
    manifest, cells = results.manifest, results.cells
    try:
        found = matching(cells.frame, where)
    except NoMatchError as error:
        removed = pd.DataFrame(map(manifest.effective, _removed_ids(manifest))).reindex(columns=cells.frame.columns)
        try:
            found = matching(removed, where).iloc[:0]
        except NoMatchError:
            raise error from None
    if len(found) == len(cells.frame):
        raise SettingsError(
            f"That would remove all {len(found)} cells. Select some, as in --lr 0.1, or delete the folder."
        )
    return found[cells.axes].rename(index=results.cell_ids.__getitem__)


def remove(folder: Folder, where: Mapping[str, Any]) -> int:
    """Flags the selected cells with the number of this removal, and returns how many there are."""
    cell_ids, manifest = cells_to_remove(folder, where).index, folder.manifest()
    number = max(cell.removed for cell in manifest.cells.values()) + 1
    for cell_id in cell_ids:
        manifest.cells[cell_id].removed = number
    folder.change(manifest)
    return len(cell_ids)


def restore(folder: Folder) -> int:
    """Undoes the last `remove` that can be undone, and returns the number of restored cells.

    A cell that has been trained again since its removal stays removed.
    """
    manifest = folder.manifest()
    if manifest.restoring:  # the last restore was interrupted, so this call only completes it
        return manifest.restoring
    registry, restorable = CellRegistry(folder, manifest), {}
    for cell_id in _removed_ids(manifest):
        cell = manifest.cells[cell_id]
        cell.precision = registry.precision_of(cell_id)
        if registry.find(cell) is None:
            restorable[cell_id] = cell
    if not restorable:
        raise SettingsError(
            f"{folder.path} has nothing to restore: no cell is removed, or each removed cell has been added again."
        )
    last = max(cell.removed for cell in restorable.values())
    restored = [cell for cell in restorable.values() if cell.removed == last]
    for cell in restored:
        cell.removed = 0
    folder.change(manifest, restoring=len(restored))
    return len(restored)


def purge(folder: Folder) -> int:
    """Deletes the files of all removed cells, and returns their number. Code with no cells left is dropped too."""
    manifest = folder.manifest()
    cell_ids = set(_removed_ids(manifest))
    folder.delete_cells(cell_ids)
    manifest.cells = {cell_id: manifest.cells[cell_id] for cell_id in manifest.cell_ids}
    for model in manifest.defaults.keys() - {cell.model for cell in manifest.cells.values()}:
        del manifest.defaults[model]
        manifest.model_code.pop(model, None)
    for optimiser in manifest.optimiser_code.keys() - {manifest.settings(one)["optimiser"] for one in manifest.cells}:
        del manifest.optimiser_code[optimiser]
    folder.change(manifest, forgetting=cell_ids)
    return len(cell_ids)
