"""Parses --along, --criterion and --best-of into a `View`, which says how a folder's results are presented."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from fasticl.results.results import Results
    from fasticl.results.table import Table


def _parse_axis(option: str, given: Any, axes: list[str]) -> str:
    """Returns the canonical name of the axis that was given to `option`, which must be one of `axes`."""
    (name,) = catalog.canonical({str(given).strip(): None}, axes)
    if name not in axes:
        hint = suggest(name, axes) if axes else "Sweep it first."
        raise SettingsError(f"{option_name(option)} {given}: that is not an axis of these cells. {hint}")
    return name


def _parse_criterion(given: Any) -> tuple[str, float]:
    """Splits `SCORE=LEVEL` into the score and the level."""
    score, _, level = str(given).rpartition("=")
    if not score.strip():
        raise SettingsError(f"--criterion {level}: write a score and its level, like train_error=0.1.")
    return score.strip(), Setting("criterion", "real", 0).one(level)


def _updated_criteria(stored: list[tuple[str, float]], given: Any) -> list[tuple[str, float]]:
    """Returns the given criteria, followed by the stored ones for other scores. 'none' clears them all."""
    if given is None or normalise_name(str(given)) == "none":
        return stored if given is None else []
    new = list(dict.fromkeys(map(_parse_criterion, as_list(given))))
    return new + [old for old in stored if old[0] not in dict(new)]


def changed_view(view: View, values: Mapping[str, Any], has_criteria: bool, **options: Any) -> View:
    """Returns the view with the options `along`, `criterion` and `best_of` validated and applied.

    An option that is None keeps its stored value, and 'none' resets it. `values` maps each axis to its values, and
    `has_criteria` says whether the task defines any criteria.
    """
    axes = [axis for axis in values if axis != "seed"]
    parsers = {
        "best_of": lambda given: _parse_axis("best_of", given, axes),
        "along": lambda given: [_parse_axis("along", one, [*axes, "step"]) for one in as_list(given)],
    }
    view = view.with_criteria(_updated_criteria(view.criteria, options.pop("criterion")))
    changes = {
        name: getattr(View(), name) if normalise_name(str(given)) == "none" else parsers[name](given)
        for name, given in options.items()
        if given is not None
    }
    view = msgspec.structs.replace(view, **changes)
    for axis in view.along:
        if axis == view.best_of or any(isinstance(value, str | bool) for value in values.get(axis, ())):
            raise SettingsError(
                f"--along {axis}: a boundary needs a numeric axis, which must not be the axis of --best-of."
            )
    if view.along and not (has_criteria or view.criterion):
        raise SettingsError("This task has no criterion for a boundary. Give one, such as --criterion train_loss=0.1.")
    return view


def view_for(folder: Folder, grids: Sequence[Grid], options: TrainOptions) -> tuple[View, list[str]]:
    """Returns the view and the axes that the folder will have once these grids are trained with these options."""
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
            f"Task {grids[0].task.name} has no criterion for a boundary, which --refine needs. "
            "Give one with --criterion."
        )
    return msgspec.structs.replace(view, threshold=None), axes


def view_for_plot(results: "Results", threshold: Any, **options: Any) -> View:
    """Returns the folder's view with the threshold and the options of a `plot` command applied."""
    cells, schema = results.all_cells, results.schema
    values = {axis: cells.frame[axis].unique().tolist() for axis in cells.axes}
    view, has_criteria = results.at_threshold(threshold).view, bool(schema.phases or schema.form.criteria)
    if options["criterion"]:  # a new criterion also replaces any stored one whose score was misspelt
        view = view.with_criteria([old for old in view.criteria if old[0] in results.scores])
    return changed_view(view, values, has_criteria, **options)


def onsets_for(results: "Results", criteria: Any) -> "Table":
    """Returns the table of onsets for exactly the given criteria, or for the folder's if they are None."""
    if criteria is not None:
        given = [f"{score}={level}" for score, level in criteria.items()] if isinstance(criteria, Mapping) else criteria
        results = results.with_view(results.view.with_criteria(_updated_criteria([], given)))
    results.require_cells()
    chosen = dict(itertools.islice(results.criteria.items(), None if criteria is None else len(results.view.criteria)))
    if not chosen:
        raise SettingsError("There is no criterion. Give a score and its level, such as 'train_loss=0.1'.")
    if results.gathered.history.empty and len(results.with_status("done")):
        raise SettingsError("An onset needs evaluations during training. Train with --evals, such as --evals log:20.")
    return results.onsets(chosen)
