"""Fits panels, ticks and the legend to a figure's size, and rejects a chart that cannot show all its data legibly."""

import itertools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, Locator, LogLocator, NullLocator

from fasticl.errors import SettingsError
from fasticl.figures import style
from fasticl.figures.chart import Chart
from fasticl.results.table import Table

_MAX_PANELS = 48
_MIN_PANEL_INCHES = 0.6


class TooLargeError(SettingsError):
    """A chart has too many panels or lines. `where` selects a part of it that is small enough."""

    def __init__(self, cause: str, chart: Chart, where: dict[str, Any]) -> None:
        super().__init__(f"{cause}. Draw a part of it, as with {style.where_options(where)}.")
        self.cause, self.chart, self.where = cause, chart, where


def _narrowing(table: Table, keys: list[str], limit: int) -> dict[str, Any]:
    """Returns a `where` that fixes keys at their first values until at most `limit` combinations remain."""
    frame = table.frame[keys].drop_duplicates()
    where: dict[str, Any] = {}
    for key in keys:
        if len(frame) > limit and frame[key].nunique(dropna=False) > 1:
            where[key] = frame[key].dropna().iloc[0]
            frame = frame[frame[key] == where[key]]
    return where


def refuse_too_many(table: Table, chart: Chart, panel_keys: list[str], most_lines: float = math.inf) -> None:
    """Raises TooLargeError if a chart needs more panels than a figure holds, or more than `most_lines` lines."""
    causes = []
    where: dict[str, Any] = {}
    for what, keys, most in (("panels", panel_keys, _MAX_PANELS), ("lines", chart.lines, most_lines)):
        if keys and (count := len(table.frame[keys].drop_duplicates())) > most:
            causes.append(f"{count:,} {what}, and the limit is {most}")
            where |= _narrowing(table.select(where), keys, int(most))
    if causes:
        raise TooLargeError(f"It would have {'; and '.join(causes)}", chart, where)


def panel_grid(
    count: int, panel: Sequence[float], size: Sequence[float] = (), shared: bool = False, columns: int = 0
) -> tuple[Figure, list[Axes]]:
    """Creates a figure with `count` panels. It measures `size` inches if given, and otherwise `panel` per panel."""
    if size and not columns:
        columns = max(range(1, count + 1), key=lambda across: min(size[0] / across, size[1] / -(-count // across)))
    elif not columns:
        columns = count if count <= 3 else 2 if count == 4 else 3 if count <= 9 else math.ceil(math.sqrt(count))
    rows = -(-count // columns)
    width, height = size or (max(columns * panel[0], 5.0), rows * panel[1] + 0.5)
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, sharex=shared, sharey=shared).flat)
    for ax in axes:
        ax.tick_params(which="both", labelsize=style.font_size(figure))
    for unused, above in zip(axes[count:], axes[count - columns :]):
        unused.remove()
        above.tick_params(labelbottom=True)
    return figure, axes[:count]


def room(ax: Axes) -> Any:
    """Estimates the width and height in inches that a panel will have once it is laid out."""
    rows, columns = ax.get_gridspec().get_geometry()  # type: ignore[union-attr]
    has_colour_bar = ax.figure.axes[-1].get_label() == "<colorbar>"
    return (np.divide(ax.figure.bbox.size, ax.figure.dpi) - (0.7 + 0.5 * has_colour_bar, 0.7)) / (columns, rows)


def label_panel(ax: Axes, title: str, x: str, y: str) -> None:
    """Titles a panel. The y label goes only on the first column, and the x label only below visible tick labels."""
    (width, height), points = room(ax), style.font_size(ax.figure) + 1
    ax.set_title(style.wrapped(title, width, points), fontsize=points, y=1)
    if ax.xaxis.majorTicks[0].label1.get_visible():
        ax.set_xlabel(style.wrapped(x, width, points), fontsize=points)
    if ax.get_subplotspec().is_first_col():  # type: ignore[union-attr]
        ax.set_ylabel(style.wrapped(y, height, points), fontsize=points)


class _SpacedTicks(Locator):
    """Keeps the tick positions that are at least `inches` apart in the final layout, always including the last."""

    def __init__(self, positions: Sequence[float], inches: float) -> None:
        self._positions, self._inches = positions, inches

    def __call__(self) -> list[float]:
        axis: Any = self.axis
        pixels = axis.axes.transData.transform([(position, position) for position in self._positions])
        kept, last = [], math.inf
        for position, pixel in reversed(list(zip(self._positions, pixels[:, "xy".index(axis.axis_name)]))):
            if last - pixel >= self._inches * axis.figure.dpi:
                kept.append(position)
                last = pixel
        return kept[::-1]


def set_ticks(axis: Axis, positions: Any, values: Sequence[Any], may_rotate: bool = True) -> None:
    """Labels `positions` with `values`.

    Numbers are thinned out to fit. Names never are, because a reader cannot infer a name from its neighbours.
    """
    labels, em = [style.escape_mathtext(style.tick(value)) for value in values], style.font_size(axis.figure) / 72
    has_names, needed = any(isinstance(value, str) for value in values), 1.2 * em
    if axis is axis.axes.xaxis:
        width = (max(map(len, labels)) + 1) * 0.64 * em
        if may_rotate and width * len(labels) > room(axis.axes)[0]:
            axis.set_tick_params(labelrotation=90)
        else:
            needed = width
    axis.set_major_locator(_SpacedTicks(positions, 0 if has_names else needed))
    axis.set_major_formatter(FuncFormatter(lambda position, _: dict(zip(positions, labels)).get(position, "")))
    axis.set_minor_locator(NullLocator())


def set_log_ticks(axis: Axis, ratio: float) -> None:
    """Sets the ticks of a log axis whose ends have this ratio, without minor ticks or mathtext, which draw slowly."""
    superscripts = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
    axis.set_minor_locator(NullLocator())
    if ratio > 100:
        axis.set_major_formatter(
            lambda y, _: "10" + str(round(math.log10(y))).translate(superscripts) if y > 0 else f"{y:g}"
        )
    else:
        axis.set_major_locator(LogLocator(subs=(1, 3) if ratio > 10 else (1, 2, 5)))
        axis.set_major_formatter("{x:g}")


def with_room_for_names(default: Sequence[float], xs: Iterable[Any], ys: Iterable[Any]) -> list[float]:
    """Returns a panel's size in inches, enlarged from `default` if its axes have many names or long ones."""
    across, up = ({value for value in values if isinstance(value, str)} for values in (xs, ys))
    return [
        max(side, 1 + 0.15 * len(along)) + 0.07 * max(max(map(len, beside), default=0) - 8, 0)
        for side, along, beside in zip(default, (across, up), (up, across))
    ]


def colour_bar(figure: Figure, colours: Any, axes: Sequence[Axes], label: str, **options: Any) -> Any:
    bar, points = figure.colorbar(colours, ax=axes, pad=0.02, aspect=30, **options), style.font_size(figure)
    bar.set_label(style.wrapped(label, figure.get_figheight() - 0.7, points), fontsize=points)
    bar.ax.tick_params(which="both", labelsize=points)
    return bar


def legend(figure: Figure, handles: Iterable[Any], title: str = "") -> None:
    """Adds a legend below the panels, with each label once, in as few rows as the figure's width allows."""
    handles, points = list({handle.get_label(): handle for handle in handles}.values()), style.font_size(figure)
    for handle in handles:
        handle.set_label(style.wrapped(handle.get_label(), figure.get_figwidth() - 0.5, points))
    options: dict[str, Any] = {"handlelength": 1.8, "handletextpad": 0.4, "columnspacing": 1, "labelspacing": 0.3}
    options |= {"fontsize": points, "title_fontsize": points, "borderpad": 0, "frameon": False}
    for columns in sorted({-(-len(handles) // rows) or 1 for rows in range(1, len(handles) + 2)}, reverse=True):
        if handles or title:
            drawn = figure.legend(handles=handles, loc="outside lower center", ncols=columns, title=title, **options)
            if columns == 1 or drawn.get_window_extent().width < 0.98 * figure.bbox.width:
                return
            drawn.remove()


def make_room_for_text(figure: Figure) -> None:
    """Makes a figure taller by the height of its caption and legend, so that they do not shrink the panels."""
    pixels = sum(artist.get_window_extent().height for artist in (*figure.texts, *figure.legends))
    figure.set_figheight(figure.get_figheight() + pixels / figure.dpi)


def is_legible(figure: Figure, panels: Sequence[Axes]) -> bool:
    """Whether the laid-out figure has large enough panels, and all its text fits inside it without overlapping."""
    with warnings.catch_warnings(action="ignore"):  # matplotlib warns when the layout does not fit
        figure.draw_without_rendering()
    texts = list(figure.texts)
    for ax in figure.axes:
        texts += [ax.title, ax.xaxis.label, ax.yaxis.label]
        for axis, (low, high) in zip((ax.xaxis, ax.yaxis), np.sort([ax.get_xlim(), ax.get_ylim()])):
            ticks = [tick for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
            texts += [label for tick in ticks for label in (tick.label1, tick.label2)]
    shown = [*figure.legends, *(text for text in texts if text.get_visible() and text.get_text())]
    boxes = [artist.get_window_extent().padded(-1) for artist in shown]
    return (
        all(min(ax.bbox.size) >= _MIN_PANEL_INCHES * figure.dpi for ax in panels)
        and all(figure.bbox.contains(*corner) for box in boxes for corner in (box.min, box.max))
        and not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    )


def illegible(table: Table, chart: Chart, panel_keys: list[str]) -> SettingsError:
    """Returns the error for a chart that does not fit its requested size, with suggested fixes."""
    crowded = (_narrowing(table, keys, 1) for keys in (panel_keys, chart.lines, chart.placed[:1]))
    fixes = ["a larger --size", *(["--no-caption"] if chart.caption else [])]
    fixes += [f"a part of it, as with {style.where_options(where)}" for where in crowded if where][:1]
    width, height = chart.size
    return SettingsError(f"It would not be legible at {width:g}x{height:g} inches. Try {', or '.join(fixes)}.")
