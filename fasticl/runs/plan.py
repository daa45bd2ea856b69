"""A run folder as it would be with all of some grids' cells listed. Those that it lacks then count as missing."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fasticl.grid.cell import Cell, Settings
from fasticl.grid.grid import Grid
from fasticl.runs.options import TrainOptions, folder_for
from fasticl.runs.register import CellRegistry, cells_in_folder, components_of, register_grids
from fasticl.runs.view_options import view_for
from fasticl.store.code import FolderCode
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.store.view import View

if TYPE_CHECKING:
    from fasticl.results.results import Results


class Plan(NamedTuple):
    results: "Results"  # about these cells alone
    cells: dict[str, Cell]  # by their ids there

    def cells_at(self, cell_indices: Iterable[int]) -> list[Cell]:
        """By their places in the table of cells."""
        return [self.cells[self.results.cell_ids[cell_index]] for cell_index in cell_indices]


def variant_settings(names: Sequence[str], groups: Sequence[Sequence[Cell]]) -> dict[str, Settings]:
    """By each variant's name, all the settings that its cells share. So no other cell is taken for one of them."""
    return {
        name: {
            setting: value
            for setting, value in cells[0].settings.items()
            if setting != "seed" and all(cell.settings.get(setting) == value for cell in cells)
        }
        for name, cells in zip(names, groups)
    }


def plan_in(
    folder: Folder, manifest: Manifest, view: View, grids: Sequence[Grid], variants: list[str], precision: str | None
) -> Plan:
    """It changes the manifest, in memory."""
    from fasticl.results.results import Results

    groups = cells_in_folder(manifest, grids)
    entered = CellRegistry(folder, manifest).add_cells((cell for cells in groups for cell in cells), precision)
    manifest.follows |= {name: rule for grid in grids for name, rule in grid.follows.items()}
    manifest.variants = variant_settings(variants, groups)
    cells = {cell.id: cell for cell in entered}
    return Plan(Results(folder, view, cells, manifest), cells)


def plan_training(grids: Sequence[Grid], options: TrainOptions, variants: list[str]) -> Plan:
    """For the folder that the options name, which need not exist. Nothing is written."""
    folder = folder_for(grids[0], options.out)
    code = FolderCode(folder, [(part.role, part) for part in components_of(grids)], options.trust)
    manifest, _ = register_grids(folder, grids, code)
    return plan_in(folder, manifest, view_for(folder, grids, options)[0], grids, variants, options.precision)


def on_the_same_lines(plan: Plan) -> "Results":
    """--refine picks its own values on one axis, so this has the stored cells that differ from a plan's only there."""
    from fasticl.results.results import Results

    results, manifest = plan.results, plan.results.manifest
    free = {*results.along[:1], *manifest.follows}

    def line(settings: Settings) -> frozenset[tuple[str, Any]]:
        stored = manifest.defaults.get(settings["model"], {}).keys() | {"model"}
        return frozenset((name, value) for name, value in settings.items() if name in stored - free)

    lines = {line(cell.effective) for cell in plan.cells.values()}
    only = {cell_id for cell_id in results.folder.manifest().cell_ids if line(manifest.effective(cell_id)) in lines}
    return Results(results.folder, results.view, only, manifest)
