"""The panels of a chart whose `colour` is a column of names, such as `nearest` or `phase`."""

from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from fasticl.errors import SettingsError
from fasticl.figures import style
from fasticl.figures.chart import Chart
from fasticl.figures.plane import DISPUTED, Plane
from fasticl.results.results import Results
from fasticl.results.table import Table
from fasticl.settings.schema import distance_columns

_MOST_NAMES = 20


def shows_names(table: Table, chart: Chart) -> bool:
    is_plain = chart.colour and not (chart.minus or chart.least_over)
    return bool(is_plain and not pd.api.types.is_numeric_dtype(table.frame[chart.colour]))


def _colours(results: Results, table: Table, column: str) -> dict[str, Any]:
    """A phase or a baseline has the same colour in every chart, whichever others it shows."""
    if column == "phase" and results.schema.phases:
        return style.phase_colours(results.schema)
    present = sorted(table.frame[column].dropna().astype(str).unique())
    is_nearest = column == table.own_names.get("nearest")
    names = list(distance_columns(table.renamed)) if is_nearest else []
    names += [name for name in present if name not in names]
    if len(names) > _MOST_NAMES:
        raise SettingsError(
            f"{column} has {len(names)} names, and {_MOST_NAMES} colours can be told apart. Use --where."
        )
    return dict(zip(names, map(matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"], range(len(names)))))


def draw_name_map(
    figure: Figure, panels: list[tuple[Axes, Table]], results: Results, table: Table, chart: Chart
) -> list[str]:
    """Each box has the name that most seeds have. Returns notes for the caption."""
    colours, x, y = _colours(results, table, chart.colour), chart.x, chart.y[0]
    numbers, shown, any_disputed = {name: number for number, name in enumerate(colours)}, set[float](), False
    for ax, rows in panels:
        column = rows.frame[chart.colour]
        rows = rows.changed(column.astype(str).map(numbers).where(column.notna()).astype(float).to_frame())
        commonest = rows.reduce([x, y], [chart.colour], lambda own: own.mode().min())[chart.colour]
        is_disputed = rows.reduce([x, y], [chart.colour], "nunique")[chart.colour] > 1
        plane, places = Plane.over(rows.frame, x, y), commonest.index.to_frame()
        ax.set_facecolor(style.NO_VALUE)
        palette = ListedColormap(list(colours.values()))
        plane.draw(ax, plane.matrix(places, commonest), cmap=palette, vmin=-0.5, vmax=len(colours) - 0.5)
        plane.mark_disputed(ax, places[is_disputed])
        shown, any_disputed = shown | set(commonest), any_disputed or is_disputed.any()
    title = style.Names(results).title
    handles: list[Any] = [
        Patch(color=colour, label=style.plain(title(name)))
        for name, colour in colours.items()
        if numbers[name] in shown
    ]
    handles += [Line2D([], [], label="seeds disagree", **DISPUTED)] if any_disputed else []
    figure.legend(handles=handles, loc="outside right center", fontsize=8, frameon=False)
    return [f"colour: {chart.colour}"]
