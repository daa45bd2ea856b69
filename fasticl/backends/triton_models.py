"""The built-in models in the Triton kernels' ops. Each takes weights [M, ...] and gives the last block's output."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from fasticl.backends.fast_path import FastPath, Settings
from fasticl.backends.stack import Engine
from fasticl.grid.cell import Cell
from fasticl.models.base import Counters, Weights
from fasticl.process import seeded
from fasticl.tasks.prompts import Layout
from fasticl_kernels import attention, blocks, checks, layers, ssm
from fasticl_kernels.cpu.build import cache_folder
from fasticl_kernels.examples import Shape
from fasticl_kernels.philox import Dropout

_LEAST_TUNED_WIDTH = 64  # a narrower model has trained by the time its tiles are tuned
_TUNED_STREAM = 1 << 24  # numbers in the residual stream of the stack that is timed


class Fused(NamedTuple):
    body: Callable[[Settings, torch.dtype, Weights, Tensor, Counters | None], Tensor]
    ops: list[str]  # that the body calls, in either precision
    sizes: Shape  # that they are compiled for
    too_large: str | None


def _project(x: Tensor, weight: Tensor) -> Tensor:
    """x [M, B, T, in] through each model's own matrix, multiplied in the matrix's type."""
    return (x.flatten(1, 2).to(weight.dtype) @ weight.mT).unflatten(1, x.shape[1:3])


def _norm(weights: Weights, name: str, x: Tensor) -> Tensor:
    gain, shift = (weights[f"{name}.{part}"][:, None, None] for part in ("weight", "bias"))
    return layer_norm(x, x.shape[-1:]) * gain + shift


def _dropout(settings: Settings, counters: Counters | None, site: int, in_tests: bool = False) -> Dropout | None:
    if counters and settings["dropout"] and (counters.training or in_tests):
        return Dropout(settings["dropout"], counters.seeds, counters.step, site)
    return None


def _transformer_body(
    settings: Settings, dtype: torch.dtype, weights: Weights, x: Tensor, counters: Counters | None
) -> Tensor:
    x = layers.dropout(x, _dropout(settings, counters, 0) if settings["embed_dropout"] else None)
    whole = blocks.takes(x.shape[2], settings["width"], settings["heads"], dtype)
    return (_whole_blocks if whole else _layer_by_layer)(settings, dtype, weights, x, counters)


def _whole_blocks(
    settings: Settings, dtype: torch.dtype, weights: Weights, x: Tensor, counters: Counters | None
) -> Tensor:
    width, hidden = settings["width"], settings["width"] * settings["mlp_ratio"]
    no_bias = None if settings["qkv_bias"] else torch.zeros(x.shape[0], 3 * width, device=x.device)

    def packed(layer: int) -> Tensor:
        pieces: list[Any] = [weights.get(f"blocks.{layer}.{name}", no_bias) for name in blocks.shapes(width, hidden)]
        return torch.cat([piece.flatten(1) for piece in pieces], dim=1)

    dropouts = _dropout(settings, counters, 1, settings["test_dropout"]), _dropout(settings, counters, 2)
    each = map(packed, range(settings["layers"]))
    return blocks.blocks(x, settings["heads"], hidden, settings["activation"], dtype, *dropouts, *each)


def _layer_by_layer(
    settings: Settings, dtype: torch.dtype, weights: Weights, x: Tensor, counters: Counters | None
) -> Tensor:
    def pair(layer: int, name: str) -> tuple[Tensor, Any]:
        weight = weights[f"blocks.{layer}.{name}.weight"]
        return weight if name.endswith("norm") else weight.to(dtype), weights.get(f"blocks.{layer}.{name}.bias")

    drop = partial(_dropout, settings, counters)
    for layer in range(settings["layers"]):
        qkv = layers.norm_linear(x, *pair(layer, "attention_norm"), *pair(layer, "qkv"))
        attended = attention.attention(qkv, settings["heads"], drop(3 * layer + 1, settings["test_dropout"]))
        x = layers.linear_residual(attended, *pair(layer, "mix"), x, drop(3 * layer + 2))
        mlp = *pair(layer, "mlp_norm"), *pair(layer, "up"), *pair(layer, "down")
        x = layers.norm_mlp(x, *mlp, drop(3 * layer + 3), settings["activation"])
    return x


def _mamba_body(
    settings: Settings, dtype: torch.dtype, weights: Weights, x: Tensor, counters: Counters | None
) -> Tensor:
    residual = settings["block"] == "residual"
    for layer in range(settings["layers"]):
        w = {name.removeprefix(f"blocks.{layer}.mixer."): value for name, value in weights.items()}
        w |= {name: w[name].to(dtype) for name in ("in_proj.weight", "x_proj.weight", "out_proj.weight")}
        normed = _norm(weights, f"blocks.{layer}.norm", x) if residual else x
        u, z = _project(normed, w["in_proj.weight"]).chunk(2, dim=-1)
        u = ssm.causal_conv(u, w["conv1d.weight"][:, :, 0], w["conv1d.bias"])
        sizes = [w["dt_proj.weight"].shape[2], settings["state"], settings["state"]]
        low_rank, B, C = _project(u, w["x_proj.weight"]).split(sizes, dim=-1)
        dt = _project(low_rank, w["dt_proj.weight"].to(u.dtype))
        y = ssm.selective_scan(u, dt, -w["A_log"].exp(), B, C, w["D"], z, w["dt_proj.bias"])
        x = x + _project(y, w["out_proj.weight"]) if residual else _project(y, w["out_proj.weight"])
    return x


def _transformer(settings: Settings, tokens: int) -> Fused:
    width, heads = settings["width"], settings["heads"]
    sizes = Shape(width=width, heads=heads, hidden=width * settings["mlp_ratio"], bias=settings["qkv_bias"])
    sizes = sizes._replace(dropout=settings["dropout"], activation=settings["activation"])
    ops = ["dropout"]
    if blocks.takes(tokens, width, heads, torch.bfloat16):
        ops, sizes = [*ops, "blocks"], sizes._replace(length=tokens)  # its kernels are compiled for the length
    if not blocks.takes(tokens, width, heads, torch.float32):
        ops += ["attention", "norm_linear", "linear_residual", "norm_mlp"]
    return Fused(_transformer_body, ops, sizes, checks.unsupported(width, heads))


def _mamba(settings: Settings, tokens: int) -> Fused:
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
    return MODELS[cell["model"]].code(dict(cell.model.settings), cell.layout.tokens)


def _read_in(layout: Layout, weights: Weights, inputs: Tensor) -> Tensor:
    if layout.symbols:  # a product, since the gradient of a look-up needs atomics
        inputs = inputs[..., None] == torch.arange(layout.features, device=inputs.device)
    position = weights.get("position")
    if "embed.bias" in weights:
        x, added = _project(inputs, weights["embed.weight"]), weights["embed.bias"][:, None]
        added = added if position is None else added + position  # first, so that the rows are passed over once
        return x + added[:, None]
    x = _project(inputs, weights["embed.weight"].mT)  # a table of the tokens is stored the other way round
    return x if position is None else x + position[:, None]


def _read_out(weights: Weights, x: Tensor) -> Tensor:
    """The last norm's gain and shift go into the read-out's weights, which are far fewer than the rows."""
    weight, bias = weights["readout.weight"], weights["readout.bias"]
    if "norm.weight" in weights:
        x, bias = layer_norm(x, x.shape[-1:]), bias + (weight * weights["norm.bias"][:, None]).sum(2)
        weight = weight * weights["norm.weight"][:, None]
    return _project(x, weight) + bias[:, None, None]


def forward(cell: Cell, dtype: torch.dtype, weights: Weights, inputs: Tensor, counters: Counters | None) -> Tensor:
    """The embedding and the read-out around a body, whose matrices are multiplied in `dtype`."""
    x = _read_in(cell.layout, weights, inputs)
    x = fused(cell).body(dict(cell.model.settings), dtype, weights, x, counters)
    return _read_out(weights, x[:, :, cell.layout.read])


def tune(cell: Cell, engine: Engine) -> None:
    """Fit the tiles of the cell's kernels to this card, or read what was fitted before. Call it before a step is built.

    The stack that is timed has one layer, and a number of models that follows from one model's shape.
    """
    if engine.device != "cuda" or cell["model"] != "transformer" or cell["width"] < _LEAST_TUNED_WIDTH:
        return
    from fasticl_kernels.gpu import autotune

    with seeded(0):
        autotune.tune(partial(one_layer_step, cell, engine), cache_folder() / "tiles")


def one_layer_step(cell: Cell, engine: Engine) -> Callable[[], object]:
    """A call that takes random rows forward and back through the first layer of a stack that fills a card."""
    rows = cell["batch"], cell.layout.tokens, cell["width"]
    models = max(1, _TUNED_STREAM // math.prod(rows))
    normal = partial(torch.randn, device=engine.device)
    first = [parameter for parameter in cell.model.parameters if parameter.name.startswith("blocks.0.")]
    weights = {name: (normal(models, *shape) / 10).requires_grad_() for name, shape, _ in first}
    x, seeds = normal(models, *rows).requires_grad_(), torch.arange(models, device=engine.device)
    settings, counters = dict(cell.model.settings) | {"layers": 1}, Counters(seeds, seeds.new_zeros(()))

    @torch.enable_grad()
    def step() -> object:
        out = fused(cell).body(settings, engine.dtype, weights, x, counters)
        return torch.autograd.grad(out, [x, *weights.values()], out.detach())

    return step
