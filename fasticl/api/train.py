"""`train`: from a grid to a finished run folder."""

import importlib
import importlib.util
import math
import os
import shlex
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from fasticl.analysis import refine as refining
from fasticl.api.announce import announce
from fasticl.api.estimate import estimate
from fasticl.api.options import Options, path_for
from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.grid.grid import Grid, options_of
from fasticl.settings import catalog
from fasticl.settings.setting import describe, duration
from fasticl.store.cellfile import Record
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.training import local
from fasticl.training.complete import Executor, complete
from fasticl.training.job import Orders
from fasticl.training.progress import Progress, step_cost

if TYPE_CHECKING:
    from fasticl.api.run import Run


_LONG_RUN = 2e13  # in step_cost: about ten minutes of a laptop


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
    options = Options(
        out, backend, precision, executor, workers, slurm, refine, resolution, budget, checkpoint_every, tensorboard
    )
    execute, folder = _executor(options), Folder(path_for(grid, out))
    if options.tensorboard:
        _need("tensorboard")
    if options.refine:
        refining.check_refinable(grid, catalog.BOUNDARY_AXES[0], options.budget)
    elif budget is not None:
        raise SettingsError("--budget needs --refine.")
    progress = Progress(folder, quiet, meanwhile=_load_tables_and_figures)
    environment = announce(grid, options, progress.say)
    long = sum(step_cost(cell) * cell["steps"] for cell in grid.cells) > _LONG_RUN
    if long and options.executor == "local" and not quiet:
        cost = estimate(grid, out, backend=options.backend, precision=options.precision, workers=options.workers)
        if cost.cells:
            progress.say(f"This will take about {duration(cost.seconds)}. Ctrl-C loses nothing.")
    with folder.writing():
        manifest = Manifest.read(folder.path) if folder.is_run() else Manifest.start(grid)
        manifest.admit(grid, folder.path)
        manifest.commands = list(dict.fromkeys([*manifest.commands, _command(grid, options, folder)]))
        manifest.environment = environment
        axes = tuple(dict.fromkeys([*manifest.axes, *grid.axes])) if options.tensorboard else None
        orders = Orders(
            Folder(folder.path.absolute()), options.backend, options.precision, options.checkpoint_every, axes
        )

        def finish(cells: Sequence[Cell]) -> None:
            manifest.add(grid, cells)
            manifest.write(folder.path)
            complete(cells, orders, progress, execute)

        if not options.refine:
            finish(grid.cells)
        elif not _refine(grid, options, folder, manifest, finish):
            progress.say(
                f"The budget of {budget} cells ran out before every boundary was refined to {options.resolution:g}°."
            )
        return _write_results(grid, folder, draw, progress)


def _need(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise SettingsError(f"This needs {package}, which is not installed. Run: pip install {package}")


def _executor(options: Options) -> Executor:
    if options.executor == "slurm":
        _need("submitit")
        from fasticl.training.slurm_executor import check_options, train_on_slurm

        return partial(train_on_slurm, workers=options.workers, options=check_options(options.slurm or {}))
    if options.slurm:
        raise SettingsError("--slurm options need --executor slurm.")
    if options.executor == "ray":
        _need("ray")
        from fasticl.training.ray_executor import train_on_ray

        return partial(train_on_ray, workers=options.workers)
    return partial(local.train_cells, threads=options.workers)


def _command(grid: Grid, options: Options, folder: Folder) -> str:
    """A command that would give the same cells."""
    words = ["fasticl", "train-grid", *options_of(grid)]
    if options.refine:
        words += ["--refine", "--resolution", f"{options.resolution:g}"]
    for name in ("budget", "backend", "precision"):
        if getattr(options, name) not in (None, "auto"):
            words += [f"--{name}", str(getattr(options, name))]
    return shlex.join([*words, "--out", str(folder.path)])


def _refine(
    grid: Grid, options: Options, folder: Folder, manifest: Manifest, finish: Callable[[Sequence[Cell]], None]
) -> bool:
    name, level = next(iter(manifest.task.criteria.values()))

    def score(cells: Sequence[Cell]) -> list[float]:
        finish(cells)
        records = [record for _, record, _ in folder.survey(cell.id for cell in cells)]
        return [r.scores[name] if isinstance(r, Record) and r.state == "done" else math.nan for r in records]

    return refining.refine(grid, catalog.BOUNDARY_AXES[0], level, options.resolution, options.budget, score)


def _load_tables_and_figures() -> None:
    """It takes over a second, so it is done while the kernels compile."""
    for module in ("fasticl.api.run", "fasticl.figures", "matplotlib.backends.backend_pdf"):
        importlib.import_module(module)


def _write_results(grid: Grid, folder: Folder, draw: bool, progress: Progress) -> "Run":
    from fasticl.api.run import Run

    began, run = time.perf_counter(), Run(folder.path)
    run.data.classes |= {part.name: part.cls for part in (grid.task, *grid.models.values()) if part.fingerprint}
    run.data.write_tables()
    if draw:
        from fasticl.figures import save_all

        save_all(run.data)
    run.seconds = progress.seconds | {"tables and figures": time.perf_counter() - began}
    if advice := run.data.advice():
        progress.say(advice)
    diverged = run.data.gathered.diverged
    for cell in diverged[:10]:
        progress.say(f"Diverged, and left out of the results: {describe(cell)}. A lower --lr, or --clip 1, may help.")
    if len(diverged) > 10:
        progress.say(f"{len(diverged)} models diverged in all: see diverged.csv.")
    return run
