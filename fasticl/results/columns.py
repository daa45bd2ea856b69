"""Looks up what the built-in tasks declare about their columns and charts."""

from collections.abc import Mapping

from fasticl.settings.schema import TableForm
from fasticl.tasks import cap_columns, hcg_columns
from fasticl.tasks.base_columns import Column, TaskChart

_SHARED = {
    "n": Column("training tasks N", symbol="N", scale="log", diagram_axis="x"),
    "dim": Column(symbol="d"),
    "noise_var": Column(symbol="σ²"),
    "context": Column("examples seen"),
    "mse": Column("test loss (MSE)"),
    "dmmse": Column("dMMSE"),
    "mse_dmmse": Column("dMMSE's"),
    "bayes": Column("Bayes-optimal"),
}
COLUMNS = _SHARED | cap_columns.COLUMNS | hcg_columns.COLUMNS


def declared(name: str) -> Column:
    """Returns the declaration of a column, or the defaults if it has none.

    Columns are looked up by name alone, so a user-defined task's `phi` is searched and laid out as the cap's is.
    """
    return COLUMNS.get(name, Column())


def declared_charts(form: TableForm) -> tuple[TaskChart, ...]:
    """Returns the charts of the task whose results have this form. Most tasks declare none."""
    if form.by_step:
        return hcg_columns.CHARTS
    return cap_columns.CHARTS if form.key == cap_columns.KEY else ()


def departures(task: str) -> Mapping[str, tuple[str, str]]:
    """Returns the settings in which a task may depart from its paper, each with the paper's value and a template."""
    return hcg_columns.DEPARTURES if task == hcg_columns.TASK else {}
