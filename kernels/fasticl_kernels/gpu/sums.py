"""Adds up the partial sums that programs write. The order of summation depends only on one model's shape."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasticl_kernels.gpu.launch import blocks, launch
from fasticl_kernels.gpu.tiles import load, split_program


@triton.jit(do_not_specialize=["parts"])
def _sum_parts(
    parts_ptr: tl.tensor, out_ptr: tl.tensor, parts: int, size: int, BLOCK_PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """out [M, size] = the sum of [M, parts, size] over its parts. One program owns BLOCK columns of one model."""
    model, tile = split_program(tl.cdiv(size, BLOCK))
    part, column = tl.arange(0, BLOCK_PARTS), tile * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK_PARTS, BLOCK), tl.float32)
    for first in range(0, parts, BLOCK_PARTS):
        total += load((parts_ptr + (model * parts + first) * size, parts - first, size, size, 1), part, column)
    tl.store(out_ptr + model * size + column, tl.sum(total, 0), mask=column < size)


def sum_parts(partial: Tensor, few: bool = False) -> Tensor:
    """Sums [M, parts, size] over its parts, in fp32.

    `few` selects tiles that suit a small number of parts. The caller sets it, so that the compiled variant does not
    depend on the batch size.
    """
    models, parts, size = partial.shape
    out = partial.new_empty(models, size)
    block_parts, block = (8, 512) if few else (64, 32)
    launch(
        _sum_parts, models * blocks(size, block), (partial,), (out,), parts, size, BLOCK_PARTS=block_parts, BLOCK=block
    )
    return out


def new_parts(like: Tensor, parts: int, size: int) -> Tensor:
    """Allocates each model's partial sums, [M, parts, size] in fp32."""
    return like.new_empty(like.shape[0], parts, size, dtype=torch.float32)
