"""Where one seed's score crosses a level along an axis, and the place to train next in order to find out.

`boundary.csv`, `--refine` and the claims of a recipe all use this.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fasticl.results.columns import declared
from fasticl.results.median import DIVERGED, REVERSED, SeedValue

Floats = NDArray[np.float64]


def in_logs(axis: str, places: Any) -> bool:
    """Whether an axis is interpolated in log space: if it declares so, or else if its values look geometric."""
    if (scale := declared(axis).scale) != "auto":
        return scale == "log"
    low, middle, high = np.quantile(places, [0, 0.5, 1])
    return bool(low > 0 and middle < (np.sqrt(low * high) + (low + high) / 2) / 2)


def heights(scores: Floats, level: float) -> Floats:
    """How far each is above the level: in logs, since losses span decades, unless some are not positive."""
    return np.log(scores / level) if level > 0 and (scores > 0).all() else scores - level


def fits(heights: Floats) -> Floats:
    """How well a fall after none, one, ... or all of the points would fit them. One stray point changes that little."""
    return np.concatenate([[0], np.cumsum(heights)])


@dataclass(frozen=True)
class Curve:
    """A score that should fall through `level`, or rise through it, at increasing places along an axis."""

    places: Floats
    scores: Floats  # NaN where there is none
    diverged: NDArray[np.bool_]
    level: float
    rising: bool = False
    logs: bool = False  # whether a crossing is interpolated between the places' logarithms

    @cached_property
    def _heights(self) -> Floats:
        """Of the scores that are known, turned over if they should rise."""
        return heights(self.scores[np.isfinite(self.scores)], self.level) * (-1 if self.rising else 1)

    def _bracket(self) -> tuple[int, int, int]:
        """The known points either side of the crossing, and how many known points lie before it.

        -1 and the number of places stand for beyond the ends.
        """
        cut = int(fits(self._heights).argmax())
        points = [-1, *np.flatnonzero(np.isfinite(self.scores)).tolist(), len(self.places)]
        return points[cut], points[cut + 1], cut

    def _untried(self) -> list[int]:
        before, after, _ = self._bracket()
        return [point for point in range(before + 1, after) if not self.diverged[point]]

    def value(self) -> SeedValue:
        """It needs the points either side of the crossing, and no others."""
        (before, after, cut), known = self._bracket(), self._heights
        if self._untried() or not len(self.places):
            return SeedValue.missing()
        if after - before > 1:
            return SeedValue.contrary(DIVERGED)
        if before >= 0 and after < len(self.places):
            low, high = self.places[[before, after]].tolist()
            share = float(known[cut - 1] / (known[cut - 1] - known[cut]))
            return SeedValue.exactly(low * (high / low) ** share if self.logs else low + share * (high - low))
        if fits(known[::-1]).max() > fits(known).max() + 1e-9:
            return SeedValue.contrary(REVERSED)
        censored = REVERSED if known[-1] > known[0] else ""
        first, last = self.places[[0, -1]].tolist()
        return SeedValue(-math.inf, first, censored) if before < 0 else SeedValue(last, math.inf, censored)

    def next_places(self, guess: float) -> list[float]:
        """The place to train now, then a neighbour that is likely to be needed too. None once the crossing is found.

        The search starts at the guess, walks from it in growing strides, and then halves the bracket.
        """
        untried, (before, after, _), tried = self._untried(), self._bracket(), len(self._heights)
        if not untried:
            return []
        if not tried:
            place = np.median(self.places) if math.isnan(guess) else np.clip(guess, *self.places[[0, -1]])
            return sorted(self.places[untried].tolist(), key=lambda other: abs(other - place))[:2]
        if before < 0:
            point = untried[-min(tried, len(untried))]
        elif after == len(self.places):
            point = untried[min(tried, len(untried)) - 1]
        else:
            point = untried[len(untried) // 2]
        return [float(self.places[point])]


def curves_of(axis: str, points: pd.DataFrame, level: float, rising: bool) -> dict[int, Curve]:
    """By seed. `points` has a row for each `seed` and `place`, with its `score` and whether it `diverged`."""
    seeds, places, scores, diverged = (
        points[name].to_numpy(kind) for name, kind in dict(seed=int, place=float, score=float, diverged=bool).items()
    )
    scored = np.unique(places[np.isfinite(places) & np.isfinite(scores)])
    logs, curves = len(scored) > 0 and in_logs(axis, scored), {}
    for seed in np.unique(seeds).tolist():
        rows = np.flatnonzero((seeds == seed) & np.isfinite(places))  # an endless pool has no place on an axis
        rows = rows[places[rows].argsort()]
        curves[seed] = Curve(places[rows], scores[rows], diverged[rows], level, rising, logs)
    return curves
