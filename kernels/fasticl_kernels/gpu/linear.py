"""Layer norm fused with a linear layer, and a linear layer fused with dropout and the residual.

Activations are [M, rows, features] with rows = B * T. One program owns BLOCK_ROWS rows of one model, so no tile mixes
two models. A backward op returns its parameters' gradients packed into fp32 tensors, which the autograd formula splits.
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
from fasticl_kernels.gpu.tuning import layer_tiles, span_rows, weight_tiles


@triton.jit(do_not_specialize=["rows"])
def _norm_linear_forward(
    x_ptr: tl.tensor, gain_ptr: tl.tensor, shift_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor,
    out_ptr: tl.tensor, normed_ptr: tl.tensor, rows: int,
    D: tl.constexpr, N: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """normed [M, rows, D] = norm(x), and out [M, rows, N] = normed weight^T + bias, for weight [M, N, D]."""
    model, tile = split_program(tl.cdiv(rows, BLOCK_ROWS))
    first, remaining = model * rows + tile * BLOCK_ROWS, rows - tile * BLOCK_ROWS
    row, d = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_D)
    normed_rows, weight = (normed_ptr + first * D, remaining, D, D, 1), (weight_ptr + model * N * D, N, D, D, 1)

    x = load((x_ptr + first * D, remaining, D, D, 1), row, d)
    normed = store_rounded(normed_rows, row, d, norm(x, gain_ptr + model * D, shift_ptr + model * D, d, D))
    for start in range(0, N, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        out = dot_transposed(normed, normed_rows, row, load(weight, n, d), weight, n)
        out += tl.load(bias_ptr + model * N + n, mask=n < N, other=0.0)[None, :]
        store((out_ptr + first * N, remaining, N, N, 1), row, n, out)


@triton.jit(do_not_specialize=["rows"])
def _norm_linear_backward(
    grad_ptr: tl.tensor, x_ptr: tl.tensor, gain_ptr: tl.tensor, weight_ptr: tl.tensor, grad_x_ptr: tl.tensor,
    parts_ptr: tl.tensor, rows: int,
    D: tl.constexpr, N: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """grad_x [M, rows, D] from grad [M, rows, N]; parts [M, tiles, 2, D] add up to the gain's and shift's gradients."""
    model, tile = split_program(tl.cdiv(rows, BLOCK_ROWS))
    first, remaining = model * rows + tile * BLOCK_ROWS, rows - tile * BLOCK_ROWS
    row, d = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_D)

    grad_normed = tl.zeros((BLOCK_ROWS, BLOCK_D), tl.float32)
    for start in range(0, N, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        grad = load((grad_ptr + first * N, remaining, N, N, 1), row, n)
        grad_normed = dot(grad, load((weight_ptr + model * N * D, N, D, D, 1), n, d), grad_normed)
    x = load((x_ptr + first * D, remaining, D, D, 1), row, d)
    parts_ptr += tl.program_id(0).to(tl.int64) * 2 * D
    grad_x = norm_backward(grad_normed, x, gain_ptr + model * D, parts_ptr, d, D)
    store((grad_x_ptr + first * D, remaining, D, D, 1), row, d, grad_x)


@triton.jit(do_not_specialize=["rows", "length", "site", "threshold"])
def _linear_residual_forward(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, residual_ptr: tl.tensor, seeds_ptr: tl.tensor,
    step_ptr: tl.tensor, out_ptr: tl.tensor, rows: int, length: int, site: int, threshold: int, scale: float,
    D: tl.constexpr, N: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """out [M, rows, D] = residual + dropout(x weight^T + bias), for x [M, rows, N] and weight [M, D, N]."""
    model, tile = split_program(tl.cdiv(rows, BLOCK_ROWS))
    first, remaining = model * rows + tile * BLOCK_ROWS, rows - tile * BLOCK_ROWS
    row, d = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_D)

    out = tl.zeros((BLOCK_ROWS, BLOCK_D), tl.float32)
    for start in range(0, N, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        x = load((x_ptr + first * N, remaining, N, N, 1), row, n)
        out = dot(x, load((weight_ptr + model * D * N, N, D, 1, N), n, d), out)
    out += tl.load(bias_ptr + model * D + d, mask=d < D, other=0.0)[None, :]
    if seeds_ptr is not None:
        model_row, dropout = tile * BLOCK_ROWS + row, (seeds_ptr, step_ptr, site, threshold, scale)
        out *= drop_factors(dropout, model, model_row[:, None] // length, model_row % length, 0, D, BLOCK_D)
    out += load((residual_ptr + first * D, remaining, D, D, 1), row, d)
    store((out_ptr + first * D, remaining, D, D, 1), row, d, out)


@triton.jit(do_not_specialize=["rows", "length", "site", "threshold"])
def _linear_residual_backward(
    grad_ptr: tl.tensor, weight_ptr: tl.tensor, seeds_ptr: tl.tensor, step_ptr: tl.tensor, grad_x_ptr: tl.tensor,
    dropped_ptr: tl.tensor, rows: int, length: int, site: int, threshold: int, scale: float,
    D: tl.constexpr, N: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """dropped [M, rows, D] = dropout(grad) in the weight's dtype, and grad_x [M, rows, N] = dropped weight."""
    model, tile = split_program(tl.cdiv(rows, BLOCK_ROWS))
    first, remaining = model * rows + tile * BLOCK_ROWS, rows - tile * BLOCK_ROWS
    row, d = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_D)
    dropped_rows, weight_t = (dropped_ptr + first * D, remaining, D, D, 1), (weight_ptr + model * D * N, N, D, 1, N)

    grad = load((grad_ptr + first * D, remaining, D, D, 1), row, d)
    if seeds_ptr is not None:
        model_row, dropout = tile * BLOCK_ROWS + row, (seeds_ptr, step_ptr, site, threshold, scale)
        grad *= drop_factors(dropout, model, model_row[:, None] // length, model_row % length, 0, D, BLOCK_D)
    dropped = store_rounded(dropped_rows, row, d, grad)
    for start in range(0, N, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        grad_x = dot_transposed(dropped, dropped_rows, row, load(weight_t, n, d), weight_t, n)
        store((grad_x_ptr + first * N, remaining, N, N, 1), row, n, grad_x)


@triton.jit(do_not_specialize=["rows", "span"])
def _linear_weights(
    grad_ptr: tl.tensor, x_ptr: tl.tensor, parts_ptr: tl.tensor, rows: int, span: int,
    N: tl.constexpr, K: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """parts [M, spans, N * K + N] = grad^T x and then grad's column sums, for grad [M, rows, N] and x [M, rows, K].

    One program owns a tile of the weight over one span of rows. Adjacent programs read the same span, from cache.
    """
    tiles_k, spans = (K + BLOCK_K - 1) // BLOCK_K, tl.cdiv(rows, span)
    part, tile = split_program((N + BLOCK_N - 1) // BLOCK_N * tiles_k)
    model, begin = part // spans, (part % spans).to(tl.int32) * span
    n, k = tile // tiles_k * BLOCK_N + tl.arange(0, BLOCK_N), tile % tiles_k * BLOCK_K + tl.arange(0, BLOCK_K)
    row = tl.arange(0, BLOCK_ROWS)

    grad_weight = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    grad_bias = tl.zeros((BLOCK_N, BLOCK_ROWS), tl.float32)
    for start in range(begin, tl.minimum(begin + span, rows), BLOCK_ROWS):
        first = model * rows + start
        grad_t = load((grad_ptr + first * N, N, rows - start, 1, N), n, row)
        grad_weight = dot(grad_t, load((x_ptr + first * K, rows - start, K, K, 1), row, k), grad_weight)
        grad_bias += grad_t.to(tl.float32)
    parts_ptr += part * (N * K + N)
    store((parts_ptr, N, K, K, 1), n, k, grad_weight)
    tl.store(parts_ptr + N * K + n, tl.sum(grad_bias, 1), mask=n < tl.where(tile % tiles_k == 0, N, 0))


def weight_parts(grad: Tensor, x: Tensor) -> Tensor:
    """Returns partial sums of the gradients of a weight and its bias, packed as [M, spans, N * K + N]."""
    (models, batch, length, outputs), inputs = grad.shape, x.shape[3]
    rows, tiles = batch * length, weight_tiles(outputs, inputs, x.dtype)
    parts = new_parts(x, blocks(rows, span_rows(rows)), outputs * inputs + outputs)
    programs = models * parts.shape[1] * blocks(outputs, tiles["BLOCK_N"]) * blocks(inputs, tiles["BLOCK_K"])
    launch(_linear_weights, programs, (grad, x), (parts,), rows, span_rows(rows), N=outputs, K=inputs, **tiles)
    return parts


def _unpack(packed: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    size = weight.shape[1] * weight.shape[2]
    return packed[:, :size].view(weight.shape).to(weight.dtype), packed[:, size:]


@operator
def norm_linear(x: Tensor, gain: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    (models, batch, length, width), outputs = x.shape, weight.shape[1]
    rows, tiles = batch * length, layer_tiles("linear", width, weight.dtype)
    out, normed = weight.new_empty(models, batch, length, outputs), weight.new_empty(x.shape)
    launch(
        _norm_linear_forward, models * blocks(rows, tiles["BLOCK_ROWS"]), (x, gain, shift, weight, bias),
        (out, normed), rows, D=width, N=outputs, **tiles,
    )  # fmt: skip
    return out, normed


@operator
def norm_linear_backward(
    grad: Tensor, x: Tensor, gain: Tensor, weight: Tensor, normed: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    models, batch, length, width = x.shape
    rows, tiles = batch * length, layer_tiles("linear", width, weight.dtype)
    grad_x, parts = x.new_empty(x.shape), new_parts(x, blocks(rows, tiles["BLOCK_ROWS"]), 2 * width)
    launch(
        _norm_linear_backward, models * parts.shape[1], (grad, x, gain, weight), (grad_x, parts),
        rows, D=width, N=weight.shape[1], **tiles,
    )  # fmt: skip
    return grad_x, sum_parts(parts), sum_parts(weight_parts(grad, normed), few=True)


def _save_norm_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gain, _, weight, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would allocate a zero gradient for `normed`
    ctx.save_for_backward(x, gain, weight, output[1])


def _norm_linear_gradients(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, ...]:
    x, gain, weight, normed = ctx.saved_tensors
    grad_x, vectors, packed = norm_linear_backward(grad, x, gain, weight, normed)
    return grad_x, *vectors.chunk(2, dim=1), *_unpack(packed, weight)


norm_linear.register_autograd(_norm_linear_gradients, setup_context=_save_norm_linear)


@operator
def linear_residual(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor,
    seeds: Tensor | None, step: Tensor | None, rate: float, site: int,
) -> Tensor:  # fmt: skip
    models, batch, length, width = residual.shape
    rows, tiles = batch * length, layer_tiles("linear", width, weight.dtype)
    out = residual.new_empty(residual.shape)
    launch(
        _linear_residual_forward, models * blocks(rows, tiles["BLOCK_ROWS"]), (x, weight, bias, residual, seeds, step),
        (out,), rows, length, *drop_scalars(rate, site), D=width, N=x.shape[3], **tiles,
    )  # fmt: skip
    return out


@operator
def linear_residual_backward(
    grad: Tensor, x: Tensor, weight: Tensor, seeds: Tensor | None, step: Tensor | None, rate: float, site: int
) -> tuple[Tensor, Tensor]:
    models, batch, length, width = grad.shape
    rows, tiles = batch * length, layer_tiles("linear", width, weight.dtype)
    grad_x, dropped = x.new_empty(x.shape), x.new_empty(grad.shape)
    launch(
        _linear_residual_backward, models * blocks(rows, tiles["BLOCK_ROWS"]), (grad, weight, seeds, step),
        (grad_x, dropped), rows, length, *drop_scalars(rate, site), D=width, N=x.shape[3], **tiles,
    )  # fmt: skip
    return grad_x, sum_parts(weight_parts(dropped, x), few=True)


def _save_linear_residual(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, _, seeds, step, *ctx.scalars = inputs
    ctx.save_for_backward(x, weight, seeds, step)


def _linear_residual_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, seeds, step = ctx.saved_tensors
    grad_x, packed = linear_residual_backward(grad, x, weight, seeds, step, *ctx.scalars)
    return grad_x, *_unpack(packed, weight), grad, None, None, None, None


linear_residual.register_autograd(_linear_residual_gradients, setup_context=_save_linear_residual)
