"""The phase diagram, beside the losses that it is read from."""

from typing import Any

import numpy as np
from matplotlib.collections import PatchCollection
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import NullLocator

from fasticl.analysis.phases import DIVERGED, groups
from fasticl.analysis.run_data import RunData
from fasticl.figures import style
from fasticl.figures.boundary import draw_boundary
from fasticl.figures.charts import label_cells
from fasticl.figures.layout import plane_of

_MOST_PANELS = 12
_HATCHED: dict[str, Any] = {"hatch": "/////", "facecolor": "none", "edgecolor": "0.2", "linewidth": 0}


def draw_diagram(run: RunData, threshold: float | None) -> Figure:
    table, task, level = run.phases(threshold), run.task, run.threshold(threshold)
    plane, colours = plane_of(run, table), style.phase_colours(task)
    every = list(groups(table, plane.facets))
    facets = style.evenly(every, _MOST_PANELS)
    scores = list(reversed(dict.fromkeys(task.phases.values())))[:2] if len(facets) == 1 else []
    figure, axes = style.panel_grid(len(scores) + len(facets), (3.6, 3.4), 0, shared=False)
    for ax, score in zip(axes, scores):
        values = plane.matrix(table, table[score].where(table["phase"] != DIVERGED)).clip(level / 100)
        ax.set_facecolor(style.NO_VALUE)
        mesh = ax.pcolormesh(
            values, cmap="magma_r", norm=LogNorm(level / 100, level * 100), rasterized=values.size > 2000
        )
        bar = figure.colorbar(mesh, ax=ax, extend="both", pad=0.02)
        bar.ax.axhline(level, color="white", lw=1.5)
        bar.ax.yaxis.set_minor_locator(NullLocator())
        bar.ax.tick_params(labelsize=8)
        ax.set_title(style.title(score), fontsize=10)

    boundary = run.boundary(threshold)
    boundary = boundary[boundary["criterion"] == next(iter(run.criteria(threshold)))]
    along = next(
        (axis for axis, ticks in ((plane.y, plane.ys), (plane.x, plane.xs)) if axis in run.along and len(ticks) > 1),
        "",
    )
    by_facet = {style.label(place): rows for place, rows in groups(boundary[boundary["along"] == along], plane.facets)}
    drawn = False
    for ax, (place, rows) in zip(axes[len(scores) :], facets):
        codes = plane.matrix(rows, rows["phase"].map(list(colours).index))
        palette = ListedColormap(list(colours.values()))
        edges: dict[str, Any] = {"edgecolors": "white", "lw": 0.3} if codes.size <= 2000 else {"rasterized": True}
        ax.pcolormesh(codes, cmap=palette, vmin=-0.5, vmax=len(colours) - 0.5, **edges)
        row, column = np.nonzero(plane.matrix(rows, rows["agreeing"] < rows["seeds"]) == 1)
        ax.plot(column + 0.2, row + 0.78, "o", ms=3, mfc="white", mec="black", mew=0.5)
        boxes = [Rectangle((x, y), 1, 1) for y, x in np.argwhere(plane.matrix(rows, style.marked(rows)) == 1)]
        ax.add_collection(PatchCollection(boxes, rasterized=len(boxes) > 2000, **_HATCHED))
        if style.label(place) in by_facet:
            drawn |= draw_boundary(ax, by_facet[style.label(place)], plane, along)
        ax.set_title(style.plain(style.label(place)) or "phase", fontsize=10)
    for ax in axes:
        label_cells(ax, plane.xs, plane.ys)
        ax.set(xlabel=style.title(plane.x), xlim=(0, len(plane.xs)), ylim=(0, len(plane.ys)))
        if ax.get_subplotspec().is_first_col() or ax is axes[0]:  # type: ignore[union-attr]
            ax.set_ylabel(style.title(plane.y) if ax is axes[0] or not scores else "")

    seeds = table["seeds"].max() > 1
    present = style.phases_shown(task, table)
    handles: list[Any] = [Patch(color=colours[phase], label=style.plain(phase)) for phase in present]
    name = f"critical {style.symbol(along)}" + (", 95% interval" if seeds else " (one seed: no interval)")
    if style.marked(table).any():
        handles.append(Patch(label="a model has not settled", **_HATCHED))
    if drawn:
        handles.append(Line2D([], [], color="black", marker="s", ms=3, lw=1, label=name))
    if seeds:
        handles.append(Line2D([], [], ls="", marker="o", ms=4, mfc="white", mec="black", label="seeds disagree"))
    figure.legend(
        handles=handles, loc="outside lower center", ncols=int(figure.get_figwidth() / 2), fontsize=8, frameon=False
    )
    style.caption(figure, run, f"threshold {level:g}", style.part_of(facets, every, "panels"))
    return figure
