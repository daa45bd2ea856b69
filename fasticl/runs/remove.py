"""Takes cells out of a run folder. They are only marked, and can be restored until they are purged."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from fasticl.errors import SettingsError
from fasticl.results.results import Results
from fasticl.runs.register import CellRegistry
from fasticl.runs.stored_cells import NoMatchError, matching
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.store.view import View


def _removed(manifest: Manifest) -> list[str]:
    return [cell_id for cell_id, cell in manifest.cells.items() if cell.removed]


def cells_to_remove(folder: Folder, where: Mapping[str, Any]) -> pd.DataFrame:
    """Their axes, by id. There are none if they are removed already, as when the same command was broken off."""
    results = Results(folder, View())
    manifest, cells = results.manifest, results.cells
    try:
        found = matching(cells.frame, where)
    except NoMatchError as error:
        removed = pd.DataFrame(map(manifest.effective, _removed(manifest))).reindex(columns=cells.frame.columns)
        try:
            found = matching(removed, where).iloc[:0]
        except NoMatchError:
            raise error from None
    if len(found) == len(cells.frame):
        raise SettingsError(f"That is all {len(found)} cells. Pick some, as in --lr 0.1, or delete the folder.")
    return found[cells.axes].rename(index=results.cell_ids.__getitem__)


def remove(folder: Folder, where: Mapping[str, Any]) -> int:
    cell_ids, manifest = cells_to_remove(folder, where).index, folder.manifest()
    number = max(cell.removed for cell in manifest.cells.values()) + 1
    for cell_id in cell_ids:
        manifest.cells[cell_id].removed = number
    folder.change(manifest)
    return len(cell_ids)


def restore(folder: Folder) -> int:
    """Undoes the last `remove` that can be undone. A cell that has been trained again since stays removed."""
    manifest = folder.manifest()
    if manifest.restoring:  # the last one was interrupted, and this one only finishes it
        return manifest.restoring
    roll, restorable = CellRegistry(folder, manifest), {}
    for cell_id in _removed(manifest):
        cell = manifest.cells[cell_id]
        cell.precision = roll.precision_of(cell_id)
        if roll.find(cell) is None:
            restorable[cell_id] = cell
    if not restorable:
        raise SettingsError(f"{folder.path} has no removed cell that it lacks, so there is nothing to restore.")
    last = max(cell.removed for cell in restorable.values())
    restored = [cell for cell in restorable.values() if cell.removed == last]
    for cell in restored:
        cell.removed = 0
    folder.change(manifest, restoring=len(restored))
    return len(restored)


def purge(folder: Folder) -> int:
    """Deletes the files of all removed cells, and forgets any model that has no other cells."""
    manifest = folder.manifest()
    cell_ids = set(_removed(manifest))
    folder.delete_cells(cell_ids)
    manifest.cells = {cell_id: manifest.cells[cell_id] for cell_id in manifest.cell_ids}
    for model in manifest.defaults.keys() - {cell.model for cell in manifest.cells.values()}:
        del manifest.defaults[model]
        manifest.model_code.pop(model, None)
    folder.change(manifest, forgetting=cell_ids)
    return len(cell_ids)
