"""Draws a line chart, with a band over seeds and any published values."""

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
_EXTRA_STYLES: list[Any] = [{"ls": dash, "marker": marker, "lw": 0.9} for marker in ("", "x", "s") for dash in _DASHES]
_STAR: dict[str, Any] = {"marker": "*", "ms": 8, "mec": "black", "mew": 0.5, "clip_on": False, "label": "published"}


class _Line(NamedTuple):
    x: Any  # [points], increasing
    middle: Any  # [points, columns]: the typical value over seeds
    low: Any
    high: Any
    seeds: Any  # [rows, 2]: x and the first column, before averaging over seeds


def has_ordered_lines(table: Table, chart: Chart) -> bool:
    """Whether the lines are more than four values of one numeric column, and so get a colour bar as their key."""
    is_numeric = len(chart.lines) == 1 and pd.api.types.is_numeric_dtype(table.frame[chart.lines[0]])
    return is_numeric and table.frame[chart.lines[0]].nunique() > 4


def draw_lines(
    figure: Figure, panels: dict[Axes, Table], table: Table, chart: Chart, names: style.ColumnNames
) -> list[Any]:
    """Draws the panels, which share both axes, and returns the legend's entries."""
    if len(chart.measured) > 1 + len(_EXTRA_STYLES):
        raise SettingsError(f"Only {1 + len(_EXTRA_STYLES)} columns can be told apart. Give --y fewer columns.")
    colours, handles = _colours(figure, list(panels), table, chart, names)
    x_positions = _x_axis(list(panels), table.frame[chart.x], chart)
    _y_axis(next(iter(panels)), table.frame, chart)
    for ax in panels:
        ax.set_autoscale_on(False)  # otherwise each band would rescale all the panels
    for ax, rows in panels.items():
        placed = rows.changed(rows.frame[chart.x].map(x_positions).to_frame()) if x_positions else rows
        for number, (line_key, line) in enumerate(_lines(placed, chart)):
            colour = colours[names.label(line_key)]
            _draw_line(ax, line, chart, colour)
            handles += _mark_infinities(ax, line, partial(infinity, table, chart.y[0]), colour, number)
        for entry in chart.published:
            matching = rows.select({key: value for key, value in entry.items() if key not in (chart.x, chart.y[0])})
            if labels := [names.label(line_key) for line_key, _ in matching.groups(chart.lines)]:
                _draw_published(ax, entry, chart, colours[labels[0]] if len(labels) == 1 else "black", x_positions)
    for ax in panels:
        ax.autoscale()
    for column, line_style in zip(chart.measured[1:], _EXTRA_STYLES):
        label = names.title(column.removeprefix(f"{chart.y[0]}_"))
        handles.append(Line2D([], [], color="0.3", ms=3, label=label, **line_style))
    return handles + ([Line2D([], [], ls="", color="white", **_STAR)] if chart.published else [])


def _colours(
    figure: Figure, axes: list[Axes], table: Table, chart: Chart, names: style.ColumnNames
) -> tuple[dict[str, Any], list[Any]]:
    """Returns each line's colour by its label, and the legend's entries, which are empty if a colour bar is drawn."""
    if not has_ordered_lines(table, chart):
        colours = style.distinct_colours([names.label(line_key) for line_key, _ in table.groups(chart.lines)])
        handles = [Line2D([], [], color=colour, label=label or style.BLANK) for label, colour in colours.items()]
        return colours, handles if chart.lines else []
    values = table.frame[chart.lines[0]].drop_duplicates().sort_values().tolist()
    palette = matplotlib.colormaps["viridis"](np.linspace(0, 0.92, len(values)))
    scale = ScalarMappable(Normalize(-0.5, len(values) - 0.5), ListedColormap(palette))
    bar = layout.colour_bar(figure, scale, axes, names.title(chart.lines[0]))
    layout.set_ticks(bar.ax.yaxis, range(len(values)), values)
    return {names.label({chart.lines[0]: value}): colour for value, colour in zip(values, palette)}, []


def _x_axis(axes: list[Axes], column: pd.Series, chart: Chart) -> dict[Any, int]:
    """Sets up the x axis. Returns each value's position if the axis is categorical, and otherwise an empty dict."""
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
        return {value: position for position, value in enumerate(values)}
    is_usually_log, tick_step = declared(chart.x).scale == "log" or chart.x == "lr", declared(chart.x).tick_step
    if (chart.log_x or (is_usually_log and values[0] > 0)) and any(values):
        values = sorted({*values, *(x for entry in chart.published for x in np.ravel(entry.get(chart.x, [])))})
        least = min(abs(value) for value in values if value)
        if values[0] > 0:
            ax.set_xscale("log")
        else:  # for example, steps that start at 0
            ax.set_xscale("symlog", linthresh=least, linscale=0.5)
        round_values = [value for value in (0, *10.0 ** np.arange(-30, 30)) if values[0] <= value <= values[-1]]
        # A few swept values each get a tick. The steps of a logarithmic schedule are not values that anyone chose.
        marks_each = len(round_values) < 2 or (len(values) <= 12 and chart.x != "step")
        ticks = values if marks_each else [value for value in round_values if not 0 < value < least]
        layout.set_ticks(ax.xaxis, ticks, ticks, may_rotate=False)
    elif tick_step and values[-1] - values[0] >= tick_step:
        ax.xaxis.set_major_locator(MultipleLocator(tick_step if layout.room(ax)[0] > 1.3 else 2 * tick_step))
    elif chart.x == "step":
        ax.locator_params(axis="x", nbins=4 if layout.room(ax)[0] > 2 else 2)
    return {}


def _y_axis(ax: Axes, frame: pd.DataFrame, chart: Chart) -> None:
    """Sets up the y axis.

    A log scale turns linear near zero if a value or an exact baseline lies there. A column with negative values keeps a
    linear scale.
    """
    if np.isinf(frame[chart.measured].to_numpy()).any():
        ax.set_ymargin(0.25)  # room for the triangles that mark infinite values
    published = [y for entry in chart.published for y in np.ravel(entry.get(chart.y[0], []))]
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
    """Returns which of the shown points have no shown neighbour to be joined to."""
    padded = np.pad(shown, 1)
    return shown & ~padded[:-2] & ~padded[2:]


def _lines(rows: Table, chart: Chart) -> Iterator[tuple[dict[str, Any], _Line]]:
    """Yields each line of a panel with its values of `chart.lines`. All lines are reduced at once, for speed."""
    keys = [*chart.lines, *(["seed"] if chart.each_seed and "seed" in rows.frame else [])]
    summary = over_seeds(rows, [*keys, chart.x], chart.measured)
    points, (middle, low, high) = summary[0].index.to_frame(), (part[chart.measured].to_numpy() for part in summary)
    xs, seeds = points[chart.x].to_numpy(float), rows.frame[[chart.x, chart.y[0]]].to_numpy(float)
    of_points, of_rows = (_numbered(frame, keys) for frame in (points, rows.frame))
    for number in range(of_points.max() + 1):
        members = np.flatnonzero(of_points == number)
        members = members[xs[members].argsort()]
        line_key = {key: points[key].iloc[members[0]] for key in chart.lines}
        yield line_key, _Line(xs[members], middle[members], low[members], high[members], seeds[of_rows == number])


def _numbered(frame: pd.DataFrame, keys: list[str]) -> Any:
    """Numbers the combinations of the keys in order of appearance, and returns each row's number."""
    by = [np.zeros(len(frame)), *(frame[key].to_numpy() for key in keys)]
    return frame.groupby(by, dropna=False, sort=False).ngroup().to_numpy()


def _draw_line(ax: Axes, line: _Line, chart: Chart, colour: Any) -> None:
    """Draws one line. An isolated point gets a marker, and where no band can be drawn, each seed gets a dot."""
    x, middle, low, high, seeds = (np.where(np.isinf(values), np.nan, values) for values in line)
    main: Any = {"marker": "o" if len(x) <= 15 else "", "lw": 0.9 if chart.each_seed else 1.4}
    for y, line_style in zip(middle.T, [main, *_EXTRA_STYLES]):
        if not line_style["marker"] and (alone := _is_alone(np.isfinite(y))).any():
            line_style = line_style | {"marker": "o" if line_style is main else "_", "markevery": alone}
        ax.plot(x, y, color=colour, ms=2.5, **line_style)
    if len(seeds) > len(x):
        ax.fill_between(x, low[:, 0], high[:, 0], color=colour, alpha=0.15, lw=0)
        has_band = np.isfinite(low[:, 0]) & np.isfinite(high[:, 0])
        if len(dots := seeds[np.isin(seeds[:, 0], x[~has_band | _is_alone(has_band)])]):
            ax.scatter(dots[:, 0], dots[:, 1], 6, color=colour, alpha=0.5, lw=0)


def _mark_infinities(ax: Axes, line: _Line, name_of: Callable[[float], str], colour: Any, number: int) -> list[Any]:
    """Marks a line's infinite values with triangles at the panel's edge, and returns the legend's entries.

    `number` is the line's index in its panel.
    """
    handles = []
    for end, marker, extreme in ((-np.inf, "v", line.low), (np.inf, "^", line.high)):
        is_typical, is_some = ((values == end).any(axis=1) for values in (line.middle, extreme))
        for kept, fill, aside in ((is_typical, "full", ""), (is_some & ~is_typical, "none", " (some seeds)")):
            if kept.any():
                line_style: dict[str, Any] = {"ls": "", "marker": marker, "ms": 5, "fillstyle": fill}
                inwards = -np.sign(end) * 4 * (1 + number % 5)  # in points, so that the lines' markers do not overlap
                edge = offset_copy(ax.get_xaxis_transform(), ax.figure.figure, y=inwards, units="points")
                ax.plot(line.x[kept], np.full(kept.sum(), end > 0), color=colour, transform=edge, **line_style)
                handles.append(Line2D([], [], color="0.3", label=name_of(end) + aside, **line_style))
    return handles


def _draw_published(ax: Axes, entry: dict[str, Any], chart: Chart, colour: Any, x_positions: dict[Any, int]) -> None:
    """Draws published values: stars if both x and y are given, and otherwise a dotted line with a star at each end."""
    xs, ys = (np.ravel(entry.get(name, [])).tolist() for name in (chart.x, chart.y[0]))
    xs = [x_positions.get(x, np.nan) for x in xs] if x_positions else xs
    if xs and ys:
        ax.plot(xs, ys, ls="", color=colour, **_STAR)
        return
    for value in xs or ys:
        (ax.axvline if xs else ax.axhline)(value, ls=":", lw=1, color=colour, **_STAR)
