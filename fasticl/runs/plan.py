"""Shows a run folder as it would be with some grids' cells registered, without writing anything.

Planned cells that the folder does not have appear in the results as unfinished. Estimates, the validation of recipes
and verdicts all start from such a plan.
"""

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
    """The cells of some grids, and the results that a run folder has for them."""

    results: "Results"  # restricted to the planned cells
    cells: dict[str, Cell]  # by their ids in the folder

    def cells_at(self, cell_indices: Iterable[int]) -> list[Cell]:
        """Returns the cells with these indices in the table of cells."""
        return [self.cells[self.results.cell_ids[cell_index]] for cell_index in cell_indices]


def variant_settings(names: Sequence[str], groups: Sequence[Sequence[Cell]]) -> dict[str, Settings]:
    """Maps the name of each variant of a recipe to the settings that all of its cells share.

    Every shared setting but the seed is recorded, so that no other cell of the folder is mistaken for one of a variant.
    """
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
    """Returns the plan for these grids, and adds their cells to `manifest` in memory."""
    from fasticl.results.results import Results

    groups = cells_in_folder(manifest, grids)
    registered = CellRegistry(folder, manifest).add_cells((cell for cells in groups for cell in cells), precision)
    manifest.follows |= {name: rule for grid in grids for name, rule in grid.follows.items()}
    manifest.variants = variant_settings(variants, groups)
    cells = {cell.id: cell for cell in registered}
    return Plan(Results(folder, view, cells, manifest), cells)


def plan_training(grids: Sequence[Grid], options: TrainOptions, variants: list[str]) -> Plan:
    """Returns the plan for training these grids in the folder that the options name, which need not exist."""
    folder = folder_for(grids[0], options.out)
    code = FolderCode(folder, [(part.role, part) for part in components_of(grids)], options.trust)
    manifest, _ = register_grids(folder, grids, code)
    return plan_in(folder, manifest, view_for(folder, grids, options)[0], grids, variants, options.precision)


def with_refined_cells(plan: Plan) -> "Results":
    """Returns the results of the stored cells that match a planned cell in every setting but the refined axis.

    --refine chooses its own values on that axis, so the cells that it trains are not all in the plan.
    """
    from fasticl.results.results import Results

    results, manifest = plan.results, plan.results.manifest
    free = {*results.along[:1], *manifest.follows}

    def line(settings: Settings) -> frozenset[tuple[str, Any]]:
        stored = manifest.defaults.get(settings["model"], {}).keys() | {"model"}
        return frozenset((name, value) for name, value in settings.items() if name in stored - free)

    lines = {line(cell.effective) for cell in plan.cells.values()}
    only = {cell_id for cell_id in results.folder.manifest().cell_ids if line(manifest.effective(cell_id)) in lines}
    return Results(results.folder, results.view, only, manifest)
