"""Reads --along, --criterion and --best-of."""

from collections.abc import Mapping
from typing import Any

import msgspec

from fasticl.errors import SettingsError
from fasticl.settings import catalog
from fasticl.settings.setting import Setting, flag, keyword, listed, suggest
from fasticl.store.view import View


def _axis(option: str, given: Any, axes: list[str]) -> str:
    (name,) = catalog.canonical({str(given).strip(): None}, axes)
    if name not in axes:
        hint = suggest(name, axes) if axes else "Sweep it first."
        raise SettingsError(f"{flag(option)} {given}: the cells do not vary in that on its own. {hint}")
    return name


def _criterion(given: Any) -> tuple[str, float]:
    score, _, level = str(given).rpartition("=")
    if not score.strip():
        raise SettingsError(f"--criterion {level}: write a score and its level, like train_error=0.1.")
    return score.strip(), Setting("criterion", "real", 0).one(level)


def changed_view(view: View, values: Mapping[str, Any], has_criteria: bool, **options: Any) -> View:
    """`values` has those that each axis takes. An option that is None stays as it was, and 'none' is taken away."""
    axes = [axis for axis in values if axis != "seed"]
    readers = {
        "best_of": lambda given: _axis("best_of", given, axes),
        "along": lambda given: [_axis("along", one, [*axes, "step"]) for one in listed(given)],
        "criterion": _criterion,
    }
    changes = {
        name: getattr(View(), name) if keyword(str(given)) == "none" else readers[name](given)
        for name, given in options.items()
        if given is not None
    }
    view = msgspec.structs.replace(view, **changes)
    for axis in view.along:
        if axis == view.best_of or any(isinstance(value, str | bool) for value in values.get(axis, ())):
            raise SettingsError(f"--along {axis}: a boundary needs an axis of numbers, and not that of --best-of.")
    if view.along and not (has_criteria or view.criterion):
        raise SettingsError("This task has no rule for a boundary. Give one, like --criterion train_loss=0.1.")
    return view
