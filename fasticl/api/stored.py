"""Picks stored cells by their values, and brings one back as an nn.Module or as a file of named weights."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import safetensors.numpy

from fasticl.api.code import FolderCode
from fasticl.errors import FolderError, SettingsError
from fasticl.grid.cell import build_model
from fasticl.grid.probe import probe_model
from fasticl.results.results import Results
from fasticl.results.select import picked
from fasticl.settings import catalog
from fasticl.settings.setting import describe, reject_unknown, show
from fasticl.store.cellfile import FIXED, Arrays, Record
from fasticl.store.files import write_whole

if TYPE_CHECKING:
    from torch import nn

    from fasticl.tasks.prompts import Prompts


class NoMatchError(SettingsError):
    """No cell has the values that a filter gives."""


def matching(cells: pd.DataFrame, where: Mapping[str, Any]) -> pd.DataFrame:
    """The rows with these values. A value may be a list, or a sweep as on the command line."""
    where = catalog.canonical(where, cells.columns)
    reject_unknown(where, list(cells.columns), "The cells have no setting")
    for name, given in where.items():
        values = cells[name].dropna().unique().tolist()
        cells = cells[cells[name].isin(picked(values, name, given))]
        if cells.empty:
            raise NoMatchError(
                f"No cell has {describe(where)}. Choose {name} from: {', '.join(map(show, values[:30]))}."
            )
    return cells


def matching_best(results: Results, where: Mapping[str, Any]) -> pd.DataFrame:
    """Among the best cells, unless `where` names the setting that they are best in."""
    names_it = results.best_of in catalog.canonical(where, results.cells.frame.columns)
    return matching((results.all_cells if names_it else results.cells).frame, where)


def pick(results: Results, where: Mapping[str, Any]) -> str:
    """The id of the one cell with these values."""
    cells = matching_best(results, where)
    if len(cells) > 1:
        open_axes = [axis for axis in results.all_cells.axes if cells[axis].nunique(dropna=False) > 1]
        raise SettingsError(f"{len(cells)} cells match. Pick one by giving {' and '.join(open_axes)}.")
    return results.cell_ids[cells.index[0]]


def _weights(results: Results, cell_id: str, step: int | None) -> tuple[Record, Arrays]:
    """Under the names of the module's state dict."""
    is_last = step == results.manifest.settings(cell_id)["steps"]
    record, arrays = results.folder.read_weights(cell_id, None if is_last else step)
    pieces = np.split(arrays["params"], np.cumsum([math.prod(shape) for _, shape in record.parameters])[:-1])
    weights = {name: piece.reshape(shape) for (name, shape), piece in zip(record.parameters, pieces)}
    weights |= {name: weights[first] for name, first in record.shared.items()}
    return record, weights | {
        name.removeprefix(FIXED): array for name, array in arrays.items() if name.startswith(FIXED)
    }


def load_module(results: Results, code: FolderCode, cell_id: str, step: int | None) -> "nn.Module":
    """It needs the model's code, and not the task's."""
    import torch

    from fasticl.tasks.prompts import Layout

    manifest, (record, weights) = results.manifest, _weights(results, cell_id, step)
    component, settings = code.component(manifest, "model", manifest.cells[cell_id].model), manifest.settings(cell_id)
    names = component.names_beside(manifest.task_code.settings if manifest.task_code else ())
    values = tuple(settings.get(name, component.settings[argument].default) for argument, name in names.items())
    tokens, reads, *rest = record.layout
    model = build_model(component, values, Layout(tokens, range(*reads), *rest))
    if component.code:
        code.check_probe(manifest, cell_id, {"model": probe_model(model)})
    module = model.module()
    module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()}, strict=False)
    return module.eval()


def draw_prompts(results: Results, code: FolderCode, cell_id: str, count: int) -> "Prompts":
    from fasticl.tasks.random import Random
    from fasticl_kernels.philox import Stream

    (cell,) = code.cells(results.manifest, [cell_id])
    return cell.task.draw(Random(cell["seed"], Stream.TEST, range(1), count))


def _is_an_export(file: Path) -> bool:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return (opened.metadata() or {}).keys() == {"task", "step", "settings"}
    except (OSError, safetensors.SafetensorError):
        return False


def export_weights(results: Results, cell_id: str, step: int | None, file: Path) -> Path:
    target = file.expanduser().resolve()
    is_state = (target.parent / "run.json").exists() and target.suffix in (".json", "")
    if is_state or (
        target.parent.name in ("cells", "snapshots", "answers") and (target.parents[1] / "run.json").exists()
    ):
        raise FolderError(f"{file} is among a run folder's own files. Export to another, like model.safetensors.")
    if target.exists() and not _is_an_export(target):
        raise FolderError(f"{file} is there already, and is not an earlier export. Export to another file.")
    record, weights = _weights(results, cell_id, step)
    settings = {
        name: show(value) if value in (math.inf, -math.inf) else value
        for name, value in results.manifest.settings(cell_id).items()
    }
    metadata = {"task": results.manifest.task, "step": str(record.step), "settings": json.dumps(settings)}
    write_whole(target, safetensors.numpy.save(weights, metadata))
    return file
