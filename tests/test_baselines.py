"""The regression baselines, compared with NumPy, quadrature and importance sampling."""

import math

import numpy as np
import pytest
import torch

from fasticl.backends.cpu.cpu_stack import NativeRandom
from fasticl.tasks import baselines
from fasticl.tasks.cap_posterior import NOISE_FLOOR, cap_posterior_mean
from fasticl.tasks.random import Random
from fasticl.tasks.regression import RegressionCondition
from tests.helpers import tiny


def problem(count=8, condition=None, **settings):
    task = tiny(**dict(examples=8) | settings).cells[0].task
    return task, task.problem(Random(0, 3, range(1), count), condition or RegressionCondition())


@pytest.mark.parametrize("seen", [0, 1, 3, 7])
def test_least_squares_and_ridge_equal_numpy(seen):
    _, drawn = problem(noise_var=0.3)
    x, y = drawn.x[:, :seen], drawn.y[:, :seen]
    for row, (a, b) in enumerate(zip(x.double().numpy(), y.double().numpy())):
        assert baselines.least_squares(x, y)[row].numpy() == pytest.approx(
            np.linalg.lstsq(a, b, rcond=None)[0], abs=1e-9
        )
        dual = a.T @ np.linalg.inv(a @ a.T + 0.75 * np.eye(seen)) @ b
        assert baselines.ridge(x, y, 0.75)[row].numpy() == pytest.approx(dual, abs=1e-9)


@pytest.mark.parametrize("noise_var", [0, 0.5])
@pytest.mark.parametrize("size", [5, 400_000])  # the larger pool is processed in chunks
def test_dmmse_equals_a_direct_sum_over_the_pool(noise_var, size):
    _, drawn = problem(count=12, noise_var=0.3)
    pool = np.random.default_rng(0).normal(size=(size, 3))
    ours = baselines.dmmse(drawn.x, drawn.y, torch.from_numpy(pool), noise_var)
    for row in range(3):
        errors = ((pool @ drawn.x[row].double().numpy().T - drawn.y[row].numpy()) ** 2).sum(1)
        weights = np.exp((errors.min() - errors) / (2 * noise_var)) if noise_var else errors == errors.min()
        assert ours[row].numpy() == pytest.approx(weights @ pool / weights.sum(), abs=1e-6)


@pytest.mark.parametrize(("delta", "phi"), [(175, 15), (100, 90), (30, 60)])
def test_the_in_cap_bound_is_the_chord_to_the_caps_edge(delta, phi):
    w = Random(0, 3, range(1), 50).band(10, delta, delta + 5).double()
    outside = (w[:, 0].acos() - math.radians(phi)).clamp(min=0)
    distance = (baselines.nearest_in_cap(w, phi) - w).square().sum(1)
    torch.testing.assert_close(distance, 2 - 2 * outside.cos(), rtol=0, atol=1e-5)


def quadrature(x, y, phi, noise_var):
    """The posterior mean by the midpoint rule, on the circle or the sphere."""
    if x.shape[2] == 2:
        angle = math.radians(phi) * ((np.arange(40_000) + 0.5) / 20_000 - 1)
        points, area = np.stack([np.cos(angle), np.sin(angle)], 1), np.ones(len(angle))
    else:
        polar, around = np.meshgrid((np.arange(700) + 0.5) / 700 * math.radians(phi), np.arange(1400) / 700 * math.pi)
        polar, around = polar.ravel(), around.ravel()
        points, area = (
            np.stack([np.cos(polar), np.sin(polar) * np.cos(around), np.sin(polar) * np.sin(around)], 1),
            np.sin(polar),
        )
    means = []
    for a, b in zip(x.numpy(), y.numpy()):
        errors = ((points @ a.T - b) ** 2).sum(1)
        weights = area * np.exp((errors.min() - errors) / (2 * noise_var))
        means.append(weights @ points / weights.sum())
    return torch.tensor(np.array(means))


@pytest.mark.slow
@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize(
    ("phi", "noise_var", "seen", "delta"),
    [(30, 0.25, 2, None), (120, 0.25, 1, None), (180, 0.05, 7, None), (60, 0.25, 7, 175), (60, 0, 7, 120)],
)
def test_the_sampled_bayes_mean_equals_quadrature_within_its_reported_error(dim, phi, noise_var, seen, delta):
    _, drawn = problem(24, RegressionCondition(delta=delta), dim=dim, phi=phi, noise_var=noise_var)
    x, y = drawn.x[:, :seen], drawn.y[:, :seen]
    runs = cap_posterior_mean(x, y, phi, noise_var)
    error = (runs.mean(0) - quadrature(x, y, phi, noise_var or NOISE_FLOOR)).square().sum(1).mean().sqrt()
    reported = (runs.var(0).sum(1).mean() / len(runs)).sqrt()
    assert error < 0.05
    assert reported / 2.5 < error < 2.5 * reported + 1e-3  # the quadrature's own error


@pytest.mark.parametrize(("dim", "seen"), [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2), (3, 5)])
def test_the_noise_free_bayes_mean_is_exact(dim, seen):
    _, drawn = problem(dim=dim, phi=70)
    x, y = drawn.x[:, :seen], drawn.y[:, :seen]
    runs = cap_posterior_mean(x, y, 70, 0)
    assert (runs == runs[0]).all()
    # Quadrature needs some noise, which blurs a prompt whose solutions graze the cap's edge: hence the median.
    assert (runs[0] - quadrature(x, y, 70, 2e-5)).norm(dim=1).median() < 2e-3


def test_the_bayes_mean_in_ten_dimensions_equals_importance_sampling():
    _, drawn = problem(dim=10, phi=60, noise_var=0.25)
    prior = NativeRandom(1, 3, range(1), 400_000).band(10, 0, 60)
    ours = cap_posterior_mean(drawn.x[:, :4], drawn.y[:, :4], 60, 0.25).mean(0)
    assert (ours - baselines.dmmse(drawn.x[:, :4], drawn.y[:, :4], prior, 0.25)).norm(dim=1).mean() < 0.06


@pytest.mark.parametrize("noise_var", [0, 0.25])
@pytest.mark.parametrize("seen", [0, 2, 7])
def test_no_baseline_sees_the_label_that_it_predicts(noise_var, seen):
    task, drawn = problem(phi=80, n=16, noise_var=noise_var)
    hidden = drawn._replace(y=drawn.y.clone(), clean=torch.full_like(drawn.clean, math.nan))
    hidden.y[:, seen:] = math.nan
    honest, blinded = task.baselines(drawn, seen, 0), task.baselines(hidden, seen, 0)
    assert list(honest) == ["least_squares", "ridge", "dmmse", "bayes", "in_cap_bound"]
    for name in honest:
        assert torch.equal(honest[name](), blinded[name]()), name
