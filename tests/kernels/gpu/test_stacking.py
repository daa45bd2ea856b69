"""A model's results depend on that model alone."""

import math

import pytest
import torch

from fasticl_kernels.checks import results
from fasticl_kernels.examples import DIFFERENTIABLE, OPS, Shape, example

STACKED = [name for name in OPS if name != "random_words"]


def each_stacked(arguments, change):
    """The arguments with `change` applied to every tensor that has a model axis."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: change(t) if t.ndim else t, arguments)


@pytest.mark.parametrize("name", STACKED)
def test_a_model_gets_the_same_bits_alone_as_in_a_stack(device, name):
    arguments = example(name, Shape(models=3, length=6), torch.float16, device)
    stacked = results(name, OPS[name][0], arguments)
    alone = results(name, OPS[name][0], each_stacked(arguments, lambda t: t[2:]))
    assert all(torch.equal(a[2:], b) for a, b in zip(stacked, alone, strict=True))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on NaN
@pytest.mark.parametrize(
    ("name", "position"),
    [
        *((name, 0) for name in DIFFERENTIABLE),
        ("norm_mlp", 3),
        ("selective_scan", 1),
        ("adamw", 1),
        ("orthogonalise", 0),
        ("muon", 0),
    ],
)
def test_a_diverged_model_stays_nan_and_leaves_its_neighbours_untouched(device, name, position):
    arguments = example(name, Shape(models=3, batch=1, length=6), torch.float32, device)
    healthy = results(name, OPS[name][0], arguments)

    arguments[position][1] = math.nan
    found = results(name, OPS[name][0], arguments)

    assert found[0][1].isnan().all()
    assert all(torch.equal(a[[0, 2]], b[[0, 2]]) for a, b in zip(found, healthy, strict=True))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", OPS["adamw"])
def test_clipping_spreads_one_nan_gradient_over_its_model_as_torch_does(device, function):
    arguments = example("adamw", Shape(parameters=10), torch.float32, device)
    arguments[1][:, 0] = math.nan
    norm, params, _, _ = results("adamw", function, arguments)
    assert norm.isnan().all()
    assert params.isnan().sum(1).tolist() == [10, 1]  # the second model does not clip


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attention", "norm_linear"])
def test_the_last_model_is_right_past_two_billion_elements_and_65535_sequences(name):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    shape = Shape(models=1, batch=128, length=99, width=128, heads=8)
    arguments = example(name, shape, torch.bfloat16, "cuda")
    alone = results(name, OPS[name][0], arguments)
    stacked = results(name, OPS[name][0], each_stacked(arguments, lambda t: t.repeat_interleave(520, dim=0)))
    assert max(tensor.numel() for tensor in stacked) > 2**31
    assert all(torch.equal(a[-1:], b) for a, b in zip(stacked, alone, strict=True))
