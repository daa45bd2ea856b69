"""The random numbers of `fasticl_kernels.philox` as device functions, and the `dropout` and `random_words` ops."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fasticl_kernels.gpu.launch import blocks, launch, operator, padded
from fasticl_kernels.gpu.tiles import load, split_program, store
from fasticl_kernels.philox import Stream, drop_threshold

DROPOUT_STREAM = tl.constexpr(int(Stream.DROPOUT))


@triton.jit
def philox(
    seed: tl.tensor, stream: tl.tensor, draw: tl.tensor, index: tl.tensor, step: tl.tensor, block: tl.tensor
) -> tl.tuple:
    """The four uint32 words of each block. Arguments broadcast."""
    key = tl.cast(seed, tl.int64) | (tl.cast(stream, tl.int64) << 32)
    return tl.philox(
        key, tl.cast(block, tl.uint32), tl.cast(draw, tl.uint32), tl.cast(index, tl.uint32), tl.cast(step, tl.uint32)
    )


@triton.jit
def words(
    seed: tl.tensor, stream: tl.tensor, draw: tl.tensor, index: tl.tensor, step: tl.tensor, element: tl.tensor
) -> tl.tensor:
    """Returns the words at the indices `element` of one draw, as int64."""
    w0, w1, w2, w3 = philox(seed, stream, draw, index, step, element >> 2)
    odd = (element & 1) == 1
    return tl.where((element & 2) == 0, tl.where(odd, w1, w0), tl.where(odd, w3, w2)).to(tl.int64)


@triton.jit
def to_uniform(word: tl.tensor) -> tl.tensor:
    return ((word >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)


@triton.jit
def normals(
    seed: tl.tensor, stream: tl.tensor, draw: tl.tensor, index: tl.tensor, step: tl.tensor, element: tl.tensor
) -> tl.tensor:
    """Returns the standard normals at the indices `element` of one draw."""
    w0, w1, w2, w3 = philox(seed, stream, draw, index, step, element >> 2)
    first_pair = (element & 2) == 0
    radius = tl.sqrt(-2 * tl.log(to_uniform(tl.where(first_pair, w0, w2))))
    angle = 6.283185307179586 * to_uniform(tl.where(first_pair, w1, w3))
    return radius * tl.where((element & 1) == 0, tl.cos(angle), tl.sin(angle))


@triton.jit
def drop_factors(
    dropout: tl.tuple, model: tl.tensor, sequence: tl.tensor, row: tl.tensor, first_column: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the dropout multipliers [rows, BLOCK], each 0 or 1 / (1 - rate), for the columns from `first_column`.

    `first_column` must be a multiple of 8. `dropout` is (seeds_ptr, step_ptr, site, threshold, scale). `sequence` is a
    scalar or [rows, 1], and `row` is [rows].
    """
    block = row[:, None] * ((columns + 7) // 8) + first_column // 8 + tl.arange(0, BLOCK // 8)[None, :]
    seed, step = tl.load(dropout[0] + model), tl.load(dropout[1])
    w0, w1, w2, w3 = philox(seed, DROPOUT_STREAM, dropout[2], sequence, step, block)
    word = tl.interleave(tl.interleave(w0, w2), tl.interleave(w1, w3))
    bits = tl.interleave(word & 0xFFFF, word >> 16).to(tl.int32)
    return tl.where(bits >= dropout[3], dropout[4], 0.0)


def drop_scalars(rate: float, site: int) -> tuple[int, int, float]:
    """Returns a kernel's dropout arguments: `site`, `threshold` and `scale`."""
    return site, drop_threshold(rate), 1 / (1 - rate)


@triton.jit(do_not_specialize=["rows", "length", "site", "threshold"])
def _dropout(
    x_ptr: tl.tensor, seeds_ptr: tl.tensor, step_ptr: tl.tensor, out_ptr: tl.tensor, rows: int, length: int, site: int,
    threshold: int, scale: float,
    D: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """out = dropout(x), both [M, rows, D] with rows = B * length. One program owns BLOCK_ROWS rows of one model."""
    model, tile = split_program(tl.cdiv(rows, BLOCK_ROWS))
    first, row = tile * BLOCK_ROWS, tl.arange(0, BLOCK_ROWS)
    offset = (model * rows + first) * D
    sequence, token = (first + row)[:, None] // length, (first + row) % length
    for start in range(0, D, BLOCK_D):
        column = start + tl.arange(0, BLOCK_D)
        factors = drop_factors((seeds_ptr, step_ptr, site, threshold, scale), model, sequence, token, start, D, BLOCK_D)
        x = load((x_ptr + offset, rows - first, D, D, 1), row, column)
        store((out_ptr + offset, rows - first, D, D, 1), row, column, x.to(tl.float32) * factors)


@operator
def dropout(x: Tensor, seeds: Tensor, step: Tensor, rate: float, site: int) -> Tensor:
    models, batch, length, width = x.shape
    out, block = x.new_empty(x.shape), min(padded(width), 128)
    launch(
        _dropout, models * blocks(batch * length, 2048 // block), (x, seeds, step), (out,),
        batch * length, length, *drop_scalars(rate, site), D=width, BLOCK_ROWS=2048 // block, BLOCK_D=block,
    )  # fmt: skip
    return out


def _save_dropout(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, seeds, step, *ctx.scalars = inputs
    ctx.save_for_backward(seeds, step)


def _dropout_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return dropout(grad, *ctx.saved_tensors, *ctx.scalars), None, None, None, None


dropout.register_autograd(_dropout_gradients, setup_context=_save_dropout)


@triton.jit(do_not_specialize=["seed", "stream", "draw", "sequences", "count"])
def _random_words(
    index_ptr: tl.tensor, step_ptr: tl.tensor, out_ptr: tl.tensor, seed: int, stream: int, draw: int, sequences: int,
    count: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out [sequences, count] from index and step [sequences]. One program owns BLOCK words."""
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sequence = element // count
    inside = sequence < sequences
    index, step = (
        tl.load(index_ptr + sequence, mask=inside, other=0),
        tl.load(step_ptr + sequence, mask=inside, other=0),
    )
    tl.store(out_ptr + element, words(seed, stream, draw, index, step, element % count), mask=inside)


@operator
def random_words(seed: int, stream: int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    out = index.new_empty(index.shape[0], count)
    launch(
        _random_words, blocks(out.numel(), 512), (index, step), (out,), seed, stream, draw, *out.shape, BLOCK=512
    )  # fmt: skip
    return out
