"""Where a score falls through a level along one axis, with a bootstrap interval over seeds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
CONFIDENCE = 0.95
_RESAMPLES = 1000


class Interval(NamedTuple):
    """`low` and `high` are NaN with too few seeds."""

    value: float
    low: float
    high: float


def _height(scores: Floats, level: float) -> Floats:
    """Above the level or below it: in logs, since losses span decades, unless some are not positive."""
    return np.log(scores / level) if level > 0 and (scores > 0).all() else scores - level


def _gains(scores: Floats, weights: Floats, level: float) -> Floats:
    """How well a fall after none, one, ... or all of the points [..., points] would fit them."""
    gain = np.cumsum(_height(scores, level) * weights, axis=-1)
    return np.concatenate([np.zeros_like(gain[..., :1]), gain], axis=-1)


def fit(scores: Floats, weights: Floats, level: float) -> float:
    """How well the best fall fits one line of points."""
    return float(_gains(scores, weights, level).max())


def split(scores: Floats, weights: Floats, level: float) -> NDArray[np.intp]:
    """How many of the points [..., points] lie before the fall.

    It is where the best non-increasing fit passes the level, so one stray point does not move it far.
    """
    return _gains(scores, weights, level).argmax(axis=-1)


def crossing(places: Floats, scores: Floats, weights: Floats, level: float) -> Floats:
    """Interpolated between the points either side of the fall; -inf if it lies before them all, inf if after."""
    cut, height = split(scores, weights, level), _height(scores, level)
    before, after = np.maximum(cut - 1, 0), np.minimum(cut, len(places) - 1)
    above, below = (np.take_along_axis(height, index[..., None], -1)[..., 0] for index in (before, after))
    share = above / np.where(above > below, above - below, 1)
    inside = places[before] + share * (places[after] - places[before])
    return np.where(cut == 0, -np.inf, np.where(cut == len(places), np.inf, inside))


def resampled_means(values: Floats) -> Floats:
    """[resamples, points] from [seeds, points] with NaN for gaps. Whole seeds are drawn: their cells share a pool."""
    counts = np.random.default_rng(0).multinomial(len(values), np.full(len(values), 1 / len(values)), _RESAMPLES)
    totals, present = counts @ np.nan_to_num(values), counts @ np.isfinite(values)
    return np.where(present > 0, totals / np.maximum(present, 1), np.nanmean(values, axis=0))


def half_width(resampled: Floats, seeds: int) -> float:
    """Student's t times the bootstrap's standard error. Plain percentiles are far too narrow with a few seeds."""
    from scipy.special import stdtrit

    return float(stdtrit(seeds - 1, (1 + CONFIDENCE) / 2) * np.sqrt(seeds / (seeds - 1)) * resampled.std())


def critical_point(places: Floats, scores: Floats, level: float) -> Interval:
    """Of the seeds' mean, from scores [seeds, points] at rising `places`. An end past the places is infinite."""
    weights = np.isfinite(scores).sum(axis=0).astype(float)
    value = float(crossing(places, np.nanmean(scores, axis=0), weights, level))
    if len(scores) < 2:
        return Interval(value, np.nan, np.nan)
    resampled = crossing(places, resampled_means(scores), weights, level)
    if np.isfinite(value):
        half = half_width(resampled.clip(places[0], places[-1]), len(scores))
        low, high = value - half, value + half
    else:  # all that is known is how far in the resamples come
        low, high = min(resampled.min(), places[-1]), max(resampled.max(), places[0])
        low, high = (low, np.inf) if value > 0 else (-np.inf, high)
    return Interval(value, float(low) if low >= places[0] else -np.inf, float(high) if high <= places[-1] else np.inf)
