"""Minimises quadratics over the unit sphere, as in the subproblem of a trust-region method.

In the eigenvectors' coordinates, a stationary point is linear / (gaps + t), for a Lagrange multiplier t that gives it
length 1. The global minimum has t >= 0. At most one other point is a local minimum, and its t is between -gaps[1]
and 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_ROUNDING = 1e-13  # a coefficient that is this small, relative to the largest, is zero but for rounding
_MAX_ITERATIONS = 100


class Minima(NamedTuple):
    """The global minima of each quadratic. They form a sphere, which is a single point if its radius is 0."""

    centre: Tensor  # [count, dim]
    radius: Tensor  # [count]
    free: Tensor  # [count, dim]: whether that sphere extends along each axis


class Quadratic(NamedTuple):
    """A batch of functions sum(gaps v^2 - 2 linear v) of a unit vector v. Each row of `gaps` ascends from 0."""

    gaps: Tensor  # [count, dim]
    linear: Tensor  # [count, dim]

    def at(self, v: Tensor) -> Tensor:
        return ((self.gaps * v - 2 * self.linear) * v).sum(1)

    def scaled(self, factor: float) -> "Quadratic":
        return Quadratic(self.gaps * factor, self.linear * factor)

    def without_rounding(self, scale: Tensor) -> "Quadratic":
        """Sets to zero the coefficients that rounding left over from numbers of size `scale`, so that minima tie."""
        tolerance = _ROUNDING * scale[:, None]
        is_flat = self.gaps <= tolerance
        return Quadratic(self.gaps * ~is_flat, self.linear * ~(is_flat & (self.linear.abs() <= tolerance)))

    def minima(self) -> Minima:
        least = (self.linear.abs() - self.gaps).amax(1)  # with any smaller multiplier, one coordinate exceeds 1
        multiplier, centre = self._solve(least, 1)
        radius = (1 - centre.square().sum(1)).clamp(min=0).sqrt() * (multiplier == 0)
        return Minima(centre, radius, self.gaps == 0)

    def other_local_minimum(self) -> Tensor:
        """Returns the local minimum that is not global. Where there is none, it returns some unit vector, or NaN."""
        _, point = self._solve(-self.linear[:, 0].abs(), -1)
        return point / point.norm(dim=1, keepdim=True)

    def _solve(self, multiplier: Tensor, direction: int) -> tuple[Tensor, Tensor]:
        """Moves the multiplier in one direction until the point's length falls to 1, and returns both.

        It applies Newton's method to 1 / length. That is concave between its zeros, so no step passes the solution.
        """
        is_moving = torch.ones_like(multiplier, dtype=torch.bool)
        for _ in range(_MAX_ITERATIONS):
            shifted = self.gaps + multiplier[:, None]
            shifted = shifted.where(shifted != 0, 1.0)  # `linear` is zero there
            point = self.linear / shifted
            squares = point.square()
            length = squares.sum(1).sqrt()
            step = (length - 1) * length.square() / (squares / shifted).sum(1)
            is_moving &= (length > 1 + 1e-14) & (direction * step > 0)
            if direction < 0:
                is_moving &= multiplier + step > -self.gaps[:, 1]
            if not is_moving.any():
                break
            multiplier = torch.where(is_moving, multiplier + step, multiplier)
        return multiplier, point


def diagonalise(gram: Tensor, moment: Tensor) -> tuple[Quadratic, Tensor]:
    """Returns w'Gw - 2b'w on the unit sphere, less a constant, in the coordinates of G's eigenvectors, and those."""
    values, axes = torch.linalg.eigh(gram)
    quadratic = Quadratic(values - values[:, :1], (moment[:, None] @ axes)[:, 0])
    return quadratic.without_rounding(values[:, -1] + moment.norm(dim=1)), axes
