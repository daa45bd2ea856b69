"""Defines `estimate`, which predicts the time and memory that training a grid needs."""

import os
from typing import Any

from fasticl.grid.grid import Grid
from fasticl.runs.estimate import Estimate, estimate_grids
from fasticl.runs.options import TrainOptions
from fasticl.training.heartbeat import heartbeat
from fasticl.training.progress import ConsoleLogger


def estimate(grid: Grid, out: str | os.PathLike[str] | None = None, *, quiet: bool = False, **options: Any) -> Estimate:
    """Estimates the time and memory that `train` would need on this machine.

    The estimate comes from timing a few real training steps and a small evaluation. Nothing is written to the run
    folder.

    Args:
        grid: The cells to train.
        out: The run folder, as for `train`. It need not exist. Training that it already contains is not counted.
        quiet: Whether to suppress the progress messages.
        **options: The same options as for `train`, such as `backend` and `workers`.

    Returns:
        A named tuple with the number of `cells` that are not finished, the `seconds` that their training and evaluation
        would take, and the peak `memory_bytes`.

    Raises:
        SettingsError: If an option is invalid, or cannot be used with this grid or on this machine.
        RunFolderError: If the grid cannot be added to the folder `out`.
        UserCodeError: If a user-defined task or model fails.
        BackendError: If a kernel does not build, or memory runs out.

    Example:
        >>> grid = fasticl.Grid(phi=[60, 120], seeds=3, preset="laptop")
        >>> cost = fasticl.estimate(grid)
        >>> cost.cells
        6
        >>> print(f"about {cost.seconds:.0f} s and {cost.memory_bytes / 1e9:.1f} GB")
        about ... s and ... GB
    """
    with heartbeat("Estimating", quiet):
        return estimate_grids([grid], TrainOptions(out, **options), ConsoleLogger(quiet))
