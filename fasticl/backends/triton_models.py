"""The built-in models in the Triton kernels' ops. Each takes weights [M, ...] and gives the last block's output."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fasticl.backends.fast_path import FastPath
from fasticl.grid.cell import Cell
from fasticl.models.base import Weights
from fasticl_kernels import attention, checks, layers, ssm
from fasticl_kernels.examples import Shape
from fasticl_kernels.philox import Dropout

Training = tuple[Tensor, Tensor] | None  # the seeds and the step


class Fused(NamedTuple):
    body: Callable[[Cell, Weights, Tensor, Training], Tensor]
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


def _transformer_body(cell: Cell, weights: Weights, x: Tensor, training: Training) -> Tensor:
    def drop(site: int) -> Dropout | None:
        return Dropout(cell["dropout"], *training, site) if training and cell["dropout"] else None

    x = layers.dropout(x + weights["position"][:, None], drop(0))
    for layer in range(cell["layers"]):
        attention_norm, qkv, mix, mlp_norm, up, down = (
            (weights[f"blocks.{layer}.{name}.weight"], weights.get(f"blocks.{layer}.{name}.bias"))
            for name in ("attention_norm", "qkv", "mix", "mlp_norm", "up", "down")
        )
        attended = attention.attention(layers.norm_linear(x, *attention_norm, *qkv), cell["heads"], drop(3 * layer + 1))
        x = layers.linear_residual(attended, *mix, x, drop(3 * layer + 2))
        x = layers.norm_mlp(x, *mlp_norm, *up, *down, drop(3 * layer + 3))
    return x


def _mamba_body(cell: Cell, weights: Weights, x: Tensor, training: Training) -> Tensor:
    residual = cell["block"] == "residual"
    for layer in range(cell["layers"]):
        w = {name.removeprefix(f"blocks.{layer}.mixer."): value for name, value in weights.items()}
        normed = _norm(weights, f"blocks.{layer}.norm", x) if residual else x
        u, z = _project(normed, w["in_proj.weight"]).chunk(2, dim=-1)
        u = ssm.causal_conv(u, w["conv1d.weight"][:, :, 0], w["conv1d.bias"])
        sizes = [w["dt_proj.weight"].shape[2], cell["state"], cell["state"]]
        low_rank, B, C = _project(u, w["x_proj.weight"]).split(sizes, dim=-1)
        dt = _project(low_rank, w["dt_proj.weight"].to(u.dtype))
        y = ssm.selective_scan(u, dt, -w["A_log"].exp(), B, C, w["D"], z, w["dt_proj.bias"])
        x = x + _project(y, w["out_proj.weight"]) if residual else _project(y, w["out_proj.weight"])
    return x


def _transformer(cell: Cell) -> Fused:
    width, heads = cell["width"], cell["heads"]
    sizes = Shape(
        width=width, heads=heads, hidden=width * cell["mlp_ratio"], dropout=cell["dropout"], bias=cell["qkv_bias"]
    )
    ops = ["attention", "norm_linear", "linear_residual", "norm_mlp", "dropout"]
    return Fused(_transformer_body, ops, sizes, checks.unsupported(width, heads))


def _mamba(cell: Cell) -> Fused:
    sizes = Shape(channels=cell["expand"] * cell["width"], states=cell["state"], taps=cell["conv"], length=9)
    too_large = f"the Triton kernels take --conv up to {ssm.MAX_TAPS}" if cell["conv"] > ssm.MAX_TAPS else None
    return Fused(_mamba_body, ["causal_conv", "selective_scan"], sizes, too_large)


MODELS = {
    "transformer": FastPath(
        _transformer,
        "layers width heads mlp_ratio dropout qkv_bias init_scale embed_std readout_std",
        init=("fixed", "fan-in"),
    ),
    "mamba": FastPath(_mamba, "layers width state conv expand", block=("residual", "bare")),
}


def forward(cell: Cell, dtype: torch.dtype, weights: Weights, inputs: Tensor, training: Training) -> Tensor:
    """The embedding and the read-out around a body, whose matrices are multiplied in `dtype`."""
    layout, table = cell.layout, weights["embed.weight"]
    weights = weights | {name: weights[name].to(dtype) for name, _, hidden in cell.model.parameters if hidden}
    if layout.symbols:  # a product, since the gradient of a look-up needs atomics
        x = _project(inputs[..., None] == torch.arange(layout.features, device=inputs.device), table.mT)
    else:
        x = _project(inputs, table, weights["embed.bias"])
    x = MODELS[cell["model"]].code(cell).body(cell, weights, x, training)[:, :, layout.read]
    x = _norm(weights, "norm", x) if "norm.weight" in weights else x
    return _project(x, weights["readout.weight"], weights["readout.bias"])
