"""`train`: from a grid to a finished run folder."""

import importlib.util
import math
import os
import platform
import shlex
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fasticl import catalog
from fasticl.cell import Cell
from fasticl.doctor import versions
from fasticl.errors import FasticlError, SettingsError
from fasticl.grid import Grid
from fasticl.settings import Setting, describe, duration
from fasticl.store.cellfile import Record
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.training import engines, local
from fasticl.training import refine as refining
from fasticl.training.job import Orders
from fasticl.training.progress import Progress

if TYPE_CHECKING:
    from fasticl.run import Run

_EXTRAS = {"ray": "ray", "slurm": "submitit", "tensorboard": "tensorboard"}


def default_folder(grid: Grid) -> str:
    """The same for the same task and preset, so that a command that is run again carries on."""
    return os.path.join("runs", f"{grid._task.name}-{grid.preset}")


def _need(extra: str) -> None:
    if importlib.util.find_spec(_EXTRAS[extra]) is None:
        raise SettingsError(f"This needs {_EXTRAS[extra]}, which is not installed. Run: pip install {_EXTRAS[extra]}")


def check_choices(backend: str, precision: str | None) -> None:
    Setting("backend", "choice", "", choices=catalog.BACKENDS).one(backend)
    Setting("precision", "choice", "", choices=catalog.PRECISIONS).one(precision or "fp32")


def train(
    grid: Grid,
    out: str | os.PathLike[str] | None = None,
    *,
    backend: str = "auto",
    precision: str | None = None,
    executor: str = "local",
    workers: int | None = None,
    slurm: dict[str, Any] | None = None,
    refine: bool = False,
    resolution: float = 5.0,
    budget: int | None = None,
    checkpoint_every: float = 40.0,
    tensorboard: bool = False,
    draw: bool = True,
    quiet: bool = False,
) -> "Run":
    """Trains the cells of `grid` that the folder `out` lacks, writes its tables and figures, and opens it.

    The arguments are the options of `fasticl train-grid`. After an interruption, the same call carries on.
    """
    check_choices(backend, precision)
    executor = Setting("executor", "choice", "", choices=catalog.EXECUTORS).one(executor)
    workers = None if workers is None else Setting("workers", "count", 1, low=1, high=100_000).one(workers)
    budget = None if budget is None else Setting("budget", "count", 1, low=1).one(budget)
    resolution = Setting("resolution", "real", 5.0, low=0.001, high=180).one(resolution)
    seconds = Setting("checkpoint_every", "real", 40.0, low=0, high=60).one(checkpoint_every)
    for extra in ({executor} & _EXTRAS.keys()) | ({"tensorboard"} if tensorboard else set()):
        _need(extra)
    if executor == "slurm":
        from fasticl.training.slurm_executor import check_options

        check_options(slurm or {})
    elif slurm:
        raise SettingsError("--slurm options need --executor slurm.")
    if refine:
        refining.check_refinable(grid, budget)
    elif budget is not None:
        raise SettingsError("--budget needs --refine.")

    folder = Folder(default_folder(grid) if out is None else out)
    progress = Progress(folder, quiet)
    environment = _announce(grid, backend, precision, executor, progress)
    with folder.writing():
        manifest = Manifest.read(folder.path) if folder.is_run() else Manifest.start(grid)
        manifest.admit(grid, folder.path)
        refining_options = [
            "--refine",
            "--resolution",
            f"{resolution:g}",
            *(["--budget", str(budget)] * (budget is not None)),
        ]
        command = ["fasticl train-grid", *grid._command(), *refining_options * refine]
        command += [*["--backend", backend] * (backend != "auto"), *["--precision", str(precision)] * bool(precision)]
        line = " ".join([*command, "--out", shlex.quote(str(folder.path))])
        manifest.commands += [line] * (line not in manifest.commands)
        manifest.environment = environment
        axes = tuple(dict.fromkeys([*manifest.axes, *grid.axes])) if tensorboard else None
        orders = Orders(Folder(folder.path.absolute()), backend, precision, seconds, axes)

        def complete(cells: Sequence[Cell]) -> None:
            manifest.add(grid, cells)
            manifest.write(folder.path)
            _complete(cells, orders, progress, executor, workers, slurm or {})

        if refine:
            name, level = next(iter(manifest.task["criteria"].values()))

            def score(cells: Sequence[Cell]) -> list[float]:
                complete(cells)
                records = [record for _, record, _ in folder.survey(cell.id for cell in cells)]
                return [r.scores[name] if isinstance(r, Record) and r.state == "done" else math.nan for r in records]

            if not refining.refine(grid, level, resolution, budget, score):
                progress.say(
                    f"The budget of {budget} cells ran out before every boundary was refined to {resolution:g}°."
                )
        else:
            complete(grid._cells)

        from fasticl.run import Run

        began = time.perf_counter()
        run = Run(folder.path)
        run._classes = {part.name: part.cls for part in (grid._task, *grid._models.values()) if part.fingerprint}
        run._write_tables()
        progress.seconds["tables"], began = time.perf_counter() - began, time.perf_counter()
        if draw:
            run._write_figures()
        run._seconds = progress.seconds | {"figures": time.perf_counter() - began}
    for cell in run._diverged[:10]:
        progress.say(f"Diverged, and left out of the results: {describe(cell)}. A lower --lr, or --clip 1, may help.")
    if len(run._diverged) > 10:
        progress.say(f"{len(run._diverged)} models diverged in all: see diverged.csv.")
    return run


def _announce(grid: Grid, backend: str, precision: str | None, executor: str, progress: Progress) -> dict[str, Any]:
    """Says what will run, refuses what cannot, and describes this machine for run.json."""
    shapes = [group[0] for group in local.by_shape(grid._cells)]
    notes = [note for cell in shapes for note in cell.model.notes(cell.layout)]
    used = set()
    for cell in shapes if executor == "local" else ():  # a cluster's workers choose for themselves
        engine = engines.choose(backend, precision, cell.model)
        engines.check_memory(engine, cell)
        used.add(f"{engine.backend} {engine.precision}")
        notes += [f"Using the {'compiled ' * engine.compiled}reference back end: {engine.why}."] * engine.fallback
    gpu = backend != "cpu" and torch.cuda.is_available()
    device = executor if executor != "local" else torch.cuda.get_device_name() if gpu else f"{engines.cores()} cores"
    backends = ", ".join(sorted(used)) or backend
    scale = "a small stand-in for the paper's models" if grid.preset == "laptop" else "the paper's own models"
    progress.say(f"Preset {grid.preset} ({scale}), task {grid._task.name}, back end {backends}, on {device}.")
    for note in dict.fromkeys(notes):
        progress.say(note)
    return {
        "backend": backends,
        "device": device,
        "machine": platform.machine(),
        "versions": versions(("fasticl", "torch", "triton", "numpy")),
    }


def _complete(
    cells: Sequence[Cell], orders: Orders, progress: Progress, executor: str, workers: int | None, slurm: dict[str, Any]
) -> None:
    """Trains those of `cells` that are not finished."""
    steps = {}
    for cell_id, record, _ in orders.folder.survey((cell.id for cell in cells), whole=True):
        if isinstance(record, str):
            progress.say(f"{record}; training it again.")
        if not isinstance(record, Record) or record.state == "training":
            steps[cell_id] = record.step if isinstance(record, Record) else 0
    waiting = [cell for cell in cells if cell.id in steps]
    if not waiting:
        progress.say(f"All {len(cells)} cells are already trained.")
        return
    finished, resumed = len(cells) - len(waiting), sum(map(bool, steps.values()))
    details = f", {resumed} of them from checkpoints" * bool(resumed) + f"; {finished} are already trained" * bool(
        finished
    )
    progress.say(f"Training {len(waiting)} cell{'s' * (len(waiting) > 1)}{details}.")
    began, error = time.monotonic(), None
    progress.begin(waiting, steps, finished)
    try:
        with progress.catching_signals():
            if executor == "ray":
                from fasticl.training.ray_executor import train_on_ray

                train_on_ray(waiting, orders, progress, workers)
            elif executor == "slurm":
                from fasticl.training.slurm_executor import train_on_slurm

                train_on_slurm(waiting, orders, progress, workers, slurm)
            else:
                local.train_cells(waiting, orders, progress, workers)
    except Exception as failure:
        if progress.interrupted:  # Ctrl-C reaches a running compiler too
            raise KeyboardInterrupt from failure
        error = str(failure) if isinstance(failure, FasticlError) else repr(failure)
        raise
    finally:
        progress.end(error)
    if progress.interrupted:
        raise KeyboardInterrupt
    progress.say(f"Trained in {duration(time.monotonic() - began)}.")
