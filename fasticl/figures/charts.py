"""A chart of any table: lines with a band over seeds, or a heat map, in panels."""

import re
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from fasticl.analysis.phases import groups
from fasticl.analysis.run_data import RunData
from fasticl.analysis.select import select
from fasticl.errors import SettingsError
from fasticl.figures import style
from fasticl.figures.boundary import draw_boundary
from fasticl.figures.layout import Plane
from fasticl.settings import catalog
from fasticl.settings.setting import describe

_DASHES: tuple[Any, ...] = ("--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (1, 3)))
_STAR: dict[str, Any] = {"marker": "*", "ms": 8, "mec": "black", "mew": 0.5, "clip_on": False, "label": "published"}
_MOST_PANELS, _MOST_LINES = 6, 16
_CONDITIONS = ("test", "step", "size", "position", *(question.name for question in catalog.QUESTIONS))


@dataclass
class Chart:
    """A `[[figure]]` of a recipe. Any varying axis that it does not place gets panels: only seeds are averaged."""

    name: str
    x: str
    y: list[str]
    table: str = "results"
    dashed: list[str] = field(default_factory=list)  # columns drawn beside each line: baselines
    lines: list[str] = field(default_factory=list)
    panels: list[str] = field(default_factory=list)
    where: dict[str, Any] = field(default_factory=dict)
    log_x: bool = False
    log_y: bool = True
    level: float = 0.0  # a horizontal line, unless 0
    colour: str = ""  # a heat map of this column over x and y, in place of lines
    minus: str = ""  # a column to take from the heat map's
    title: str = ""
    least_over: str = ""  # the heat map shows each seed's least value across this column
    published: list[dict[str, Any]] = field(default_factory=list)  # values of x, of y or of both, and where they belong

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]{1,100}", self.name) or not self.y:
            raise SettingsError(f"Figure '{self.name}' needs a name of letters, digits, - and _, and a column as y.")
        for mark in self.published:
            xs, ys = (np.ravel(mark.get(name, [])) for name in (self.x, self.y[0]))
            if not len(xs) + len(ys) or ys.dtype.kind not in "if" or (len(xs) and len(ys) and len(xs) != len(ys)):
                raise SettingsError(
                    f"Figure '{self.name}': a published value needs '{self.x}', a number as '{self.y[0]}', "
                    "or as many of one as of the other."
                )


def no_rows(chart: Chart) -> str:
    return f"Figure '{chart.name}': no row of {chart.table} has {describe(chart.where) or 'any data'}"


def draw_chart(run: RunData, chart: Chart) -> Figure:
    placed = [chart.x, *chart.y, *chart.lines, *chart.panels, *filter(None, [chart.least_over])]
    marked = [name for mark in chart.published for name in mark]
    frame = run.rows(chart.table, chart.where, [*placed, *chart.dashed, chart.colour, chart.minus, *marked])
    if frame.empty:
        raise SettingsError(f"{no_rows(chart)}. Check its 'where'.")
    for column in [*([chart.colour] if chart.colour else chart.y), *chart.dashed]:
        if not pd.api.types.is_numeric_dtype(frame[column]):
            raise SettingsError(
                f"Figure '{chart.name}' would average '{column}', which holds no numbers. Choose another."
            )
    conditions = [*_CONDITIONS, *(column for column in frame if column.startswith("set_"))]
    free = [
        name
        for name in dict.fromkeys([*run.drawn_axes, *conditions])
        if name in frame and name not in (*placed, "seed")
    ]
    every = list(groups(frame, [*chart.panels, *(name for name in free if frame[name].nunique(dropna=False) > 1)]))
    panels = style.evenly(every, 4 if len(every) > _MOST_PANELS else _MOST_PANELS)
    figure, axes = style.panel_grid(max(len(panels), 1), (3.4, 2.8), 1.7)
    every_line = [style.label(place) for place, _ in groups(frame, chart.lines)]
    lines = style.evenly(every_line, _MOST_LINES)
    ordered = len(chart.lines) == 1 and len(lines) > 4 and pd.api.types.is_numeric_dtype(frame[chart.lines[0]])
    palette = matplotlib.colormaps["viridis" if ordered else "tab10" if len(lines) <= 10 else "tab20"]
    colours = {line: palette(0.92 * i / (len(lines) - 1) if ordered else i) for i, line in enumerate(lines)}

    for ax, (place, rows) in zip(axes, panels):
        if chart.colour:
            _heat_map(figure, ax, rows, chart, _own_boundary(run, chart, place))
        else:
            _published(ax, rows, chart, colours, _lines(ax, rows, chart, colours))
        ax.set_title(style.plain(style.label(place)), fontsize=9)
        ax.set_xlabel(style.title(chart.x))
        if ax.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            ax.set_ylabel(style.title(chart.y[0]))
    if chart.log_y and not chart.colour:
        theirs = pd.Series([y for mark in chart.published for y in np.ravel(mark.get(chart.y[0], []))], dtype=float)
        own = pd.concat([frame[chart.y[0]].dropna(), theirs])
        _log_scale(axes[0], own, pd.concat([own, frame[[*chart.y, *chart.dashed]].stack().dropna()]))
    handles = [Line2D([], [], color=colour, label=style.plain(line)) for line, colour in colours.items() if line]
    others = [style.title(name.removeprefix(f"{chart.y[0]}_")) for name in [*chart.y[1:], *chart.dashed]]
    handles += [Line2D([], [], color="0.3", linestyle=dash, lw=1, label=name) for name, dash in zip(others, _DASHES)]
    if chart.published:
        handles.append(Line2D([], [], ls="", color="white", **_STAR))
    if handles and not chart.colour:
        figure.legend(handles=handles, loc="outside right center", fontsize=8, frameon=False)
    shown = style.part_of(panels, every, "panels"), style.part_of(lines, every_line, "lines")
    banded = "seed" in frame and frame["seed"].nunique() > 1 and "seed" not in placed and not chart.colour
    fixed = {name: frame[name].iloc[0] for name in chart.where if frame[name].nunique() == 1}
    style.caption(
        figure, run, chart.title, style.label(fixed), *shown, "band: lowest to highest seed" if banded else ""
    )
    return figure


def _lines(ax: Axes, rows: pd.DataFrame, chart: Chart, colours: dict[str, Any]) -> dict[Any, int]:
    """Returns where each value of x stands, if they are not to scale."""
    values = list(dict.fromkeys(rows[chart.x].dropna()))
    numeric = pd.api.types.is_numeric_dtype(rows[chart.x]) and not pd.api.types.is_bool_dtype(rows[chart.x])
    to_scale = numeric and np.isfinite(values).all()
    spots = {value: value if to_scale else i for i, value in enumerate(sorted(values) if numeric else values)}
    for place, line in groups(rows, chart.lines):
        if (colour := colours.get(style.label(place))) is None:
            continue
        by_x = line.groupby(line[chart.x].map(spots))
        mean = by_x[[*chart.y, *chart.dashed]].mean()
        ax.plot(mean.index, mean[chart.y[0]], color=colour, lw=1.4, marker="o" if len(mean) <= 15 else "", ms=2.5)
        if len(line) > len(mean):
            ax.fill_between(mean.index, by_x[chart.y[0]].min(), by_x[chart.y[0]].max(), color=colour, alpha=0.15, lw=0)
        for column, dash in zip([*chart.y[1:], *chart.dashed], _DASHES):
            ax.plot(
                mean.index, mean[column], color=colour, lw=0.9, linestyle=dash, marker="_" if len(mean) == 1 else ""
            )
    if not to_scale:
        ax.set_xticks(list(spots.values()), [style.plain(style.tick(value)) for value in spots])
    elif (chart.log_x or chart.x in ("n", "train_classes", "lr")) and min(values) > 0:
        ax.set_xscale("log", base=2 if chart.x in ("n", "train_classes") else 10)
        ax.xaxis.set_minor_locator(NullLocator())
    elif chart.x in ("phi", "delta"):
        ax.set_xticks([angle for angle in range(0, 181, 45) if min(values) - 15 <= angle <= max(values) + 15] or values)
    elif chart.x == "step":
        ax.locator_params(axis="x", nbins=4)
    if chart.level:
        ax.axhline(chart.level, color="0.4", lw=0.8)
    ax.grid(color="0.92", lw=0.6)
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    return {} if to_scale else spots


def _published(ax: Axes, rows: pd.DataFrame, chart: Chart, colours: dict[str, Any], spots: dict[Any, int]) -> None:
    """Stars where both x and y are given, and otherwise a dotted rule with a star at each end."""
    for mark in chart.published:
        where = {name: value for name, value in mark.items() if name not in (chart.x, chart.y[0])}
        own = select(rows, where)
        if own.empty:
            continue
        lines = [style.label(place) for place, _ in groups(own, chart.lines)]
        look: dict[str, Any] = _STAR | {"color": colours.get(lines[0], "black") if len(lines) == 1 else "black"}
        xs, ys = (np.ravel(mark.get(name, [])).tolist() for name in (chart.x, chart.y[0]))
        xs = [spots.get(x, np.nan) for x in xs] if spots else xs
        if xs and ys:
            ax.plot(xs, ys, ls="", **look)
        else:
            for value in xs or ys:
                (ax.axvline if xs else ax.axhline)(value, ls=":", lw=1, **look)


def _log_scale(ax: Axes, own: pd.Series, drawn: pd.Series) -> None:
    if own.empty or (own <= 0).any():
        return
    ax.set_yscale("log")
    # An exact baseline lies at rounding error, far below anything worth seeing.
    ax.set_ylim(max(drawn.min(), own.min() / 30) / 1.5, 1.5 * min(drawn.max(), 100 * own.max()))
    if own.max() / own.min() > 30:  # minor ticks take most of the time to draw
        ax.yaxis.set_minor_locator(NullLocator())


def _own_boundary(run: RunData, chart: Chart, place: dict[str, Any]) -> pd.DataFrame | None:
    """The rows of boundary.csv that belong on a heat map's panel, if --along asked for one of its axes."""
    along = [axis for axis in run.view.along if axis in (chart.x, chart.y[0])]
    if not along or not {chart.x, chart.y[0]} <= set(run.axes):
        return None
    where = {name: value for name, value in (chart.where | place).items() if name in run.axes and name != "seed"}
    first = {"along": along[0], "criterion": next(iter(run.criteria(run.view.threshold)))}
    return select(run.boundary(run.view.threshold), where | first)


def _colours(column: str, values: Any, signed: bool) -> dict[str, Any]:
    """Diverging about zero for a difference; 0 to 1 for a share; in logs for a loss."""
    values = values[np.isfinite(values)]
    if signed or not len(values) or values.min() < 0:
        return {"cmap": "RdBu", "norm": CenteredNorm()}
    if column.endswith(("accuracy", "error", "bayes")) and values.max() <= 1:
        return {"cmap": "viridis", "norm": Normalize(0, 1)}
    return {"cmap": "magma_r", "norm": LogNorm() if values.min() > 0 else Normalize()}


def _heat_map(figure: Figure, ax: Axes, rows: pd.DataFrame, chart: Chart, boundary: pd.DataFrame | None) -> None:
    shown = rows.assign(shown=rows[chart.colour] - (rows[chart.minus] if chart.minus else 0))
    if chart.least_over:
        shown = shown.groupby([chart.x, chart.y[0], "seed"], as_index=False)["shown"].min()
    table = shown.pivot_table(index=chart.y[0], columns=chart.x, values="shown")
    mesh = ax.pcolormesh(table.to_numpy(), **_colours(chart.colour, table.to_numpy(), bool(chart.minus)))
    ax.set_facecolor(style.NO_VALUE)
    if boundary is not None and not boundary.empty:
        plane = Plane(chart.x, chart.y[0], [], list(table.columns), list(table.index))
        draw_boundary(ax, boundary, plane, boundary["along"].iloc[0])
        ax.set(xlim=(0, len(plane.xs)), ylim=(0, len(plane.ys)))
    figure.colorbar(mesh, ax=ax, label=" − ".join(map(style.title, filter(None, [chart.colour, chart.minus]))))
    label_cells(ax, list(table.columns), list(table.index))


def label_cells(ax: Axes, xs: list[Any], ys: list[Any]) -> None:
    """Ticks at the middles of a mesh's cells."""
    for axis, values in ((ax.xaxis, xs), (ax.yaxis, ys)):
        shown = list(enumerate(values))[:: -(-len(values) // 12)]
        axis.set_ticks([i + 0.5 for i, _ in shown], [style.plain(style.tick(value)) for _, value in shown], fontsize=8)
    ax.tick_params(axis="x", labelrotation=90 if sum(len(style.tick(value)) for value in xs) > 20 else 0)
