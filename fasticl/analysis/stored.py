"""Brings a stored cell back: as a Cell, as an nn.Module, or as a file of named weights."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from fasticl.analysis.run_data import RunData
from fasticl.analysis.select import same
from fasticl.errors import FolderError, SettingsError
from fasticl.grid import components
from fasticl.grid.cell import build_model
from fasticl.settings import catalog
from fasticl.settings.setting import describe, flag, show, suggest
from fasticl.store.cellfile import FIXED, Arrays, DamagedFileError, Record, read_cell
from fasticl.store.files import write_whole

if TYPE_CHECKING:
    from torch import nn


def component_of(run: RunData, role: str, name: str) -> components.Component:
    """A user's code is run again for this, and must be as it was in training."""
    stored: Any = run.task if role == "task" else run.manifest.models[name]
    if stored.fingerprint and not stored.source and name not in run.classes:
        raise FolderError(f"{name} was passed in from Python, so pass it again: fasticl.Run(path, {role}={name}).")
    found = components.find(role, stored.source or run.classes.get(name, name))
    if found.fingerprint != stored.fingerprint:
        raise FolderError(f"{stored.source or name} has changed since {run.path} was trained. Undo the change.")
    return found


def _pick(run: RunData, where: dict[str, Any]) -> str:
    manifest = run.manifest
    matches = {cell_id: manifest.settings(cell_id) for cell_id in manifest.cells}
    for name, wanted in where.items():
        known = {name for settings in matches.values() for name in settings}
        if name not in known:
            raise SettingsError(f"The cells have no setting '{name}'. {suggest(name, known)}")
        values = dict.fromkeys(show(settings[name]) for settings in matches.values() if name in settings)
        matches = {i: settings for i, settings in matches.items() if name in settings and same(settings[name], wanted)}
        if not matches:
            raise SettingsError(f"No cell has {describe(where)}. Choose {name} from: {', '.join(list(values)[:30])}.")
    if len(matches) != 1:
        open_axes = [axis for axis in run.axes if len({settings.get(axis) for settings in matches.values()}) > 1]
        raise SettingsError(f"{len(matches)} cells match. Pick one by giving {' and '.join(open_axes)}.")
    return next(iter(matches))


def _weights(run: RunData, step: int | None, where: dict[str, Any]) -> tuple[dict[str, Any], Record, Arrays]:
    cell_id, folder = _pick(run, where), run.folder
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
    settings, record, weights = _weights(run, step, where)
    described = {name: show(value) if value == math.inf else value for name, value in settings.items()}
    metadata = {"task": run.task.name, "step": str(record.step), "settings": json.dumps(described)}
    write_whole(file, safetensors.numpy.save(weights, metadata))
    return file
