"""A distribution-free confidence interval for the median over seeds, which stays valid as seeds are added.

Each seed falls on either side of the true median with probability 1/2, so it is rare for all but k of n seeds to fall
on one side. The interval therefore leaves out the k lowest and the k highest values. k grows so slowly with n that,
with probability 95%, the interval contains the median at every n at once. A user may thus look at the interval, add
seeds, and look again.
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
    """A median and its confidence interval. `low` and `high` are NaN if there are too few seeds."""

    value: float
    low: float
    high: float


class SeedValue(NamedTuple):
    """One seed's value, which is known to lie between `low` and `high`.

    `censored` is empty, or gives the reason why the seed cannot support any claim. If `low` is above `high`, the seed
    also counts against every claim.
    """

    low: float
    high: float
    censored: str = ""

    @classmethod
    def exactly(cls, number: float) -> "SeedValue":
        return cls(number, number)

    @classmethod
    def missing(cls) -> "SeedValue":
        """Returns a value about which nothing is known."""
        return cls(-math.inf, math.inf, MISSING)

    @classmethod
    def contrary(cls, reason: str) -> "SeedValue":
        """Returns a value that counts against every claim, such as that of a diverged seed."""
        return cls(math.inf, -math.inf, reason)

    @property
    def number(self) -> float:
        """The value as one number. It is infinite for a crossing beyond the grid, and NaN if there is none."""
        if self.low > self.high:
            return math.nan
        return self.low if self.low == self.high else self.low + self.high

    def less(self, other: "SeedValue") -> "SeedValue":
        """Returns the bounds on this value minus `other`."""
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
    """Returns, for k = 0, 1, 2 ..., the fewest seeds that allow k to be left out at each end: 6, 10, 15, 19 ...

    Each side has an error budget of 2.5%. The interval for k = 0 spends what it needs, and the later ones up to k may
    together spend 2k / (2k + 1) of the remainder.
    """
    allowed = (1 - CONFIDENCE) / 2
    probabilities = np.ones(1)  # by k: the probability of k seeds beyond the median and no earlier interval missing it
    found: list[int] = []
    spent = first = 0.0
    for seeds in range(1, _MAX_SEEDS + 1):
        probabilities, k = np.convolve(probabilities, [0.5, 0.5]), len(found)
        if spent + probabilities[k] <= (first + (allowed - first) * 2 * k / (2 * k + 1) if k else allowed):
            found.append(seeds)
            spent += probabilities[k]
            first, probabilities[k] = first or spent, 0
    return tuple(found)


def ends(values: Sequence[SeedValue]) -> tuple[float, float]:
    """Returns the lower and upper ends of the interval. Both are NaN if there are too few seeds."""
    left_out = sum(seeds <= len(values) for seeds in seeds_per_look()) - 1
    if left_out < 0:
        return math.nan, math.nan
    return sorted(value.low for value in values)[left_out], sorted(value.high for value in values)[-1 - left_out]


def censored_as_missing(values: Sequence[SeedValue]) -> list[SeedValue]:
    """Replaces each censored value by a missing one, which might lie anywhere."""
    return [SeedValue.missing() if value.censored else value for value in values]


def median_interval(values: Sequence[SeedValue]) -> Interval:
    """Returns the median of the seeds that have a number, and the interval over all the seeds."""
    numbers = sorted(value.number for value in values if not math.isnan(value.number))
    lower, upper = (numbers[(len(numbers) - 1) // 2], numbers[len(numbers) // 2]) if numbers else (math.nan, math.nan)
    middle = upper if math.isinf(upper) else (lower + upper) / 2
    return Interval(middle, *ends([value if value.low <= value.high else SeedValue.missing() for value in values]))
