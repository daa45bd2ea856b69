"""Recipes have many cells in common. One that a folder has finished is copied to the others, not trained again."""

from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from fasticl.api.merging import copy_cell
from fasticl.grid.cell import Cell, Settings
from fasticl.settings import catalog
from fasticl.store.folder import Folder
from fasticl.store.state import FINISHED


def _identity(task: str, settings: Settings) -> Hashable:
    """A setting that is newer than a folder has its catalog default there."""
    return task, frozenset(catalog.without_defaults(settings).items())


def identity_of(cell: Cell) -> Hashable:
    """Equal for cells that are the same model, in any folder."""
    return _identity(cell.pairing.task.name, cell.effective)


class Lenders:
    """The finished cells of some folders, of built-in tasks and models, and of one precision if that is given."""

    def __init__(self, paths: Iterable[Path], precision: str | None) -> None:
        self._precision, self._cells = precision, dict[Hashable, tuple[Folder, str, list[int]]]()
        for path in paths:
            self.read(Folder(path))

    def read(self, folder: Folder) -> None:
        if not folder.is_run() or (manifest := folder.manifest()).task_code or manifest.model_code:
            return
        from_scratch = [cell_id for cell_id in manifest.cell_ids if not manifest.cells[cell_id].origin]
        snapshots = folder.snapshot_steps()
        for cell in folder.survey(from_scratch, whole=True):
            if cell.record and cell.state in FINISHED and self._precision in (None, cell.record.precision):
                identity = _identity(manifest.task, manifest.effective(cell.id))
                self._cells.setdefault(identity, (folder, cell.id, snapshots[cell.id]))

    def has(self, cell: Cell) -> bool:
        return identity_of(cell) in self._cells

    def lend(self, cells: Sequence[Cell], folder: Folder) -> None:
        """Copies those of the cells that it has, unless the folder has finished them."""
        for cell in filter(self.has, cells):
            copy_cell(folder, cell.id, *self._cells[identity_of(cell)], {"": ""})
