"""The built-in models in the Triton kernels' ops. Each takes weights [M, ...] and gives the last block's output."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl.backends.fast_path import FastPath, Settings
from fasticl.grid.cell import Cell
from fasticl.models.base import Counters, Weights
from fasticl_kernels import attention, checks, layers, ssm
from fasticl_kernels.examples import Shape
from fasticl_kernels.philox import Dropout


class Fused(NamedTuple):
    body: Callable[[Settings, Weights, Tensor, Counters | None], Tensor]
    ops: list[str]  # that the body calls
    sizes: Shape  # that they are compiled for
    too_large: str | None


def _project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [M, B, T, in] through each model's own linear layer, multiplied in the weight's type."""
    out = (x.flatten(1, 2).to(weight.dtype) @ weight.mT).unflatten(1, x.shape[1:3])
    return out if bias is None else out + bias[:, None, None]


def _norm(weights: Weights, name: str, x: Tensor) -> Tensor:
    gain, shift = (weights[f"{name}.{part}"][:, None, None] for part in ("weight", "bias"))
    return torch.nn.functional.layer_norm(x, x.shape[-1:]) * gain + shift


def _transformer_body(settings: Settings, weights: Weights, x: Tensor, counters: Counters | None) -> Tensor:
    def drop(site: int, in_tests: bool = False) -> Dropout | None:
        if counters and settings["dropout"] and (counters.training or in_tests):
            return Dropout(settings["dropout"], counters.seeds, counters.step, site)
        return None

    def pair(layer: int, name: str) -> tuple[Tensor, Any]:
        return weights[f"blocks.{layer}.{name}.weight"], weights.get(f"blocks.{layer}.{name}.bias")

    x = layers.dropout(x + weights["position"][:, None], drop(0) if settings["embed_dropout"] else None)
    for layer in range(settings["layers"]):
        qkv = layers.norm_linear(x, *pair(layer, "attention_norm"), *pair(layer, "qkv"))
        attended = attention.attention(qkv, settings["heads"], drop(3 * layer + 1, settings["test_dropout"]))
        x = layers.linear_residual(attended, *pair(layer, "mix"), x, drop(3 * layer + 2))
        mlp = *pair(layer, "mlp_norm"), *pair(layer, "up"), *pair(layer, "down")
        x = layers.norm_mlp(x, *mlp, drop(3 * layer + 3), settings["activation"])
    return x


def _mamba_body(settings: Settings, weights: Weights, x: Tensor, counters: Counters | None) -> Tensor:
    residual = settings["block"] == "residual"
    for layer in range(settings["layers"]):
        w = {name.removeprefix(f"blocks.{layer}.mixer."): value for name, value in weights.items()}
        normed = _norm(weights, f"blocks.{layer}.norm", x) if residual else x
        u, z = _project(normed, w["in_proj.weight"]).chunk(2, dim=-1)
        u = ssm.causal_conv(u, w["conv1d.weight"][:, :, 0], w["conv1d.bias"])
        sizes = [w["dt_proj.weight"].shape[2], settings["state"], settings["state"]]
        low_rank, B, C = _project(u, w["x_proj.weight"]).split(sizes, dim=-1)
        dt = _project(low_rank, w["dt_proj.weight"].to(u.dtype))
        y = ssm.selective_scan(u, dt, -w["A_log"].exp(), B, C, w["D"], z, w["dt_proj.bias"])
        x = x + _project(y, w["out_proj.weight"]) if residual else _project(y, w["out_proj.weight"])
    return x


def _transformer(settings: Settings) -> Fused:
    width, heads = settings["width"], settings["heads"]
    sizes = Shape(width=width, heads=heads, hidden=width * settings["mlp_ratio"], bias=settings["qkv_bias"])
    sizes = sizes._replace(dropout=settings["dropout"], activation=settings["activation"])
    ops = ["attention", "norm_linear", "linear_residual", "norm_mlp", "dropout"]
    return Fused(_transformer_body, ops, sizes, checks.unsupported(width, heads))


def _mamba(settings: Settings) -> Fused:
    sizes = Shape(
        channels=settings["expand"] * settings["width"], states=settings["state"], taps=settings["conv"], length=9
    )
    too_large = f"the Triton kernels take --conv up to {ssm.MAX_TAPS}" if settings["conv"] > ssm.MAX_TAPS else None
    return Fused(_mamba_body, ["causal_conv", "selective_scan"], sizes, too_large)


_ENDS = {"read_in": ("plain", "torch"), "read_out": ("plain", "torch")}
MODELS = {
    "transformer": FastPath(
        _transformer,
        "layers width heads dropout embed_dropout test_dropout qkv_bias "
        "init_scale embed_std readout_std scale_residuals",
        mlp_ratio=range(1, 65),
        activation=("relu", "gelu"),
        init=("fixed", "fan-in"),
        first_head=("random", "previous"),
        **_ENDS,
    ),
    "mamba": FastPath(_mamba, "layers width state conv expand", block=("residual", "bare"), **_ENDS),
}


def fused(cell: Cell) -> Fused:
    return MODELS[cell["model"]].code(dict(cell.model.settings))


def forward(cell: Cell, dtype: torch.dtype, weights: Weights, inputs: Tensor, counters: Counters | None) -> Tensor:
    """The embedding and the read-out around a body, whose matrices are multiplied in `dtype`."""
    layout = cell.layout
    weights = weights | {name: weights[name].to(dtype) for name, _, hidden in cell.model.parameters if hidden}
    if layout.symbols:  # a product, since the gradient of a look-up needs atomics
        inputs = inputs[..., None] == torch.arange(layout.features, device=inputs.device)
    bias = weights.get("embed.bias")  # a table of the tokens has none, and is stored the other way round
    x = _project(inputs, weights["embed.weight"].mT if bias is None else weights["embed.weight"], bias)
    x = fused(cell).body(dict(cell.model.settings), weights, x, counters)[:, :, layout.read]
    x = _norm(weights, "norm", x) if "norm.weight" in weights else x
    return _project(x, weights["readout.weight"], weights["readout.bias"])
