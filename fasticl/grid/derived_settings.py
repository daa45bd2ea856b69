"""Settings that are worked out from another, as in --heads width/16."""

import re
from collections.abc import Mapping
from typing import Any

from fasticl.errors import SettingsError
from fasticl.settings.setting import Setting, format_value, option_name

DerivedSettings = dict[str, str]  # by the setting that follows
_RULE = re.compile(r"([A-Za-z_][\w-]*)(?:([*/])(\d+(?:\.\d+)?))?")


def leader_of(rule: str) -> str:
    return re.split("[*/]", rule)[0]


def find_rules(given: Mapping[str, Any], known: Mapping[str, Setting]) -> DerivedSettings:
    """The numbers that are given as another setting, alone or times or over a constant."""
    rules = {}
    for name, value in given.items():
        is_number = name in known and known[name].kind in ("count", "pool", "span", "times", "real")
        match = _RULE.fullmatch(value.replace(" ", "")) if is_number and isinstance(value, str) else None
        if match and (leader := match[1].replace("-", "_")) != name and leader in known:
            if match[2] == "/" and not float(match[3]):
                raise SettingsError(f"{option_name(name)} {value}: that divides by zero.")
            rules[name] = leader + (match[2] + match[3] if match[2] else "")
    return rules


def apply_rules(rules: DerivedSettings, settings: dict[str, Any], known: Mapping[str, Setting]) -> dict[str, Any]:
    """A cell's settings, with those of its own that follow another worked out."""
    settings = dict(settings)
    for name, rule in rules.items():
        if name not in known or not (match := _RULE.fullmatch(rule)):
            continue
        leader, sign, number = match.groups()
        if leader in rules or not isinstance(settings.get(leader), int | float):
            raise SettingsError(
                f"{option_name(name)} {rule}: {leader} must be a number that {settings['model']} is given."
            )
        value = settings[leader] / float(number) if sign == "/" else settings[leader] * float(number or 1)
        try:
            settings[name] = known[name].one(float(format_value(value)))
        except SettingsError as error:
            raise SettingsError(
                f"With {option_name(leader)} {format_value(settings[leader])}, {rule} makes {error}"
            ) from None
    return settings
