"""The grid whose cells go on from stored ones."""

import itertools
from typing import Any

from fasticl.analysis.run_data import RunData
from fasticl.analysis.stored import matching, stored_cells
from fasticl.errors import FolderError, SettingsError
from fasticl.grid.cell import Cell, Origin
from fasticl.grid.grid import Grid, canonical, followed, read_settings
from fasticl.settings.setting import describe, flag, show
from fasticl.store.cellfile import Record


def _origin(run: RunData, cell_id: str, cell: Cell, keep_optimiser: bool) -> Origin:
    _, record, arrays = next(run.folder.survey([cell_id], whole=keep_optimiser))
    place = describe(run.manifest.place(cell_id))
    if not isinstance(record, Record) or record.state != "done":
        raise FolderError(f"The cell {place} of {run.path} is unfinished or diverged. Finish it, or pick others.")
    if keep_optimiser and "mean" not in arrays:
        raise FolderError(
            f"The cell {place} of {run.path} kept no optimiser state. Leave out --keep-optimiser, or give it to the "
            "first run too, in a new folder."
        )
    optimiser_steps = cell.first_step + cell["steps"] if keep_optimiser else 0
    return Origin(cell_id, cell.steps_before + cell["steps"], optimiser_steps, str(run.path.absolute()))


def continued_grid(run: RunData, where: dict[str, Any], keep_optimiser: bool, given: dict[str, Any]) -> Grid:
    """A setting in which the stored cells differ picks among them. Any other replaces theirs, and may be swept."""
    manifest, given = run.manifest, canonical(given)
    for name in given.keys() & {"task", "preset"}:
        raise SettingsError(f"With --from, {flag(name)} is that of the stored run. Leave it out.")
    if "seeds" in given:
        given["seed"] = f"0:{int(given.pop('seeds')) - 1}:1"
    among = matching(run, where).values()
    picking = {n: v for n, v in given.items() if n == "model" or len({settings.get(n) for settings in among}) > 1}
    changes = {name: value for name, value in given.items() if name not in picking}
    sources = stored_cells(run, matching(run, where | picking))

    first = next(iter(sources.values()))
    models = {cell["model"]: cell.model_component for cell in sources.values()}
    grid = Grid.__new__(Grid)
    grid.task, grid.models, grid.preset, grid.follows = first.task_component, models, run.preset, manifest.follows
    grid.defaults = {
        cell["model"]: {n: v for n, v in cell.settings.items() if n != "model"} for cell in sources.values()
    }
    grid.sweeps, grid.cells = read_settings(grid, changes), []
    grid.varied = [axis for axis in manifest.axes if len({cell.settings.get(axis) for cell in sources.values()}) > 1]
    for cell_id, source in sources.items():
        origin, names = _origin(run, cell_id, source, keep_optimiser), [n for n in grid.sweeps if n in source.settings]
        for values in itertools.product(*(grid.sweeps[name] for name in names)):
            settings = source.settings | {"snapshots": ""} | dict(zip(names, values))
            cell = Cell(grid.task, source.model_component, followed(grid, source.model_component, settings), origin)
            cell.check()
            if cell.model.parameters != source.model.parameters:
                raise SettingsError(
                    f"{describe(changes)} changes the model's parameters, so it cannot go on from these."
                )
            if keep_optimiser and cell["optimiser"] != source["optimiser"]:
                raise SettingsError("Another --optimiser cannot use the stored state. Leave out --keep-optimiser.")
            grid.cells.append(cell)
    grid.listed = [(cell.settings, cell.origin) for cell in grid.cells if cell.origin]
    pairs = [("--from-where", f"{name}={_text(value)}") for name, value in where.items()]
    pairs += [(flag(name), _text(value)) for name, value in given.items()]
    grid.words = ["--from", str(run.path), *(word for pair in pairs for word in pair)]
    return grid


def _text(value: Any) -> str:
    return ",".join(map(show, value)) if isinstance(value, list | tuple | range) else show(value)
