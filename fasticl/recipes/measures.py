"""Computes a claim's measure, which is one number for each seed, and finds the cells that it still needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fasticl.results.crossing import Curve, curves_of
from fasticl.results.median import DIVERGED, SeedValue, median_interval
from fasticl.results.results import Results
from fasticl.results.table import Table

_PILOT_SEEDS = 2  # these seeds search for a crossing first, and the others start where they found it


class NeededCells(NamedTuple):
    """The cells that still have to be trained, as indices into the table of cells."""

    now: list[int]
    later: list[int]  # cells that are likely to be needed next


@dataclass
class Measure:
    """The definition of one number for each seed: a column's mean, or the point at which it crosses a level.

    The fields are the keys of a claim's `measure` in a recipe file.
    """

    column: str
    table: str = "results"
    where: dict[str, Any] = field(default_factory=dict)
    mean_over: list[str] = field(default_factory=list)  # columns to average over, besides those in `where`
    over: str = ""  # divide by this column
    along: str = ""  # measure the point on this axis at which the column falls through `level`
    level: float = 0.0
    rising: bool = False  # measure where the column rises through the level instead
    range_over: str = ""  # use the column's highest value minus its lowest across this column

    @property
    def columns(self) -> list[str]:
        """All the columns that the measure refers to."""
        named = [self.column, self.over, self.along, self.range_over, "seed", *self.mean_over, *self.where]
        return [name for name in named if name]

    @property
    def spanned(self) -> list[str]:
        """The columns that may vary among the measure's rows, because it says how to handle them."""
        return [name for name in ("seed", self.along, self.range_over, *self.where, *self.mean_over) if name]

    def cells(self, results: Results) -> Table:
        """Returns the cells that the measure reads, whether or not they are trained.

        Untrained cells are included so that 'first' and 'last' in `where` do not depend on how far training has come.
        """
        settings = results.all_cells.frame
        return results.select("cells", {name: given for name, given in self.where.items() if name in settings})

    def open_axes(self, results: Results) -> list[str]:
        """Returns the settings that vary among the measure's cells, but that it neither selects nor averages over."""
        cells = self.cells(results)
        along = [self.along] if self.along in cells.frame else []
        return [axis for axis in cells.open_keys(along) if axis not in (*self.spanned, results.best_of)]

    def rows(self, results: Results, cells: pd.Index) -> Table | None:
        """Returns the rows of these cells that `where` selects, or None if the table has no row for them yet."""
        if self.table not in results.makers():
            return None
        table = results.table(self.table)
        rows = table.rows(table.row_cell_indices.isin(cells))
        where = {name: given for name, given in self.where.items() if name not in results.all_cells.frame}
        return None if rows.frame.empty else rows.having(self.columns).select(where)

    def means(self, results: Results, cells: pd.Index) -> pd.Series:
        """Returns the column's mean over these cells' rows, indexed by seed and, for a crossing, by `along`."""
        rows = self.rows(results, cells)
        if rows is None:
            return pd.Series(dtype=float)
        if self.range_over:
            spans = rows.frame.groupby([key for key in rows.keys if key != self.range_over], dropna=False)[self.column]
            rows = rows.changed((spans.transform("max") - spans.transform("min")).to_frame())
        by, columns = ["seed", *filter(None, [self.along])], [self.column, *filter(None, [self.over])]
        means = rows.reduce(by, columns, over=self.spanned)
        return (means[self.column] / (means[self.over] if self.over else 1)).dropna()


class Measurement:
    """The values of a measure in a run that may be only partly trained.

    A seed has a value only once all the cells that the value depends on are finished.
    """

    def __init__(self, measure: Measure, results: Results) -> None:
        self._measure, index = measure, pd.Index(measure.cells(results).row_cell_indices)
        settings, status = results.all_cells.frame.loc[index], results.gathered.facts["status"][index]
        # If the axis is a setting, each point on it has its own cells, and a search decides which of them to train.
        self._is_searched = measure.along in settings
        # One row for each cell. `position` is its value on the axis of the crossing, as `curves_of` expects.
        self.cells = pd.DataFrame(
            {
                "seed": settings["seed"],
                "position": pd.to_numeric(settings[measure.along], errors="coerce") if self._is_searched else 0.0,
                "finished": index.isin(results.finished),
                "diverged": (status == "diverged") & index.isin(results.cells.frame.index),
            }
        )
        self.cells = self.cells[np.isfinite(self.cells["position"])]
        groups = self.cells.groupby(["seed", "position"])
        is_complete = groups["finished"].transform("all") & ~groups["diverged"].transform("any")
        complete = self.cells.index[is_complete.astype(bool)]
        self._means = measure.means(results, complete) if len(complete) else pd.Series(dtype=float)
        self._by_seed = dict(list(self.cells.groupby("seed")))
        self._curves = self._find_curves() if measure.along else {}

    @property
    def seeds(self) -> list[int]:
        return [int(seed) for seed in self._by_seed]

    def _find_curves(self) -> dict[int, Curve]:
        """Returns each seed's curve of the measured column along the axis."""
        measure, rows = self._measure, [(*key, score) for key, score in self._means.items()]
        points = pd.DataFrame(rows, columns=["seed", "position", "score"]).apply(pd.to_numeric, errors="coerce")
        if self._is_searched:
            places = self.cells.groupby(["seed", "position"], as_index=False)["diverged"].any()
            points = places.astype({"position": float}).merge(points.astype(float), how="left")
        else:
            points["diverged"] = False
        return curves_of(measure.along, points, measure.level, measure.rising)

    def value(self, seed: int) -> SeedValue:
        if seed not in self._by_seed:
            return SeedValue.missing()
        if not self._is_searched and self._by_seed[seed]["diverged"].any():
            return SeedValue.contrary(DIVERGED)
        if self._measure.along:
            return self._curves[seed].value() if seed in self._curves else SeedValue.missing()
        return SeedValue.exactly(float(self._means[seed])) if seed in self._means.index else SeedValue.missing()

    def wanted(self, seeds: Sequence[int], guess: float) -> NeededCells:
        """Returns the cells to train so that these seeds get values.

        `guess` is where a crossing is expected, or NaN if that is unknown.
        """
        waiting = [seed for seed in seeds if seed in self._by_seed and self.value(seed) == SeedValue.missing()]
        if not self._is_searched:
            return NeededCells(self.cells.index[self.cells["seed"].isin(waiting)].tolist(), [])
        found = median_interval([self.value(seed) for seed in seeds]).value
        wanted = NeededCells([], [])
        for rank, seed in enumerate(waiting):
            cells = self._by_seed[seed]
            for order, point in enumerate(self._curves[seed].next_positions(guess if math.isnan(found) else found)):
                is_due = not order and (rank < _PILOT_SEEDS or len(waiting) < len(seeds))
                (wanted.now if is_due else wanted.later).extend(cells.index[cells["position"] == point])
        return wanted
