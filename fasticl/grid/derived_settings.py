"""Handles settings that are computed from another setting by a rule, as in `--heads width/16`."""

import re
from collections.abc import Mapping
from typing import Any

from fasticl.errors import SettingsError
from fasticl.settings.setting import Setting, format_value, option_name

DerivedSettings = dict[str, str]  # maps each derived setting to its rule, such as "heads" to "width/16"
_RULE = re.compile(r"([A-Za-z_][\w-]*)(?:([*/])(\d+(?:\.\d+)?))?")


def source_of(rule: str) -> str:
    """Returns the setting that a rule reads, such as 'width' for 'width/16'."""
    return re.split("[*/]", rule)[0]


def find_rules(given: Mapping[str, Any], known: Mapping[str, Setting]) -> DerivedSettings:
    """Finds the numeric settings that are given as another setting, alone or multiplied or divided by a constant."""
    rules = {}
    for name, value in given.items():
        is_number = name in known and known[name].kind in ("count", "pool", "span", "times", "real")
        match = _RULE.fullmatch(value.replace(" ", "")) if is_number and isinstance(value, str) else None
        if match and (source := match[1].replace("-", "_")) != name and source in known:
            if match[2] == "/" and not float(match[3]):
                raise SettingsError(f"{option_name(name)} {value}: that divides by zero.")
            rules[name] = source + (match[2] + match[3] if match[2] else "")
    return rules


def apply_rules(rules: DerivedSettings, settings: dict[str, Any], known: Mapping[str, Setting]) -> dict[str, Any]:
    """Returns a cell's settings with each derived setting computed. A rule for a setting that it lacks is skipped."""
    settings = dict(settings)
    for name, rule in rules.items():
        if name not in known or not (match := _RULE.fullmatch(rule)):
            continue
        source, sign, number = match.groups()
        if source in rules or not isinstance(settings.get(source), int | float):
            raise SettingsError(
                f"{option_name(name)} {rule}: {source} must be a number that {settings['model']} is given."
            )
        value = settings[source] / float(number) if sign == "/" else settings[source] * float(number or 1)
        try:
            settings[name] = known[name].one(float(format_value(value)))
        except SettingsError as error:
            raise SettingsError(
                f"With {option_name(source)} {format_value(settings[source])}, {rule} makes {error}"
            ) from None
    return settings
