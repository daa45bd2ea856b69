"""One panel of a chart that has a `colour`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize

from fasticl.figures import style
from fasticl.figures.chart import Chart
from fasticl.figures.plane import Plane
from fasticl.results.results import Results
from fasticl.results.table import Table


def _colours(column: str, values: Any, signed: bool) -> dict[str, Any]:
    """Diverging about zero for a difference; 0 to 1 for a share; in logs for a loss."""
    values = values[np.isfinite(values)]
    if signed or not len(values) or values.min() < 0:
        return {"cmap": "RdBu", "norm": CenteredNorm()}
    if column.endswith(("accuracy", "error", "bayes")) and values.max() <= 1:
        return {"cmap": "viridis", "norm": Normalize(0, 1)}
    return {"cmap": "magma_r", "norm": LogNorm() if values.min() > 0 else Normalize()}


def draw_heat_map(ax: Axes, results: Results, rows: Table, chart: Chart, place: dict[str, Any]) -> None:
    x, y = chart.x, chart.y[0]
    if chart.minus:
        rows = rows.changed((rows.frame[chart.colour] - rows.frame[chart.minus]).to_frame(chart.colour))
    if chart.least_over:
        least = rows.reduce([x, y, "seed"], [chart.colour], "min", over=[chart.least_over])
        means = least.groupby(level=[x, y]).mean()
    else:
        means = rows.reduce([x, y], [chart.colour])
    plane = Plane.over(rows.frame, x, y)
    values = plane.matrix(means.index.to_frame(), means[chart.colour])
    ax.set_facecolor(style.NO_VALUE)
    mesh = plane.draw(ax, values, **_colours(chart.colour, values, bool(chart.minus)))
    ax.figure.colorbar(mesh, ax=ax, label=style.plain(" − ".join(map(style.Names(results).title, chart.measured))))

    along = [axis for axis in results.view.along if axis in (x, y)]
    if along and results.criteria and {x, y} <= set(results.cells.axes):
        where = {name: value for name, value in (chart.where | place).items() if name in results.cells.axes}
        where |= {"along": along[0], "criterion": next(iter(results.criteria))}
        where.pop("seed", None)
        plane.draw_boundary(ax, results.boundary().select(where), along[0])
