"""The Newton-Schulz iteration, and Muon's step, on matrices whose Gram matrix fits in registers."""

from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fasticl_kernels import newton_schulz
from fasticl_kernels.gpu.adamw import clip_factor
from fasticl_kernels.gpu.launch import launch, operator, padded
from fasticl_kernels.gpu.tiles import dot, load, split_program, store

STEPS, MIN_NORM = tl.constexpr(newton_schulz.STEPS), tl.constexpr(newton_schulz.MIN_NORM)
LR_SCALE = tl.constexpr(newton_schulz.LR_SCALE)
LINEAR, CUBIC, QUINTIC = (
    tl.constexpr(newton_schulz.LINEAR),
    tl.constexpr(newton_schulz.CUBIC),
    tl.constexpr(newton_schulz.QUINTIC),
)


@triton.jit
def _newton_schulz(matrix: tl.tuple, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Orthogonalises, in place, a tall matrix that this program has just stored, BLOCK_ROWS rows at a time."""
    row, column = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK)
    tl.debug_barrier()  # each thread now reads what others have stored
    squares = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    for start in range(0, matrix[1], BLOCK_ROWS):
        tile = load(matrix, start + row, column)
        squares += tile * tile
    norm = tl.sqrt_rn(tl.sum(squares))
    scale = 1 / tl.where(norm < MIN_NORM, MIN_NORM, norm)  # NaN stays NaN

    for _ in range(STEPS):
        gram = tl.zeros((BLOCK, BLOCK), tl.float32)
        for start in range(0, matrix[1], BLOCK_ROWS):
            tile = load(matrix, start + row, column) * scale
            gram = dot(tl.trans(tile), tile, gram)
        factor = dot(gram * QUINTIC, gram, gram * CUBIC)
        for start in range(0, matrix[1], BLOCK_ROWS):
            tile = load(matrix, start + row, column) * scale
            tile = dot(tile, factor, tile * LINEAR)
            tl.debug_barrier()  # no thread overwrites a row that another has yet to read
            store(matrix, start + row, column, tile)
        scale = 1.0
        tl.debug_barrier()


@triton.jit
def _orthogonalise(
    x_ptr: tl.tensor, out_ptr: tl.tensor,
    LONG: tl.constexpr, SHORT: tl.constexpr, LONG_STRIDE: tl.constexpr, SHORT_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program orthogonalises one matrix, viewed as [LONG, SHORT]."""
    offset = tl.program_id(0).to(tl.int64) * LONG * SHORT
    x = (x_ptr + offset, LONG, SHORT, LONG_STRIDE, SHORT_STRIDE)
    out = (out_ptr + offset, LONG, SHORT, LONG_STRIDE, SHORT_STRIDE)
    row, column = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK)
    for start in range(0, LONG, BLOCK_ROWS):
        store(out, start + row, column, load(x, start + row, column))
    _newton_schulz(out, BLOCK_ROWS, BLOCK)


@triton.jit(do_not_specialize=["size", "count"])
def _muon(
    grads_ptr: tl.tensor, exp_avg_ptr: tl.tensor, hyper_ptr: tl.tensor, lr_ptr: tl.tensor, norm_ptr: tl.tensor,
    matrices_ptr: tl.tensor, params_ptr: tl.tensor, scratch_ptr: tl.tensor, size: int, count: int,
    BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program updates one of a model's `count` matrices, transposed if necessary so that it is tall.

    The iteration runs in `scratch` [M, P], at the matrix's own offset.
    """
    model, _ = split_program(count)
    matrices_ptr += tl.program_id(0).to(tl.int64) * 3
    first = model * size + tl.load(matrices_ptr)
    rows, columns = tl.load(matrices_ptr + 1).to(tl.int32), tl.load(matrices_ptr + 2).to(tl.int32)
    long, short = tl.maximum(rows, columns), tl.minimum(rows, columns)
    long_stride, short_stride = tl.where(rows >= columns, columns, 1), tl.where(rows >= columns, 1, columns)
    direction = (scratch_ptr + first, long, short, short, 1)
    row, column = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK)

    one_minus_beta1, clip_scale = (
        tl.load(hyper_ptr + model * 5),
        clip_factor(tl.load(norm_ptr + model), hyper_ptr + model * 5),
    )
    for start in range(0, long, BLOCK_ROWS):
        exp_avg = load((exp_avg_ptr + first, long, short, long_stride, short_stride), start + row, column)
        grad = load((grads_ptr + first, long, short, long_stride, short_stride), start + row, column) * clip_scale
        store(direction, start + row, column, exp_avg + one_minus_beta1 * (grad - exp_avg))
    _newton_schulz(direction, BLOCK_ROWS, BLOCK)

    params = (params_ptr + first, long, short, long_stride, short_stride)
    step_size = tl.load(lr_ptr + model) * LR_SCALE * tl.sqrt_rn(long.to(tl.float32))
    for start in range(0, long, BLOCK_ROWS):
        updated = load(params, start + row, column) - step_size * load(direction, start + row, column)
        tl.debug_barrier()  # several threads may read an element of a small tile, so all must read before any writes
        store(params, start + row, column, updated)


def _tiles(short_side: int) -> dict[str, Any]:
    block = padded(short_side)
    return {"BLOCK_ROWS": 16, "BLOCK": block, "num_warps": {16: 1, 32: 4, 64: 8}[block], "num_stages": 1}


@operator
def orthogonalise(x: Tensor) -> Tensor:
    models, count, rows, columns = x.shape
    long, short, strides = (rows, columns, (columns, 1)) if rows >= columns else (columns, rows, (1, columns))
    out = x.new_empty(x.shape)
    launch(
        _orthogonalise, models * count, (x,), (out,), LONG=long, SHORT=short, LONG_STRIDE=strides[0],
        SHORT_STRIDE=strides[1], **_tiles(short),
    )  # fmt: skip
    return out


@partial(operator, mutates=("params",))
def muon(
    params: Tensor, grads: Tensor, exp_avg: Tensor, hyper: Tensor, lr: Tensor, norm: Tensor, matrices: Tensor,
    short_side: int,
) -> None:  # fmt: skip
    (models, size), count = params.shape, matrices.shape[1]
    launch(
        _muon, models * count, (grads, exp_avg, hyper, lr, norm, matrices), (params.new_empty(models, size),),
        size, count, updates=(params,), **_tiles(short_side),
    )  # fmt: skip
