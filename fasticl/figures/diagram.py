"""The phase diagram, beside the losses that it is read from."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import NullLocator

from fasticl.figures import style
from fasticl.figures.plane import DISPUTED, Plane, is_disputed, is_unsettled, plane_of
from fasticl.results.phases import DIVERGED
from fasticl.results.results import Results
from fasticl.results.table import Table

_MOST_PANELS = 12
_HATCHED: dict[str, Any] = {"hatch": "/////", "facecolor": "none", "edgecolor": "0.2", "linewidth": 0}


def _draw_score(figure: Figure, ax: Axes, plane: Plane, phases: Table, score: str, level: float) -> None:
    frame = phases.frame
    values = plane.matrix(frame, frame[phases.column(score)].where(frame["phase"] != DIVERGED))
    ax.set_facecolor(style.NO_VALUE)
    mesh = plane.draw(ax, values.clip(level / 100), cmap="magma_r", norm=LogNorm(level / 100, level * 100))
    bar = figure.colorbar(mesh, ax=ax, extend="both", pad=0.02)
    bar.ax.axhline(level, color="white", lw=1.5)
    bar.ax.yaxis.set_minor_locator(NullLocator())
    bar.ax.tick_params(labelsize=8)


def _draw_phases(ax: Axes, plane: Plane, phases: Table, colours: dict[str, str]) -> None:
    codes = plane.matrix(phases.frame, phases.frame["phase"].map(list(colours).index))
    edges = {"edgecolors": "white", "lw": 0.3} if codes.size <= 2000 else {}
    plane.draw(ax, codes, cmap=ListedColormap(list(colours.values())), vmin=-0.5, vmax=len(colours) - 0.5, **edges)
    plane.mark_disputed(ax, phases.frame[is_disputed(phases)])
    boxes = [Rectangle(corner, 1, 1) for corner in zip(*plane.places(phases.frame[is_unsettled(phases)]))]
    ax.add_collection(PatchCollection(boxes, rasterized=len(boxes) > 2000, **_HATCHED))


def _legend(results: Results, phases: Table, boundary_symbol: str) -> list[Any]:
    colours, has_seeds = style.phase_colours(results.schema), phases.own("seeds").max() > 1
    handles: list[Any] = [
        Patch(color=colours[name], label=style.plain(name)) for name in style.phases_shown(results.schema, phases)
    ]
    if is_unsettled(phases).any():
        handles.append(Patch(label="a model has not settled", **_HATCHED))
    if boundary_symbol:
        label = f"critical {boundary_symbol}" + (", 95% interval" if has_seeds else " (one seed: no interval)")
        handles.append(Line2D([], [], color="black", marker="s", ms=3, lw=1, label=style.plain(label)))
    if has_seeds:
        handles.append(Line2D([], [], label="seeds disagree", **DISPUTED))
    return handles


def draw_diagram(results: Results) -> Figure:
    table, names = results.phases(), style.Names(results)
    plane, every_panel = plane_of(table)
    panels = style.evenly(every_panel, _MOST_PANELS)
    scores = results.schema.phase_scores[:2] if len(panels) == 1 else []
    figure, axes = style.panel_grid(len(scores) + len(panels), (3.6, 3.4), 0, shared=False)
    for ax, score in zip(axes, scores):
        _draw_score(figure, ax, plane, table, score, results.threshold)
        ax.set_title(style.plain(names.title(score)), fontsize=10)

    along = next((axis for axis in (plane.y, plane.x) if axis in results.along and axis in table.open_keys()), "")
    boundary = results.boundary().select({"along": along, "criterion": next(iter(results.criteria))})
    drawn = []
    for ax, (place, rows) in zip(axes[len(scores) :], panels):
        _draw_phases(ax, plane, rows, style.phase_colours(results.schema))
        drawn.append(bool(along) and plane.draw_boundary(ax, boundary.select(place), along))
        ax.set_title(style.plain(names.label(place)) or "phase", fontsize=10)
    for ax in axes:
        ax.set_xlabel(style.plain(names.title(plane.x)))
        if ax is axes[0] or (style.is_leftmost(ax) and not scores):
            ax.set_ylabel(style.plain(names.title(plane.y)))

    handles = _legend(results, table, names.symbol(along) if np.any(drawn) else "")
    columns = int(figure.get_figwidth() / 2)
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, fontsize=8, frameon=False)
    style.caption(figure, results, f"threshold {results.threshold:g}", style.part_of(panels, every_panel, "panels"))
    return figure
