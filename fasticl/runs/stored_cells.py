"""Selects stored cells by their settings, and loads one as an `nn.Module` or exports its weights."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import safetensors.numpy

from fasticl.errors import RunFolderError, SettingsError
from fasticl.grid.cell import factory_of
from fasticl.grid.fingerprint import model_fingerprint
from fasticl.process import in_float32
from fasticl.results.results import Results
from fasticl.results.select import matching
from fasticl.settings import catalog
from fasticl.settings.setting import format_value, reject_unknown
from fasticl.store.cellfile import FIXED, Arrays, Record, named_pieces, with_prefix
from fasticl.store.code import FolderCode
from fasticl.store.files import atomic_write

if TYPE_CHECKING:
    from torch import nn

    from fasticl.tasks.prompts import Prompts


def matching_best(results: Results, where: Mapping[str, Any]) -> pd.DataFrame:
    """Like `matching`, but with --best-of it searches only the best cells, unless `where` names that setting."""
    names_best_of = results.best_of in catalog.canonical(where, results.cells.frame.columns)
    return matching((results.all_cells if names_best_of else results.cells).frame, where)


def pick(results: Results, where: Mapping[str, Any]) -> str:
    """Returns the id of the cell with these settings, and raises unless there is exactly one."""
    cells = matching_best(results, where)
    if len(cells) > 1:
        varying_axes = [axis for axis in results.all_cells.axes if cells[axis].nunique(dropna=False) > 1]
        raise SettingsError(f"{len(cells)} cells match. Select one by giving {' and '.join(varying_axes)}.")
    return results.cell_ids[cells.index[0]]


def _read_checkpoint(results: Results, cell_id: str, step: int | None) -> tuple[Record, Arrays]:
    """Reads the snapshot of a step, or the cell's final file if `step` is None or its last step."""
    is_last = step == results.manifest.settings(cell_id)["steps"]
    return results.folder.read_weights(cell_id, None if is_last else step)


def _state_dict(results: Results, record: Record, arrays: Arrays) -> Arrays:
    """Returns a checkpoint's arrays under the names that they have in the module's `state_dict()`."""
    named = named_pieces(record, arrays["params"]) | with_prefix(
        arrays | results.folder.read_frozen_tensors(record), FIXED
    )
    return named | {name: named[first] for name, first in record.shared.items() if first in named}


@in_float32()
def load_module(results: Results, code: FolderCode, cell_id: str, step: int | None) -> "nn.Module":
    """Rebuilds a cell's module with its stored weights, in eval mode. It does not run the task's code."""
    from fasticl.interception.devices import follow_parameters
    from fasticl.tasks.prompts import Layout
    from fasticl.training.checkpoint import read_extra_state, read_weights

    manifest, (record, arrays) = results.manifest, _read_checkpoint(results, cell_id, step)
    component, settings = code.component(manifest, "model", manifest.cells[cell_id].model), manifest.settings(cell_id)
    names = component.names_beside(manifest.task_code.settings if manifest.task_code else ())
    values = tuple(settings.get(name, component.settings[argument].default) for argument, name in names.items())
    tokens, reads, *others = record.layout
    factory = factory_of(component, values, Layout(tokens, range(*reads), *others))
    if component.code:
        code.check_fingerprint(manifest, cell_id, {"model": model_fingerprint(factory)})
    module = factory.module(record.module_seed)
    read_extra_state(results.folder, record, arrays).put_into(module, read_weights(record, arrays))
    return follow_parameters(module.eval())


@in_float32()
def draw_prompts(results: Results, code: FolderCode, cell_id: str, count: int, test: Any = None) -> "Prompts":
    """Draws the first prompts of an evaluation condition, or of the training task, with the stream of evaluation."""
    from fasticl.tasks.conditions import distinct_prompts
    from fasticl.tasks.random import Random
    from fasticl_kernels.philox import Stream

    (cell,) = code.cells(results.manifest, [cell_id])
    task = cell.task
    if test is not None:
        conditions = task.named_conditions(cell["seed"])
        reject_unknown([format_value(test)], conditions, f"Task {results.manifest.task} has no test")
        task = conditions[format_value(test)]
    return task.draw_test_prompts(Random(cell["seed"], Stream.TEST, range(1), int(min(count, distinct_prompts(task)))))


def _is_an_export(file: Path) -> bool:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return (opened.metadata() or {}).keys() == {"task", "step", "settings"}
    except (OSError, safetensors.SafetensorError):
        return False


def export_weights(results: Results, cell_id: str, step: int | None, file: Path) -> Path:
    """Writes a cell's weights to a safetensors file. The only file that it overwrites is an earlier export."""
    target = file.expanduser().resolve()
    is_run_file = (target.parent / "run.json").exists() and target.suffix in (".json", "")
    if is_run_file or (
        target.parent.name in ("cells", "snapshots", "untouched", "answers")
        and (target.parents[1] / "run.json").exists()
    ):
        raise RunFolderError(
            f"{file} is among a run folder's own files. Export to another path, such as model.safetensors."
        )
    if target.exists() and not _is_an_export(target):
        raise RunFolderError(f"{file} already exists, and is not an earlier export. Export to another file.")
    record, arrays = _read_checkpoint(results, cell_id, step)
    settings = {
        name: format_value(value) if value in (math.inf, -math.inf) else value
        for name, value in results.manifest.settings(cell_id).items()
    }
    metadata = {"task": results.manifest.task, "step": str(record.step), "settings": json.dumps(settings)}
    atomic_write(target, safetensors.numpy.save(_state_dict(results, record, arrays), metadata))
    return file
