"""Draws a chart whose `colour` is a numeric column, as heat maps."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fasticl.figures import layout, style
from fasticl.figures.chart import Chart
from fasticl.figures.plane import Plane
from fasticl.figures.values import infinity, over_seeds
from fasticl.results.results import Results
from fasticl.results.table import Table

_INFINITE = {-np.inf: "#b9f0d0", np.inf: "#1f5fd6"}


def _colours(column: str, values: Any, signed: bool) -> dict[str, Any]:
    """Chooses the colour scale: diverging about zero for a difference, 0 to 1 for a fraction, and log for a loss."""
    values = values[np.isfinite(values)]
    if signed or not len(values) or values.min() < 0:
        return {"cmap": "RdBu", "norm": CenteredNorm(halfrange=np.abs(values).max(initial=0) or 1)}
    if column.endswith(("accuracy", "error", "bayes")) and values.max() <= 1:
        return {"cmap": "viridis", "norm": Normalize(0, 1)}
    return {"cmap": "magma_r", "norm": (LogNorm if values.min() > 0 else Normalize)(values.min(), values.max())}


def _boxes(rows: Table, chart: Chart) -> list[Any]:
    """Returns the typical, lowest and highest value over seeds, each indexed by x and y."""
    axes = [chart.x, chart.y[0]]
    if chart.minus:
        rows = rows.changed((rows.frame[chart.colour] - rows.frame[chart.minus]).to_frame(chart.colour))
    if chart.least_over:
        least = rows.reduce([*axes, "seed"], [chart.colour], "min", over=[chart.least_over])
        rows = replace(rows, frame=least.reset_index(), keys=[*axes, "seed"])
    return [part[chart.colour] for part in over_seeds(rows, axes, [chart.colour])]


def draw_heat_map(figure: Figure, panels: dict[Axes, Table], chart: Chart, names: style.ColumnNames) -> list[Any]:
    """Draws the panels on a shared colour scale, and returns the legend's entries."""
    boxes, handles = [_boxes(rows, chart) for rows in panels.values()], list[Any]()
    every_value = np.concatenate([middle for middle, _, _ in boxes])
    colours = _colours(chart.colour, every_value, bool(chart.minus))
    for (ax, rows), (middle, low, high) in zip(panels.items(), boxes):
        plane, coordinates = Plane.over(rows.frame, chart.x, chart.y[0]), middle.index.to_frame()
        values = plane.matrix(coordinates, middle)
        mesh = plane.draw(ax, values, **colours)
        handles += [Patch(color=style.NO_VALUE, label=style.NO_DATA)] if np.isnan(values).any() else []
        for end, colour in _INFINITE.items():
            if (values == end).any():
                ax.pcolormesh(np.where(values == end, 1, np.nan), cmap=ListedColormap([colour]))
                handles.append(Patch(color=colour, label=infinity(rows, chart.colour, end)))
        handles += plane.mark_disputed(ax, coordinates[(low != high) & (np.isinf(low) | np.isinf(high))])
    if np.isfinite(every_value).any():
        bar = layout.colour_bar(figure, mesh, list(panels), " − ".join(map(names.title, chart.measured)))
        if isinstance(mesh.norm, LogNorm):
            layout.set_log_ticks(bar.ax.yaxis, bar.vmax / bar.vmin)
    return handles


def draw_boundaries(panels: dict[Axes, Table], results: Results, chart: Chart) -> list[Any]:
    """Draws the boundary if x and y are both swept and --along names one. Returns the legend's entries."""
    x, y, axes = chart.x, chart.y[0], results.cells.axes
    along = [axis for axis in results.view.along if axis in (x, y)]
    if not (along and results.criteria and {x, y} <= set(axes)) or chart.table in ("boundary", "onsets"):
        return []
    boundary, handles = results.boundary(), []
    for ax, rows in panels.items():
        where = {axis: rows.frame[axis].unique().tolist() for axis in axes if axis not in ("seed", along[0])}
        handles += Plane.over(rows.frame, x, y).draw_boundary(ax, results, boundary.select(where), along[0])
    return handles
