"""One seed's crossing on a grid that is only partly trained, and the place to train next in order to find it."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fasticl.results.boundary import in_logs
from fasticl.results.crossing import Floats, crossing, fit, split
from fasticl.results.typical import DIVERGED, REVERSED, SeedValue


@dataclass(frozen=True)
class Curve:
    """A score that should fall through `level`, at rising places along an axis."""

    axis: str
    places: Floats
    scores: Floats  # NaN where there is none
    diverged: NDArray[np.bool_]
    level: float

    @property
    def _known(self) -> NDArray[np.intp]:
        return np.flatnonzero(np.isfinite(self.scores))

    def _bracket(self) -> tuple[int, int]:
        """The known points either side of the fall, where -1 and the number of places stand for beyond the ends."""
        known = self._known
        cut = int(split(self.scores[known], np.ones(len(known)), self.level)) if len(known) else 0
        points = [-1, *known.tolist(), len(self.places)]
        return points[cut], points[cut + 1]

    def _untried(self) -> list[int]:
        before, after = self._bracket()
        return [point for point in range(before + 1, after) if not self.diverged[point]]

    def value(self) -> SeedValue:
        """It needs the points either side of the fall, and no others."""
        before, after = self._bracket()
        if self._untried() or len(self.places) < 2:
            return SeedValue.missing()
        if after - before > 1:
            return SeedValue.contrary(DIVERGED)
        scores = self.scores[self._known]
        weights = np.ones(len(scores))
        if before >= 0 and after < len(self.places):
            logs = in_logs(self.axis, self.places)
            places = self.places[self._known]
            place = float(crossing(np.log2(places) if logs else places, scores, weights, self.level))
            return SeedValue.exactly(2**place if logs else place)
        if fit(scores[::-1], weights, self.level) > fit(scores, weights, self.level) + 1e-9:
            return SeedValue.contrary(REVERSED)
        barred = REVERSED if scores[-1] > scores[0] else ""
        first, last = self.places[[0, -1]].tolist()
        return SeedValue(-math.inf, first, barred) if before < 0 else SeedValue(last, math.inf, barred)

    def next_places(self, guess: float) -> list[float]:
        """The place to train now, then a neighbour that is likely to be needed too. None once the fall is found.

        The search starts at the guess, walks from it in growing strides, and then halves the bracket.
        """
        untried, (before, after), tried = self._untried(), self._bracket(), len(self._known)
        if not untried or len(self.places) < 2:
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
