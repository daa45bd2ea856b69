"""Reuses trained cells across recipes: a cell that is finished in one run folder is copied instead of retrained."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from fasticl.grid.cell import Cell
from fasticl.runs.merge import copy_cell
from fasticl.store.folder import Folder
from fasticl.store.state import FINISHED


class CellCache:
    """An index of the finished cells in several run folders.

    It holds only cells that have a built-in task and model and were trained from scratch. If `precision` is given, it
    holds only cells of that precision. A cell's id is a digest of all that determines its model, so the id is the same
    in every folder.
    """

    def __init__(self, paths: Iterable[Path], precision: str | None) -> None:
        self._precision, self._cells = precision, dict[str, tuple[Folder, list[int]]]()
        for path in paths:
            self.read(Folder(path))

    def read(self, folder: Folder) -> None:
        """Adds a folder's finished cells to the index."""
        if (
            not folder.is_run()
            or (manifest := folder.manifest()).task_code
            or manifest.model_code
            or manifest.optimiser_code
        ):
            return
        from_scratch = [cell_id for cell_id in manifest.cell_ids if not manifest.cells[cell_id].origin]
        snapshots = folder.snapshot_steps()
        for cell in folder.survey(from_scratch, whole=True):
            if cell.record and cell.state in FINISHED and self._precision in (None, cell.record.precision):
                self._cells.setdefault(cell.id, (folder, snapshots[cell.id]))

    def has(self, cell: Cell) -> bool:
        return cell.id in self._cells

    def copy_into(self, cells: Sequence[Cell], folder: Folder) -> None:
        """Copies each of the cells that is in the index into `folder`, unless it is already finished there."""
        for cell in filter(self.has, cells):
            source, snapshots = self._cells[cell.id]
            copy_cell(folder, cell.id, source, cell.id, snapshots, {"": ""})
