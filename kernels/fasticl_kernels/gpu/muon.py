"""The Newton-Schulz iteration on a matrix whose Gram matrix fits in registers."""

import triton
import triton.language as tl
from torch import Tensor

from fasticl_kernels import newton_schulz
from fasticl_kernels.gpu.launch import launch, operator, padded
from fasticl_kernels.gpu.tiles import dot, load, store

STEPS, LEAST_NORM = tl.constexpr(newton_schulz.STEPS), tl.constexpr(newton_schulz.LEAST_NORM)
LINEAR, CUBIC, QUINTIC = (
    tl.constexpr(newton_schulz.LINEAR),
    tl.constexpr(newton_schulz.CUBIC),
    tl.constexpr(newton_schulz.QUINTIC),
)


@triton.jit
def _orthogonalise(
    x_ptr: tl.tensor, out_ptr: tl.tensor,
    LONG: tl.constexpr, SHORT: tl.constexpr, LONG_STRIDE: tl.constexpr, SHORT_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns one matrix, seen as [LONG, SHORT], and iterates on it in `out`, BLOCK_ROWS rows at a time."""
    offset = tl.program_id(0).to(tl.int64) * LONG * SHORT
    x = (x_ptr + offset, LONG, SHORT, LONG_STRIDE, SHORT_STRIDE)
    out = (out_ptr + offset, LONG, SHORT, LONG_STRIDE, SHORT_STRIDE)
    row, column = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK)

    squares = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    for start in range(0, LONG, BLOCK_ROWS):
        tile = load(x, start + row, column)
        squares += tile * tile
    norm = tl.sqrt_rn(tl.sum(squares))
    norm = tl.where(norm < LEAST_NORM, LEAST_NORM, norm)  # NaN stays NaN
    for start in range(0, LONG, BLOCK_ROWS):
        store(out, start + row, column, load(x, start + row, column) / norm)

    for _ in range(STEPS):
        tl.debug_barrier()  # each thread now reads what others have stored
        gram = tl.zeros((BLOCK, BLOCK), tl.float32)
        for start in range(0, LONG, BLOCK_ROWS):
            tile = load(out, start + row, column)
            gram = dot(tl.trans(tile), tile, gram)
        factor = dot(gram * QUINTIC, gram, gram * CUBIC)
        for start in range(0, LONG, BLOCK_ROWS):
            tile = load(out, start + row, column)
            tile = dot(tile, factor, tile * LINEAR)
            tl.debug_barrier()  # no thread overwrites a row that another has yet to read
            store(out, start + row, column, tile)


@operator
def orthogonalise(x: Tensor) -> Tensor:
    models, count, rows, columns = x.shape
    long, short, strides = (rows, columns, (columns, 1)) if rows >= columns else (columns, rows, (1, columns))
    out, block = x.new_empty(x.shape), padded(short)
    launch(
        _orthogonalise, models * count, (x,), (out,), LONG=long, SHORT=short, LONG_STRIDE=strides[0],
        SHORT_STRIDE=strides[1], BLOCK_ROWS=16, BLOCK=block, num_warps={16: 1, 32: 4, 64: 8}[block], num_stages=1,
    )  # fmt: skip
    return out
