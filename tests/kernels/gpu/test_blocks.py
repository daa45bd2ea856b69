"""Tests specific to the op that runs whole transformer blocks. The other files also test it, like every op."""

import pytest
import torch

from fasticl_kernels.blocks import blocks, blocks_reference, flat_blocks, flat_blocks_reference
from fasticl_kernels.checks import errors, results, tolerance
from fasticl_kernels.examples import Shape, example

ONE = Shape(models=1, batch=1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.float16, dict(length=99, width=32, activation="gelu")),  # the paper's tiles of tokens
        (torch.float32, dict(length=1, width=5, heads=1, hidden=3, dropout=0)),
        slow(torch.float16, dict(length=99, width=128, heads=8, hidden=512, layers=2)),
        slow(torch.float16, dict(length=128, width=96, heads=3, hidden=130)),
        slow(torch.float16, dict(length=65, width=21, heads=3, dropout=0)),
        slow(torch.float16, dict(length=32, width=16, batch=17, heads=1)),  # three spans
        slow(torch.float32, dict(length=64, width=32, heads=1, batch=5)),
    ],
    ids=str,
)
def test_values_and_gradients_match_on_ragged_shapes(device, dtype, sizes):
    arguments = example("flat_blocks", ONE._replace(**sizes), dtype, device)
    assert arguments[0].shape[2:] == (sizes["length"], sizes["width"])
    assert max(errors("flat_blocks", arguments)) <= tolerance("flat_blocks", dtype)


@pytest.mark.parametrize("qkv_bias", [True, False])
@pytest.mark.parametrize("drops", [(True, False), (False, True)])
def test_each_parameter_of_each_block_gets_its_own_gradient(device, drops, qkv_bias):
    """Runs ReLU on the example made for GELU, so that the active hidden units differ from row to row."""
    shape = ONE._replace(length=7, width=8, hidden=12, layers=2, activation="gelu", drops=drops, bias=qkv_bias)
    x, heads, hidden, _, *rest = example("flat_blocks", shape, torch.float32, device)
    found = errors("flat_blocks", (x, heads, hidden, "relu", *rest))
    assert len(found) == 3 + 2 * (11 + qkv_bias)
    assert max(found) <= tolerance("flat_blocks", torch.float32)


def test_one_weight_tensor_per_block_gives_the_same_result_as_a_flat_buffer(device):
    x, *settings, flat, span = example("flat_blocks", ONE._replace(length=5, layers=2), torch.float32, device)
    weights = flat[:, span.start : -2].chunk(2, dim=1)
    assert torch.equal(blocks(x, *settings, *weights), flat_blocks(x, *settings, flat, span))
    assert torch.equal(blocks_reference(x, *settings, *weights), flat_blocks_reference(x, *settings, flat, span))
    with pytest.raises(ValueError, match=r"blocks: each of weights must have shape \[M, 4480\], not \[1, 4479\]"):
        blocks(x, *settings, weights[0][:, 1:])


def test_a_model_that_shares_dropout_masks_with_another_of_its_seed_gets_the_same_bits_as_alone(device):
    shape = Shape(models=3, batch=2, length=6, width=8, heads=1, hidden=8)
    x, *settings, on_map, _, flat, span = example("flat_blocks", shape, torch.float16, device)
    seeds = on_map.seeds[[0, 1, 0]]

    def run(models):
        dropout = on_map._replace(seeds=seeds[models])
        return results("flat_blocks", flat_blocks, (x[models], *settings, dropout, None, flat[models], span))

    assert all(torch.equal(a[2:], b) for a, b in zip(run(slice(3)), run(slice(2, 3)), strict=True))


@pytest.mark.gpu
def test_fifty_runs_on_a_fully_loaded_gpu_give_the_same_bits():
    paper = Shape(models=20, batch=128, length=99, width=128, heads=8, hidden=512, dropout=0.1, bias=False, layers=2)
    arguments = example("flat_blocks", paper, torch.bfloat16, "cuda")
    first = results("flat_blocks", flat_blocks, arguments)[:3]
    for _ in range(50):
        assert all(map(torch.equal, first, results("flat_blocks", flat_blocks, arguments)))
