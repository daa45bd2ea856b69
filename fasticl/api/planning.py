"""A run folder as it would be with all of some grids' cells listed. Those that it lacks then count as missing."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fasticl.api.admit import Roll, admit, cells_in, components_of
from fasticl.api.code import FolderCode
from fasticl.api.options import Options, folder_for
from fasticl.api.viewing import view_for
from fasticl.grid.cell import Cell, Settings
from fasticl.grid.grid import Grid
from fasticl.results.results import Results
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.store.view import View


class Plan(NamedTuple):
    results: Results  # about these cells alone
    cells: dict[str, Cell]  # by their ids there

    def cells_at(self, owners: Iterable[int]) -> list[Cell]:
        """By their places in the table of cells."""
        return [self.cells[self.results.cell_ids[owner]] for owner in owners]


def plan_in(folder: Folder, manifest: Manifest, view: View, grids: Sequence[Grid], precision: str | None) -> Plan:
    """It changes the manifest, in memory."""
    wanted = [cell for cells in cells_in(manifest, grids) for cell in cells]
    cells = {cell.id: cell for cell in Roll(folder, manifest).enter_cells(wanted, precision)}
    manifest.follows |= {name: rule for grid in grids for name, rule in grid.follows.items()}
    return Plan(Results(folder, view, cells, manifest), cells)


def plan_training(grids: Sequence[Grid], options: Options, variants: dict[str, Settings]) -> Plan:
    """For the folder that the options name, which need not exist. Nothing is written."""
    folder = folder_for(grids[0], options.out)
    code = FolderCode(folder, [(part.role, part) for part in components_of(grids)], options.trust)
    manifest, _ = admit(folder, grids, code)
    manifest.variants |= variants
    return plan_in(folder, manifest, view_for(folder, grids, options)[0], grids, options.precision)


def on_the_same_lines(results: Results, cells: Iterable[Cell]) -> Results:
    """--refine picks its own values on one axis, so this has the stored cells that differ from these only there."""
    manifest = results.manifest
    free = {*results.along[:1], *manifest.follows}

    def line(settings: Settings) -> frozenset[tuple[str, Any]]:
        stored = manifest.defaults.get(settings["model"], {}).keys() | {"model"}
        return frozenset((name, value) for name, value in settings.items() if name in stored - free)

    lines = {line(cell.effective) for cell in cells}
    only = {cell_id for cell_id in results.cell_ids if line(manifest.effective(cell_id)) in lines}
    return Results(results.folder, results.view, only)
