"""Layer norm, MLP and residual in one kernel. The hidden layer, F / D times the size of x, is never stored.

    x, out, grad     [M, rows, D]  fp32; rows = B * T
    normed, dropped  [M, rows, D]  norm(x) and dropout(grad), in the matrices' dtype
    up, down         [M, F, D], [M, D, F]

ReLU uses a comparison, because a GPU's maximum would turn a diverged model's NaN into 0. GELU is GPT-2's tanh
approximation, written as x sigmoid(a x + b x^3).
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fasticl_kernels.gpu.launch import blocks, launch, operator
from fasticl_kernels.gpu.norm import norm, norm_backward
from fasticl_kernels.gpu.random import drop_factors, drop_scalars
from fasticl_kernels.gpu.sums import new_parts, sum_parts
from fasticl_kernels.gpu.tiles import dot, dot_transposed, load, split_program, store, store_rounded
from fasticl_kernels.gpu.tuning import SPANS, layer_tiles, span_rows

_A, _B = tl.constexpr(1.59576912161), tl.constexpr(1.59576912161 * 0.044715)


@triton.jit
def _activate(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    return x * tl.sigmoid(x * (_A + _B * x * x)) if GELU else tl.where(x <= 0, 0.0, x)


@triton.jit
def _activation_backward(grad: tl.tensor, x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """Returns the gradient of the activation's input `x`, given the gradient of its output."""
    if GELU:
        gate = tl.sigmoid(x * (_A + _B * x * x))
        grad *= gate + x * gate * (1 - gate) * (_A + 3 * _B * x * x)
    else:
        grad = tl.where(x <= 0, 0.0, grad)
    return grad


@triton.jit
def mlp_forward(
    normed: tl.tensor, normed_rows: tl.tuple, up_ptr: tl.tensor, up_bias_ptr: tl.tensor, down_ptr: tl.tensor,
    model: tl.tensor, D: tl.constexpr, F: tl.constexpr, BLOCK_N: tl.constexpr, GELU: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns activation(normed up^T + up_bias) down^T, computed BLOCK_N hidden units at a time.

    `normed` is a tile that holds the first rows of the matrix `normed_rows`.
    """
    row, d = tl.arange(0, normed.shape[0]), tl.arange(0, normed.shape[1])
    up, down_t = (up_ptr + model * F * D, F, D, D, 1), (down_ptr + model * F * D, F, D, 1, F)
    out = tl.zeros(normed.shape, tl.float32)
    for start in range(0, F, BLOCK_N):
        f = start + tl.arange(0, BLOCK_N)
        hidden = dot_transposed(normed, normed_rows, row, load(up, f, d), up, f)
        hidden += tl.load(up_bias_ptr + model * F + f, mask=f < F, other=0.0)[None, :]
        out = dot(_activate(hidden, GELU).to(normed.dtype), load(down_t, f, d), out)
    return out


@triton.jit
def dropout_backward(
    grad_rows: tl.tuple, dropped_rows: tl.tuple, sums_ptr: tl.tensor, seeds_ptr: tl.tensor, dropout: tl.tuple,
    model: tl.tensor, tile: tl.tensor, length: tl.tensor,
    D: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Stores dropout(grad) for one tile, and its column sums. `dropout` is (step_ptr, site, threshold, scale).

    The tile is processed in two slices, because its gradients and its random bits would not fit in registers together.
    """
    SLICE: tl.constexpr = BLOCK_ROWS // 2
    sums, d = tl.zeros((SLICE, BLOCK_D), tl.float32), tl.arange(0, BLOCK_D)
    for start in tl.range(0, BLOCK_ROWS, SLICE, num_stages=1):
        row = start + tl.arange(0, SLICE)
        grad = load(grad_rows, row, d).to(tl.float32)
        if seeds_ptr is not None:
            model_row, full_dropout = (
                tile * BLOCK_ROWS + row,
                (seeds_ptr, dropout[0], dropout[1], dropout[2], dropout[3]),
            )
            grad *= drop_factors(full_dropout, model, model_row[:, None] // length, model_row % length, 0, D, BLOCK_D)
        store(dropped_rows, row, d, grad)
        sums += grad
    tl.store(sums_ptr + d, tl.sum(sums, 0), mask=d < D)
    tl.debug_barrier()  # each thread now reads what others have stored


@triton.jit
def mlp_backward(
    grad: tl.tensor, grad_rows: tl.tuple, normed: tl.tensor, normed_rows: tl.tuple, up_ptr: tl.tensor,
    up_bias_ptr: tl.tensor, down_ptr: tl.tensor, model: tl.tensor,
    D: tl.constexpr, F: tl.constexpr, BLOCK_N: tl.constexpr, GELU: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the gradient of `normed`, given the gradient of the result of `mlp_forward`."""
    row, d = tl.arange(0, normed.shape[0]), tl.arange(0, normed.shape[1])
    up, down_t = (up_ptr + model * F * D, F, D, D, 1), (down_ptr + model * F * D, F, D, 1, F)
    grad_normed = tl.zeros(normed.shape, tl.float32)
    for start in range(0, F, BLOCK_N):
        f = start + tl.arange(0, BLOCK_N)
        up_tile = load(up, f, d)
        hidden = dot_transposed(normed, normed_rows, row, up_tile, up, f)
        hidden += tl.load(up_bias_ptr + model * F + f, mask=f < F, other=0.0)[None, :]
        grad_hidden = dot_transposed(grad, grad_rows, row, load(down_t, f, d), down_t, f)
        grad_normed = dot(_activation_backward(grad_hidden, hidden, GELU).to(normed.dtype), up_tile, grad_normed)
    return grad_normed


@triton.jit(do_not_specialize=["rows", "length", "site", "threshold"])
def _norm_mlp_forward(
    x_ptr: tl.tensor, gain_ptr: tl.tensor, shift_ptr: tl.tensor, up_ptr: tl.tensor, up_bias_ptr: tl.tensor,
    down_ptr: tl.tensor, down_bias_ptr: tl.tensor, seeds_ptr: tl.tensor, step_ptr: tl.tensor, out_ptr: tl.tensor,
    normed_ptr: tl.tensor, rows: int, length: int, site: int, threshold: int, scale: float,
    D: tl.constexpr, F: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    GELU: tl.constexpr,
) -> None:  # fmt: skip
    """out = x + dropout(activation(normed up^T + up_bias) down^T + down_bias), for BLOCK_ROWS rows of one model."""
    model, tile = split_program(tl.cdiv(rows, BLOCK_ROWS))
    offset, remaining = (model * rows + tile * BLOCK_ROWS) * D, rows - tile * BLOCK_ROWS
    row, d = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_D)
    x_rows, normed_rows = (x_ptr + offset, remaining, D, D, 1), (normed_ptr + offset, remaining, D, D, 1)

    normed = store_rounded(
        normed_rows, row, d, norm(load(x_rows, row, d), gain_ptr + model * D, shift_ptr + model * D, d, D)
    )
    out = mlp_forward(normed, normed_rows, up_ptr, up_bias_ptr, down_ptr, model, D, F, BLOCK_N, GELU)
    out += tl.load(down_bias_ptr + model * D + d, mask=d < D, other=0.0)[None, :]
    if seeds_ptr is not None:
        model_row, dropout = tile * BLOCK_ROWS + row, (seeds_ptr, step_ptr, site, threshold, scale)
        out *= drop_factors(dropout, model, model_row[:, None] // length, model_row % length, 0, D, BLOCK_D)
    out += load(x_rows, row, d)  # reloaded from cache, since keeping it would take as many registers as `out`
    store((out_ptr + offset, remaining, D, D, 1), row, d, out)


@triton.jit(do_not_specialize=["rows", "length", "site", "threshold"])
def _norm_mlp_backward(
    grad_ptr: tl.tensor, x_ptr: tl.tensor, normed_ptr: tl.tensor, gain_ptr: tl.tensor, up_ptr: tl.tensor,
    up_bias_ptr: tl.tensor, down_ptr: tl.tensor, seeds_ptr: tl.tensor, step_ptr: tl.tensor, grad_x_ptr: tl.tensor,
    dropped_ptr: tl.tensor, parts_ptr: tl.tensor, rows: int, length: int, site: int, threshold: int, scale: float,
    D: tl.constexpr, F: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    GELU: tl.constexpr,
) -> None:  # fmt: skip
    """grad_x for BLOCK_ROWS rows. parts [M, tiles, 3, D] add up to the gradients of gain, shift and down_bias."""
    model, tile = split_program(tl.cdiv(rows, BLOCK_ROWS))
    offset, remaining = (model * rows + tile * BLOCK_ROWS) * D, rows - tile * BLOCK_ROWS
    row, d = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_D)
    grad_rows, dropped_rows = (grad_ptr + offset, remaining, D, D, 1), (dropped_ptr + offset, remaining, D, D, 1)
    normed_rows = (normed_ptr + offset, remaining, D, D, 1)
    parts_ptr += tl.program_id(0).to(tl.int64) * 3 * D

    dropout = (step_ptr, site, threshold, scale)
    dropout_backward(
        grad_rows, dropped_rows, parts_ptr + 2 * D, seeds_ptr, dropout, model, tile, length, D, BLOCK_ROWS, BLOCK_D
    )
    dropped, normed = load(dropped_rows, row, d), load(normed_rows, row, d)

    grad_normed = mlp_backward(
        dropped, dropped_rows, normed, normed_rows, up_ptr, up_bias_ptr, down_ptr, model, D, F, BLOCK_N, GELU
    )
    x = load((x_ptr + offset, remaining, D, D, 1), row, d)
    grad_x = norm_backward(grad_normed, x, gain_ptr + model * D, parts_ptr, d, D)
    store((grad_x_ptr + offset, remaining, D, D, 1), row, d, grad_x + load(grad_rows, row, d))


@triton.jit(do_not_specialize=["rows", "span"])
def _norm_mlp_weights(
    dropped_ptr: tl.tensor, normed_ptr: tl.tensor, up_ptr: tl.tensor, up_bias_ptr: tl.tensor, down_ptr: tl.tensor,
    parts_ptr: tl.tensor, rows: int, span: int,
    D: tl.constexpr, F: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    GELU: tl.constexpr,
) -> None:  # fmt: skip
    """parts [M, spans, 2 * F * D + F] add up to the gradients of up, down and up_bias.

    One program owns BLOCK_N hidden units over one span of rows. It recomputes them transposed, so that each
    product's result is the next one's left operand and stays in registers.
    """
    spans = tl.cdiv(rows, span)
    part, tile = split_program((F + BLOCK_N - 1) // BLOCK_N)
    model, begin = part // spans, (part % spans).to(tl.int32) * span
    row, d, f = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_D), tile * BLOCK_N + tl.arange(0, BLOCK_N)
    up, down_t = (up_ptr + model * F * D, F, D, D, 1), (down_ptr + model * F * D, F, D, 1, F)
    up_tile, down_tile = load(up, f, d), load(down_t, f, d)
    bias = tl.load(up_bias_ptr + model * F + f, mask=f < F, other=0.0)

    grad_up, grad_down_t = tl.zeros((BLOCK_N, BLOCK_D), tl.float32), tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    grad_bias = tl.zeros((BLOCK_N,), tl.float32)
    for start in range(begin, tl.minimum(begin + span, rows), BLOCK_ROWS):
        offset = (model * rows + start) * D
        normed_rows = (normed_ptr + offset, rows - start, D, D, 1)
        dropped_rows = (dropped_ptr + offset, rows - start, D, D, 1)
        normed, dropped = load(normed_rows, row, d), load(dropped_rows, row, d)
        hidden = dot_transposed(up_tile, up, f, normed, normed_rows, row) + bias[:, None]  # [units, rows]
        grad_down_t = dot(_activate(hidden, GELU).to(normed.dtype), dropped, grad_down_t)
        grad_hidden = _activation_backward(
            dot_transposed(down_tile, down_t, f, dropped, dropped_rows, row), hidden, GELU
        )
        grad_up = dot(grad_hidden.to(normed.dtype), normed, grad_up)
        grad_bias += tl.sum(grad_hidden, 1)
    parts_ptr += part * (2 * F * D + F)
    store((parts_ptr, F, D, D, 1), f, d, grad_up)
    store((parts_ptr + F * D, F, D, 1, F), f, d, grad_down_t)
    tl.store(parts_ptr + 2 * F * D + f, grad_bias, mask=f < F)


def mlp_weight_parts(
    dropped: Tensor, normed: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, gelu: bool, spans: int = SPANS
) -> Tensor:
    """Returns partial sums of the gradients of up, down and up_bias, as [M, at most `spans`, 2 * F * D + F]."""
    (models, batch, length, width), hidden = normed.shape, up.shape[1]
    rows, tiles = batch * length, layer_tiles("mlp_weights", width, up.dtype, gelu)
    span = span_rows(rows, spans)
    parts = new_parts(normed, blocks(rows, span), 2 * hidden * width + hidden)
    launch(
        _norm_mlp_weights, models * parts.shape[1] * blocks(hidden, tiles["BLOCK_N"]),
        (dropped, normed, up, up_bias, down), (parts,), rows, span, D=width, F=hidden, GELU=gelu, **tiles,
    )  # fmt: skip
    return parts


@operator
def norm_mlp(
    x: Tensor, gain: Tensor, shift: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor,
    seeds: Tensor | None, step: Tensor | None, rate: float, site: int, gelu: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    models, batch, length, width = x.shape
    rows, tiles = batch * length, layer_tiles("mlp", width, up.dtype)
    out, normed = x.new_empty(x.shape), up.new_empty(x.shape)
    launch(
        _norm_mlp_forward, models * blocks(rows, tiles["BLOCK_ROWS"]),
        (x, gain, shift, up, up_bias, down, down_bias, seeds, step), (out, normed),
        rows, length, *drop_scalars(rate, site), D=width, F=up.shape[1], GELU=gelu, **tiles,
    )  # fmt: skip
    return out, normed


@operator
def norm_mlp_backward(
    grad: Tensor, x: Tensor, normed: Tensor, gain: Tensor, up: Tensor, up_bias: Tensor, down: Tensor,
    seeds: Tensor | None, step: Tensor | None, rate: float, site: int, gelu: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (models, batch, length, width), hidden = x.shape, up.shape[1]
    rows, tiles = batch * length, layer_tiles("mlp_backward", width, up.dtype, gelu)
    grad_x, dropped = x.new_empty(x.shape), up.new_empty(x.shape)
    vectors = new_parts(x, blocks(rows, tiles["BLOCK_ROWS"]), 3 * width)
    launch(
        _norm_mlp_backward, models * vectors.shape[1], (grad, x, normed, gain, up, up_bias, down, seeds, step),
        (grad_x, dropped, vectors), rows, length, *drop_scalars(rate, site), D=width, F=hidden,
        GELU=gelu, **tiles,
    )  # fmt: skip
    return grad_x, sum_parts(vectors), sum_parts(mlp_weight_parts(dropped, normed, up, up_bias, down, gelu), few=True)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gain, _, up, up_bias, down, _, seeds, step, *ctx.scalars = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would allocate a zero gradient for `normed`
    ctx.save_for_backward(x, output[1], gain, up, up_bias, down, seeds, step)


def _gradients(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    x, normed, gain, up, up_bias, down, seeds, step = ctx.saved_tensors
    grad_x, vectors, matrices = norm_mlp_backward(grad, x, normed, gain, up, up_bias, down, seeds, step, *ctx.scalars)
    grad_gain, grad_shift, grad_down_bias = vectors.chunk(3, dim=1)
    hidden, width = up.shape[1:]
    grad_up, grad_down, grad_up_bias = matrices.split([hidden * width, hidden * width, hidden], dim=1)
    grad_up, grad_down = grad_up.view(up.shape).to(up.dtype), grad_down.view(down.shape).to(down.dtype)
    return grad_x, grad_gain, grad_shift, grad_up, grad_up_bias, grad_down, grad_down_bias, *[None] * 5


norm_mlp.register_autograd(_gradients, setup_context=_save)
