"""The table of cells, which has a row for each cell with its settings and status. Every other table is joined to it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fasticl.grid.axes import find_columns
from fasticl.grid.cell import Settings
from fasticl.results.select import is_blank
from fasticl.results.table import Table
from fasticl.settings.schema import free_name
from fasticl.settings.setting import format_settings, span_range
from fasticl.store.manifest import Manifest
from fasticl.store.state import FINISHED


@dataclass(frozen=True)
class Cells:
    """The table of cells, and which of its columns vary."""

    frame: pd.DataFrame  # sorted by the axes, and indexed by the cell index: a position in the list of cell ids
    axes: list[str]  # the columns that together identify a cell
    dependents: list[str]  # the other columns that vary
    variants: dict[str, pd.Index]  # the cell indices of each variant

    def groups(self, over: Collection[str]) -> pd.Series:
        """Returns a group number for each cell. Cells share a number if they differ only in the axes `over`."""
        kept = [self.frame[axis] for axis in self.axes if axis not in over]
        return self.frame.groupby([pd.Series(0, self.frame.index), *kept], dropna=False, sort=False).ngroup()

    def chosen(self, keep: pd.Series, axis: str) -> "Cells":
        """Returns the cells that `keep` marks. They have one value of `axis` each, so it becomes a dependent column."""
        axes = [other for other in self.axes if other != axis]
        return replace(self, frame=self.frame[keep], axes=axes, dependents=[axis, *self.dependents])

    def _shown(self, over: Collection[str]) -> pd.DataFrame:
        """Returns each cell's axes and dependent columns, left blank where they vary over the axes `over`."""
        shown = self.frame[[*self.axes, *self.dependents]]
        if not over:
            return shown
        shown = shown.drop(columns="seed")
        is_constant = shown.groupby(self.groups(over)).transform("nunique") <= 1
        return shown.where(is_constant & ~shown.columns.isin(over))

    def table(
        self,
        name: str,
        rows: pd.DataFrame,
        keys: Sequence[str],
        derived: pd.DataFrame | None = None,
        over: Sequence[str] = (),
    ) -> Table:
        """Joins `rows`, which are indexed by cell index, to the settings of their cells.

        `derived` holds further columns of the same rows, which fasticl computed rather than the task. With `over`, each
        row describes all the cells that differ from its cell only in those axes.
        """
        positions = self.frame.index.get_indexer(rows.index)
        order = np.argsort(positions, kind="stable")[(positions < 0).sum() :]
        shown = self._shown(over)
        columns = {column: shown[column].array.take(positions[order]) for column in shown}
        names: list[dict[str, str]] = []
        for part in (rows, pd.DataFrame() if derived is None else derived):
            names.append({})
            for column in part:
                names[-1][column] = free_name(column, columns)
                columns[names[-1][column]] = part[column].array.take(order)
        keys = [*(axis for axis in self.axes if axis in shown), *(names[0][key] for key in keys)]
        settings = self.frame.drop(columns="seed") if over else self.frame
        return Table(name, pd.DataFrame(columns, copy=False), keys, pd.Series(rows.index[order]), settings, *names)


def cells_of(manifest: Manifest, cell_ids: Sequence[str], facts: pd.DataFrame) -> Cells:
    """Builds the table of cells. `facts` has each cell's status, parameter count, backend and precision."""
    users_names = manifest.users_names()
    origin, variant, parameters, status = (
        free_name(name, users_names) for name in ("origin", "variant", "parameters", "status")
    )
    rows = [manifest.effective(cell_id) for cell_id in cell_ids]
    origins = _origins(manifest, cell_ids, rows)
    for row, cell_id, used, label in zip(rows, cell_ids, facts["precision"], origins):
        if precision := used or manifest.cells[cell_id].precision:
            row["precision"] = precision
        row[origin] = label
    axes, dependents = find_columns(rows, manifest.schema.axes, manifest.follows)

    frame = pd.DataFrame(rows).reindex(columns=list(dict.fromkeys([*axes, *dependents, *_names(rows), "precision"])))
    frame = frame.join(facts[["backend", "parameters", "status"]].set_axis(["backend", parameters, status], axis=1))
    frame[free_name("fallback", users_names)] = facts["fallback"]
    is_finished = frame[status].isin(FINISHED)  # so that no table depends on the progress of an unfinished cell
    dependents += [name for name in (parameters, "backend") if frame[name][is_finished].nunique() > 1]
    variants = {name: _variant_cells(manifest, cell_ids, settings) for name, settings in manifest.variants.items()}
    for name, indices in reversed(variants.items()):
        frame.loc[indices, variant] = name
    if variants and frame[variant].notna().all():  # the variant replaces the axes that it determines
        values = {(name, value) for settings in manifest.variants.values() for name, value in settings.items()}
        changed = [axis for axis in axes if axis != "seed" and sum(name == axis for name, _ in values) > 1]
        changed = [axis for axis in changed if frame.groupby(variant)[axis].nunique().max() <= 1]
        dependents = [*changed, *dependents]
        axes = [*(axis for axis in axes if axis not in changed), variant]
    elif variants:
        dependents.append(variant)
    order = np.lexsort([_ranks(frame[axis]) for axis in reversed(axes)])
    return Cells(frame.iloc[order], axes, [name for name in dependents if name not in axes], variants)


def _names(rows: list[Settings]) -> list[str]:
    """Returns the setting names of all the rows in order of appearance, possibly with repeats."""
    return [name for names in dict.fromkeys(map(tuple, rows)) for name in names]


def sort_key(value: Any) -> tuple[int, float, str]:
    """Orders numbers and ranges such as "4-8" by size, then other text, and then blanks."""
    if isinstance(value, str):
        return (0, span_range(value)[0], value) if re.fullmatch(r"\d{1,9}(-\d{1,9})?", value) else (1, 0, value)
    return (2, 0, "") if is_blank(value) else (0, value, "")


def _ranks(column: pd.Series) -> Any:
    """Returns each value's rank under `sort_key`."""
    codes, values = pd.factorize(column, use_na_sentinel=False)
    return np.argsort(sorted(range(len(values)), key=lambda code: sort_key(values[code])))[codes]


def _variant_cells(manifest: Manifest, cell_ids: Sequence[str], changes: Settings) -> pd.Index:
    """Returns the indices of the cells that have a variant's settings. An inactive setting matches any value."""

    def belongs(cell_id: str) -> bool:
        settings, inactive = manifest.settings(cell_id), manifest.cells[cell_id].inactive
        return all(name in inactive or settings.get(name) == value for name, value in changes.items())

    return pd.Index([index for index, cell_id in enumerate(cell_ids) if belongs(cell_id)], dtype=int)


def _origins(manifest: Manifest, cell_ids: Sequence[str], rows: list[Settings]) -> list[str]:
    """Returns each cell's label in the `origin` column, which is "scratch" unless the cell was warm-started.

    A label gives the steps of each earlier stage, and any setting of that stage that no other column shows.
    """
    histories = [origin.stages if (origin := manifest.cells[i].origin) else [] for i in cell_ids]
    pairs = [(stage, row) for history, row in zip(histories, rows) for stage in history]
    changed = {name for stage, row in pairs for name in stage if stage[name] != row.get(name, stage[name])}
    without_column = {(name, stage[name]) for stage, row in pairs for name in stage.keys() - row.keys()}
    varying = {
        name
        for name, value in without_column
        if any(name == other and value != other_value for other, other_value in without_column)
    }
    names = ["steps", *sorted((changed | varying) - {"steps"})]
    return ["; ".join(format_settings(stage, names) for stage in history) or "scratch" for history in histories]
