"""Brings a stored cell back: as a Cell, as an nn.Module, or as a file of named weights."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from fasticl.analysis.run_data import RunData
from fasticl.analysis.select import same
from fasticl.errors import FolderError, SettingsError
from fasticl.grid import components
from fasticl.grid.cell import Cell, build_model
from fasticl.grid.grid import canonical, listed
from fasticl.settings import catalog
from fasticl.settings.setting import Setting, describe, flag, show, suggest
from fasticl.store.cellfile import FIXED, Arrays, DamagedFileError, Record, read_cell
from fasticl.store.files import write_whole

if TYPE_CHECKING:
    from torch import nn

_DERIVED = (".json", ".csv", ".png", ".pdf", ".html")


def component_of(run: RunData, role: str, name: str) -> components.Component:
    """A user's code is run again for this, and must be as it was in training."""
    stored: Any = run.task if role == "task" else run.manifest.models[name]
    if stored.fingerprint and not stored.source and name not in run.classes:
        raise FolderError(f"{name} was passed in from Python, so pass it again: fasticl.Run(path, {role}={name}).")
    found = components.find(role, stored.source or run.classes.get(name, name))
    known = run.manifest.recognise(found, role == "task")
    if known is None:
        raise FolderError(f"{stored.source or name} has changed since {run.path} was trained. Undo the change.")
    return known


def stored_cells(run: RunData, cell_ids: Iterable[str]) -> dict[str, Cell]:
    """With their code, which must still do what it did."""
    manifest, cell_ids = run.manifest, list(cell_ids)
    task = component_of(run, "task", manifest.task.name)
    models = {name: component_of(run, "model", name) for name in {manifest.cells[i]["model"] for i in cell_ids}}
    for part in sorted(manifest.changed_behaviour(task, models) - {"tests"}):
        name = task.name if part == "task" else part
        raise FolderError(f"{name} gives other numbers than when {run.path} was trained. Undo the change.")
    return {i: manifest.cell(i, task, models[manifest.cells[i]["model"]]) for i in cell_ids}


def matching(run: RunData, where: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings of the cells with these values, by id. A value may be a list, or a sweep as on the command line."""
    manifest, where = run.manifest, canonical(where)
    among = manifest.cells if run.view.best_of in where else run.cell_ids
    matches = {cell_id: manifest.settings(cell_id) for cell_id in among}
    for name, given in where.items():
        known = {name for settings in matches.values() for name in settings}
        if name not in known:
            raise SettingsError(f"The cells have no setting '{name}'. {suggest(name, known)}")
        values = dict.fromkeys(settings[name] for settings in matches.values() if name in settings)
        wanted = {value for value in values if any(same(value, one) for one in _alternatives(name, given))}
        matches = {i: settings for i, settings in matches.items() if name in settings and settings[name] in wanted}
        if not matches:
            choices = ", ".join(map(show, list(values)[:30]))
            raise SettingsError(f"No cell has {describe(where)}. Choose {name} from: {choices}.")
    return matches


def _alternatives(name: str, given: Any) -> list[Any]:
    found = [given, *listed(given)]
    for setting in (catalog.SETTINGS.get(name), Setting(name, "real", 0)):
        with suppress(SettingsError):
            found += setting.values(given) if setting else ()
    return found


def pick(run: RunData, where: dict[str, Any]) -> str:
    """The id of the one cell with these values."""
    matches = matching(run, where)
    if len(matches) != 1:
        open_axes = [
            axis for axis in run.manifest.axes if len({settings.get(axis) for settings in matches.values()}) > 1
        ]
        raise SettingsError(f"{len(matches)} cells match. Pick one by giving {' and '.join(open_axes)}.")
    return next(iter(matches))


def _weights(run: RunData, step: int | None, where: dict[str, Any]) -> tuple[dict[str, Any], Record, Arrays]:
    cell_id, folder = pick(run, where), run.folder
    settings = run.manifest.settings(cell_id)
    final = step is None or step == settings["steps"]
    try:
        stored = read_cell(folder.cell(cell_id) if step is None or final else folder.snapshot(cell_id, step), cell_id)
    except DamagedFileError as error:
        fix = "Run train-grid again" if final else f"Delete {folder.cell(cell_id)} and run train-grid again"
        raise FolderError(f"{error}. {fix} to retrain the cell.") from None
    if stored is None and not final:
        kept = sorted(int(path.stem.split("-")[1]) for path in (run.path / "snapshots").glob(f"{cell_id}-*"))
        fix = f"There are: {', '.join(map(str, kept))}." if kept else f"Train with {flag('snapshots')} to keep some."
        raise FolderError(f"That cell has no snapshot of step {step}. {fix}")
    if stored is None or (final and stored[0].state != "done"):
        state = "diverged" if stored and stored[0].state == "diverged" else "is not trained yet; run train-grid again"
        raise FolderError(f"The cell {describe(run.manifest.place(cell_id))} {state}.")
    record, arrays = stored
    pieces = np.split(arrays["params"], np.cumsum([math.prod(shape) for _, shape in record.parameters])[:-1])
    weights = {name: piece.reshape(shape) for (name, shape), piece in zip(record.parameters, pieces)}
    weights |= {name: weights[first] for name, first in record.shared.items()}
    return settings, record, weights | {n.removeprefix(FIXED): a for n, a in arrays.items() if n.startswith(FIXED)}


def load_module(run: RunData, step: int | None, where: dict[str, Any]) -> "nn.Module":
    import torch

    from fasticl.tasks.prompts import Layout

    settings, record, weights = _weights(run, step, where)
    tokens, reads, *rest = record.layout
    model = component_of(run, "model", settings["model"])
    own = model.values(catalog.as_released(model.settings) | settings, run.task.taken or ())
    module = build_model(model, own, Layout(tokens, range(*reads), *rest)).module()
    module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()}, strict=False)
    return module.eval()


def export_weights(run: RunData, file: Path, step: int | None, where: dict[str, Any]) -> Path:
    target = file.expanduser().resolve()
    in_a_run = (target.parent / "run.json").exists() and (target.suffix in _DERIVED or target.name == ".lock")
    if in_a_run or (target.parent.name in ("cells", "snapshots") and (target.parents[1] / "run.json").exists()):
        raise FolderError(f"{file} is among a run folder's own files. Export to another, like model.safetensors.")
    settings, record, weights = _weights(run, step, where)
    described = {name: show(value) if value == math.inf else value for name, value in settings.items()}
    metadata = {"task": run.task.name, "step": str(record.step), "settings": json.dumps(described)}
    write_whole(file, safetensors.numpy.save(weights, metadata))
    return file
