"""Draws a chart of any table: picks its rows, and gives a panel to each key that it does not place."""

import numpy as np
from matplotlib.figure import Figure

from fasticl.errors import SettingsError
from fasticl.figures import style
from fasticl.figures.chart import Chart
from fasticl.figures.heat_map import draw_heat_map
from fasticl.figures.lines import draw_lines
from fasticl.figures.name_map import draw_name_map, shows_names
from fasticl.results.results import Results
from fasticl.results.table import Table
from fasticl.settings.setting import describe

_MOST_PANELS = 6


def _rows(results: Results, chart: Chart) -> tuple[Table, int]:
    """The rows that have a place in the chart, with infinite values left blank; and how many of those there were."""
    table = results.select(chart.table, chart.where).having(chart.columns)
    table = table.rows(table.frame[[chart.x, chart.y[0]] if chart.colour else [chart.x]].notna().all(axis=1))
    if table.frame.empty:
        raise SettingsError(f"No row of {chart.table} has {describe(chart.where) or chart.x}. Check its 'where'.")
    if shows_names(table, chart):
        return table, 0
    table.need_numbers(chart.measured)
    values = table.frame[list(dict.fromkeys(chart.measured))].astype(float)
    return table.changed(values.mask(np.isinf(values))), int(np.isinf(values).sum().sum())


def _panel_keys(table: Table, chart: Chart) -> list[str]:
    """Every key that varies and has no other place. A column like heads or parameters stands for those that fix it."""
    stands_in = any(column not in table.keys and table.frame[column].nunique() > 1 for column in chart.placed)
    free = table.open_keys(chart.placed) if stands_in else table.open_keys()
    if "model" in table.open_keys() and not any(column in chart.placed for column in ("model", "variant")):
        free = ["model", *free]
    return [*chart.panels, *(key for key in free if key not in (*chart.placed, "seed"))]


def draw_chart(results: Results, chart: Chart) -> Figure:
    (table, infinite), names = _rows(results, chart), style.Names(results)
    every_panel = list(table.groups(_panel_keys(table, chart)))
    panels = style.evenly(every_panel, 4 if len(every_panel) > _MOST_PANELS else _MOST_PANELS)
    figure, axes = style.panel_grid(len(panels), (3.4, 2.8), 1.7, shared=not chart.colour)
    if chart.size:
        figure.set_size_inches(chart.size[0], chart.size[1])
    drawn = list(zip(axes, (rows for _, rows in panels)))
    if shows_names(table, chart):
        notes = draw_name_map(figure, drawn, results, table, chart)
    elif chart.colour:
        notes = []
        for ax, (place, rows) in zip(axes, panels):
            draw_heat_map(ax, results, rows, chart, place)
    else:
        notes = draw_lines(figure, drawn, table, chart, names)
    for ax, (place, _) in zip(axes, panels):
        ax.set_title(style.plain(names.label(place)), fontsize=9)
        ax.set_xlabel(style.plain(chart.x_label or names.title(chart.x)))
        ax.set_ylabel(style.plain(chart.y_label or names.title(chart.y[0])) if style.is_leftmost(ax) else "")
    fixed = {name: table.frame[name].iloc[0] for name in chart.where if table.frame[name].nunique() == 1}
    notes += [style.part_of(panels, every_panel, "panels"), f"{infinite} infinite values left out" if infinite else ""]
    if chart.caption:
        style.caption(figure, results, chart.title, names.label(fixed), *notes)
    elif chart.title:
        figure.suptitle(style.plain(chart.title))
    return figure
