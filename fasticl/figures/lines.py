"""The panels of a chart of lines, with a band over seeds and any published values."""

from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from fasticl.figures import style
from fasticl.figures.chart import Chart
from fasticl.results.table import Table

_DASHES: tuple[Any, ...] = ("--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (1, 3)))
_STAR: dict[str, Any] = {"marker": "*", "ms": 8, "mec": "black", "mew": 0.5, "clip_on": False, "label": "published"}
_MOST_LINES = 16


def draw_lines(
    figure: Figure, panels: list[tuple[Axes, Table]], table: Table, chart: Chart, names: style.Names
) -> list[str]:
    """Returns notes for the caption."""
    every_line = [names.label(place) for place, _ in table.groups(chart.lines)]
    lines = style.evenly(every_line, _MOST_LINES)
    ordered = len(chart.lines) == 1 and len(lines) > 4 and pd.api.types.is_numeric_dtype(table.frame[chart.lines[0]])
    palette = matplotlib.colormaps["viridis" if ordered else "tab10" if len(lines) <= 10 else "tab20"]
    colours = {line: palette(0.92 * i / (len(lines) - 1) if ordered else i) for i, line in enumerate(lines)}
    for ax, rows in panels:
        spots = _x_axis(ax, rows.frame[chart.x], chart)
        for place, line in rows.groups(chart.lines):
            for _, own in line.groups(["seed"] if chart.each_seed and "seed" in line.frame else []):
                if names.label(place) in colours:
                    _draw_line(ax, own, chart, colours[names.label(place)], spots)
        for mark in chart.published:
            meant = rows.select({name: value for name, value in mark.items() if name not in (chart.x, chart.y[0])})
            if labels := [names.label(place) for place, _ in meant.groups(chart.lines)]:
                _draw_published(
                    ax, mark, chart, colours.get(labels[0], "black") if len(labels) == 1 else "black", spots
                )
    if chart.log_y:
        _log_scale(panels[0][0], table.frame, chart)
    _legend(figure, chart, colours, names)
    has_seeds = "seed" in table.open_keys() and "seed" not in chart.placed
    of_seeds = "a line for each seed" if chart.each_seed else "band: lowest to highest seed"
    return [style.part_of(lines, every_line, "lines"), of_seeds if has_seeds else ""]


def _x_axis(ax: Axes, column: pd.Series, chart: Chart) -> dict[Any, int]:
    """Returns where each value of x stands, if they are not to scale."""
    ax.grid(color="0.92", lw=0.6)
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    if chart.level:
        ax.axhline(chart.level, color="0.4", lw=0.8)
    values = column.drop_duplicates().tolist()
    is_numeric = pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)
    if not (is_numeric and np.isfinite(values).all()):
        values = sorted(values) if is_numeric else values
        ax.set_xticks(range(len(values)), [style.plain(style.tick(value)) for value in values])
        return {value: spot for spot, value in enumerate(values)}
    if (chart.log_x or chart.x in ("n", "train_classes", "lr")) and min(values) > 0:
        ax.set_xscale("log", base=2 if chart.x in ("n", "train_classes") else 10)
        ax.xaxis.set_minor_locator(NullLocator())
    elif chart.x in ("phi", "delta") and max(values) - min(values) >= 45:
        ax.xaxis.set_major_locator(matplotlib.ticker.MultipleLocator(45))
    elif chart.x == "step":
        ax.locator_params(axis="x", nbins=4)
    return {}


def _draw_line(ax: Axes, line: Table, chart: Chart, colour: Any, spots: dict[Any, int]) -> None:
    mean, low, high = (
        line.reduce([chart.x], chart.measured, how).rename(index=spots).sort_index() for how in ("mean", "min", "max")
    )
    first, *others = chart.measured
    ax.plot(
        mean.index,
        mean[first],
        color=colour,
        lw=0.9 if chart.each_seed else 1.4,
        marker="o" if len(mean) <= 15 else "",
        ms=2.5,
    )
    if len(line.frame) > len(mean):
        ax.fill_between(mean.index, low[first], high[first], color=colour, alpha=0.15, lw=0)
    for column, dash in zip(others, _DASHES):
        ax.plot(mean.index, mean[column], color=colour, lw=0.9, linestyle=dash, marker="_" if len(mean) == 1 else "")


def _draw_published(ax: Axes, mark: dict[str, Any], chart: Chart, colour: Any, spots: dict[Any, int]) -> None:
    """Stars where both x and y are given, and otherwise a dotted rule with a star at each end."""
    xs, ys = (np.ravel(mark.get(name, [])).tolist() for name in (chart.x, chart.y[0]))
    xs = [spots.get(x, np.nan) for x in xs] if spots else xs
    if xs and ys:
        ax.plot(xs, ys, ls="", color=colour, **_STAR)
        return
    for value in xs or ys:
        (ax.axvline if xs else ax.axhline)(value, ls=":", lw=1, color=colour, **_STAR)


def _log_scale(ax: Axes, frame: pd.DataFrame, chart: Chart) -> None:
    published = [y for mark in chart.published for y in np.ravel(mark.get(chart.y[0], []))]
    main = np.append(frame[chart.y[0]].dropna(), published)
    if not len(main) or main.min() <= 0:
        return
    drawn = np.append(main, frame[chart.measured])
    ax.set_yscale("log")
    # An exact baseline lies at rounding error, far below anything worth seeing.
    ax.set_ylim(max(np.nanmin(drawn), main.min() / 30) / 1.5, 1.5 * min(np.nanmax(drawn), 100 * main.max()))
    if main.max() / main.min() > 30:  # minor ticks take most of the time to draw
        ax.yaxis.set_minor_locator(NullLocator())


def _legend(figure: Figure, chart: Chart, colours: dict[str, Any], names: style.Names) -> None:
    handles = [Line2D([], [], color=colour, label=style.plain(line)) for line, colour in colours.items() if line]
    for column, dash in zip(chart.measured[1:], _DASHES):
        label = style.plain(names.title(column.removeprefix(f"{chart.y[0]}_")))
        handles.append(Line2D([], [], color="0.3", linestyle=dash, lw=1, label=label))
    if chart.published:
        handles.append(Line2D([], [], ls="", color="white", **_STAR))
    if handles:
        figure.legend(handles=handles, loc="outside right center", fontsize=8, frameon=False)
