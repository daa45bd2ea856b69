"""Trains the `laptop` preset with the rounding of the GPU's bf16 blocks emulated in plain PyTorch."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import layer_norm

import fasticl
from fasticl.backends.gpu.fused_models import forward
from fasticl.backends.reference import ReferenceStack
from fasticl.stacking.model_spec import StackOutputs
from fasticl_kernels import blocks, layers
from tests.helpers import train


def rounded(x):
    """Round `x` to bf16. Its gradient is rounded too."""
    return x.bfloat16().float()


def linear(x, weight, bias):
    return torch.baddbmm(bias[:, None], rounded(x).flatten(1, 2), rounded(weight).mT).unflatten(1, x.shape[1:3])


def norm_linear(x, gain, shift, weight, bias):
    return linear(layer_norm(x, x.shape[-1:]), weight * gain[:, None], bias + (weight * shift[:, None]).sum(2))


def round_gradient(x):
    """Return `x` in fp32, but round its gradient to bf16."""
    copy = rounded(x)
    return x.detach() + (copy - copy.detach())


def blocks_in_bf16(x, heads, hidden, activation, dtype, map_dropout, dropout, flat, span):
    causal_mask = torch.full((x.shape[2],) * 2, -math.inf).triu(1)
    for block in blocks.unpack(flat, span, x.shape[3], hidden):
        weights, x = list(block.values()), round_gradient(x)
        q, k, v = rounded(norm_linear(x, *weights[:4])).unflatten(-1, (3, heads, -1)).permute(3, 0, 1, 4, 2, 5)
        attended = rounded((round_gradient(q @ k.mT) / math.sqrt(q.shape[-1]) + causal_mask).softmax(-1)) @ v
        x = round_gradient(x + linear(attended.transpose(2, 3).flatten(3), *weights[4:6]))
        x = x + linear(round_gradient(norm_linear(x, *weights[6:10])).relu(), *weights[10:])
    return round_gradient(x)


@pytest.mark.slow
def test_a_laptop_run_in_bf16_matches_the_phases_and_losses_of_fp32_runs(tmp_path, monkeypatch):
    grid = dict(preset="laptop", phi="45,150", n=2048)
    exact = train(fasticl.Grid(**grid, seeds=4), tmp_path / "fp32")
    monkeypatch.setattr(blocks, "flat_blocks", blocks_in_bf16)
    monkeypatch.setattr(layers, "dropout", lambda x, _: x)
    monkeypatch.setattr(
        ReferenceStack, "_pick_forward", lambda _, cell: lambda *a: StackOutputs(forward(cell, torch.bfloat16, *a))
    )
    emulated = train(fasticl.Grid(**grid), tmp_path / "bf16", "reference", workers=1)

    first = [run.table("loss").query("seed == 0 and step == 1")["loss"].to_numpy() for run in (emulated, exact)]
    assert 1e-6 < np.abs(first[0] / first[1] - 1).max() < 1e-2  # the same model, but rounded
    assert emulated.phases()["phase"].tolist() == exact.phases()["phase"].tolist()
    ours, theirs = (run.table("scores").groupby("phi")["loss_id"] for run in (emulated, exact))
    assert ours.max().between(theirs.min() / 2, 2 * theirs.max()).all()
