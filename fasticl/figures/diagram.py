"""Draws the phase diagram, beside heat maps of the scores that decide the phases."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from fasticl.figures import layout, style
from fasticl.figures.chart import Chart
from fasticl.figures.plane import Plane, is_disputed, is_not_converged, plane_of
from fasticl.results.phases import DIVERGED
from fasticl.results.results import Results
from fasticl.results.table import Table

_HATCHED: dict[str, Any] = {"hatch": "/////", "facecolor": "none", "edgecolor": "0.2", "linewidth": 0}


def _draw_score(figure: Figure, ax: Axes, plane: Plane, phases: Table, score: str, level: float) -> None:
    """Draws a heat map of one score, on a log scale that is centred on the threshold `level`."""
    frame = phases.frame
    values = plane.matrix(frame, frame[phases.column(score)].where(frame["phase"] != DIVERGED))
    mesh = plane.draw(ax, values.clip(level / 100, level * 100), cmap="magma_r", norm=LogNorm(level / 100, level * 100))
    bar = layout.colour_bar(figure, mesh, [ax], "", extend="both")
    bar.ax.axhline(level, color="white", lw=1.5)
    layout.set_log_ticks(bar.ax.yaxis, 100**2)


def _draw_phases(ax: Axes, plane: Plane, phases: Table, colours: dict[str, str]) -> None:
    """Colours each configuration by its phase, and hatches those with a model that has not converged."""
    codes = plane.matrix(phases.frame, phases.frame["phase"].map(list(colours).index))
    edges = {"edgecolors": "white", "lw": 0.3} if codes.size <= 2000 else {}
    plane.draw(ax, codes, cmap=ListedColormap(list(colours.values())), vmin=-0.5, vmax=len(colours) - 0.5, **edges)
    boxes = [Rectangle(corner, 1, 1) for corner in zip(*plane.positions(phases.frame[is_not_converged(phases)]))]
    ax.add_collection(PatchCollection(boxes, rasterized=len(boxes) > 2000, **_HATCHED))


def _legend(results: Results, phases: Table) -> list[Any]:
    colours, names = style.phase_colours(results.schema), style.phases_shown(results.schema, phases)
    handles: list[Any] = [Patch(color=colours[name], label=style.phase_label(name)) for name in names]
    if is_not_converged(phases).any():
        handles.append(Patch(label="a model has not converged", **_HATCHED))
    return handles


def draw_diagram(results: Results) -> Figure:
    """Draws the phase diagram with its boundary. The scores are drawn only if the diagram has a single panel."""
    table, names = results.phases(), style.ColumnNames(results)
    plane, panels = plane_of(table)
    as_a_chart = Chart("phase-diagram", plane.x, [plane.y], "phases", colour="phase")
    layout.refuse_too_many(table, as_a_chart, list(panels[0][0]))
    scores = results.schema.phase_scores if len(panels) == 1 else []
    size = layout.with_room_for_names((3.6, 3.2), plane.xs, plane.ys)
    figure, axes = layout.panel_grid(len(scores) + len(panels), size)
    for ax, score in zip(axes, scores):
        _draw_score(figure, ax, plane, table, score, results.threshold)
    along = next((axis for axis in (plane.y, plane.x) if axis in results.along and axis in table.open_keys()), "")
    boundary, handles = results.boundary(), _legend(results, table)
    for ax, (panel, rows) in zip(axes[len(scores) :], panels):
        _draw_phases(ax, plane, rows, style.phase_colours(results.schema))
        handles += plane.mark_disputed(ax, rows.frame[is_disputed(rows)])
        handles += plane.draw_boundary(ax, results, boundary.select(panel), along) if along else []
    for ax, title in zip(axes, [*map(names.title, scores), *(names.label(panel) or "phase" for panel, _ in panels)]):
        layout.label_panel(ax, title, names.title(plane.x), names.title(plane.y))
    layout.legend(figure, handles)
    style.caption(figure, results, f"threshold {results.threshold:g}")
    layout.make_room_for_text(figure)
    return figure
