"""The regression baselines, compared with NumPy. The Bayes baseline has its own file."""

import math

import numpy as np
import pytest
import torch

from fasticl.tasks import baselines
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


@pytest.mark.parametrize("noise_var", [0, 0.5])
def test_dmmse_without_examples_is_the_mean_of_the_pool(noise_var):
    (_, drawn), pool = problem(), torch.tensor([[1.0, 0, 0], [0, 1, 0]])
    assert baselines.dmmse(drawn.x[:, :0], drawn.y[:, :0], pool, noise_var).tolist() == [[0.5, 0.5, 0]] * 8


@pytest.mark.parametrize(("delta", "phi"), [(175, 15), (100, 90), (30, 60)])
def test_the_in_cap_bound_is_the_chord_to_the_caps_edge(delta, phi):
    w = Random(0, 3, range(1), 50).band(10, delta, delta + 5).double()
    outside = (w[:, 0].acos() - math.radians(phi)).clamp(min=0)
    distance = (baselines.nearest_in_cap(w, phi) - w).square().sum(1)
    torch.testing.assert_close(distance, 2 - 2 * outside.cos(), rtol=0, atol=1e-5)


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
