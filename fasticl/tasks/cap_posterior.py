"""The Bayes posterior mean of a task under the uniform prior on a cap, which the paper leaves as intractable.

Without label noise, the posterior is taken to be its limit as the noise vanishes. That limit is uniform on the tasks of
the cap that have the least squared error, whether or not they fit the examples exactly. With noise, the mean is an
integral over the angle from the pole, and `fisher_bingham` integrates over the tasks at each angle.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasticl.tasks import fisher_bingham
from fasticl.tasks.baselines import statistics
from fasticl.tasks.sphere_quadratic import Quadratic, diagonalise

_LEAST_NOISE = 1e-10  # a smaller variance counts as none, since rounding would spoil the log-likelihood
_NUMBERS_AT_ONCE = 1 << 20  # in the Gram matrices of the prompts that are solved together


def cap_posterior_mean(x: Tensor, y: Tensor, phi_deg: float, noise_var: float) -> Tensor:
    """Returns the posterior mean of w as [count, dim] in fp64, from x [count, k, dim] and y [count, k]."""
    size = max(_NUMBERS_AT_ONCE // (x.shape[2] * min(x.shape[2], x.shape[1] + 2)), 1)
    parts = zip(x.double().cpu().split(size), y.double().cpu().split(size))  # CUDA is slow at many small matrices
    return torch.cat([_posterior_mean(*part, math.radians(phi_deg), noise_var) for part in parts]).to(x.device)


def _posterior_mean(x: Tensor, y: Tensor, phi: float, noise_var: float) -> Tensor:
    """Solves in the span of the pole and the examples, with one more axis that stands for all other directions."""
    _, seen, dim = x.shape
    omitted, basis = max(dim - seen - 2, 0), None
    if omitted:
        basis, coordinates = torch.linalg.qr(x[..., 1:].mT)
        x = torch.cat([x[..., :1], coordinates.mT, torch.zeros_like(x[..., :1])], dim=2)
    error = _SquaredError.of(x, y, omitted)
    mean = _with_noise(error, phi, noise_var) if seen and noise_var >= _LEAST_NOISE else _without_noise(error, phi)
    return mean if basis is None else torch.cat([mean[:, :1], (basis @ mean[:, 1:-1, None])[..., 0]], dim=1)


class _SquaredError(NamedTuple):
    """Each prompt's squared error w'Gw - 2b'w, which leaves out a constant."""

    gram: Tensor  # G, [count, dim, dim]
    moment: Tensor  # b, [count, dim]
    omitted: int  # the number of further dimensions, on which the error does not depend
    values: Tensor  # the eigenvalues of G without the pole's row and column, [count, dim - 1], from the least
    axes: Tensor  # their eigenvectors, as columns
    off_pole_moment: Tensor  # b along those axes
    coupling: Tensor  # the pole's column of G along those axes

    @classmethod
    def of(cls, x: Tensor, y: Tensor, omitted: int) -> "_SquaredError":
        gram, moment = statistics(x, y)
        values, axes = torch.linalg.eigh(gram[:, 1:, 1:])
        along_axes = ((vector[:, None] @ axes)[:, 0] for vector in (moment[:, 1:], gram[:, 1:, 0]))
        return cls(gram, moment, omitted, values, axes, *along_axes)

    def at(self, w: Tensor) -> Tensor:
        return (((self.gram * w[:, None]).sum(2) - 2 * self.moment) * w).sum(1)

    def on_ring(self, rows: Tensor, angle: Tensor) -> tuple[Quadratic, Tensor]:
        """Returns the error of the tasks (cos angle, v sin angle), as a quadratic in the unit vector v and a constant.

        `rows` has the prompt of each angle, and v is in the coordinates of `axes`.
        """
        cos, sin, values = angle.cos(), angle.sin(), self.values[rows]
        gaps = (values - values[:, :1]) * sin.square()[:, None]
        linear = (self.off_pole_moment[rows] - cos[:, None] * self.coupling[rows]) * sin[:, None]
        constant = (self.gram[rows, 0, 0] * cos - 2 * self.moment[rows, 0]) * cos + values[:, 0] * sin.square()
        return Quadratic(gaps, linear), constant

    def task(self, along_pole: Tensor, off_pole: Tensor) -> Tensor:
        """Returns the vectors that have these components along the pole and along `axes`."""
        return torch.cat([along_pole[:, None], (self.axes * off_pole[:, None]).sum(2)], dim=1)


def _without_noise(error: _SquaredError, phi: float) -> Tensor:
    """Returns the mean of the tasks of the cap that have the least error.

    These are the best tasks of the whole sphere, if any of them is in the cap. If none is, the least error is either on
    the cap's rim, or at the sphere's only other local minimum.
    """
    quadratic, axes = diagonalise(error.gram, error.moment)
    best = quadratic.minima()
    centre = (axes * best.centre[:, None]).sum(2)
    towards = (axes * (axes[:, 0] * best.free)[:, None]).sum(2)  # the pole's projection on the free directions
    reach = towards.norm(dim=1).clamp(min=1e-12)
    lowest = (math.cos(phi) - centre[:, 0]) / (best.radius * reach).clamp(min=1e-300)  # the cap's edge, as a cosine
    is_in_cap, mean = (lowest <= 1) | (phi >= math.pi), centre
    if len(rows := (is_in_cap & (best.radius > 0)).nonzero()[:, 0]):
        cosine = _mean_cosine(lowest[rows], best.free[rows].sum(1) + error.omitted)
        mean[rows] += (best.radius[rows] * cosine / reach[rows])[:, None] * towards[rows]
    if is_in_cap.all():
        return mean

    ring, constant = error.on_ring(torch.arange(len(mean)), angle := torch.full_like(reach, phi))
    ring = ring.without_rounding(math.sin(phi) * _scale(error))
    best_on_rim = ring.minima().centre
    rim = error.task(angle.cos(), math.sin(phi) * best_on_rim)
    local = (axes * quadratic.other_local_minimum()[:, None]).sum(2)
    is_better = (local[:, 0] >= math.cos(phi)) & (error.at(local) < constant + ring.at(best_on_rim))
    return mean.where(is_in_cap[:, None], local.where(is_better[:, None], rim))


def _scale(error: _SquaredError) -> Tensor:
    """Returns a bound on half the error's second derivative along any great circle."""
    return 2 * torch.linalg.matrix_norm(error.gram) + error.moment.norm(dim=1)


_GAUSS_NODES, _GAUSS_WEIGHTS = map(torch.from_numpy, np.polynomial.legendre.leggauss(48))


def _mean_cosine(lowest: Tensor, dim: Tensor) -> Tensor:
    """Returns the mean cosine to the pole over the unit vectors in `dim` dimensions whose cosine is over `lowest`."""
    edge, power = lowest.clamp(-1, 1 - 1e-15).acos()[:, None], (dim[:, None] - 2).clamp(min=0).double()
    # The angle's density is sin^power. The nodes cover only the angles at which it is over e^-30 of its peak.
    first = (edge.clamp(max=math.pi / 2).sin() * (-30 / power).exp()).asin()
    angle = torch.lerp(first, edge.minimum(math.pi - first), (_GAUSS_NODES + 1) / 2)
    mean = ((power * angle.sin().log() + _GAUSS_WEIGHTS.log()).softmax(1) * angle.cos()).sum(1)
    return mean.where(dim > 1, 1.0) * (lowest > -1)  # one dimension has only two unit vectors


def _clenshaw_curtis(intervals: int) -> tuple[Tensor, Tensor]:
    """Returns the nodes and the weights of the Clenshaw-Curtis rule on [0, 1]."""
    nodes, powers = (1 - np.cos(np.linspace(0, math.pi, intervals + 1))) / 2, np.arange(intervals + 1)
    return torch.from_numpy(nodes), torch.from_numpy(np.linalg.solve(nodes ** powers[:, None], 1 / (powers + 1)))


(_NODES, _WEIGHTS), (_, _COARSE_WEIGHTS) = _clenshaw_curtis(8), _clenshaw_curtis(4)
_FIRST_WIDTH = math.pi / 4
_MAX_HALVINGS = 24
_TOLERANCE = 5e-4  # for the coarse rule's error in one interval, relative to the posterior's mass. The fine one is used
_MAX_SPREAD = 12.0  # of the log-likelihood in an interval. A larger one could hide a peak between the nodes
_NEGLIGIBLE = 14.0  # an interval is left out if its mass is at most e^-14 of the posterior's


def _with_noise(error: _SquaredError, phi: float, noise_var: float) -> Tensor:
    """Returns the posterior mean, by quadrature over the angle from the pole."""
    rows, angle, log_weight, saddle = _nodes(error, phi, noise_var)
    log_correction, direction = saddle.correction_and_mean()
    log_weight, count = log_weight + log_correction, len(error.gram)
    weight = (log_weight - _largest(log_weight, rows, count)[rows]).exp()
    terms = torch.cat([torch.ones_like(angle)[:, None], angle.cos()[:, None], angle.sin()[:, None] * direction], dim=1)
    sums = terms.new_zeros(count, terms.shape[1]).index_add_(0, rows, weight[:, None] * terms)
    return error.task(sums[:, 1] / sums[:, 0], sums[:, 2:] / sums[:, :1])


def _largest(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """Returns the largest of the values that belong to each of `count` prompts."""
    return values.new_full((count,), -math.inf).scatter_reduce_(0, rows, values, "amax")


def _nodes(error: _SquaredError, phi: float, noise_var: float) -> tuple[Tensor, Tensor, Tensor, fisher_bingham.Saddle]:
    """Chooses the angles of the quadrature, by halving intervals until each is accurate or negligible.

    It returns each node's prompt, its angle, the saddlepoint approximation of its log weight, and its saddle point.
    """
    count, power = len(error.gram), error.gram.shape[1] + error.omitted - 2
    curvature, pieces = _scale(error) / noise_var, math.ceil(phi / _FIRST_WIDTH)
    width, rows = phi / pieces, torch.arange(count).repeat_interleave(pieces)
    starts = width * torch.arange(pieces, dtype=torch.float64).repeat(count)
    peak, kept = torch.full_like(curvature, -math.inf), []  # the log mass of each prompt's heaviest accurate interval
    for halvings in range(_MAX_HALVINGS + 1):
        angle = (starts[:, None] + width * _NODES).clamp(1e-300, math.pi)
        ring, constant = error.on_ring(node_rows := rows.repeat_interleave(len(_NODES)), angle.flatten())
        saddle = fisher_bingham.saddle(ring.scaled(0.5 / noise_var), error.omitted)
        likelihood = (saddle.log_integral - constant * (0.5 / noise_var)).view_as(angle)
        log_density = likelihood + power * angle.sin().log()
        top = log_density.amax(1)
        density, log_scale = (log_density - top[:, None]).clamp(min=-100).exp(), top + math.log(width)
        fine, coarse = density @ _WEIGHTS, density[:, ::2] @ _COARSE_WEIGHTS

        # The mass of an interval that is not resolved yet may be overestimated, by at most the remaining halvings.
        log_mass = log_scale + fine.log()
        total = peak.maximum(_largest(log_mass, rows, count))[rows]
        hidden = curvature[rows] * (width / 10) ** 2 / 2 + power * (width / 10) ** 2  # the most between two nodes
        matters = log_scale + hidden > total - _NEGLIGIBLE
        is_accurate = log_scale + (fine - coarse).abs().log() < total + math.log(_TOLERANCE)
        is_accurate &= likelihood.amax(1) - likelihood.amin(1) < _MAX_SPREAD
        is_accurate |= (log_scale + hidden < total + math.log(_TOLERANCE) - 4) | (halvings == _MAX_HALVINGS)
        peak = peak.maximum(_largest(log_mass[is_accurate], rows[is_accurate], count))

        log_weight = log_density + (width * _WEIGHTS).log()
        used = (is_accurate[:, None] & (log_weight > total[:, None] - _NEGLIGIBLE)).flatten().nonzero()[:, 0]
        kept.append([values[used] for values in (node_rows, angle.flatten(), log_weight.flatten(), *saddle[:3])])
        if not (halved := matters & ~is_accurate).any():
            break
        width /= 2
        rows, starts = rows[halved].repeat(2), torch.cat([starts[halved], starts[halved] + width])
    rows, angle, log_weight, shifted, mode, log_integral = map(torch.cat, zip(*kept))
    return rows, angle, log_weight, fisher_bingham.Saddle(shifted, mode, log_integral, error.omitted)
