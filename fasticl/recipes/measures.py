"""One number for each seed from a run's tables, and the cells that it takes."""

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

_SCOUTS = 2  # seeds that look for a crossing before the others, which then start where those found it


class Wanted(NamedTuple):
    """Cells, by their places in the table of cells."""

    now: list[int]
    later: list[int]  # likely to be wanted next


@dataclass
class Measure:
    """A column's value in each seed, or where it falls through `level` along an axis."""

    column: str
    table: str = "results"
    where: dict[str, Any] = field(default_factory=dict)
    mean_over: list[str] = field(default_factory=list)  # keys to average over, besides those that `where` names
    over: str = ""  # divide by this column
    along: str = ""
    level: float = 0.0
    rising: bool = False  # where it rises through the level, instead
    range_over: str = ""  # take the column's highest less its lowest across this one

    @property
    def columns(self) -> list[str]:
        named = [self.column, self.over, self.along, self.range_over, "seed", *self.mean_over, *self.where]
        return [name for name in named if name]

    @property
    def spanned(self) -> list[str]:
        """The keys that may vary among its rows."""
        return [name for name in ("seed", self.along, self.range_over, *self.where, *self.mean_over) if name]

    def cells(self, results: Results) -> Table:
        """Those that it reads, trained or not. So 'first' and 'last' never depend on how far a run has come."""
        settings = results.all_cells.frame
        return results.select("cells", {name: given for name, given in self.where.items() if name in settings})

    def open_axes(self, results: Results) -> list[str]:
        """The settings that vary among its cells, though it does not say what to do with them."""
        cells = self.cells(results)
        by_place = [self.along] if self.along in cells.frame else []
        return [axis for axis in cells.open_keys(by_place) if axis not in (*self.spanned, results.best_of)]

    def rows(self, results: Results, cells: pd.Index) -> Table | None:
        """Those of these cells that `where` picks. None while its table has no row of theirs."""
        if self.table not in results.makers():
            return None
        table = results.table(self.table)
        rows = table.rows(table.row_cell_indices.isin(cells))
        where = {name: given for name, given in self.where.items() if name not in results.all_cells.frame}
        return None if rows.frame.empty else rows.having(self.columns).select(where)

    def means(self, results: Results, cells: pd.Index) -> pd.Series:
        """Of these cells' rows: by seed, and by place along any axis."""
        rows = self.rows(results, cells)
        if rows is None:
            return pd.Series(dtype=float)
        if self.range_over:
            spans = rows.frame.groupby([key for key in rows.keys if key != self.range_over], dropna=False)[self.column]
            rows = rows.changed((spans.transform("max") - spans.transform("min")).to_frame())
        by, columns = ["seed", *filter(None, [self.along])], [self.column, *filter(None, [self.over])]
        means = rows.reduce(by, columns, over=self.spanned)
        return (means[self.column] / (means[self.over] if self.over else 1)).dropna()


class Reading:
    """A measure in a run, as far as that has come. A value is given only when all the cells behind it are finished."""

    def __init__(self, measure: Measure, results: Results) -> None:
        self._measure, index = measure, pd.Index(measure.cells(results).row_cell_indices)
        settings, status = results.all_cells.frame.loc[index], results.gathered.facts["status"][index]
        self._is_searched = measure.along in settings  # whether each place along the axis has cells of its own
        self.cells = pd.DataFrame(
            {
                "seed": settings["seed"],
                "place": pd.to_numeric(settings[measure.along], errors="coerce") if self._is_searched else 0.0,
                "finished": index.isin(results.finished),
                "diverged": (status == "diverged") & index.isin(results.cells.frame.index),
            }
        )
        self.cells = self.cells[np.isfinite(self.cells["place"])]
        groups = self.cells.groupby(["seed", "place"])
        is_whole = groups["finished"].transform("all") & ~groups["diverged"].transform("any")
        whole = self.cells.index[is_whole.astype(bool)]
        self._means = measure.means(results, whole) if len(whole) else pd.Series(dtype=float)
        self._by_seed = dict(list(self.cells.groupby("seed")))
        self._curves = self._find_curves() if measure.along else {}

    @property
    def seeds(self) -> list[int]:
        return [int(seed) for seed in self._by_seed]

    def _find_curves(self) -> dict[int, Curve]:
        measure, rows = self._measure, [(*key, score) for key, score in self._means.items()]
        points = pd.DataFrame(rows, columns=["seed", "place", "score"]).apply(pd.to_numeric, errors="coerce")
        if self._is_searched:
            places = self.cells.groupby(["seed", "place"], as_index=False)["diverged"].any()
            points = places.astype({"place": float}).merge(points.astype(float), how="left")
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

    def wanted(self, seeds: Sequence[int], guess: float) -> Wanted:
        """For the values of these seeds. `guess` is where a crossing may lie, or NaN."""
        waiting = [seed for seed in seeds if seed in self._by_seed and self.value(seed) == SeedValue.missing()]
        if not self._is_searched:
            return Wanted(self.cells.index[self.cells["seed"].isin(waiting)].tolist(), [])
        found = median_interval([self.value(seed) for seed in seeds]).value
        wanted = Wanted([], [])
        for rank, seed in enumerate(waiting):
            cells = self._by_seed[seed]
            for turn, place in enumerate(self._curves[seed].next_places(guess if math.isnan(found) else found)):
                is_due = not turn and (rank < _SCOUTS or len(waiting) < len(seeds))
                (wanted.now if is_due else wanted.later).extend(cells.index[cells["place"] == place])
        return wanted
