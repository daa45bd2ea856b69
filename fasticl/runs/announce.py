"""Logs what is about to be trained and how, and describes the machine for run.json."""

import importlib.metadata
import platform
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fasticl.backends.choose import by_shape, choose_each
from fasticl.backends.memory import check_memory
from fasticl.backends.stack import previous_learning_rate
from fasticl.grid.cell import Cell
from fasticl.grid.grid import Grid
from fasticl.grid.machine import cores, why_no_gpu
from fasticl.grid.planted_head import planted_head
from fasticl.runs.options import TrainOptions, folder_for
from fasticl.settings import presets
from fasticl.settings.setting import option_name, pluralise
from fasticl.store.folder import Folder


def versions(*names: str) -> dict[str, str]:
    """Returns the versions of Python and of those of the named packages that are installed."""
    installed = [name for name in names if any(importlib.metadata.distributions(name=name))]
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in installed}


def _renaming_notes(grids: Sequence[Grid]) -> list[str]:
    """Returns a note for each setting that has another name because a user-defined class has taken its usual one."""
    return [
        f"{option_name(argument)} is a setting of your user-defined class. "
        f"To set the one of {component.name}, use {option_name(name)}."
        for grid in grids
        for pairing in grid.pairings.values()
        for component, names in ((pairing.task, pairing.task_names), (pairing.model, pairing.model_names))
        for argument, name in names.items()
        if name != argument
    ] + [
        f"{option_name(argument)} is taken. To set the one of {pairing.optimiser.name}, use {option_name(name)}."
        for pairing in dict.fromkeys(cell.pairing for grid in grids for cell in grid.cells)
        for argument, name in pairing.optimiser_names.items()
        if pairing.optimiser and name != argument
    ]


def _planted_head_notes(grids: Sequence[Grid], folder: Folder) -> list[str]:
    """Returns a note if any new transformer is initialised with a previous-token head.

    An existing folder keeps the default of `first_head` that it was created with, which may differ from the preset's.
    """
    task, stored = grids[0].task, folder.manifest().defaults.get("transformer", {}) if folder.is_run() else {}
    cells = []
    for grid in grids:
        kept = {name: stored[name] for name in {"first_head", "model_first_head"} & stored.keys() - grid.sweeps.keys()}
        cells += [(cell.replace(**kept) if kept else cell).effective for cell in grid.cells if not cell.origin]
    head = planted_head(cells, task.settings if task.code else ())
    return [f"The transformer starts with {head}. --first-head random leaves it out."] if head else []


def _learning_rate_notes(cells: Sequence[Cell]) -> list[str]:
    """Returns one note if a warm start with a stored optimiser will raise the learning rate from its last value."""
    return [
        f"The stored optimiser's last learning rate was {before:.2g}. "
        f"It rises to --lr over {pluralise(cell['warmup'], 'step')} (--warmup)."
        for cell in cells
        if cell["schedule"] != "inverse-sqrt" and (before := previous_learning_rate(cell)) < 0.99 * cell["lr"]
    ][:1]


def paper_offer(preset_is_given: bool, options: TrainOptions) -> str | None:
    """Returns the line that offers the `paper` preset, if the user named no preset and the run can use a GPU."""
    if preset_is_given or options.backend == "cpu" or why_no_gpu():
        return None
    return "This machine has a GPU. For the paper's full task and model, which take far longer, pass --preset paper."


def announce(grids: Sequence[Grid], options: TrainOptions, log: Callable[[str], None]) -> dict[str, Any]:
    """Logs the preset, backend and device with any notes, and returns a description of the machine for run.json.

    For local training, it first raises an error if a cell cannot run on the requested backend or does not fit in
    memory.
    """
    grid, is_local = grids[0], options.executor == "local"
    shapes = [group[0] for group in by_shape([cell for one in grids for cell in one.cells])]
    notes = (
        _renaming_notes(grids)
        + _planted_head_notes(grids, folder_for(grid, options.out))
        + _learning_rate_notes(shapes)
    )
    lacks_muon = any(("optimiser", "muon") in one.corrected for one in grids)
    notes += [note for cell in shapes for note in cell.model.notes("muon" if lacks_muon else cell["optimiser"])]
    used = set()
    shapes = shapes if is_local else []  # a cluster's workers choose their own backends
    for cell, engine in zip(shapes, choose_each(options.backend, options.precision, shapes)):
        check_memory(engine, cell)
        used.add(f"{engine.backend} {engine.precision}")
        if engine.fallback:
            notes.append(f"Using {engine.path}: {engine.why}.")
    gpu = options.backend != "cpu" and not why_no_gpu()
    if is_local and gpu and (gpu_count := torch.cuda.device_count()) > 1:
        notes.append(f"Using one of this machine's {gpu_count} GPUs. --executor ray uses them all.")
    device = options.executor if not is_local else torch.cuda.get_device_name() if gpu else pluralise(cores(), "core")
    backends = ", ".join(sorted(used)) or options.backend
    scale = presets.SCALES[grid.preset]
    log(f"Preset {grid.preset} ({scale}), task {grid.task.name}, backend {backends}, on {device}.")
    if offer := paper_offer(grid.preset_is_given, options):
        log(offer)
    for note in dict.fromkeys(notes):
        log(note)
    packages = versions("fasticl", "torch", "triton", "numpy")
    return {"device": device, "machine": platform.machine(), "versions": packages}
