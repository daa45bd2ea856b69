"""Draws a chart whose `colour` is a column of names, such as `nearest` or `phase`, as a categorical map."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from fasticl.errors import SettingsError
from fasticl.figures import style
from fasticl.figures.chart import Chart
from fasticl.figures.plane import Plane
from fasticl.results.results import Results
from fasticl.results.table import Table
from fasticl.settings.schema import distance_columns

_UNLEARNED = "learned nothing"


def shows_names(table: Table, chart: Chart) -> bool:
    """Whether the chart's `colour` column holds names rather than numbers."""
    is_plain = chart.colour and not (chart.minus or chart.least_over)
    is_nearest = chart.colour == table.derived_names.get("nearest")  # an all-blank column looks numeric
    return bool(is_plain and (is_nearest or not pd.api.types.is_numeric_dtype(table.frame[chart.colour])))


def _has_not_learned(results: Results, table: Table) -> pd.Series:
    """Returns the rows whose `nearest` is blank because the model is at chance.

    `nearest` is also blank for a model that lacks a baseline. Such a model is recognised by a blank at its last step
    although it is not at chance there.
    """
    frame, cell_indices = table.frame, table.row_cell_indices
    is_blank = table.derived("nearest").isna()
    is_last = frame["step"] == cell_indices.map(table.cells["steps"]) if "step" in frame else True
    ends_at_chance = cell_indices.map(results.convergence_flags.get("at_chance", {})).eq(True)
    lacks_a_baseline = (is_blank & is_last & ~ends_at_chance).groupby(cell_indices).transform("any")
    distances = frame[list(map(table.column, distance_columns(table.renamed).values()))]
    return is_blank & ~lacks_a_baseline & distances.notna().any(axis=1)


def _names(results: Results, table: Table, column: str) -> tuple[pd.Series, dict[str, Any]]:
    """Returns each row's name, and each name's colour. A phase or a baseline has the same colour in every chart."""
    names = table.frame[column].astype(str).where(table.frame[column].notna(), style.NO_DATA)
    blanks = {_UNLEARNED: style.UNLEARNED, style.NO_DATA: style.NO_VALUE}
    if column == "phase" and results.schema.phases:
        return names, style.phase_colours(results.schema) | blanks
    known = []
    if column == table.derived_names.get("nearest"):
        names, known = names.mask(_has_not_learned(results, table), _UNLEARNED), list(distance_columns(table.renamed))
    known += sorted(set(names) - {*known, *blanks})
    if len(known) > style.MAX_COLOURS:
        raise SettingsError(
            f"{column} has {len(known)} names, and {style.MAX_COLOURS} colours can be told apart. Use --where."
        )
    return names, style.distinct_colours(known) | blanks


def draw_name_map(panels: dict[Axes, Table], results: Results, table: Table, chart: Chart) -> list[Any]:
    """Colours each box by the most common name among its seeds, counting a blank. Returns the legend's entries."""
    (names, colours), x, y = _names(results, table, chart.colour), chart.x, chart.y[0]
    order, shown, dots = list(colours), set[str](), list[Any]()
    for ax, rows in panels.items():
        rows = rows.changed(names[rows.frame.index].map(order.index).to_frame(chart.colour))
        commonest = rows.reduce([x, y], [chart.colour], lambda codes: codes.mode().min())[chart.colour]
        is_disputed = rows.reduce([x, y], [chart.colour], "nunique")[chart.colour] > 1
        plane, coordinates = Plane.over(rows.frame, x, y), commonest.index.to_frame()
        palette = ListedColormap(list(colours.values()))
        plane.draw(ax, plane.matrix(coordinates, commonest), cmap=palette, vmin=-0.5, vmax=len(colours) - 0.5)
        dots += plane.mark_disputed(ax, coordinates[is_disputed])
        shown |= {order[number] for number in commonest}
        shown |= {style.NO_DATA} if len(commonest) < len(plane.xs) * len(plane.ys) else set()
    title = style.ColumnNames(results).title
    labels = {name: title(style.phase_label(name) if chart.colour == "phase" else name) for name in shown}
    return [Patch(color=colour, label=labels[name]) for name, colour in colours.items() if name in shown] + dots
