"""The typical seed: an interval for the median that assumes nothing of the seeds' distribution.

Each seed falls on either side of the median with a chance of a half. So all but k of n seeds rarely fall on one side,
and the interval leaves out the k lowest and the k highest values. k grows so slowly with n that the interval holds the
median at every n at once, 95 times in 100. One may therefore look, add seeds, and look again.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
_MAX_SEEDS = 1000  # past this many, no further values are left out
MISSING, DIVERGED, REVERSED = "missing", "diverged", "crosses the other way"


class Interval(NamedTuple):
    """`low` and `high` are NaN with too few seeds."""

    value: float
    low: float
    high: float


class SeedValue(NamedTuple):
    """What is known of one seed's number: that it lies from `low` to `high`.

    A seed that is `barred`, for that reason, never supports a claim. If its `low` is above its `high`, it also counts
    toward the failure of any.
    """

    low: float
    high: float
    censored: str = ""

    @classmethod
    def exactly(cls, number: float) -> "SeedValue":
        return cls(number, number)

    @classmethod
    def missing(cls) -> "SeedValue":
        return cls(-math.inf, math.inf, MISSING)

    @classmethod
    def contrary(cls, reason: str) -> "SeedValue":
        return cls(math.inf, -math.inf, reason)

    @property
    def number(self) -> float:
        """Infinite for a crossing beyond the grid, and NaN if nothing is known."""
        if self.low > self.high:
            return math.nan
        return self.low if self.low == self.high else self.low + self.high

    def less(self, other: "SeedValue") -> "SeedValue":
        for value in (self, other):
            if value.low > value.high:
                return value
        if MISSING in (self.censored, other.censored):
            return SeedValue.missing()
        low, high = self.low - other.high, self.high - other.low
        if math.isnan(low) or math.isnan(high):  # both are infinite
            low, high = -math.inf, math.inf
        return SeedValue(low, high, self.censored or other.censored)


@cache
def seeds_per_look() -> tuple[int, ...]:
    """For k = 0, 1, 2 and so on, the fewest seeds of which k may be left out at each end: 6, 10, 15, 19, ...

    Those for k = 0 take what they need of one side's 2.5%, and those up to k may take 2k / (2k + 1) of the rest.
    """
    allowed = (1 - CONFIDENCE) / 2
    chances = np.ones(1)  # of each count of seeds beyond the median, where no look has yet been wrong
    found: list[int] = []
    spent = first = 0.0
    for seeds in range(1, _MAX_SEEDS + 1):
        chances, k = np.convolve(chances, [0.5, 0.5]), len(found)
        if spent + chances[k] <= (first + (allowed - first) * 2 * k / (2 * k + 1) if k else allowed):
            found.append(seeds)
            spent += chances[k]
            first, chances[k] = first or spent, 0
    return tuple(found)


def ends(values: Sequence[SeedValue]) -> tuple[float, float]:
    """Of the interval. Both are NaN with too few seeds."""
    left_out = sum(seeds <= len(values) for seeds in seeds_per_look()) - 1
    if left_out < 0:
        return math.nan, math.nan
    return sorted(value.low for value in values)[left_out], sorted(value.high for value in values)[-1 - left_out]


def at_their_worst(values: Sequence[SeedValue]) -> list[SeedValue]:
    """A barred seed might be anywhere."""
    return [SeedValue.missing() if value.censored else value for value in values]


def median_interval(values: Sequence[SeedValue]) -> Interval:
    """The median of the seeds that have a number, and its interval."""
    numbers = sorted(value.number for value in values if not math.isnan(value.number))
    lower, upper = (numbers[(len(numbers) - 1) // 2], numbers[len(numbers) // 2]) if numbers else (math.nan, math.nan)
    middle = upper if math.isinf(upper) else (lower + upper) / 2
    return Interval(middle, *ends([value if value.low <= value.high else SeedValue.missing() for value in values]))
