"""Matches the values that a user gives, in a `where` or a filter of cells, to the values of a column."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

from fasticl.errors import SettingsError
from fasticl.settings import catalog
from fasticl.settings.setting import Setting, as_list, format_settings, format_value, normalise_name, reject_unknown

_NUMBERS = (Setting("", "real", 0, infinite=True), Setting("", "pool", 0))
_SWITCHES = (Setting("", "switch", False),)


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _canonical(value: Any) -> str | None:
    """Returns a value as text for comparison, or None for a blank. Numbers match if a CSV file prints them alike."""
    if is_blank(value):
        return None
    return format_value(value) if isinstance(value, str | bool) else f"{value:.10g}"


def _interpretations(name: str, given: Any, values: list[Any]) -> list[Any]:
    """Returns the values that one given item stands for.

    Text is parsed as a number only if the column holds numbers, so the label "01" never matches the label "1".
    """
    if given is None or (isinstance(given, str) and given in values):
        return [given]
    if isinstance(given, str) and ("," in given or given != given.strip()):
        return [meaning for part in given.split(",") for meaning in _interpretations(name, part.strip(), values)]
    numbers = [value for value in values if not isinstance(value, str) and not is_blank(value)]
    for setting in () if not numbers else _SWITCHES if isinstance(numbers[0], bool) else _NUMBERS:
        with suppress(SettingsError):
            return list(setting.values(given))
    choices = catalog.SETTINGS[name].choices if name in catalog.SETTINGS else ()
    return [
        normalise_name(format_value(given)) if normalise_name(format_value(given)) in choices else format_value(given)
    ]


def _wanted(values: list[Any], name: str, given: Any) -> set[str | None]:
    items = [given] if isinstance(given, str) else as_list(given)
    return {_canonical(meaning) for item in items for meaning in _interpretations(name, item, values)}


def picked(values: Iterable[Any], name: str, given: Any) -> list[Any]:
    """Returns the column's values that `given` names. It may be a value, a list, or a sweep such as "30:90:30"."""
    values = list(values)
    wanted = _wanted(values, name, given)
    return [value for value in values if _canonical(value) in wanted]


def absent_values(values: Iterable[Any], name: str, given: Any) -> list[str]:
    """Returns, as text, the given values that a column lacks."""
    values = list(values)
    return sorted(map(str, _wanted(values, name, given) - set(map(_canonical, values))))


class NoMatchError(SettingsError):
    """No cell has the requested settings."""


def matching(cells: pd.DataFrame, where: Mapping[str, Any]) -> pd.DataFrame:
    """Returns the rows of `cells` with these settings. A value may be a list, or a sweep as on the command line."""
    where = catalog.canonical(where, cells.columns)
    reject_unknown(where, list(cells.columns), "The cells have no setting")
    for name, given in where.items():
        values = cells[name].dropna().unique().tolist()
        cells = cells[cells[name].isin(picked(values, name, given))]
        if cells.empty:
            raise NoMatchError(
                f"No cell has {format_settings(where)}. "
                f"Choose {name} from: {', '.join(map(format_value, values[:30]))}."
            )
    return cells
