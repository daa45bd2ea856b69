"""Reads --along, --criterion and --best-of."""

from dataclasses import replace
from typing import Any

from fasticl.errors import SettingsError
from fasticl.grid.grid import canonical, listed
from fasticl.settings.setting import Setting, flag, keyword, suggest
from fasticl.store.view import View


def _axis(option: str, given: Any, values: dict[str, set[Any]]) -> str:
    (name,) = canonical({str(given).strip(): None})
    if name not in values or name == "seed":
        known = [axis for axis in values if axis != "seed"]
        hint = suggest(name, known) if known else "Sweep it first."
        raise SettingsError(f"{flag(option)} {given}: the cells do not vary in that. {hint}")
    return name


def changed_view(view: View, values: dict[str, set[Any]], has_criteria: bool, **options: Any) -> View:
    """`values` has those that each axis takes. An option that is None stays as it was, and 'none' is taken away."""
    given = {name: value for name, value in options.items() if value is not None}
    view = replace(
        view, **{name: getattr(View(), name) for name, value in given.items() if keyword(str(value)) == "none"}
    )
    given = {name: value for name, value in given.items() if keyword(str(value)) != "none"}
    if "best_of" in given:
        view.best_of = _axis("best_of", given["best_of"], values)
    if "along" in given:
        view.along = [_axis("along", one, values | {"step": {0}}) for one in listed(given["along"])]
    for axis in view.along:
        if axis == view.best_of or any(isinstance(value, str | bool) for value in values.get(axis, ())):
            raise SettingsError(f"--along {axis}: a boundary needs an axis of numbers, and not that of --best-of.")
    if "criterion" in given:
        score, _, level = str(given["criterion"]).rpartition("=")
        if not score.strip():
            raise SettingsError(f"--criterion {level}: write a score and its level, like train_error=0.1.")
        view.criterion = score.strip(), Setting("criterion", "real", 0).one(level)
    if view.along and not (has_criteria or view.criterion):
        raise SettingsError("This task has no rule for a boundary. Give one, like --criterion train_loss=0.1.")
    return view
