"""The ops' reference implementations and the Mamba kernels, compared with independent implementations."""

import pytest
import torch
from torch.nn import functional

from fasticl_kernels.checks import results
from fasticl_kernels.examples import OPS, Shape, example
from tests.mamba_oracle import load_mamba


def assert_same(name, function, one_model, arguments):
    """Compare values and gradients with `one_model`, called on each model's own arguments."""

    def each_model(*stacked):
        own = [[value[m] if isinstance(value, torch.Tensor) else value for value in stacked] for m in range(2)]
        return torch.stack([one_model(*values) for values in own])

    for found, wanted in zip(results(name, function, arguments), results(name, each_model, arguments), strict=True):
        assert (found - wanted).norm() <= 1e-5 * wanted.norm()  # both are fp32: see checks.tolerance


def test_attention_matches_pytorch():
    def one_model(qkv, heads, _):
        q, k, v = (third.unflatten(-1, (heads, -1)).transpose(1, 2) for third in qkv.chunk(3, dim=-1))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    arguments = example("attention", Shape(dropout=0), torch.float32, "cpu")
    assert_same("attention", OPS["attention"][1], one_model, arguments)


@pytest.mark.parametrize(("name", "activate"), [("relu", torch.nn.ReLU()), ("gelu", torch.nn.GELU("tanh"))])
def test_the_mlp_and_its_two_linear_layers_match_pytorch(name, activate):
    def one_model(x, gain, shift, up, up_bias, down, down_bias, *_):
        hidden = activate(functional.linear(functional.layer_norm(x, gain.shape, gain, shift), up, up_bias))
        return x + functional.linear(hidden, down, down_bias)

    arguments = example("norm_mlp", Shape(dropout=0, activation=name), torch.float32, "cpu")
    assert_same("norm_mlp", OPS["norm_mlp"][1], one_model, arguments)


@pytest.mark.parametrize("function", OPS["causal_conv"])
def test_the_convolution_matches_causal_conv1d(device, function):
    oracle = load_mamba().causal_conv1d_ref

    def one_model(x, weight, bias):
        return oracle(x.mT.double(), weight.double(), bias.double(), activation="silu").mT.float()  # cuDNN uses TF32

    assert_same("causal_conv", function, one_model, example("causal_conv", Shape(), torch.float32, device))


@pytest.mark.parametrize("function", OPS["selective_scan"])
def test_the_scan_matches_mamba_ssm(device, function):
    oracle = load_mamba().selective_scan_ref

    def one_model(u, dt, A, B, C, D, z, dt_bias):
        return oracle(u.mT, dt.mT, A, B.mT, C.mT, D, z.mT, dt_bias, delta_softplus=True).mT

    arguments = example("selective_scan", Shape(length=11, channels=18, states=16), torch.float32, device)
    assert_same("selective_scan", function, one_model, arguments)


def test_the_convolution_and_the_scan_reproduce_the_mamba_ssm_layer():
    torch.manual_seed(0)
    mixer, tokens = load_mamba().Mamba(8, d_state=4), torch.randn(2, 7, 8)
    x, z = mixer.in_proj(tokens)[None].chunk(2, dim=-1)
    u = OPS["causal_conv"][1](x, mixer.conv1d.weight[None, :, 0], mixer.conv1d.bias[None])
    low, B, C = mixer.x_proj(u).split([mixer.dt_rank, 4, 4], dim=-1)
    A, dt = -mixer.A_log.exp()[None], low @ mixer.dt_proj.weight.T
    y = OPS["selective_scan"][1](u, dt, A, B, C, mixer.D[None], z, mixer.dt_proj.bias[None])
    torch.testing.assert_close(mixer.out_proj(y[0]), mixer(tokens))
