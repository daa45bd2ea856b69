"""Reads --along, --criterion and --best-of."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from fasticl.errors import SettingsError
from fasticl.grid.axes import find_columns
from fasticl.grid.grid import Grid
from fasticl.runs.options import TrainOptions
from fasticl.settings import catalog
from fasticl.settings.schema import Schema
from fasticl.settings.setting import Setting, as_list, normalise_name, option_name, suggest
from fasticl.store.folder import Folder
from fasticl.store.view import View


def _axis(option: str, given: Any, axes: list[str]) -> str:
    (name,) = catalog.canonical({str(given).strip(): None}, axes)
    if name not in axes:
        hint = suggest(name, axes) if axes else "Sweep it first."
        raise SettingsError(f"{option_name(option)} {given}: the cells do not vary in that on its own. {hint}")
    return name


def _criterion(given: Any) -> tuple[str, float]:
    score, _, level = str(given).rpartition("=")
    if not score.strip():
        raise SettingsError(f"--criterion {level}: write a score and its level, like train_error=0.1.")
    return score.strip(), Setting("criterion", "real", 0).one(level)


def _criteria(stored: list[tuple[str, float]], given: Any) -> list[tuple[str, float]]:
    """The new ones come first. One that is stored stays, unless its score is given a new level."""
    if given is None or normalise_name(str(given)) == "none":
        return stored if given is None else []
    new = list(dict.fromkeys(map(_criterion, as_list(given))))
    return new + [old for old in stored if old[0] not in dict(new)]


def changed_view(view: View, values: Mapping[str, Any], has_criteria: bool, **options: Any) -> View:
    """`values` has those that each axis takes. An option that is None stays as it was, and 'none' is taken away."""
    axes = [axis for axis in values if axis != "seed"]
    readers = {
        "best_of": lambda given: _axis("best_of", given, axes),
        "along": lambda given: [_axis("along", one, [*axes, "step"]) for one in as_list(given)],
    }
    view = view.with_criteria(_criteria(view.criteria, options.pop("criterion")))
    changes = {
        name: getattr(View(), name) if normalise_name(str(given)) == "none" else readers[name](given)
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


def view_for(folder: Folder, grids: Sequence[Grid], options: TrainOptions) -> tuple[View, list[str]]:
    """The folder's view and its axes, once these grids have been trained there with these options."""
    schema, rows = Schema.of(grids[0].task.cls), [cell.effective for grid in grids for cell in grid.cells]
    rules = {name: rule for grid in grids for name, rule in grid.follows.items()}
    if folder.is_run():
        manifest = folder.manifest()
        rows += map(manifest.effective, manifest.cell_ids)
    axes = find_columns(rows, schema.axes, rules).axes
    values = {axis: {row[axis] for row in rows if axis in row} for axis in axes}
    has_criteria = bool(schema.phases or schema.form.criteria)
    view = changed_view(folder.view() if folder.is_run() else View(), values, has_criteria, **options.view)
    if options.refine and not (has_criteria or view.criterion):
        raise SettingsError(
            f"Task {grids[0].task.name} has no rule for a boundary. Give --refine one with --criterion."
        )
    return msgspec.structs.replace(view, threshold=None), axes
