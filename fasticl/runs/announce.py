"""What a run says before it starts, and what it records of the machine."""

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
    """Of Python and of those packages that are installed."""
    installed = [name for name in names if any(importlib.metadata.distributions(name=name))]
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in installed}


def _renaming_notes(grids: Sequence[Grid]) -> list[str]:
    return [
        f"{option_name(argument)} is your own class's. That of {component.name} is {option_name(name)}."
        for grid in grids
        for pairing in grid.pairings.values()
        for component, names in ((pairing.task, pairing.task_names), (pairing.model, pairing.model_names))
        for argument, name in names.items()
        if name != argument
    ]


def _planted_notes(grids: Sequence[Grid], folder: Folder) -> list[str]:
    """A folder keeps the default that it was made with, which may not be the preset's."""
    task, stored = grids[0].task, folder.manifest().defaults.get("transformer", {}) if folder.is_run() else {}
    cells = []
    for grid in grids:
        kept = {name: stored[name] for name in {"first_head", "model_first_head"} & stored.keys() - grid.sweeps.keys()}
        cells += [(cell.replace(**kept) if kept else cell).effective for cell in grid.cells if not cell.origin]
    head = planted_head(cells, task.settings if task.code else ())
    return [f"The transformer starts with {head}. --first-head random leaves it out."] if head else []


def _rising_notes(cells: Sequence[Cell]) -> list[str]:
    return [
        f"The stored optimiser's last rate was {before:.2g}. "
        f"It rises to --lr over {pluralise(cell['warmup'], 'step')} (--warmup)."
        for cell in cells
        if cell["schedule"] != "inverse-sqrt" and (before := previous_learning_rate(cell)) < 0.99 * cell["lr"]
    ][:1]


def announce(grids: Sequence[Grid], options: TrainOptions, log: Callable[[str], None]) -> dict[str, Any]:
    """Says what will run, refuses what cannot, and describes this machine for run.json."""
    grid, here = grids[0], options.executor == "local"
    shapes = [group[0] for group in by_shape([cell for one in grids for cell in one.cells])]
    notes = _renaming_notes(grids) + _planted_notes(grids, folder_for(grid, options.out)) + _rising_notes(shapes)
    lacks_muon = any(("optimiser", "muon") in one.corrected for one in grids)
    notes += [note for cell in shapes for note in cell.model.notes("muon" if lacks_muon else cell["optimiser"])]
    used = set()
    shapes = shapes if here else []  # a cluster's workers choose for themselves
    for cell, engine in zip(shapes, choose_each(options.backend, options.precision, shapes)):
        check_memory(engine, cell)
        used.add(f"{engine.backend} {engine.precision}")
        if engine.fallback:
            notes.append(f"Using {engine.path}: {engine.why}.")
    gpu = options.backend != "cpu" and not why_no_gpu()
    if here and gpu and (cards := torch.cuda.device_count()) > 1:
        notes.append(f"Using one of this machine's {cards} GPUs. --executor ray uses them all.")
    device = options.executor if not here else torch.cuda.get_device_name() if gpu else f"{cores()} cores"
    backends = ", ".join(sorted(used)) or options.backend
    scale = presets.SCALES[grid.preset]
    log(f"Preset {grid.preset} ({scale}), task {grid.task.name}, back end {backends}, on {device}.")
    for note in dict.fromkeys(notes):
        log(note)
    packages = versions("fasticl", "torch", "triton", "numpy")
    return {"device": device, "machine": platform.machine(), "versions": packages}
