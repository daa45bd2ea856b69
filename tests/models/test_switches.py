"""Each transformer variant matches its paper's formula, and DeltaNet matches its authors' package."""

import importlib.util
import math
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from fasticl.backends.choose import choose
from fasticl.errors import SettingsError
from tests.helpers import tiny
from tests.mamba_oracle import need

SWITCHES = [
    dict(positions="sinusoidal", norm="rms", activation="swiglu"),
    dict(positions="rope", norm="none"),
    dict(positions="alibi", mlp_ratio=0),
    dict(positions="none", attention="linear"),
    dict(positions="rope", attention="linear"),
    dict(positions="alibi", attention="linear"),
]


@pytest.mark.parametrize(
    ("positions", "powers"),
    [("alibi", [-2, -4, -6, -8, -1, -3]), ("alibi-geometric", [-8 * head / 6 for head in range(1, 7)])],
)
def test_alibi_slopes_for_six_heads_match_the_authors_code_or_their_paper(positions, powers):
    module = tiny(layers=1, positions=positions, width=12, heads=6).cells[0].model.module().requires_grad_(False)
    maps = module.trace(torch.zeros(1, 2, 3)).attention[0][0]  # equal keys, so only the slope matters
    assert (maps[:, 1, 1] / maps[:, 1, 0]).log().log2().tolist() == pytest.approx(powers, abs=1e-3)


def module_of(**settings):
    (cell,) = tiny(layers=1, **settings).cells
    module = cell.model.module()
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_(std=0.5)
    return cell, module.eval()


def token_by_token(cell, module, inputs):
    """Computes the model's outputs for one sequence from the formulas, one query and one head at a time."""
    block, x, size = module.blocks[0], module.embed(inputs), 4

    def normed(layer, x):
        if cell["norm"] == "rms":
            return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * layer.weight
        return x if cell["norm"] == "none" else functional.layer_norm(x, (8,), layer.weight, layer.bias)

    def rotated(vector, t):
        if cell["positions"] != "rope":
            return vector
        pairs = torch.complex(vector[:2], vector[2:]) * torch.exp(1j * t * torch.tensor([1, 0.01]))
        return torch.cat([pairs.real, pairs.imag])

    if cell["positions"] == "sinusoidal":
        waves = [[wave(t / 10_000 ** (i / 8)) for wave in (math.sin, math.cos) for i in (0, 2, 4, 6)] for t in range(7)]
        x = x + torch.tensor(waves)
    q, k, v = block.qkv(normed(block.attention_norm, x)).view(7, 3, 2, size).unbind(1)
    if cell["attention"] == "linear":
        q, k = functional.elu(q) + 1, functional.elu(k) + 1
    attended = torch.zeros(7, 2, size)
    for t in range(7):
        for head, slope in enumerate([1 / 16, 1 / 256] if cell["positions"] == "alibi" else [0, 0]):
            decay = torch.tensor([math.exp(-slope * (t - s)) for s in range(t + 1)])
            dots = torch.stack([rotated(q[t, head], t) @ rotated(k[s, head], s) for s in range(t + 1)])
            weights = decay * (dots if cell["attention"] == "linear" else (dots / 2 - dots.max() / 2).exp())
            total = decay @ (k[: t + 1, head] @ q[t, head]) if cell["attention"] == "linear" else weights.sum()
            attended[t, head] = weights @ v[: t + 1, head] / total
    x = x + block.mix(attended.flatten(1))
    if cell["mlp_ratio"]:
        hidden = block.up(normed(block.mlp_norm, x))
        swiglu = cell["activation"] == "swiglu"
        x = x + block.down(hidden[:, :16] * hidden[:, :16].sigmoid() * hidden[:, 16:] if swiglu else hidden.relu())
    return module.readout(normed(module.norm, x))


@pytest.mark.parametrize("settings", SWITCHES, ids=str)
def test_a_transformer_variant_matches_its_formula(settings):
    cell, module = module_of(**settings)
    inputs = torch.randn(7, 3)
    torch.testing.assert_close(module(inputs[None])[0], token_by_token(cell, module, inputs), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [*SWITCHES, dict(model="deltanet"), dict(model="mamba2")], ids=str)
def test_a_model_variant_is_compiled_and_never_uses_a_hand_written_kernel(settings):
    cell = module_of(**settings)[0]
    assert choose("cpu", None, cell).backend == "cpu"
    assert choose("triton", None, cell).fallback


def test_rotary_positions_need_an_even_head_size():
    with pytest.raises(SettingsError, match="must be even, not 3"):
        tiny(positions="rope", width=6)


def test_deltanet_matches_the_fla_package():
    need("fla")
    home = Path(importlib.util.find_spec("fla").origin).parent  # importing the package needs a GPU
    theirs = runpy.run_path(home / "ops/delta_rule/naive.py")["delta_rule_recurrence"]
    _, module = module_of(model="deltanet", width=8, mlp_ratio=0)
    block, x = module.blocks[0], torch.randn(3, 7, 8)

    normed = block.mixer_norm(x)
    mixed = functional.conv1d(functional.pad(block.qkv(normed).mT, (3, 0)), block.conv.weight, groups=24)
    q, k, v = functional.silu(mixed).view(3, 3, 2, 4, 7).mT.unbind(1)
    outputs, _ = theirs(
        functional.normalize(q, dim=-1), functional.normalize(k, dim=-1), v, block.beta(normed).sigmoid().mT
    )
    expected = block.mix(block.head_norm(outputs).transpose(1, 2).flatten(2))
    assert (block(x) - x - expected).norm() < 1e-3 * expected.norm()  # the two unit norms have different epsilons
