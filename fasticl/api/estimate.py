"""`estimate`: what training a grid would cost."""

import os
from typing import Any

from fasticl.grid.grid import Grid
from fasticl.runs.estimate import Estimate, estimate_grids
from fasticl.runs.options import TrainOptions


def estimate(grid: Grid, out: str | os.PathLike[str] | None = None, **options: Any) -> Estimate:
    """The time and memory that `train` would need here, with the same options."""
    return estimate_grids([grid], TrainOptions(out, **options))
