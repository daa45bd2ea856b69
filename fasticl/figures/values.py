"""How charts sum up the seeds, and what they call an infinite value."""

import math
from collections.abc import Sequence

import pandas as pd

from fasticl.results.table import Table

CRITICAL_ENDS = {-math.inf: "already met", math.inf: "never met"}  # of a criterion, along a whole axis


def is_critical(table: Table, column: str) -> bool:
    """Whether the column says where a criterion is first met, as in `boundary` and `onsets`."""
    return column == table.own_names.get("critical")


def infinity(table: Table, column: str, end: float) -> str:
    """What inf or -inf means in a column."""
    return CRITICAL_ENDS[end] if is_critical(table, column) else "∞" if end > 0 else "−∞"


def over_seeds(table: Table, by: Sequence[str], columns: Sequence[str]) -> list[pd.DataFrame]:
    """The seeds' middle, lowest and highest values. The middle is their mean, but the median of critical values."""
    middle = "median" if is_critical(table, columns[0]) else "mean"
    reduced = table.reduce(by, columns, [middle, "min", "max"])
    typical, low, high = (reduced.xs(how, axis=1, level=1) for how in (middle, "min", "max"))
    return [typical.fillna(high), low, high]  # halfway from -inf to inf is no gap in the data
