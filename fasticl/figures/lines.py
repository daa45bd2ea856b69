"""The panels of a chart of lines, with a band over seeds and any published values."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MultipleLocator
from matplotlib.transforms import offset_copy

from fasticl.errors import SettingsError
from fasticl.figures import layout, style
from fasticl.figures.chart import Chart
from fasticl.figures.values import infinity, over_seeds
from fasticl.results.columns import declared
from fasticl.results.table import Table

_DASHES: tuple[Any, ...] = ("--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (1, 3)))
_FURTHER_COLUMNS: list[Any] = [{"ls": dash, "marker": mark, "lw": 0.9} for mark in ("", "x", "s") for dash in _DASHES]
_STAR: dict[str, Any] = {"marker": "*", "ms": 8, "mec": "black", "mew": 0.5, "clip_on": False, "label": "published"}


class _Line(NamedTuple):
    x: Any  # [points], rising
    middle: Any  # [points, columns], of the seeds
    low: Any
    high: Any
    seeds: Any  # [rows, 2]: x and the first column, before they are summed up


def has_ordered_lines(table: Table, chart: Chart) -> bool:
    """Whether the lines are a series of numbers. A colour bar then names them, however many they are."""
    is_numeric = len(chart.lines) == 1 and pd.api.types.is_numeric_dtype(table.frame[chart.lines[0]])
    return is_numeric and table.frame[chart.lines[0]].nunique() > 4


def draw_lines(
    figure: Figure, panels: dict[Axes, Table], table: Table, chart: Chart, names: style.ColumnNames
) -> list[Any]:
    """Returns the legend's entries. The panels share both axes."""
    if len(chart.measured) > 1 + len(_FURTHER_COLUMNS):
        raise SettingsError(f"Only {1 + len(_FURTHER_COLUMNS)} columns can be told apart. Give --y fewer.")
    colours, handles = _colours(figure, list(panels), table, chart, names)
    spots = _x_axis(list(panels), table.frame[chart.x], chart)
    _y_axis(next(iter(panels)), table.frame, chart)
    for ax in panels:
        ax.set_autoscale_on(False)  # or each band would scale all the panels again
    for ax, rows in panels.items():
        placed = rows.changed(rows.frame[chart.x].map(spots).to_frame()) if spots else rows
        for number, (place, line) in enumerate(_lines(placed, chart)):
            colour = colours[names.label(place)]
            _draw_line(ax, line, chart, colour)
            handles += _mark_infinities(ax, line, partial(infinity, table, chart.y[0]), colour, number)
        for mark in chart.published:
            meant = rows.select({key: value for key, value in mark.items() if key not in (chart.x, chart.y[0])})
            if labels := [names.label(place) for place, _ in meant.groups(chart.lines)]:
                _draw_published(ax, mark, chart, colours[labels[0]] if len(labels) == 1 else "black", spots)
    for ax in panels:
        ax.autoscale()
    for column, look in zip(chart.measured[1:], _FURTHER_COLUMNS):
        label = names.title(column.removeprefix(f"{chart.y[0]}_"))
        handles.append(Line2D([], [], color="0.3", ms=3, label=label, **look))
    return handles + ([Line2D([], [], ls="", color="white", **_STAR)] if chart.published else [])


def _colours(
    figure: Figure, axes: list[Axes], table: Table, chart: Chart, names: style.ColumnNames
) -> tuple[dict[str, Any], list[Any]]:
    """Each line's colour by its label, and the legend's entries unless a colour bar takes their place."""
    if not has_ordered_lines(table, chart):
        colours = style.distinct_colours([names.label(place) for place, _ in table.groups(chart.lines)])
        handles = [Line2D([], [], color=colour, label=label or style.BLANK) for label, colour in colours.items()]
        return colours, handles if chart.lines else []
    values = table.frame[chart.lines[0]].drop_duplicates().sort_values().tolist()
    palette = matplotlib.colormaps["viridis"](np.linspace(0, 0.92, len(values)))
    scale = ScalarMappable(Normalize(-0.5, len(values) - 0.5), ListedColormap(palette))
    bar = layout.colour_bar(figure, scale, axes, names.title(chart.lines[0]))
    layout.set_ticks(bar.ax.yaxis, range(len(values)), values)
    return {names.label({chart.lines[0]: value}): colour for value, colour in zip(values, palette)}, []


def _x_axis(axes: list[Axes], column: pd.Series, chart: Chart) -> dict[Any, int]:
    """Returns where each value of x stands, if they are not to scale."""
    is_numeric = pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)
    values = (column.sort_values() if is_numeric else column).drop_duplicates().tolist()
    is_to_scale = is_numeric and np.isfinite(values).all()
    for ax in axes:
        ax.grid(color="0.92", lw=0.6)
        ax.set_axisbelow(True)
        ax.spines[["top", "right"]].set_visible(False)
        if chart.level:
            ax.axhline(chart.level, color="0.4", lw=0.8)
        if not is_to_scale:
            layout.set_ticks(ax.xaxis, range(len(values)), values)
    ends = (values[0], values[-1]) if is_to_scale else (0, len(values) - 1)
    ax.update_datalim([(end, 1) for end in ends], updatey=False)  # also where no value is finite
    if not is_to_scale:
        return {value: spot for spot, value in enumerate(values)}
    is_usually_log, tick_step = declared(chart.x).scale == "log" or chart.x == "lr", declared(chart.x).tick_step
    if (chart.log_x or (is_usually_log and values[0] > 0)) and any(values):
        values = sorted({*values, *(x for mark in chart.published for x in np.ravel(mark.get(chart.x, [])))})
        least = min(abs(value) for value in values if value)
        if values[0] > 0:
            ax.set_xscale("log")
        else:  # as from step 0
            ax.set_xscale("symlog", linthresh=least, linscale=0.5)
        round_values = [value for value in (0, *10.0 ** np.arange(-30, 30)) if values[0] <= value <= values[-1]]
        ticks = values if len(values) <= 12 or len(round_values) < 2 else [v for v in round_values if not 0 < v < least]
        layout.set_ticks(ax.xaxis, ticks, ticks, may_turn=False)
    elif tick_step and values[-1] - values[0] >= tick_step:
        ax.xaxis.set_major_locator(MultipleLocator(tick_step if layout.room(ax)[0] > 1.3 else 2 * tick_step))
    elif chart.x == "step":
        ax.locator_params(axis="x", nbins=4 if layout.room(ax)[0] > 2 else 2)
    return {}


def _y_axis(ax: Axes, frame: pd.DataFrame, chart: Chart) -> None:
    """A log scale turns linear near zero, if a value or an exact baseline lies there. A signed column has none."""
    if np.isinf(frame[chart.measured].to_numpy()).any():
        ax.set_ymargin(0.25)  # for their marks
    published = [y for mark in chart.published for y in np.ravel(mark.get(chart.y[0], []))]
    main = np.append(frame[chart.y[0]], published)
    main = main[np.isfinite(main)]
    if not np.isfinite(np.append(frame[chart.measured], main)).any():
        ax.set_yticks([])
    if not (chart.log_y and main.any() and main.min() >= 0):
        return
    floor, drawn = 10 ** np.floor(np.log10(main[main > 0].min())), np.append(frame[chart.measured], main)
    drawn = drawn[np.isfinite(drawn)]
    if drawn.min() < floor / 1000:
        ax.set_yscale("symlog", linthresh=floor, linscale=0.5)
        layout.set_log_ticks(ax.yaxis, np.inf)
    else:
        ax.set_yscale("log")
        layout.set_log_ticks(ax.yaxis, drawn.max() / drawn.min())


def _is_alone(shown: Any) -> Any:
    """Which of the points that are shown have no neighbour to be joined to."""
    padded = np.pad(shown, 1)
    return shown & ~padded[:-2] & ~padded[2:]


def _lines(rows: Table, chart: Chart) -> Iterator[tuple[dict[str, Any], _Line]]:
    """The lines of one panel, each with its values of `chart.lines`. They are summed up together, which is quicker."""
    keys = [*chart.lines, *(["seed"] if chart.each_seed and "seed" in rows.frame else [])]
    summary = over_seeds(rows, [*keys, chart.x], chart.measured)
    points, (middle, low, high) = summary[0].index.to_frame(), (part[chart.measured].to_numpy() for part in summary)
    xs, seeds = points[chart.x].to_numpy(float), rows.frame[[chart.x, chart.y[0]]].to_numpy(float)
    of_points, of_rows = (_numbered(frame, keys) for frame in (points, rows.frame))
    for number in range(of_points.max() + 1):
        own = np.flatnonzero(of_points == number)
        own = own[xs[own].argsort()]
        place = {key: points[key].iloc[own[0]] for key in chart.lines}
        yield place, _Line(xs[own], middle[own], low[own], high[own], seeds[of_rows == number])


def _numbered(frame: pd.DataFrame, keys: list[str]) -> Any:
    """For each row, the number of its combination of the keys, in the order in which they first appear."""
    by = [np.zeros(len(frame)), *(frame[key].to_numpy() for key in keys)]
    return frame.groupby(by, dropna=False, sort=False).ngroup().to_numpy()


def _draw_line(ax: Axes, line: _Line, chart: Chart, colour: Any) -> None:
    """A point with no neighbour gets a marker, and where no band can be drawn, each seed gets a dot."""
    x, middle, low, high, seeds = (np.where(np.isinf(values), np.nan, values) for values in line)
    main: Any = {"marker": "o" if len(x) <= 15 else "", "lw": 0.9 if chart.each_seed else 1.4}
    for y, look in zip(middle.T, [main, *_FURTHER_COLUMNS]):
        if not look["marker"] and (alone := _is_alone(np.isfinite(y))).any():
            look = look | {"marker": "o" if look is main else "_", "markevery": alone}
        ax.plot(x, y, color=colour, ms=2.5, **look)
    if len(seeds) > len(x):
        ax.fill_between(x, low[:, 0], high[:, 0], color=colour, alpha=0.15, lw=0)
        has_band = np.isfinite(low[:, 0]) & np.isfinite(high[:, 0])
        if len(dots := seeds[np.isin(seeds[:, 0], x[~has_band | _is_alone(has_band)])]):
            ax.scatter(dots[:, 0], dots[:, 1], 6, color=colour, alpha=0.5, lw=0)


def _mark_infinities(ax: Axes, line: _Line, name_of: Callable[[float], str], colour: Any, number: int) -> list[Any]:
    """With triangles at the edge, for the `number`th line of its panel. Returns the legend's entries."""
    handles = []
    for end, marker, extreme in ((-np.inf, "v", line.low), (np.inf, "^", line.high)):
        is_typical, is_some = ((values == end).any(axis=1) for values in (line.middle, extreme))
        for kept, fill, aside in ((is_typical, "full", ""), (is_some & ~is_typical, "none", " (some seeds)")):
            if kept.any():
                look: dict[str, Any] = {"ls": "", "marker": marker, "ms": 5, "fillstyle": fill}
                inwards = -np.sign(end) * 4 * (1 + number % 5)  # in points, so that one line's marks hide no other's
                edge = offset_copy(ax.get_xaxis_transform(), ax.figure.figure, y=inwards, units="points")
                ax.plot(line.x[kept], np.full(kept.sum(), end > 0), color=colour, transform=edge, **look)
                handles.append(Line2D([], [], color="0.3", label=name_of(end) + aside, **look))
    return handles


def _draw_published(ax: Axes, mark: dict[str, Any], chart: Chart, colour: Any, spots: dict[Any, int]) -> None:
    """Stars where both x and y are given, and otherwise a dotted rule with a star at each end."""
    xs, ys = (np.ravel(mark.get(name, [])).tolist() for name in (chart.x, chart.y[0]))
    xs = [spots.get(x, np.nan) for x in xs] if spots else xs
    if xs and ys:
        ax.plot(xs, ys, ls="", color=colour, **_STAR)
        return
    for value in xs or ys:
        (ax.axvline if xs else ax.axhline)(value, ls=":", lw=1, color=colour, **_STAR)
