"""What is particular to the op for whole blocks. The other files check it as they do every op."""

import pytest
import torch

from fasticl_kernels.blocks import blocks, blocks_reference, unpack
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
    arguments = example("blocks", ONE._replace(**sizes), dtype, device)
    assert arguments[0].shape[2:] == (sizes["length"], sizes["width"])
    assert max(errors("blocks", arguments)) <= tolerance("blocks", dtype)


@pytest.mark.parametrize("drops", ["map", "branches"])
def test_each_parameter_of_each_block_gets_its_own_gradient(device, drops):
    """Packed together, a small parameter's error would hide. ReLU here has units that switch from row to row."""
    shape = ONE._replace(length=7, width=8, hidden=12, layers=2, activation="gelu")
    x, heads, hidden, _, dtype, on_map, on_branches, *weights = example("blocks", shape, torch.float32, device)
    settings = heads, hidden, "relu", dtype, *((on_map, None) if drops == "map" else (None, on_branches))

    found = results("blocks", blocks, (x, *settings, *weights))
    wanted = results("blocks", blocks_reference, (x.double(), *settings, *(packed.double() for packed in weights)))

    for ours, theirs in zip(found[2:], wanted[2:], strict=True):
        for one, other in zip(unpack(ours, 8, hidden), unpack(theirs, 8, hidden), strict=True):
            assert (one - other).norm() <= tolerance("blocks", dtype) * other.norm()


def test_a_model_that_borrows_the_masks_of_its_seed_gets_the_same_bits_as_alone(device):
    shape = Shape(models=3, batch=2, length=6, width=8, heads=1, hidden=8)
    x, *settings, on_map, _, weights = example("blocks", shape, torch.float16, device)
    seeds = on_map.seeds[[0, 1, 0]]

    def run(models):
        dropout = on_map._replace(seeds=seeds[models])
        return results("blocks", blocks, (x[models], *settings, dropout, None, weights[models]))

    assert all(torch.equal(a[2:], b) for a, b in zip(run(slice(3)), run(slice(2, 3)), strict=True))
