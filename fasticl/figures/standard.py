"""Draws all of a folder's figures: the task's, each evaluation's, a recipe's, and the user's saved charts."""

import re
import shlex
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import msgspec
from matplotlib.figure import Figure

from fasticl.errors import FasticlError
from fasticl.figures.chart import Chart
from fasticl.figures.diagram import draw_diagram
from fasticl.figures.layout import TooLargeError
from fasticl.figures.panels import draw_chart
from fasticl.figures.style import MAX_COLOURS, where_options
from fasticl.results.columns import declared, declared_charts
from fasticl.results.results import Results
from fasticl.results.table import Table
from fasticl.settings.schema import TRAIN_SET, distance_columns
from fasticl.tasks.base_columns import TaskChart

_TAKEN_NAMES = (
    "phase-diagram",
    "loss",
    "positions",
    "loss-in-training",
    "attention",
    "chart",
    "nearest-baseline",
    "train-set",
)


def _baseline_columns(table: Table, column: str, value: str) -> list[str]:
    """Returns the columns that hold the baselines' values of `column`.

    The baselines are recognised from the columns named after the main result, such as `loss_ridge` for `value` "loss".
    """
    names = [name.removeprefix(f"{value}_") for name in table.renamed if name.startswith(f"{value}_")]
    return [table.column(f"{column}_{name}") for name in names if name != "se" and f"{column}_{name}" in table.renamed]


def _is_numeric(table: Table, column: str) -> bool:
    return table.frame[column].dtype.kind in "biuf"


def _file_name(metric: str, taken: Collection[str]) -> str:
    """Returns an unused file name for a metric's chart.

    Names are compared without case, as some file systems do. Those that start with "eval" are reserved for evaluations.
    """
    stem = re.sub(r"^(?=eval)", "metric-", re.sub(r"\W", "-", metric, flags=re.ASCII)[:90]) or "metric"
    names = [stem, *(f"{stem}-{number}" for number in range(2, len(taken) + 2))]
    return next(name for name in names if name.lower() not in map(str.lower, taken))


def _metric_charts(results: Results, table: Table, swept: list[str]) -> list[Chart]:
    """Returns a chart for the loss, the accuracy and each of the task's other metrics."""
    form = results.schema.form
    key = table.column(form.key)
    x = "n" if "n" in swept else swept[0] if swept else key
    baseline_columns = {
        baseline for column in table.renamed for baseline in _baseline_columns(table, column, form.value)
    }
    baseline_columns |= set(map(table.column, distance_columns(table.renamed).values()))
    charts: list[Chart] = []
    for metric, column in table.renamed.items():
        if (
            metric not in (form.key, f"{form.value}_se")
            and column not in baseline_columns
            and _is_numeric(table, column)
        ):
            is_loss = metric == form.value
            name = "loss" if is_loss else _file_name(metric, [*_TAKEN_NAMES, *(chart.name for chart in charts)])
            dashed = _baseline_columns(table, metric, form.value)
            charts.append(Chart(name, x, [column], dashed=dashed, lines=[] if x == key else [key], log_y=is_loss))
    return charts


def _training_charts(results: Results, swept: list[str]) -> list[Chart]:
    """Returns the charts of the evaluations that were made during training."""
    table, form = results.table("training"), results.schema.form
    key, is_logged = table.column(form.key), any(isinstance(times, str) for times in results.cells.frame["evals"])
    charts = [Chart("loss-in-training", "step", [table.column(form.value)], "training", lines=[key], log_x=is_logged)]
    if "nearest" in table.derived_names:
        y = "n" if "n" in swept else swept[0] if swept else key
        charts.append(Chart("nearest-baseline", "step", [y], "training", colour=table.derived_names["nearest"]))
    return charts


def _train_set_chart(results: Results) -> Chart:
    """Returns the chart that compares the loss on a finite training set with the held-out loss."""
    table = results.table(TRAIN_SET)
    x = "step" if table.frame["step"].nunique() > 1 else "train_prompts"
    lines = ["train_prompts"] if x == "step" and "train_prompts" in table.open_keys() else []
    return Chart(TRAIN_SET, x, ["held_out_loss"], TRAIN_SET, ["train_set_loss"], lines, log_x=x != "step")


def _declared_chart(results: Results, chart: TaskChart, swept: list[str]) -> Chart:
    """Fits a chart that the task declares to this folder's columns and swept settings."""
    table = results.table(chart.table)
    if chart.lines is not None:
        lines = list(chart.lines)
    else:
        combinations = results.table("results").frame[swept].drop_duplicates()
        lines = swept if len(combinations) <= MAX_COLOURS else swept[:1]
    return Chart(
        chart.name,
        table.column(chart.x),
        [table.column(results.schema.form.value)],
        chart.table,
        dashed=list(map(table.column, chart.dashed)),
        lines=lines,
        panels=list(map(table.column, chart.panels)),
        where={"step": "last"} if chart.last_step_only else {},
        log_y=chart.log_y,
    )


def _task_charts(results: Results) -> list[Chart]:
    """Returns the charts of the task's own evaluation."""
    form, table = results.schema.form, results.table("results")
    key, value = table.column(form.key), table.column(form.value)
    swept = [axis for axis in table.open_keys() if axis in results.cells.axes and axis != "seed"]
    charts = [_declared_chart(results, chart, swept) for chart in declared_charts(form)]
    if form.by_step:
        return charts
    charts = charts or _metric_charts(results, table, swept)
    if form.key == "test" and "positions" in results.gathered.tables:
        positions = results.table("positions")
        if positions.frame[x := positions.column("position")].nunique() > 1:
            dashed = _baseline_columns(positions, form.value, form.value)
            charts.append(Chart("positions", x, [value], "positions", dashed, swept[:1], [key], log_y=False))
    if "training" in results.gathered.tables:
        charts += _training_charts(results, swept)
    return charts


def _inspection_chart(table: Table) -> Chart:
    """Returns the chart of a probe or an ablation. Seeds are not averaged, because their heads do not correspond."""
    condition_keys = [column for column in table.renamed.values() if column in table.keys]
    parts = [table.column(name) for name in ("head", "layer", "ablate") if table.column(name) in condition_keys]
    y = next(column for column in table.renamed.values() if column not in condition_keys and _is_numeric(table, column))
    x = "step" if "step" in condition_keys and table.frame["step"].nunique() > 1 else [*parts, *table.keys][0]
    lines = [part for part in parts if part != x]
    return Chart(table.name, x, [y], table.name, lines=lines, panels=["seed"] if parts else [], log_x=True, log_y=False)


def _evaluation_chart(results: Results, table: Table) -> Chart:
    """Returns the chart of a `fasticl eval`.

    The x axis is the evaluation setting with the most values, or a swept setting if that has too few. The first
    remaining swept setting gives the lines.
    """
    frame, axes = table.frame, results.cells.axes
    if not {"ablate", "head", "layer"}.isdisjoint(table.renamed) or {"mse", "accuracy", "loss"}.isdisjoint(
        table.renamed
    ):
        return _inspection_chart(table)
    x = max((key for key in table.keys if key not in axes), key=lambda key: frame[key].nunique())
    y = next(column for column in ("mse", "accuracy", "loss") if column in table.renamed)
    swept = [
        axis
        for axis in axes
        if axis != "seed" and frame[axis].nunique() > 1 and (y != "mse" or declared(axis).diagram_axis)
    ]
    if swept and frame[x].nunique() <= (2 if y == "mse" else 1):
        x = swept.pop(0)
    dashed = _baseline_columns(table, y, "loss" if y == "accuracy" else y)
    return Chart(table.name, x, [table.column(y)], table.name, dashed, swept[:1], log_y=y != "accuracy")


def _command_for_a_part(results: Results, error: TooLargeError) -> str:
    """Returns a `fasticl plot` command that draws a small enough part of a chart."""
    chart = error.chart
    options = {"table": [chart.table], "x": [chart.x], "y": chart.y + chart.dashed, "colour": [chart.colour]}
    options |= {"lines": chart.lines, "panels": chart.panels}
    words = [word for name, given in options.items() if any(given) for word in (f"--{name}", ",".join(given))]
    command = ["fasticl", "plot", str(results.folder.path), *words, *([] if chart.log_y else ["--no-log-y"])]
    return f"{shlex.join(command)} {where_options(chart.where | error.where)}"


@contextmanager
def _warning_if_not_drawn(results: Results, name: object) -> Iterator[None]:
    """Turns the failure of one figure into a warning, so that the other figures are still drawn."""
    try:
        yield
    except TooLargeError as error:
        command = _command_for_a_part(results, error)
        warnings.warn(f"Figure '{name}' is not drawn. {error.cause}. To draw a part of it: {command}", stacklevel=4)
    except (FasticlError, msgspec.ValidationError) as error:
        warnings.warn(f"Figure '{name}' is not drawn. {error}", stacklevel=4)


def draw_all(results: Results, about: Collection[str] | None = None) -> dict[str, Figure]:
    """Returns the figures by file name. With `about`, it draws only the charts of those tables."""
    figures = {}
    if results.schema.phases and not results.convergence_flags.empty and about is None:
        results.require_scores()  # a misspelt --criterion must raise an error, not merely skip the figure
        with _warning_if_not_drawn(results, "phase-diagram"):
            figures["phase-diagram"] = draw_diagram(results)
    if results.with_status("done").empty:
        return figures
    evaluated = [
        results.table(name) for name, evaluation in results.evaluations.items() if not results.unevaluated(evaluation)
    ]
    charts = [*_task_charts(results), *(_evaluation_chart(results, table) for table in evaluated if len(table.frame))]
    charts += [_train_set_chart(results)] if TRAIN_SET in results.gathered.tables else []
    for source, stored in [*((results, msgspec.to_builtins(chart)) for chart in charts), *results.stored_charts()]:
        with _warning_if_not_drawn(results, stored.get("name")):
            chart = msgspec.convert(stored, Chart)
            if about is None or chart.table in about:
                figures[chart.name] = draw_chart(source, chart)
    return figures
