"""Summarises values over seeds for charts, and labels infinite values."""

import math
from collections.abc import Sequence

import pandas as pd

from fasticl.results.table import Table

CRITICAL_ENDS = {-math.inf: "already met", math.inf: "never met"}  # the labels of infinite critical values


def is_critical(table: Table, column: str) -> bool:
    """Whether the column holds the value at which a criterion is first met, as in `boundary` and `onsets`."""
    return column == table.derived_names.get("critical")


def infinity(table: Table, column: str, end: float) -> str:
    """Returns the label for inf or -inf in a column."""
    return CRITICAL_ENDS[end] if is_critical(table, column) else "∞" if end > 0 else "−∞"


def over_seeds(table: Table, by: Sequence[str], columns: Sequence[str]) -> list[pd.DataFrame]:
    """Returns the typical, lowest and highest values over seeds.

    The typical value is the mean, except for critical values, where it is the median.
    """
    middle = "median" if is_critical(table, columns[0]) else "mean"
    reduced = table.reduce(by, columns, [middle, "min", "max"])
    typical, low, high = (reduced.xs(how, axis=1, level=1) for how in (middle, "min", "max"))
    return [typical.fillna(high), low, high]  # the middle of -inf and inf is NaN, but is not missing data
