"""The records with which a built-in task declares how its columns are shown and searched.

The `*_columns` modules import no torch, because tables and figures must work without it. The rest of the package reads
them through `fasticl.results.columns`.
"""

from typing import Literal, NamedTuple


class Column(NamedTuple):
    """How a setting or a result is shown and searched. The defaults describe a column that nothing declares."""

    title: str = ""  # for an axis; by default the column's name
    symbol: str = ""  # for a legend or a panel's title; by default the column's name
    unit: str = ""  # follows a value, as in "φ = 90°"
    scale: Literal["auto", "linear", "log"] = "auto"  # with "auto", interpolation follows the spacing of the values
    tick_step: float = 0  # the distance between the ticks of a line chart; with 0, matplotlib chooses
    diagram_axis: Literal["", "x", "y"] = ""  # where the phase diagram prefers to put the setting
    resolution: float | None = None  # the default of --resolution when --refine searches along the setting
    coarse_sweep: str = ""  # what --refine asks for when the setting has only one value
    summary_values: tuple[float, ...] = ()  # the only values that the terminal's summary shows; by default all


class TaskChart(NamedTuple):
    """A chart of a task's main result, which replaces the default chart of each metric."""

    name: str
    x: str
    table: str = "results"
    lines: tuple[str, ...] | None = None  # with None, there is a line for each combination of the swept settings
    dashed: tuple[str, ...] = ()  # baselines to draw beside each line
    panels: tuple[str, ...] = ()
    last_step_only: bool = False
    log_y: bool = True
