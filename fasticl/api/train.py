"""`train`: from a grid to a finished run folder."""

import dataclasses
import importlib
import importlib.util
import math
import os
import shlex
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from fasticl.analysis import refine as refining
from fasticl.analysis.viewing import changed_view
from fasticl.api.announce import announce
from fasticl.api.estimate import estimate
from fasticl.api.options import Options, path_for
from fasticl.backends.choose import by_shape, choose, make_stack
from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.grid.grid import Grid, listed, options_of
from fasticl.settings import catalog
from fasticl.settings.setting import describe, duration, flag, show, suggest
from fasticl.store.cellfile import Record
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.store.view import View
from fasticl.training import local
from fasticl.training.complete import Executor, complete
from fasticl.training.job import Orders, test_again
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
    resolution: float | None = None,
    budget: int | None = None,
    checkpoint_every: float = 40.0,
    tensorboard: bool = False,
    keep_optimiser: bool = False,
    along: Any = None,
    criterion: str | None = None,
    best_of: str | None = None,
    draw: bool = True,
    quiet: bool = False,
) -> "Run":
    """Trains the cells of `grid` that the folder `out` lacks, writes its tables and figures, and opens it.

    The arguments are the options of `fasticl train-grid`. After an interruption, the same call carries on.
    """
    options = Options(
        out,
        backend,
        precision,
        executor,
        workers,
        slurm,
        refine,
        resolution,
        budget,
        checkpoint_every,
        tensorboard,
        keep_optimiser,
        along,
        criterion,
        best_of,
    )
    execute, folder = _executor(options), Folder(path_for(grid, out))
    if options.tensorboard:
        _need("tensorboard")
    view, criteria = _view(grid, options, folder)
    if options.refine:
        refining.check_refinable(grid, _refined_axis(grid, view), bool(criteria), options.budget)
    elif budget is not None:
        raise SettingsError("--budget needs --refine.")
    elif resolution is not None:
        warnings.warn("--resolution has no effect without --refine.", stacklevel=2)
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
            Folder(folder.path.absolute()),
            options.backend,
            options.precision,
            options.checkpoint_every,
            axes,
            options.keep_optimiser,
        )
        if manifest.cells and manifest.needs_testing(grid):
            _test_again(grid, manifest, orders, progress)

        def finish(cells: Sequence[Cell]) -> None:
            manifest.add(grid, cells)
            manifest.write(folder.path)
            complete(cells, orders, progress, execute)

        if not options.refine:
            finish(grid.cells)
        elif not _refine(grid, options, folder, view, next(iter(criteria)), finish):
            progress.say(f"The budget of {budget} cells ran out before every boundary was refined.")
        return _write_results(grid, folder, view, options, draw, progress)


def _classes(grid: Grid) -> dict[str, type]:
    return {part.name: part.cls for part in (grid.task, *grid.models.values()) if part.fingerprint}


def _view(grid: Grid, options: Options, folder: Folder) -> tuple[View, list[tuple[str, float]]]:
    """How the tables will be made, and the criteria of their boundaries."""
    values = Manifest.read(folder.path).axis_values() if folder.is_run() else {}
    for axis in grid.axes:
        values[axis] = values.get(axis, set()) | {cell[axis] for cell in grid.cells if axis in cell.settings}
    criteria = list(Manifest.start(grid).task.criteria.values())
    asked = {name: getattr(options, name) for name in ("along", "criterion", "best_of")}
    view = changed_view(View.read(folder.path) if folder.is_run() else View(), values, bool(criteria), **asked)
    view.threshold = None
    return view, [view.criterion, *criteria] if view.criterion else criteria


def _refined_axis(grid: Grid, view: View) -> str:
    usual = [axis for axis in catalog.BOUNDARY_AXES if axis in grid.task.settings]
    return next(iter([*view.along, *usual, *catalog.BOUNDARY_AXES]))


def _test_again(grid: Grid, manifest: Manifest, orders: Orders, progress: Progress) -> None:
    """The task's tests have changed and its training has not, so stored weights are kept."""
    from fasticl.analysis.run_data import RunData
    from fasticl.analysis.stored import component_of

    progress.say(f"The tests of {grid.task.name} may have changed, so its stored models are tested again.")
    run = RunData(orders.folder, _classes(grid))
    models = {name: grid.models.get(name) or component_of(run, "model", name) for name in manifest.models}
    for group in by_shape([manifest.cell(i, grid.task, models[own["model"]]) for i, own in manifest.cells.items()]):
        chosen = choose(orders.backend, orders.precision, group[0])
        stack = make_stack(dataclasses.replace(chosen, compiled=False), group[0], 1)
        for cell in group:
            test_again(stack, cell, orders)
    manifest.tested_with(grid.task, models)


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
        words.append("--refine")
    if options.keep_optimiser:
        words.append("--keep-optimiser")
    for name in ("resolution", "budget", "along", "criterion", "best_of", "backend", "precision"):
        if getattr(options, name) not in (None, "auto"):
            words += [flag(name), ",".join(map(show, listed(getattr(options, name))))]
    return shlex.join([*words, "--out", str(folder.path)])


def _refine(
    grid: Grid, options: Options, folder: Folder, view: View, criterion: tuple[str, float],
    finish: Callable[[Sequence[Cell]], None],
) -> bool:  # fmt: skip
    from fasticl.analysis import tables

    def score(cells: Sequence[Cell]) -> list[float]:
        finish(cells)
        records = [record for _, record, _ in folder.survey(cell.id for cell in cells)]
        key = grid.task.cls.table_form.key
        found = [tables.final_scores(r, key) if isinstance(r, Record) and r.state == "done" else None for r in records]
        for own in (own for own in found if own is not None and criterion[0] not in own):
            raise SettingsError(f"There is no score '{criterion[0]}'. {suggest(criterion[0], own)}")
        return [math.nan if own is None else own[criterion[0]] for own in found]

    return refining.refine(grid, _refined_axis(grid, view), criterion[1], options.resolution, options.budget, score)


def _load_tables_and_figures() -> None:
    """It takes over a second, so it is done while the kernels compile."""
    for module in ("fasticl.api.run", "fasticl.figures", "matplotlib.backends.backend_pdf"):
        importlib.import_module(module)


def _write_results(grid: Grid, folder: Folder, view: View, options: Options, draw: bool, progress: Progress) -> "Run":
    from fasticl.analysis.run_data import RunData
    from fasticl.api.outputs import answer_again, write_outputs
    from fasticl.api.run import Run

    began, run = time.perf_counter(), Run(folder.path)
    run.data = RunData(folder, _classes(grid), view)
    answer_again(run.data, options.backend, progress.say)
    write_outputs(run.data, draw)
    if missing := run.data.gathered.unfinished:
        progress.say(f"{missing} cells of earlier commands are not finished, and the tables leave them out.")
    if run.data.criteria() and not run.data.along and len(run.axes) > 1:
        progress.say("--along AXIS gives boundary.csv, and the diagram's line.")
    run.seconds = progress.seconds | {"tables and figures": time.perf_counter() - began}
    if advice := run.data.advice():
        progress.say(advice)
    diverged = run.data.gathered.diverged
    for cell in diverged[:10]:
        progress.say(f"Diverged, and left out of the results: {describe(cell)}. {run.data.divergence_advice()}")
    if len(diverged) > 10:
        progress.say(f"{len(diverged)} models diverged in all: see diverged.csv.")
    return run
