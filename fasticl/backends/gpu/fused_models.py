"""The built-in models, implemented with the Triton kernels. Each takes its stack's flat buffer [M, P]."""

import math
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from fasticl.backends.fast_path import FastPath
from fasticl.backends.gpu.self_check import tiles_folder
from fasticl.backends.stack import Engine, Logger
from fasticl.grid.cell import Cell
from fasticl.grid.machine import cores
from fasticl.process import seeded
from fasticl.stacking.model_spec import DropoutCounters, ParameterSpec, Weights, size_of, views_of
from fasticl.tasks.prompts import Layout
from fasticl_kernels import attention, blocks, checks, layers, ssm
from fasticl_kernels.philox import Dropout

_MIN_TUNED_WIDTH = 64  # a narrower model would finish training in the time that tuning takes
_TUNED_STREAM = 1 << 24  # numbers in the residual stream of the stack that is timed


class Body(NamedTuple):
    """The layers between a model's embedding and its read-out. `run` takes (cell, dtype, flat, x, counters)."""

    run: Callable[[Cell, torch.dtype, Tensor, Tensor, DropoutCounters | None], Tensor]
    too_large: Callable[[Cell], str | None]  # returns why the kernels cannot take the cell's sizes, or None
    is_tuned: bool = False  # whether its kernels have tile sizes to tune


def _project(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply x [M, B, T, in] by each model's own matrix, in the matrix's dtype."""
    return (x.flatten(1, 2).to(weight.dtype) @ weight.mT).unflatten(1, x.shape[1:3])


def _norm(weights: Weights, name: str, x: Tensor) -> Tensor:
    gain, shift = (weights[f"{name}.{part}"][:, None, None] for part in ("weight", "bias"))
    return layer_norm(x, x.shape[-1:]) * gain + shift


def _dropout(cell: Cell, counters: DropoutCounters | None, site: int, in_evaluation: bool = False) -> Dropout | None:
    """Return the dropout for one site of the model, or None if it is off."""
    if counters and cell["dropout"] and (counters.training or in_evaluation):
        return Dropout(cell["dropout"], counters.seeds, counters.step, site)
    return None


def _transformer(cell: Cell, dtype: torch.dtype, flat: Tensor, x: Tensor, counters: DropoutCounters | None) -> Tensor:
    x = layers.dropout(x, _dropout(cell, counters, 0) if cell["embed_dropout"] else None)
    if not blocks.takes(x.shape[2], cell["width"], cell["heads"], dtype):
        return _layer_by_layer(cell, dtype, cell.model.views(flat), x, counters)
    dropouts = _dropout(cell, counters, 1, cell["test_dropout"]), _dropout(cell, counters, 2)
    hidden = cell["width"] * cell["mlp_ratio"]
    span = blocks.Span(size_of(_ends(cell)[0]), cell["layers"], cell["qkv_bias"])
    return blocks.flat_blocks(x, cell["heads"], hidden, cell["activation"], dtype, *dropouts, flat, span)


def _layer_by_layer(
    cell: Cell, dtype: torch.dtype, weights: Weights, x: Tensor, counters: DropoutCounters | None
) -> Tensor:
    """Run the transformer's blocks as separate ops, for sizes that the fused block kernel does not take."""

    def pair(layer: int, name: str) -> tuple[Tensor, Any]:
        weight = weights[f"blocks.{layer}.{name}.weight"]
        return weight if name.endswith("norm") else weight.to(dtype), weights.get(f"blocks.{layer}.{name}.bias")

    drop = partial(_dropout, cell, counters)
    for layer in range(cell["layers"]):
        qkv = layers.norm_linear(x, *pair(layer, "attention_norm"), *pair(layer, "qkv"))
        attended = attention.attention(qkv, cell["heads"], drop(3 * layer + 1, cell["test_dropout"]))
        x = layers.linear_residual(attended, *pair(layer, "mix"), x, drop(3 * layer + 2))
        mlp = *pair(layer, "mlp_norm"), *pair(layer, "up"), *pair(layer, "down")
        x = layers.norm_mlp(x, *mlp, drop(3 * layer + 3), cell["activation"])
    return x


def _mamba(cell: Cell, dtype: torch.dtype, flat: Tensor, x: Tensor, counters: DropoutCounters | None) -> Tensor:
    weights, residual = cell.model.views(flat), cell["block"] == "residual"
    for layer in range(cell["layers"]):
        w = {name.removeprefix(f"blocks.{layer}.mixer."): value for name, value in weights.items()}
        w |= {name: w[name].to(dtype) for name in ("in_proj.weight", "x_proj.weight", "out_proj.weight")}
        normed = _norm(weights, f"blocks.{layer}.norm", x) if residual else x
        u, z = _project(normed, w["in_proj.weight"]).chunk(2, dim=-1)
        u = ssm.causal_conv(u, w["conv1d.weight"][:, :, 0], w["conv1d.bias"])
        sizes = [w["dt_proj.weight"].shape[2], cell["state"], cell["state"]]
        low_rank, B, C = _project(u, w["x_proj.weight"]).split(sizes, dim=-1)
        dt = _project(low_rank, w["dt_proj.weight"].to(u.dtype))
        y = ssm.selective_scan(u, dt, -w["A_log"].exp(), B, C, w["D"], z, w["dt_proj.bias"])
        x = x + _project(y, w["out_proj.weight"]) if residual else _project(y, w["out_proj.weight"])
    return x


def _too_many_taps(cell: Cell) -> str | None:
    return f"the Triton kernels take --conv up to {ssm.MAX_TAPS}" if cell["conv"] > ssm.MAX_TAPS else None


_READ_IN_AND_OUT = {"read_in": ("plain", "torch"), "read_out": ("plain", "torch")}
MODELS = {
    "transformer": FastPath(
        Body(_transformer, lambda cell: checks.unsupported(cell["width"], cell["heads"]), is_tuned=True),
        "layers width heads dropout embed_dropout test_dropout qkv_bias "
        "init_scale embed_std readout_std scale_residuals",
        mlp_ratio=range(1, 65),
        activation=("relu", "gelu"),
        init=("fixed", "fan-in"),
        first_head=("random", "previous"),
        **_READ_IN_AND_OUT,
    ),
    "mamba": FastPath(
        Body(_mamba, _too_many_taps), "layers width state conv expand", block=("residual", "bare"), **_READ_IN_AND_OUT
    ),
}


def too_large(cell: Cell) -> str | None:
    """Return why the kernels cannot take the sizes of the cell's model, or None if they can."""
    return MODELS[cell["model"]].code.too_large(cell)


class _SplitEnds(torch.autograd.Function):
    """Returns the flat buffer, and its parts before and after the blocks.

    The backward pass writes those parts' gradients into the full-size gradient that the blocks have already allocated.
    """

    @staticmethod
    def forward(ctx: Any, flat: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor, Tensor]:
        ctx.start, ctx.stop = start, stop
        return flat.view_as(flat), flat[:, :start], flat[:, stop:]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        whole, before, after = grads
        columns = torch.arange(before.shape[1] + after.shape[1], device=whole.device)
        columns = columns.where(columns < ctx.start, columns - ctx.start + ctx.stop)
        whole[:, columns] = torch.cat([before, after], dim=1)  # two slice writes would make Inductor copy it all
        return whole, None, None


def _ends(cell: Cell) -> tuple[list[ParameterSpec], list[ParameterSpec]]:
    """Return the parameters before the blocks, and those after them."""
    runs = groupby(cell.model.parameters, lambda parameter: parameter.name.startswith("blocks."))
    before, after = (list(run) for in_blocks, run in runs if not in_blocks)
    return before, after


def _read_in(layout: Layout, weights: Weights, inputs: Tensor) -> Tensor:
    if layout.symbols:  # multiply by one-hot rows, because the gradient of a look-up needs atomics
        inputs = inputs[..., None] == torch.arange(layout.features, device=inputs.device)
    position = weights.get("position")
    if "embed.bias" in weights:
        x, added = _project(inputs, weights["embed.weight"]), weights["embed.bias"][:, None]
        added = added if position is None else added + position  # summed first, to pass over the rows only once
        return x + added[:, None]
    x = _project(inputs, weights["embed.weight"].mT)  # an embedding table is the transpose of a linear weight
    return x if position is None else x + position[:, None]


def _read_out(weights: Weights, x: Tensor) -> Tensor:
    """Apply the last norm and the read-out. The norm's gain and shift are folded into the much smaller weights."""
    weight, bias = weights["readout.weight"], weights["readout.bias"]
    if "norm.weight" in weights:
        x, bias = layer_norm(x, x.shape[-1:]), bias + (weight * weights["norm.bias"][:, None]).sum(2)
        weight = weight * weights["norm.weight"][:, None]
    return _project(x, weight) + bias[:, None, None]


def forward(cell: Cell, dtype: torch.dtype, flat: Tensor, inputs: Tensor, counters: DropoutCounters | None) -> Tensor:
    """Run the embedding, the model's body and the read-out. The body's matrices are multiplied in `dtype`."""
    first, last = _ends(cell)
    flat, before, after = _SplitEnds.apply(flat, size_of(first), cell.model.size - size_of(last))
    x = _read_in(cell.layout, views_of(first, before), inputs)
    x = MODELS[cell["model"]].code.run(cell, dtype, flat, x, counters)
    return _read_out(views_of(last, after), x[:, :, cell.layout.read])


def tune(cell: Cell, engine: Engine, logger: Logger) -> None:
    """Time tile sizes for the cell's kernels on this GPU, or load stored ones. They take effect in `check_calls`.

    The stack that is timed has one layer, and its number of models depends only on one model's shape.
    """
    if engine.device != "cuda" or not MODELS[cell["model"]].code.is_tuned or cell["width"] < _MIN_TUNED_WIDTH:
        return
    from fasticl_kernels.gpu import autotune, build

    builder = partial(build.build, threads=cores(), progress=partial(logger.track, what="Building kernels to tune"))
    timing = partial(logger.track, what="Timing tiles")
    with seeded(0):
        make_work = partial(one_layer_step, cell, engine)
        autotune.tune(make_work, tiles_folder(), builder, autotune.milliseconds, timing)


def one_layer_step(cell: Cell, engine: Engine, models: int | None = None) -> Callable[[], object]:
    """Return a function that runs one layer forward and backward on random data. By default, `models` fills a GPU."""
    rows, one_layer = (cell["batch"], cell.layout.tokens, cell["width"]), cell.replace(layers=1)
    models = models or max(1, _TUNED_STREAM // math.prod(rows))
    normal = partial(torch.randn, device=engine.device)
    flat, x = (normal(models, one_layer.model.size) / 10).requires_grad_(), normal(models, *rows).requires_grad_()
    body, seeds = MODELS[cell["model"]].code, torch.arange(models, device=engine.device)

    @torch.enable_grad()
    def step() -> object:
        out = body.run(one_layer, engine.dtype, flat, x, DropoutCounters(seeds, seeds.new_zeros(())))
        return torch.autograd.grad(out, [x, flat], out.detach())

    return step
