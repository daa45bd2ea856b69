"""Finds where one seed's score crosses a level along an axis, and which position to train next to locate it.

`boundary.csv`, `--refine` and the claims of a recipe all use this module, so that they agree.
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


def in_logs(axis: str, positions: Any) -> bool:
    """Whether an axis is interpolated in log space: if it declares so, or else if its values look geometric."""
    if (scale := declared(axis).scale) != "auto":
        return scale == "log"
    low, middle, high = np.quantile(positions, [0, 0.5, 1])
    return bool(low > 0 and middle < (np.sqrt(low * high) + (low + high) / 2) / 2)


def heights(scores: Floats, level: float) -> Floats:
    """Returns how far each score is above the level, as a log ratio if all are positive, since losses span decades."""
    return np.log(scores / level) if level > 0 and (scores > 0).all() else scores - level


def fits(heights: Floats) -> Floats:
    """Rates each possible cut k, from 0 to len(heights), as a fall through the level after the first k points.

    The best cut has the largest sum of heights before it, so a single outlier moves it very little.
    """
    return np.concatenate([[0], np.cumsum(heights)])


@dataclass(frozen=True)
class Curve:
    """One seed's scores at increasing positions along an axis. They should fall through `level`, unless `rising`."""

    positions: Floats
    scores: Floats  # NaN where a position has no score
    diverged: NDArray[np.bool_]
    level: float
    rising: bool = False
    logs: bool = False  # whether a crossing is interpolated in log space

    @cached_property
    def _heights(self) -> Floats:
        """The heights of the known scores, negated for a rising curve so that it can be treated as falling."""
        return heights(self.scores[np.isfinite(self.scores)], self.level) * (-1 if self.rising else 1)

    def _bracket(self) -> tuple[int, int, int]:
        """Returns the indices of the scored points on either side of the crossing, and how many lie before it.

        The indices -1 and len(positions) stand for a crossing beyond either end.
        """
        cut = int(fits(self._heights).argmax())
        points = [-1, *np.flatnonzero(np.isfinite(self.scores)).tolist(), len(self.positions)]
        return points[cut], points[cut + 1], cut

    def _unscored(self) -> list[int]:
        """Returns the indices inside the bracket that have neither a score nor a diverged cell."""
        before, after, _ = self._bracket()
        return [point for point in range(before + 1, after) if not self.diverged[point]]

    def value(self) -> SeedValue:
        """Returns the crossing, or a bound on it if it lies beyond an end of the curve.

        Only the points next to the crossing need scores. The value is missing while one of those is still to be
        trained.
        """
        (before, after, cut), known = self._bracket(), self._heights
        if self._unscored() or not len(self.positions):
            return SeedValue.missing()
        if after - before > 1:
            return SeedValue.contrary(DIVERGED)
        if before >= 0 and after < len(self.positions):
            low, high = self.positions[[before, after]].tolist()
            fraction = float(known[cut - 1] / (known[cut - 1] - known[cut]))
            return SeedValue.exactly(low * (high / low) ** fraction if self.logs else low + fraction * (high - low))
        if fits(known[::-1]).max() > fits(known).max() + 1e-9:
            return SeedValue.contrary(REVERSED)
        censored = REVERSED if known[-1] > known[0] else ""
        first, last = self.positions[[0, -1]].tolist()
        return SeedValue(-math.inf, first, censored) if before < 0 else SeedValue(last, math.inf, censored)

    def next_positions(self, guess: float) -> list[float]:
        """Returns the position to train next, or an empty list once the crossing is found.

        The search starts at `guess`, moves away from it in growing strides, and then bisects the bracket. At the start,
        the list also has a neighbouring position, which is likely to be needed too.
        """
        unscored, (before, after, _), scored = self._unscored(), self._bracket(), len(self._heights)
        if not unscored:
            return []
        if not scored:
            start = np.median(self.positions) if math.isnan(guess) else np.clip(guess, *self.positions[[0, -1]])
            return sorted(self.positions[unscored].tolist(), key=lambda other: abs(other - start))[:2]
        if before < 0:
            point = unscored[-min(scored, len(unscored))]
        elif after == len(self.positions):
            point = unscored[min(scored, len(unscored)) - 1]
        else:
            point = unscored[len(unscored) // 2]
        return [float(self.positions[point])]


def curves_of(axis: str, points: pd.DataFrame, level: float, rising: bool) -> dict[int, Curve]:
    """Returns each seed's curve.

    `points` has the columns `seed`, `position` (the position along the axis), `score` and `diverged`.
    """
    seeds, positions, scores, diverged = (
        points[name].to_numpy(kind) for name, kind in dict(seed=int, position=float, score=float, diverged=bool).items()
    )
    scored = np.unique(positions[np.isfinite(positions) & np.isfinite(scores)])
    logs, curves = len(scored) > 0 and in_logs(axis, scored), {}
    for seed in np.unique(seeds).tolist():
        rows = np.flatnonzero((seeds == seed) & np.isfinite(positions))  # an infinite pool has no position on the axis
        rows = rows[positions[rows].argsort()]
        curves[seed] = Curve(positions[rows], scores[rows], diverged[rows], level, rising, logs)
    return curves
