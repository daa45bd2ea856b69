"""The C++ samplers, compared with their PyTorch definitions and with exact distributions."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from fasticl.backends.cpu.cpu_stack import TASKS, NativeRandom
from fasticl.tasks.random import Random
from fasticl_kernels import philox
from fasticl_kernels.cap import cap_batch_reference
from fasticl_kernels.cpu import samplers
from fasticl_kernels.philox import Stream
from fasticl_kernels.sphere import band_points, band_table
from tests.helpers import tiny

BANDS = [(0, 1), (0, 15), (0, 120), (0, 180), (85, 90), (175, 180)]
MIN_P_VALUE = 1e-4  # about a hundred tests, at 1% overall


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # the known answers that Salmon et al. publish with Random123
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_matches_the_published_test_vectors(counter, key, expected):
    assert philox.philox(*map(torch.tensor, counter), *key).tolist() == expected


@pytest.mark.parametrize("count", [1, 6, 13])
def test_native_words_and_normals_equal_their_definitions(count):
    arguments = 2**31 - 1, 3, 70_000, torch.arange(37) * 50_000_000, torch.arange(37) * 1_000_003, count
    assert torch.equal(samplers.words(*arguments), philox.words(*arguments))
    torch.testing.assert_close(samplers.normals(*arguments), philox.normals(*arguments), rtol=0, atol=5e-6)


@pytest.mark.parametrize(
    ("n", "noise_var", "dim", "examples"), [("inf", 0, 2, 1), (5, 0.25, 3, 4), (2**31 - 1, 0, 11, 7)]
)
def test_the_cap_task_its_native_sampler_and_the_kernels_definition_agree(n, noise_var, dim, examples):
    (cell,) = tiny(phi=70, n=n, noise_var=noise_var, dim=dim, examples=examples, seed=3, batch=7).cells
    native, plain = TASKS["cap"].code(cell, range(5, 8)), cell.task.draw(Random(3, Stream.TRAIN, range(5, 8), 7))
    per_model = (
        band_table(dim, 0, 70)[None],
        torch.tensor([0 if n == "inf" else n]),
        torch.tensor([math.sqrt(noise_var)]),
    )
    defined = cap_batch_reference(torch.tensor([3]), torch.tensor(6), *per_model, 7, examples, dim)
    for ours, theirs, one_step in zip(native[:2], plain[:2], defined):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)
        torch.testing.assert_close(ours[7:14], one_step[0], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(inputs=5, class_size="7-9", rows=16, id_pool=16, ood_pool=16, examples=5, sampling="opt-t"),
        dict(class_size="1-3", sampling="opt-t", examples=9, loss_on="labels"),
        dict(named_blanks=True, loss_on="unindexed"),
        dict(disparity=9, prefix=False, loss_on="context"),
        dict(queries=3, prefix_weight=0.5, class_size="1-3", sampling="opt-t"),
    ],
)
def test_native_hcg_tokens_equal_their_definition(settings):
    (cell,) = tiny("hcg", seed=3, batch=7, **settings).cells
    native, plain = TASKS["hcg"].code(cell, range(5, 25)), cell.task.draw(Random(3, Stream.TRAIN, range(5, 25), 7))
    assert all(torch.equal(getattr(native, part), getattr(plain, part)) for part in ("inputs", "targets", "mask"))


def band_cdf(dim, low, high):
    """Of the angle, from scipy's beta distribution. A band past the equator is mirrored, to keep its precision."""
    if low >= 90:
        return lambda angle: 1 - band_cdf(dim, 180 - high, 180 - low)(math.pi - angle)
    beta = stats.beta((dim - 1) / 2, (dim - 1) / 2)
    first, last = (beta.cdf(math.sin(math.radians(end) / 2) ** 2) for end in (low, high))
    return lambda angle: (beta.cdf(np.sin(angle / 2) ** 2) - first) / (last - first)


def angles(w):
    return torch.atan2(w[:, 1:].double().norm(dim=1), w[:, 0].double()).numpy()


@pytest.mark.parametrize("dim", [2, 3, 4, 10, 33, 100])
@pytest.mark.parametrize(("low", "high"), BANDS)
def test_kolmogorov_smirnov_of_bands(dim, low, high):
    w = NativeRandom(dim * 1000 + low + high, Stream.TEST, range(1), 10_000).band(dim, low, high)
    assert stats.kstest(angles(w), band_cdf(dim, low, high)).pvalue > MIN_P_VALUE
    torch.testing.assert_close(w.norm(dim=1), torch.ones(len(w)))
    around = (w[:, -1] / w[:, 1:].norm(dim=1)).numpy()  # one coordinate of a uniform point one dimension down
    if dim > 2:
        assert stats.kstest((around + 1) / 2, stats.beta((dim - 2) / 2, (dim - 2) / 2).cdf).pvalue > MIN_P_VALUE
    else:
        assert stats.binomtest(int((around > 0).sum()), len(w)).pvalue > MIN_P_VALUE


@pytest.mark.parametrize("dim", [2, 3, 10, 100])
@pytest.mark.parametrize(("low", "high"), BANDS)
def test_kolmogorov_smirnov_of_the_tasks_behind_native_prompts(dim, low, high):
    tokens, labels = samplers.cap_steps(
        dim + high, Stream.TRAIN, range(50), 16, band_table(dim, low, high), 0, 0, dim + 8, dim
    )
    w = torch.linalg.lstsq(tokens[:, ::2].double(), labels.double()[..., None], driver="gels").solution[..., 0]
    assert stats.kstest(angles(w), band_cdf(dim, low, high)).pvalue > MIN_P_VALUE


def test_kolmogorov_smirnov_of_normals():
    assert stats.kstest(NativeRandom(0, Stream.TRAIN, range(100), 100).normal(9).flatten(), "norm").pvalue > MIN_P_VALUE


@pytest.mark.parametrize("dim", [2, 10, 100])
def test_the_far_tails_of_a_band_match_the_exact_distribution(dim):
    """Checks the quantiles directly, since a statistical test cannot detect an error in one point in a million."""
    uniform = torch.tensor([2.0**-24, 1e-6, 1e-3])
    w = band_points(band_table(dim, 0, 180), uniform, torch.ones(3, dim - 1))
    assert band_cdf(dim, 0, 180)(angles(w)) == pytest.approx(uniform.numpy(), rel=0.01)


@pytest.mark.parametrize(("phi", "mean"), [(15, 0.97217), (45, 0.76440), (60, 0.60427), (90, 0.25869), (120, 0.03765)])
def test_mean_height_of_a_cap_in_ten_dimensions(phi, mean):
    evenly = (torch.arange(100_000) + 0.5) / 100_000
    assert band_points(band_table(10, 0, phi), evenly, torch.ones(len(evenly), 9))[:, 0].mean() == pytest.approx(
        mean, abs=2e-5
    )
