"""Sets a run's result beside a published claim, and says whether it holds."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fasticl.analysis.crossing import Interval, mean_interval
from fasticl.analysis.phases import critical_along
from fasticl.analysis.run_data import RunData
from fasticl.analysis.select import select
from fasticl.errors import SettingsError

RELATIONS = ("below", "above", "near")


@dataclass
class Measure:
    """One number from a table: the mean over seeds, or the median, or where the column falls through `level`."""

    column: str
    table: str = "results"
    where: dict[str, Any] = field(default_factory=dict)
    over: str = ""  # divide by this column
    median: bool = False
    along: str = ""
    level: float = 0.0
    rising: bool = False  # where it rises through the level, instead

    def of(self, run: RunData) -> Interval:
        frame = select(run.table(self.table), self.where, filter(None, [self.column, self.over, self.along, "seed"]))
        columns = [self.column, *filter(None, [self.over])]
        means = frame.groupby(["seed", *filter(None, [self.along])])[columns].mean()
        values = (means[self.column] / (means[self.over] if self.over else 1)).dropna()
        nothing = Interval(math.nan, math.nan, math.nan)
        if values.empty:
            return nothing
        if self.along:
            sign = -1 if self.rising else 1
            return (
                critical_along((sign * values).rename("score").reset_index(), self.along, "score", sign * self.level)
                or nothing
            )
        if self.median:
            return Interval(
                float(values.median()), *([values.min(), values.max()] if len(values) > 1 else [math.nan] * 2)
            )
        return mean_interval(values.to_numpy(float))


class Verdict(NamedTuple):
    claim: str
    ours: str
    holds: bool


@dataclass
class Claim:
    """Holds when `measure` is below, above or near `against`, by more than `margin` or, for near, within it."""

    says: str
    measure: Measure
    relation: str
    against: Measure | float
    margin: float = 0.0
    shows: str = ""  # what the numbers are

    def __post_init__(self) -> None:
        if self.relation not in RELATIONS:
            raise SettingsError(f"A claim's relation is one of {', '.join(RELATIONS)}, not '{self.relation}'.")

    def judge(self, run: RunData) -> Verdict:
        ours = self.measure.of(run)
        theirs = self.against.of(run) if isinstance(self.against, Measure) else None
        gap = ours.value - (theirs.value if theirs else self.against)  # type: ignore[operator]
        holds = {"below": gap < -self.margin, "above": gap > self.margin, "near": abs(gap) <= self.margin}[
            self.relation
        ]
        numbers = _text(ours) + (f" against {_text(theirs)}" if theirs else "")
        return Verdict(self.says, f"{self.shows}: {numbers}" if self.shows else numbers, bool(holds))


def _text(interval: Interval) -> str:
    def number(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

    if not np.isfinite(interval.value):
        return "no data" if np.isnan(interval.value) else "never" if interval.value > 0 else "from the start"
    ends = "" if np.isnan(interval.low) else f" [{number(interval.low)}, {number(interval.high)}]"
    return number(interval.value) + ends
