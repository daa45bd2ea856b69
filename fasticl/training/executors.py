"""Chooses an executor (local, Ray or Slurm), and runs it on the cells that still need training."""

import importlib.util
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fasticl.errors import Detached, FasticlError, SettingsError
from fasticl.grid.cell import Cell
from fasticl.settings.setting import format_duration, pluralise
from fasticl.store.folder import Folder
from fasticl.training import local
from fasticl.training.progress import Progress
from fasticl.training.worker import WorkerConfig

# An executor trains the cells, and returns when all are finished or when the `Progress` has been told to stop.
Executor = Callable[[Sequence[Cell], WorkerConfig, Progress], None]


def _require_package(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise SettingsError(f"This needs {package}, which is not installed. Run: pip install {package}")


def executor_for(name: str, workers: int | None, slurm: dict[str, Any], tensorboard: bool) -> Executor:
    """Returns the executor of this name. Raises if its options are invalid or a package that it needs is missing."""
    if tensorboard:
        _require_package("tensorboard")
    if name == "slurm":
        _require_package("submitit")
        from fasticl.training.slurm_executor import check_options, train_on_slurm

        return partial(train_on_slurm, workers=workers, options=check_options(slurm))
    if slurm:
        raise SettingsError("--slurm options need --executor slurm.")
    if name == "ray":
        _require_package("ray")
        from fasticl.training.ray_executor import train_on_ray

        return partial(train_on_ray, workers=workers)
    return partial(local.train_cells, threads=workers)


def steps_taken(cells: Sequence[Cell], folder: Folder, progress: Progress) -> dict[str, int]:
    """Returns the current step of each cell that still needs training, by cell ID, and logs any damaged cell."""
    steps = {}
    for cell in folder.survey((cell.id for cell in cells), whole=True):
        if cell.damage:
            progress.log(f"{cell.damage}; training its cell again.")
        if cell.needs_training:
            steps[cell.id] = cell.step
    return steps


def train_unfinished(
    cells: Sequence[Cell], steps: dict[str, int], config: WorkerConfig, progress: Progress, execute: Executor
) -> None:
    """Trains the cells that appear in `steps`, which comes from `steps_taken`.

    After Ctrl-C or another signal to stop, it raises KeyboardInterrupt once the executor has returned.
    """
    waiting = [cell for cell in cells if cell.id in steps]
    if not waiting:
        progress.log(f"All {len(cells)} cells are already trained.")
        return
    finished, resumed = len(cells) - len(waiting), sum(map(bool, steps.values()))
    from_checkpoints = f", {resumed} of them from checkpoints" if resumed else ""
    already = f"; {finished} are already trained" if finished else ""
    progress.log(f"Training {pluralise(len(waiting), 'cell')}{from_checkpoints}{already}.")
    began, error = time.monotonic(), None
    progress.begin(waiting, steps, finished)
    try:
        with progress.catching_signals(), progress.reporting_silences():
            execute(waiting, config, progress)
            progress.deliver_evaluations()
        if progress.callback_error:
            raise progress.callback_error
    except Detached:
        raise
    except Exception as failure:
        if progress.interrupted and failure is not progress.callback_error:
            raise KeyboardInterrupt from failure  # Ctrl-C also kills a running compiler, which looks like a failure
        error = str(failure) if isinstance(failure, FasticlError) else repr(failure)
        raise
    finally:
        progress.end(error)
    if progress.interrupted:
        raise KeyboardInterrupt
    progress.log(f"Trained in {format_duration(time.monotonic() - began)}.")
