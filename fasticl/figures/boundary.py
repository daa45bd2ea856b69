"""A boundary's critical values, drawn over a mesh of cells."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fasticl.analysis.phases import in_logs
from fasticl.figures.layout import Plane


def draw_boundary(ax: Axes, rows: pd.DataFrame, plane: Plane, along: str) -> bool:
    """Draws each line's critical value and interval; False if none lies inside the grid."""
    rows = rows[np.isfinite(rows["critical"].to_numpy(float))]
    upright = along == plane.y
    ticks, other, others = (plane.ys, plane.x, plane.xs) if upright else (plane.xs, plane.y, plane.ys)
    finite = [value for value in ticks if np.isfinite(value)]
    scale = (lambda values: np.log2(np.clip(values, 1e-300, None))) if in_logs(along, finite) else np.asarray
    critical, low, high = (
        np.interp(scale(rows[name].to_numpy(float)), scale(finite), np.arange(len(finite)) + 0.5, 0, len(finite))
        for name in ("critical", "low", "high")
    )
    across = (pd.Index(others).get_indexer(rows[other]) if other else np.zeros(len(rows))) + 0.5
    errors: dict[str, Any] = {"yerr" if upright else "xerr": np.nan_to_num([critical - low, high - critical]).clip(0)}
    x, y = (across, critical) if upright else (critical, across)
    ax.errorbar(x, y, **errors, fmt="s", ms=3, color="black", mec="white", mew=0.5, elinewidth=1, capsize=0)
    return not rows.empty
