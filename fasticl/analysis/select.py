"""Picks rows of a table, with errors that name the fix."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from fasticl.errors import SettingsError
from fasticl.settings.setting import show, suggest


def same(value: Any, wanted: Any) -> bool:
    """Equal as a user means it: 90 is 90.0, '90' and 'on' are 90 and True."""
    value = value.item() if hasattr(value, "item") else value
    if wanted is None:  # a setting that the row's model lacks
        return bool(pd.isna(value))
    if isinstance(value, float) and isinstance(wanted, float):  # a table's file keeps ten digits
        return math.isclose(value, wanted, rel_tol=1e-9) or (math.isnan(value) and math.isnan(wanted))
    return value == wanted or show(value) == show(wanted)


def select(frame: pd.DataFrame, where: dict[str, Any], needed: Iterable[str] = ()) -> pd.DataFrame:
    """The rows with the given values. A list means any of them; 'first' and 'last' mean the least and the greatest."""
    for column in (*where, *needed):
        if column not in frame:
            raise SettingsError(f"The table has no column '{column}'. {suggest(column, frame.columns)}")
    for column, given in where.items():
        if isinstance(given, dict):
            if given.keys() != {"from", "to"} or not all(isinstance(end, int | float) for end in given.values()):
                raise SettingsError(f"A span of {column} is written {{ from = 1, to = 9 }}, not {given}.")
            frame = frame[frame[column].between(given["from"], given["to"])]
            continue
        ends = {"first": frame[column].min, "last": frame[column].max}
        wanted = [ends[one]() if one in ends else one for one in (given if isinstance(given, list) else [given])]
        frame = frame[frame[column].isin([v for v in frame[column].unique() if any(same(v, one) for one in wanted)])]
    return frame
