"""Integrates exp(-quadratic) over the unit sphere, and finds the mean of that density, the Fisher-Bingham distribution.

With x = gaps + t, the Gaussian integral over all of space is the Laplace transform of the integrals over spheres.
Inverting it gives the integral over the unit sphere, up to a constant, as a contour integral in t of exp(f), where

    f(t) = t + sum(linear^2 / x - log(x) / 2).

The mean is the average of linear / x under that integrand. The contour crosses the real axis at the saddle point of f.
Each term of f falls along any ray from there at 90 to 135 degrees, so the contour is a hyperbola between those rays,
on which the trapezoidal rule converges quickly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fasticl.tasks.sphere_quadratic import Quadratic

_MAX_ITERATIONS = 50
_NUMBERS_AT_ONCE = 1 << 17  # so that the contour's tensors stay in the cache
_STEP, _NODES, _WIDTH, _LEAN = 0.25, 12, 1.6, 0.55  # the width is in standard deviations of the saddle


def _contour() -> tuple[Tensor, ...]:
    """Returns the real and imaginary parts of the upper half's nodes, and then of dt / i at them, as [nodes, 1]."""
    s = _STEP * (torch.arange(_NODES, dtype=torch.float32, device="cpu")[:, None] + 0.5)
    scale = _WIDTH * _STEP * (2 / torch.pi) ** 0.5  # so that the integral is 1 if f is quadratic
    return _WIDTH * _LEAN * (1 - s.cosh()), _WIDTH * s.sinh(), scale * s.cosh(), scale * _LEAN * s.sinh()


class Saddle(NamedTuple):
    """The saddle point of each of a batch of quadratics."""

    shifted: Tensor  # x at the saddle point, [count, dim]
    mode: Tensor  # linear / x there
    log_integral: Tensor  # [count]: the saddlepoint approximation, up to a constant that depends only on the dimension
    omitted: int  # the number of further dimensions, whose coefficients are all zero

    def correction_and_mean(self) -> tuple[Tensor, Tensor]:
        """Returns what must be added to `log_integral` to make it exact, and the distribution's mean [count, dim]."""
        size, contour = max(_NUMBERS_AT_ONCE // (_NODES * self.mode.shape[1]), 1), _contour()
        inverse, squares = self.shifted.T.reciprocal(), self.mode.T.square()
        deviation = _second_derivative(inverse, squares, self.omitted).rsqrt()
        slope = (1 - squares.sum(0)) * deviation
        parts = (values.float().contiguous().split(size, -1) for values in (inverse * deviation, squares * deviation))
        integrals = [self._integrate(contour, *part) for part in zip(*parts, slope.float().split(size))]
        mass, means = (torch.cat(values, -1).double() for values in zip(*integrals))
        return mass.log(), self.mode * (means / mass).T

    def _integrate(
        self, contour: tuple[Tensor, ...], inverse: Tensor, squares: Tensor, slope: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the integrals of exp(f) and of exp(f) / q, where q is x relative to its value at the saddle point.

        The batch is the last axis. With z for the offset along the contour, f rises from the saddle point by
        z (slope + sum(squares (1 - 1 / q))) - sum(log q) / 2. No large terms cancel in that form, so fp32 is enough.
        Complex numbers are written out, because PyTorch's complex logarithm is slow.
        """
        z_real, z_imag, dt_real, dt_imag = contour
        offset, q_imag = inverse[:, None] * z_real, inverse[:, None] * z_imag  # [dim, nodes, count]
        q_real = offset + 1
        excess = (offset * q_real).addcmul_(q_imag, q_imag)  # |q|^2 - Re q
        norm = excess + q_real
        log_norm, turn = norm.log(), q_imag.atan2(q_real)
        log_norm, turn = (values.sum(0).add_(values[0], alpha=self.omitted) for values in (log_norm, turn))
        weights = squares[:, None] / norm
        factor_real, factor_imag = (weights * excess).sum(0) + slope, (weights * q_imag).sum(0)
        size = (z_real * factor_real - z_imag * factor_imag - log_norm / 4).clamp_(min=-40).exp_()
        phase = z_real * factor_imag + z_imag * factor_real - turn / 2
        cos, sin = size * phase.cos(), size * phase.sin()
        real, imag = cos * dt_real - sin * dt_imag, cos * dt_imag + sin * dt_real
        return real.sum(0), (q_real * real).addcmul_(q_imag, imag).div_(norm).sum(1)


def _second_derivative(inverse: Tensor, squares: Tensor, omitted: int) -> Tensor:
    """Returns f'' from 1 / x and (linear / x)^2, which are [dim, count]."""
    return ((2 * squares + inverse / 2) * inverse).sum(0) + omitted / 2 * inverse[0].square()


def saddle(quadratic: Quadratic, omitted: int) -> Saddle:
    """Finds where f' = 0, by Newton's method on (1 - f')^(-1/2). That is concave, so no step passes the solution."""
    gaps, linear = (values.T.contiguous() for values in quadratic)
    t = ((linear.square() + 1 / 16).sqrt() + 1 / 4 - gaps).amax(0).clamp(min=(omitted + 1) / 2)
    for _ in range(_MAX_ITERATIONS):
        shifted = gaps + t
        inverse = shifted.reciprocal()
        mode = linear * inverse
        squares = mode.square()
        total = squares.add(inverse, alpha=0.5).sum(0) + omitted / 2 * inverse[0]
        second = _second_derivative(inverse, squares, omitted)
        if not ((total - 1).square() > 1e-4 * second).any():  # within a hundredth of a standard deviation
            break
        t = t + 2 * total * (total.sqrt() - 1) / second
    f = t + (linear * mode).sub_(shifted.log(), alpha=0.5).sum(0) - omitted / 2 * shifted[0].log()
    return Saddle(shifted.T, mode.T, f - second.log() / 2, omitted)
