"""`train`: from a grid to a finished run folder."""

import os
from typing import TYPE_CHECKING, Any

from fasticl.grid.grid import Grid
from fasticl.runs.options import TrainOptions
from fasticl.runs.train import GridTraining

if TYPE_CHECKING:
    from fasticl.api.run import Run


def train(
    grid: Grid, out: str | os.PathLike[str] | None = None, *, draw: bool = True, quiet: bool = False, **options: Any
) -> "Run":
    """Trains the cells of `grid` that the folder `out` lacks, writes its tables and figures, and opens it.

    The options are those of `fasticl train-grid`. After an interruption, the same call carries on.
    """
    return train_and_open(GridTraining([grid], TrainOptions(out, **options), quiet), draw)


def train_and_open(training: GridTraining, draw: bool) -> "Run":
    """Runs a training, and opens its folder without reading the cells a second time."""
    results = training.run(draw)
    from fasticl.api.run import Run  # not before training, since importing pandas would delay the first step

    run = Run(training.folder.path)
    run.data, run.code, run.seconds = results, training.code, training.seconds
    return run
