"""The table of cells: a row for each, and a column for all that is known of it. Every other table is joined to it."""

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
    frame: pd.DataFrame  # sorted by the axes. Its index is each cell's place in the list of ids
    axes: list[str]  # no two cells agree in all of them
    dependents: list[str]  # the other columns that vary
    variants: dict[str, pd.Index]  # each one's cells

    def groups(self, over: Collection[str]) -> pd.Series:
        """A number for each cell, which those share that differ only in these axes."""
        kept = [self.frame[axis] for axis in self.axes if axis not in over]
        return self.frame.groupby([pd.Series(0, self.frame.index), *kept], dropna=False, sort=False).ngroup()

    def chosen(self, keep: pd.Series, axis: str) -> "Cells":
        """Those that are left when one value of an axis is chosen at each place."""
        axes = [other for other in self.axes if other != axis]
        return replace(self, frame=self.frame[keep], axes=axes, dependents=[axis, *self.dependents])

    def _shown(self, over: Collection[str]) -> pd.DataFrame:
        """Each cell's axes and dependents, blank where they vary over these axes."""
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
        own: pd.DataFrame | None = None,
        over: Sequence[str] = (),
    ) -> Table:
        """Joins rows to their cells, which their index names. `own` has fasticl's columns of the same rows.

        With `over`, a row is about all the cells that differ from its own in those axes alone.
        """
        positions = self.frame.index.get_indexer(rows.index)
        order = np.argsort(positions, kind="stable")[(positions < 0).sum() :]
        shown = self._shown(over)
        columns = {column: shown[column].array.take(positions[order]) for column in shown}
        names: list[dict[str, str]] = []
        for part in (rows, pd.DataFrame() if own is None else own):
            names.append({})
            for column in part:
                names[-1][column] = free_name(column, columns)
                columns[names[-1][column]] = part[column].array.take(order)
        keys = [*(axis for axis in self.axes if axis in shown), *(names[0][key] for key in keys)]
        unshown = self.frame.drop(columns="seed") if over else self.frame
        return Table(name, pd.DataFrame(columns, copy=False), keys, pd.Series(rows.index[order]), unshown, *names)


def cells_of(manifest: Manifest, cell_ids: Sequence[str], facts: pd.DataFrame) -> Cells:
    """`facts` has each cell's status, parameters, back end and precision, from its file."""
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
    is_finished = frame[status].isin(FINISHED)  # so that no table depends on how far another cell has come
    dependents += [name for name in (parameters, "backend") if frame[name][is_finished].nunique() > 1]
    variants = {name: _variant_cells(manifest, cell_ids, settings) for name, settings in manifest.variants.items()}
    for name, indices in reversed(variants.items()):
        frame.loc[indices, variant] = name
    if variants and frame[variant].notna().all():  # it then stands for the settings that the variants change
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
    return [name for names in dict.fromkeys(map(tuple, rows)) for name in names]


def sort_key(value: Any) -> tuple[int, float, str]:
    """Numbers and spans by size, then other text, then blanks."""
    if isinstance(value, str):
        return (0, span_range(value)[0], value) if re.fullmatch(r"\d{1,9}(-\d{1,9})?", value) else (1, 0, value)
    return (2, 0, "") if is_blank(value) else (0, value, "")


def _ranks(column: pd.Series) -> Any:
    codes, values = pd.factorize(column, use_na_sentinel=False)
    return np.argsort(sorted(range(len(values)), key=lambda code: sort_key(values[code])))[codes]


def _variant_cells(manifest: Manifest, cell_ids: Sequence[str], wanted: Settings) -> pd.Index:
    def belongs(cell_id: str) -> bool:
        settings, idle = manifest.settings(cell_id), manifest.cells[cell_id].inactive
        return all(name in idle or settings.get(name) == value for name, value in wanted.items())

    return pd.Index([index for index, cell_id in enumerate(cell_ids) if belongs(cell_id)], dtype=int)


def _origins(manifest: Manifest, cell_ids: Sequence[str], rows: list[Settings]) -> list[str]:
    """Each earlier stage's steps, and whatever else about it no other column says."""
    histories = [origin.stages if (origin := manifest.cells[i].origin) else [] for i in cell_ids]
    pairs = [(stage, row) for history, row in zip(histories, rows) for stage in history]
    changed = {name for stage, row in pairs for name in stage if stage[name] != row.get(name, stage[name])}
    unsaid = {(name, stage[name]) for stage, row in pairs for name in stage.keys() - row.keys()}
    varying = {name for name, value in unsaid if any(name == other and value != its for other, its in unsaid)}
    names = ["steps", *sorted((changed | varying) - {"steps"})]
    return ["; ".join(format_settings(stage, names) for stage in history) or "scratch" for history in histories]
