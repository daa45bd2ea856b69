"""One number from a run's tables, with its interval over seeds; and the difference of two, pair by pair."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fasticl.analysis.crossing import Floats, Interval, half_width, mean_interval, resampled_crossings
from fasticl.analysis.phases import critical_along, in_logs, score_matrix
from fasticl.analysis.run_data import RunData

NOTHING = Interval(math.nan, math.nan, math.nan)


@dataclass
class Measure:
    """The mean of a column over seeds, or its median, or where it falls through `level` along an axis."""

    column: str
    table: str = "results"
    where: dict[str, Any] = field(default_factory=dict)
    over: str = ""  # divide by this column
    median: bool = False
    along: str = ""
    level: float = 0.0
    rising: bool = False  # where it rises through the level, instead
    range_over: str = ""  # take the column's highest less its lowest across this one

    def rows(self, run: RunData) -> pd.DataFrame:
        return run.rows(self.table, self.where, [self.column, self.over, self.along, self.range_over, "seed"])

    def values(self, run: RunData) -> pd.Series:
        """By seed, and by place along any axis."""
        rows, index = self.rows(run), ["seed", *filter(None, [self.along])]
        if self.range_over:
            cells = rows.groupby(run.axes, dropna=False)[self.column]
            rows = rows.assign(**{self.column: cells.transform("max") - cells.transform("min")})
        means = rows.groupby(index)[[self.column, *filter(None, [self.over])]].mean()
        return (means[self.column] / (means[self.over] if self.over else 1)).dropna().rename("score")

    def _falling(self, values: pd.Series) -> tuple[pd.DataFrame, float]:
        return ((-values).reset_index(), -self.level) if self.rising else (values.reset_index(), self.level)

    def interval(self, values: pd.Series) -> Interval:
        if values.empty:
            return NOTHING
        if self.along:
            rows, level = self._falling(values)
            return critical_along(rows, self.along, "score", level) or NOTHING
        if self.median:
            return _median_and_range(values)
        share = self.column.endswith(("accuracy", "bayes")) and not self.over and values.between(0, 1).all()
        return mean_interval(values.to_numpy(float), 0 if values.min() >= 0 else -math.inf, 1 if share else math.inf)

    def resampled(self, values: pd.Series) -> Floats:
        """The crossing in each resample of the seeds."""
        rows, level = self._falling(values)
        places, scores = score_matrix(rows, self.along, "score")
        if in_logs(self.along, places):
            return np.exp2(resampled_crossings(np.log2(places), scores, level))
        return resampled_crossings(places, scores, level)


def _median_and_range(values: pd.Series) -> Interval:
    return Interval(float(values.median()), *([values.min(), values.max()] if len(values) > 1 else [math.nan] * 2))


def difference(first: Measure, second: Measure, run: RunData) -> Interval:
    """On the same seeds, what the two share cancels. Otherwise the interval is the widest that theirs allow."""
    ours, theirs = first.values(run), second.values(run)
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
