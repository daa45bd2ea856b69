"""Defines `train`, which turns a grid into a finished run folder."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fasticl.errors import SettingsError
from fasticl.grid.grid import Grid
from fasticl.runs.options import TrainOptions
from fasticl.runs.train import GridTraining
from fasticl.training.evaluation_feed import Evaluation, EvaluationFeed
from fasticl.training.heartbeat import heartbeat

if TYPE_CHECKING:
    from fasticl.api.run import Run


def train(
    grid: Grid,
    out: str | os.PathLike[str] | None = None,
    *,
    draw: bool = True,
    quiet: bool = False,
    callback: Callable[[Evaluation], object] | None = None,
    **options: Any,
) -> "Run":
    """Trains a model for every cell of a grid, and writes the results to a run folder.

    This is the Python form of `fasticl train-grid`. Cells that the folder already has are not trained again. So you can
    repeat the call to resume after an interruption, or call it with a wider grid to add cells. A long run writes the
    tables and figures of its finished cells every few minutes, and Ctrl-C writes them too.

    Args:
        grid: The cells to train.
        out: The run folder, which is created if necessary. The default is `runs/TASK-PRESET`.
        draw: Whether to draw the figures. The tables are always written.
        quiet: Whether to suppress the progress messages.
        callback: A function that receives each new `fasticl.Evaluation` as training goes, for example to send it to a
            tracker. It is called on your own thread, with any executor. If it raises an exception, training stops with
            checkpoints, and `train` raises that exception.
        **options: The options of `fasticl train-grid` that are not settings of the grid. These say where and how to
            train:

            - `backend` is `"auto"` (the default), `"cpu"`, `"triton"`, `"reference"` or `"plain"`.
            - `precision` is `"bf16"` or `"fp32"`. The default is bf16 for built-in models on a GPU, and otherwise fp32.
              On a CPU, bf16 needs AMD's Zen 4 or later, and a built-in transformer, Mamba, LSTM or GRU.
            - `executor` is `"local"` (the default), `"ray"` or `"slurm"`.
            - `workers` is the number of threads, Ray workers or Slurm jobs.
            - `slurm` is a dictionary of Slurm options, such as `{"partition": "gpu"}`.
            - `checkpoint_every` is the number of seconds between checkpoints. The default is 40, and the maximum is 60.
            - `tensorboard=True` writes training curves to the subfolder `tensorboard`.
            - `keep_optimiser=True` stores each finished cell's optimiser state, for `Run.continued`.
            - `trust=True` allows the folder's copy of user-defined code to run, as for `Run`.

            These concern boundaries and tables:

            - `along`, `criterion` and `best_of` have the same meaning as in `Run.plot`.
            - `refine=True` treats the grid as a coarse one, and adds cells only near the boundary.
            - `resolution` is the spacing at which `refine` stops, and `budget` is the largest number of cells that it
              may use.

    Returns:
        The run folder, opened as a `Run`.

    Raises:
        SettingsError: If an option is invalid, or cannot be used with this grid or on this machine.
        RunFolderError: If the folder is in use or cannot be written, or if it was trained with another task, preset or
            version of your code, or with settings that do not fit the grid's.
        UserCodeError: If a user-defined task, model or optimiser fails.
        BackendError: If a kernel does not build, memory runs out, or a Ray or Slurm worker fails.
        fasticl.errors.Detached: Once the jobs are submitted, if you passed `slurm={"detach": True}`.

    Example:
        >>> grid = fasticl.Grid(phi=[60, 120], steps=20, preset="laptop")
        >>> run = fasticl.train(grid, "demo", quiet=True)
        >>> run
        <Run demo: 2 cells, laptop preset>
        >>> (run.path / "phase-diagram.png").exists()
        True

        A wider grid trains only the new cell:

        >>> wider = fasticl.Grid(phi=[60, 120, 180], steps=20, preset="laptop")
        >>> fasticl.train(wider, "demo", draw=False, quiet=True)
        <Run demo: 3 cells, laptop preset>
    """
    if not (callback is None or callable(callback)):
        raise SettingsError(f"'callback' must be a function that takes a fasticl.Evaluation, not {callback!r}.")
    with heartbeat("Preparing the run folder", quiet):
        training = GridTraining([grid], TrainOptions(out, **options), quiet)
        training.progress.feed = None if callback is None else EvaluationFeed(callback, training.axes)
        return train_and_open(training, draw)


def train_and_open(training: GridTraining, draw: bool) -> "Run":
    """Trains, and returns a `Run` that reuses the results that were just read, instead of reading the cells again."""
    results = training.run(draw)
    from fasticl.api.run import Run  # imported late, because loading pandas would delay the first step

    run = Run(training.folder.path)
    run.data, run.code, run.seconds = results, training.code, training.seconds
    return run
