"""The Bayes baseline of the cap task, compared with sums over grids, a general optimiser and importance sampling."""

import math

import pytest
import torch

from fasticl.backends.cpu.cpu_stack import NativeRandom
from fasticl.tasks import baselines
from fasticl.tasks.cap_posterior import cap_posterior_mean
from fasticl.tasks.random import Random


def examples(dim, seen, band, noise_var=0.0, radius=1.0, count=12):
    rng = Random(0, 3, range(1), count)
    w, x = radius * rng.band(dim, *band), rng.normal(seen + 1, dim)
    y = (x * w[:, None]).sum(2) + math.sqrt(noise_var) * rng.normal(seen + 1)
    return x[:, :seen].double(), y[:, :seen].double()


def squared_error(x, y, w):
    """The error of vectors w [count, points, dim], as [count, points]."""
    return (w @ x.mT - y[:, None]).square().sum(2)


def on_a_grid(x, y, phi, noise_var, size=300):
    """The posterior mean by the midpoint rule, on the circle or the sphere."""
    if x.shape[2] == 2:
        angle = math.radians(phi) * ((torch.arange(40_000).double() + 0.5) / 20_000 - 1)
        points, area = torch.stack([angle.cos(), angle.sin()], 1), torch.ones_like(angle)
    else:
        middles = (torch.arange(size).double() + 0.5) / size
        polar, around = torch.cartesian_prod(math.radians(phi) * middles, 2 * math.pi * middles).T
        points, area = (
            torch.stack([polar.cos(), polar.sin() * around.cos(), polar.sin() * around.sin()], 1),
            polar.sin(),
        )
    return (area.log() - squared_error(x, y, points[None]) / (2 * noise_var)).softmax(1) @ points


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("seen", [1, 2, 7])
@pytest.mark.parametrize(
    ("phi", "band", "noise_var"),
    [(30, (0, 30), 0.25), (120, (115, 130), 0.02), (180, (0, 180), 0.05), (60, (175, 180), 0.25), (2, (0, 9), 0.001)],
)
def test_the_mean_with_noise_equals_a_sum_over_a_grid(dim, seen, phi, band, noise_var):
    x, y = examples(dim, seen, band, noise_var)
    expected = on_a_grid(x, y, phi, noise_var)
    torch.testing.assert_close(cap_posterior_mean(x, y, phi, noise_var), expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize(("dim", "seen", "noise_var"), [(10, 2, 0.25), (10, 12, 2.0), (40, 3, 0.5)])
def test_the_mean_with_noise_in_many_dimensions_equals_importance_sampling(dim, seen, noise_var):
    x, y = examples(dim, seen, (0, 60), noise_var, count=4)
    prior = NativeRandom(1, 3, range(1), 200_000).band(dim, 0, 60).double()
    weights = (-squared_error(x, y, prior[None]) / (2 * noise_var)).softmax(1)
    error = (cap_posterior_mean(x, y, 60, noise_var) - weights @ prior).norm(dim=1)
    assert (error < 2 * weights.norm(dim=1)).all()  # that norm bounds the standard error of the sample's mean


def descend(x, y, phi, starts=48):
    """The best end point of projected gradient descent with momentum, from many tasks of the cap."""
    count, _, dim = x.shape
    w = Random(2, 3, range(1), count * starts).band(dim, 0, phi).double().view(count, starts, dim)
    before, rate = w, 0.5 / torch.linalg.matrix_norm(x, 2)[:, None, None] ** 2
    for _ in range(300):
        ahead = w + 0.9 * (w - before)
        moved = ahead - rate * (ahead @ x.mT - y[:, None]) @ x
        before, w = w, baselines.nearest_in_cap(moved.flatten(0, 1), phi).view_as(w)
    return w[torch.arange(count), squared_error(x, y, w).argmin(1)]


@pytest.mark.parametrize(
    ("dim", "seen", "phi", "band", "radius"),
    [
        (2, 1, 20, (100, 130), 1),
        (2, 4, 150, (150, 180), 0.3),
        (3, 2, 30, (170, 180), 1),
        (3, 3, 100, (120, 180), 0.2),  # the best task is often the sphere's second local minimum
        (3, 11, 45, (40, 50), 1),
        (3, 11, 180, (0, 180), 2),
        (10, 4, 15, (120, 180), 1),
        (10, 4, 90, (0, 180), 9),
        (10, 20, 120, (150, 180), 0.2),
    ],
)
def test_without_noise_the_mean_is_the_task_of_the_cap_with_the_least_error(dim, seen, phi, band, radius):
    x, y = examples(dim, seen, band, radius=radius)
    ours, found = cap_posterior_mean(x, y, phi, 0), descend(x, y, phi)
    our_error, found_error = squared_error(x, y, torch.stack([ours, found], 1)).T
    is_single = (found_error > 1e-4) | (seen >= dim)  # otherwise many tasks may fit, and the mean is none of them
    assert is_single.sum() >= 8
    torch.testing.assert_close(ours[is_single], baselines.nearest_in_cap(ours, phi)[is_single], rtol=0, atol=1e-9)
    assert (our_error < found_error + 1e-9)[is_single].all()
    assert (ours - found)[is_single].norm(dim=1).median() < 1e-4


@pytest.mark.parametrize(("dim", "seen"), [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2), (3, 5)])
def test_without_noise_the_mean_averages_the_tasks_that_fit(dim, seen):
    x, y = examples(dim, seen, (0, 70), count=5)
    # A grid needs some noise, which blurs a prompt whose solutions graze the cap's edge: hence the median.
    assert (cap_posterior_mean(x, y, 70, 0) - on_a_grid(x, y, 70, 1e-4, 600)).norm(dim=1).median() < 3e-3


@pytest.mark.parametrize(("dim", "seen"), [(3, 1), (3, 2), (3, 11), (10, 3), (10, 9), (10, 30), (300, 5)])
@pytest.mark.parametrize(("phi", "band"), [(40, (0, 40)), (40, (40, 45)), (130, (125, 180))])
def test_the_mean_without_noise_is_the_limit_of_that_with_noise(dim, seen, phi, band):
    x, y = examples(dim, seen, band)
    torch.testing.assert_close(cap_posterior_mean(x, y, phi, 1e-9), cap_posterior_mean(x, y, phi, 0), rtol=0, atol=2e-3)


@pytest.mark.parametrize("dim", [2, 3, 10])
@pytest.mark.parametrize("seen", [1, 4, 12])
def test_inputs_along_the_pole_leave_the_other_directions_open(dim, seen):
    x, y = examples(dim, seen, (0, 180))
    x = x * (torch.arange(dim) == 0)
    expected = baselines.least_squares(x, y)
    expected[:, 0].clamp_(0.5, 1)
    torch.testing.assert_close(cap_posterior_mean(x, y, 60, 0), expected)


def test_opposite_tasks_that_fit_equally_well_are_averaged():
    x, y = examples(3, 7, (0, 180), radius=0)
    assert cap_posterior_mean(x, y, 180, 0).abs().max() < 1e-12
    least = torch.linalg.eigh(x.mT @ x).eigenvectors[..., 0]
    torch.testing.assert_close(cap_posterior_mean(x, y, 90, 0), least * least[:, :1].sign())
