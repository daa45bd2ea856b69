"""Draws a chart of any table: selects its rows, splits them into panels, and draws each as lines or a map."""

import math

from matplotlib.figure import Figure

from fasticl.errors import SettingsError
from fasticl.figures import layout, style
from fasticl.figures.chart import Chart
from fasticl.figures.heat_map import draw_boundaries, draw_heat_map
from fasticl.figures.lines import draw_lines, has_ordered_lines
from fasticl.figures.name_map import draw_name_map, shows_names
from fasticl.figures.values import is_critical
from fasticl.results.results import Results
from fasticl.results.table import Table
from fasticl.settings.setting import format_settings


def _rows(results: Results, chart: Chart) -> Table:
    """Returns the chart's rows, leaving out boundaries along its own x or y, which have no position on it."""
    table = results.select(chart.table, chart.where).having(chart.columns)
    if "along" in table.keys:
        table = table.rows(~table.frame["along"].isin([chart.x, chart.y[0]]))
    if table.frame[chart.x].isna().all():
        wanted = " and ".join(filter(None, [format_settings(chart.where), f"a value of {chart.x}"]))
        raise SettingsError(f"No row of {chart.table} has {wanted}. Check its 'where'.")
    if shows_names(table, chart):
        return table
    table.require_numeric(chart.measured)
    return table.changed(table.frame[list(dict.fromkeys(chart.measured))].astype(float))


def _panel_keys(table: Table, chart: Chart) -> list[str]:
    """Returns the keys to split into panels: every key that varies and that the chart does not otherwise show.

    A dependent column, such as `heads` or `parameters`, takes the place of the keys that determine it.
    """
    has_proxy = any(column not in table.keys and table.frame[column].nunique() > 1 for column in chart.placed)
    free = table.open_keys(chart.placed) if has_proxy else table.open_keys()
    if "model" in table.open_keys() and not any(column in chart.placed for column in ("model", "variant")):
        free = ["model", *free]
    free += [key for key in table.open_keys() if key in ("along", "criterion")]  # their values mean different things
    averaged = [] if chart.colour and chart.each_seed else ["seed"]
    return list(dict.fromkeys([*chart.panels, *(key for key in free if key not in (*chart.placed, *averaged))]))


def _panel_columns(table: Table, chart: Chart, count: int) -> int:
    """Returns how many panels make a row if the chart names two columns whose values fill a grid, and otherwise 0."""
    shape = [table.frame[column].nunique(dropna=False) for column in chart.panels]
    return shape[1] if len(shape) == 2 and min(shape) > 1 and math.prod(shape) == count else 0


def _criterion(results: Results, table: Table, chart: Chart, names: style.ColumnNames) -> str:
    """Returns the criterion or threshold of the whole chart, or "". It titles the legend, to outlast --no-caption."""
    if "criterion" in table.keys and table.frame["criterion"].nunique() == 1:
        return f"criterion: {names.criterion(table.frame['criterion'].iloc[0])}"
    return f"threshold {results.threshold:g}" if (chart.table, chart.colour) == ("phases", "phase") else ""


def _seeds_note(table: Table, chart: Chart) -> str:
    """Returns the caption's note on how the seeds are shown, or "" if none is needed."""
    if "seed" in chart.placed or "seed" not in table.open_keys():
        return ""
    if chart.each_seed:
        return f"a {'panel' if chart.colour else 'line'} for each seed"
    median = ["median seed"] if is_critical(table, chart.measured[0]) else []
    return ", ".join(median if chart.colour else [*median, "band: lowest to highest seed"])


def draw_chart(results: Results, chart: Chart) -> Figure:
    """Draws all the chart's rows, or raises an error that says how to select fewer."""
    table = _rows(results, chart)
    names = style.ColumnNames(results, table)
    keys, has_colour_bar = _panel_keys(table, chart), bool(chart.colour) or has_ordered_lines(table, chart)
    layout.refuse_too_many(table, chart, keys, math.inf if has_colour_bar else style.MAX_COLOURS)
    panel_values, parts = zip(*table.groups(keys))
    default_size = (3.4, 2.8) if chart.colour or len(parts) <= 4 else (2.2, 1.6)
    panel = layout.with_room_for_names(default_size, table.frame[chart.x].unique(), table.frame[chart.y[0]].unique())
    columns = _panel_columns(table, chart, len(parts))
    figure, axes = layout.panel_grid(len(parts), panel, chart.size, shared=not chart.colour, columns=columns)
    panels = dict(zip(axes, parts))
    if shows_names(table, chart):
        handles = draw_name_map(panels, results, table, chart)
    elif chart.colour:
        handles = draw_heat_map(figure, panels, chart, names) + draw_boundaries(panels, results, chart)
    else:
        handles = draw_lines(figure, panels, table, chart, names)
    x_label, y_label = chart.x_label or names.title(chart.x), chart.y_label or names.title(chart.y[0])
    for ax, values in zip(axes, panel_values):
        layout.label_panel(ax, names.label(values), x_label, y_label)
    layout.legend(figure, handles, _criterion(results, table, chart, names))
    if chart.caption:
        fixed = {name: table.frame[name].iloc[0] for name in chart.where if table.frame[name].nunique() == 1}
        colour = f"colour: {chart.colour}" if shows_names(table, chart) else ""
        # A row of the boundary table spans several cells, so the caption then describes all of them.
        drawn = None if "along" in table.keys else table.row_cell_indices.unique()
        style.caption(figure, results, chart.title, names.label(fixed), colour, _seeds_note(table, chart), cells=drawn)
    elif title := " · ".join(filter(None, [chart.title, style.unfinished_note(results)])):
        points = style.font_size(figure) + 2
        figure.suptitle(style.wrapped(title, figure.get_figwidth(), points), fontsize=points)
    if not chart.size:
        layout.make_room_for_text(figure)
    elif not layout.is_legible(figure, axes):
        raise layout.illegible(table, chart, keys)
    return figure
