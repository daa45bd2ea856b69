"""One number from a run's tables, with its interval over seeds; and the difference of two, pair by pair."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fasticl.results.boundary import Line, in_logs
from fasticl.results.crossing import Floats, Interval, half_width, mean_interval, resampled_crossings
from fasticl.results.results import Results
from fasticl.results.table import Table

NOTHING = Interval(math.nan, math.nan, math.nan)


@dataclass
class Measure:
    """The mean of a column over seeds, or its median, or where it falls through `level` along an axis."""

    column: str
    table: str = "results"
    where: dict[str, Any] = field(default_factory=dict)
    mean_over: list[str] = field(default_factory=list)  # keys to average over, besides those that `where` names
    over: str = ""  # divide by this column
    median: bool = False
    along: str = ""
    level: float = 0.0
    rising: bool = False  # where it rises through the level, instead
    range_over: str = ""  # take the column's highest less its lowest across this one

    @property
    def columns(self) -> list[str]:
        named = [self.column, self.over, self.along, self.range_over, "seed", *self.mean_over, *self.where]
        return [name for name in named if name]

    def rows(self, results: Results) -> Table:
        return results.select(self.table, self.where).having(self.columns)

    def values(self, results: Results) -> pd.Series:
        """By seed, and by place along any axis."""
        rows = self.rows(results)
        if self.range_over:
            spans = rows.frame.groupby([key for key in rows.keys if key != self.range_over], dropna=False)[self.column]
            rows = rows.changed((spans.transform("max") - spans.transform("min")).to_frame())
        by, columns = ["seed", *filter(None, [self.along])], [self.column, *filter(None, [self.over])]
        means = rows.reduce(by, columns, over=[*self.where, *self.mean_over, self.range_over])
        return (means[self.column] / (means[self.over] if self.over else 1)).dropna()

    def _falling(self, values: pd.Series) -> tuple[Line, float]:
        sign = -1 if self.rising else 1
        seeds, places = (values.index.get_level_values(level) for level in (0, 1))
        return Line.of(self.along, seeds, pd.to_numeric(places, errors="coerce"), sign * values), sign * self.level

    def interval(self, values: pd.Series) -> Interval:
        if values.empty:
            return NOTHING
        if self.along:
            line, level = self._falling(values)
            return line.crossing(level) if len(line.places) > 1 else NOTHING
        if self.median:
            return _median_and_range(values)
        share = self.column.endswith(("accuracy", "bayes")) and not self.over and values.between(0, 1).all()
        return mean_interval(values.to_numpy(float), 0 if values.min() >= 0 else -math.inf, 1 if share else math.inf)

    def resampled(self, values: pd.Series) -> Floats:
        """The crossing in each resample of the seeds."""
        line, level = self._falling(values)
        if in_logs(self.along, line.places):
            return np.exp2(resampled_crossings(np.log2(line.places), line.scores, level))
        return resampled_crossings(line.places, line.scores, level)


def _median_and_range(values: pd.Series) -> Interval:
    return Interval(float(values.median()), *([values.min(), values.max()] if len(values) > 1 else [math.nan] * 2))


def difference(first: Measure, second: Measure, results: Results) -> Interval:
    """On the same seeds, what the two share cancels. Otherwise the interval is the widest that theirs allow."""
    ours, theirs = first.values(results), second.values(results)
    seeds, others = (set(values.index.get_level_values("seed")) for values in (ours, theirs))
    if not (first.along or second.along) and len(seeds & others) > 1:
        gaps = (ours - theirs).dropna()
        return _median_and_range(gaps) if first.median else mean_interval(gaps.to_numpy(float))
    a, b = first.interval(ours), second.interval(theirs)
    gap = a.value - b.value
    if first.along and second.along and seeds == others and len(seeds) > 1 and math.isfinite(gap):
        resampled = first.resampled(ours), second.resampled(theirs)
        if np.isfinite(resampled).all():
            half = half_width(resampled[0] - resampled[1], len(seeds))
            return Interval(gap, gap - half, gap + half)
    return Interval(gap, a.low - b.high, a.high - b.low)
