"""The grid of boxes over two columns that the phase diagram, heat maps, the terminal and the report all share."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from fasticl.figures import layout, style
from fasticl.figures.values import CRITICAL_ENDS
from fasticl.results.cells import sort_key
from fasticl.results.columns import declared
from fasticl.results.crossing import in_logs
from fasticl.results.results import Results
from fasticl.results.table import Table
from fasticl.store.cellfile import CONVERGENCE_FLAGS

_DISPUTED: dict[str, Any] = {"ls": "", "marker": "o", "ms": 3, "mfc": "white", "mec": "black", "mew": 0.5}
_CRITICAL: dict[str, Any] = {"ls": "", "color": "black", "mec": "white", "mew": 0.5}


class Plane(NamedTuple):
    """Two columns and their sorted values. If there are fewer than two, a missing one has the name "" and one value."""

    x: str
    y: str
    xs: list[Any]
    ys: list[Any]

    @classmethod
    def over(cls, frame: pd.DataFrame, x: str, y: str) -> "Plane":
        """Returns the plane of the values that `frame` has in the columns `x` and `y`."""
        xs, ys = (sorted(frame[axis].drop_duplicates().tolist(), key=sort_key) if axis else [""] for axis in (x, y))
        return cls(x, y, xs, ys)

    def positions(self, frame: pd.DataFrame) -> list[Any]:
        """Returns each row's index in `xs`, and each row's index in `ys`."""
        return [
            pd.Index(ticks).get_indexer(frame[axis]) if axis else np.zeros(len(frame), int)
            for axis, ticks in ((self.x, self.xs), (self.y, self.ys))
        ]

    def matrix(self, frame: pd.DataFrame, values: Any) -> Any:
        """Arranges the rows' values as an array [ys, xs], with NaN where there is no row."""
        matrix = np.full((len(self.ys), len(self.xs)), np.nan)
        columns, rows = self.positions(frame)
        matrix[rows, columns] = values
        return matrix

    def draw(self, ax: Axes, matrix: Any, **options: Any) -> Any:
        """Colours the boxes, puts ticks at their centres, and returns the mesh."""
        ax.set_facecolor(style.NO_VALUE)
        mesh = ax.pcolormesh(matrix, rasterized=matrix.size > 2000, **options)
        for axis, values in ((ax.xaxis, self.xs), (ax.yaxis, self.ys)):
            layout.set_ticks(axis, np.arange(len(values)) + 0.5, values)
        ax.set(xlim=(0, len(self.xs)), ylim=(0, len(self.ys)))
        return mesh

    def mark_disputed(self, ax: Axes, frame: pd.DataFrame) -> list[Any]:
        """Puts a dot in each row's box to show that its seeds disagree, and returns the legend's entries."""
        x, y = self.positions(frame)
        ax.plot(x + 0.2, y + 0.78, **_DISPUTED)
        return [Line2D([], [], label="seeds disagree", **_DISPUTED)] if len(frame) else []

    def draw_boundary(self, ax: Axes, results: Results, boundary: Table, along: str) -> list[Any]:
        """Draws each line's critical value and interval for the first criterion. Returns the legend's entries.

        A triangle at the edge of the grid stands for a value beyond it.
        """
        names, criterion, upright = style.ColumnNames(results), next(iter(results.criteria)), along == self.y
        boundary = boundary.select({"along": along, "criterion": criterion})
        finite = [value for value in (self.ys if upright else self.xs) if np.isfinite(value)]
        if boundary.frame.empty or not finite:
            return []
        scale = (lambda values: np.log2(np.clip(values, 1e-300, None))) if in_logs(along, finite) else np.asarray
        values = [boundary.derived(name).to_numpy(float) for name in ("critical", "low", "high")]
        edges = 0.15, len(finite) - 0.15
        critical, low, high = (
            np.interp(scale(column), scale(finite), np.arange(len(finite)) + 0.5, *edges) for column in values
        )
        across, is_inside = self.positions(boundary.frame)[0 if upright else 1] + 0.5, np.isfinite(values[0])
        x, y = (across, critical) if upright else (critical, across)
        kinds = [(f"critical {names.symbol(along)}: {names.criterion(criterion)}", "s", 3.5, is_inside)]
        for (end, label), marker in zip(CRITICAL_ENDS.items(), "v^" if upright else "<>"):
            kinds.append(
                (label if is_inside.any() else f"{names.criterion(criterion)} {label}", marker, 6, values[0] == end)
            )
        handles = []
        for label, marker, size, kept in kinds:
            if kept.any():
                ax.plot(x[kept], y[kept], marker=marker, ms=size, clip_on=False, **_CRITICAL)
                handles.append(Line2D([], [], marker=marker, ms=size, label=label, **_CRITICAL))
        if (kept := is_inside & ~np.isnan(low + high)).any():
            middles, ends = np.tile(across[kept], 2), np.concatenate([low[kept], high[kept]])
            caps = (middles, ends, "_") if upright else (ends, middles, "|")  # a short line hides behind its marker
            for colour, width in (("white", 1.8), ("black", 1)):  # so that it shows on dark boxes too
                (ax.vlines if upright else ax.hlines)(across[kept], low[kept], high[kept], colour, lw=width, zorder=1.5)
                ax.plot(*caps, color=colour, ms=9, mew=width, zorder=1.5)
            handles.append(Line2D([], [], color="black", lw=1, label="95% interval"))
        return handles


def plane_of(configurations: Table) -> tuple[Plane, list[tuple[dict[str, Any], Table]]]:
    """Chooses the plane for a table of configurations, and makes a panel for each combination of the other axes.

    Settings that declare a `diagram_axis` are preferred, so that the cap tasks are laid out as in their paper.
    """
    axes = sorted(configurations.keys, key=lambda axis: ("x", "y", "").index(declared(axis).diagram_axis))
    swept = configurations.open_keys()
    usable = [axis for axis in axes if configurations.frame[axis].notna().all()]
    best_first = sorted(usable, key=lambda axis: 2 if axis == "model" else 0 if axis in swept else 1)
    chosen = sorted(best_first[:2], key=axes.index)
    if len(chosen) == 2 and declared(chosen[0]).diagram_axis == "y":
        chosen.reverse()
    x, y = chosen + [""] * (2 - len(chosen))
    return Plane.over(configurations.frame, x, y), list(
        configurations.groups([axis for axis in swept if axis not in chosen])
    )


def is_disputed(phases: Table) -> pd.Series:
    """Whether each configuration has a seed whose own phase differs from the configuration's."""
    return phases.derived("agreeing") < phases.derived("seeds")


def is_not_converged(phases: Table) -> pd.Series:
    """Whether each configuration has a model with a convergence flag."""
    return sum(phases.derived(flag) for flag in CONVERGENCE_FLAGS) > 0
