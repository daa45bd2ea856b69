"""A transformer's blocks as one op, for sequences that are short and narrow enough to stay on the chip."""

import math

import torch
from torch import Tensor

from fasticl_kernels.attention import attention_reference
from fasticl_kernels.layers import is_gelu, linear_residual_reference, norm_linear_reference, norm_mlp_reference
from fasticl_kernels.philox import SITES, Dropout
from fasticl_kernels.validate import FLOATS, FP32, Arguments

MAX_HEAD_SIZE = 32
MIN_WIDTH = 4  # the gradient of a norm of fewer numbers is lost when the standardised rows are rounded


def largest(dtype: torch.dtype) -> tuple[int, int]:
    """The most tokens and the greatest width. An fp32 product keeps its operands in registers, so less fits."""
    return (64, 32) if dtype == torch.float32 else (128, 128)


def takes(length: int, width: int, heads: int, dtype: torch.dtype) -> bool:
    most_tokens, widest = largest(dtype)
    return length <= most_tokens and MIN_WIDTH <= width <= widest and width // heads <= MAX_HEAD_SIZE


def shapes(width: int, hidden: int) -> dict[str, tuple[int, ...]]:
    """A block's parameters, in the order in which they are packed."""
    D, F = width, hidden
    return {
        "attention_norm.weight": (D,),
        "attention_norm.bias": (D,),
        "qkv.weight": (3 * D, D),
        "qkv.bias": (3 * D,),
        "mix.weight": (D, D),
        "mix.bias": (D,),
        "mlp_norm.weight": (D,),
        "mlp_norm.bias": (D,),
        "up.weight": (F, D),
        "up.bias": (F,),
        "down.weight": (D, F),
        "down.bias": (D,),
    }


def unpack(packed: Tensor, width: int, hidden: int) -> list[Tensor]:
    """Views [M, ...] of one block's parameters."""
    each = shapes(width, hidden).values()
    pieces = packed.split([math.prod(shape) for shape in each], dim=1)
    return [piece.unflatten(1, shape) for piece, shape in zip(pieces, each)]


def blocks_reference(
    x: Tensor, heads: int, hidden: int, activation: str, dtype: torch.dtype, map_dropout: Dropout | None,
    dropout: Dropout | None, *weights: Tensor,
) -> Tensor:  # fmt: skip
    """The definition of `blocks`: x [M, B, T, D] through one pre-norm block for each of `weights`, [M, S] in fp32.

    The dropouts name the first block's sites: of its attention map, and of its first branch. `dtype` is what the
    kernels round products' operands and the stream's gradient to; the definition rounds nothing.
    """

    def later(use: Dropout | None, sites: int) -> Dropout | None:
        return None if use is None else use._replace(site=use.site + sites)

    for layer, packed in enumerate(weights):
        gain, shift, qkv, qkv_bias, mix, mix_bias, *mlp = unpack(packed, x.shape[3], hidden)
        projected = norm_linear_reference(x, gain, shift, qkv, qkv_bias)
        attended = attention_reference(projected, heads, later(map_dropout, SITES * layer))
        x = linear_residual_reference(attended, mix, mix_bias, x, later(dropout, SITES * layer))
        gain, shift, up, up_bias, down, down_bias = mlp
        x = norm_mlp_reference(
            x, gain, shift, up, up_bias, down, down_bias, later(dropout, SITES * layer + 1), activation
        )
    return x


def blocks(
    x: Tensor, heads: int, hidden: int, activation: str, dtype: torch.dtype, map_dropout: Dropout | None,
    dropout: Dropout | None, *weights: Tensor,
) -> Tensor:  # fmt: skip
    """`blocks_reference`, with neither qkv nor the hidden layer stored: the backward pass computes both again."""
    check = Arguments("blocks")
    check.tensor("x", x, "M B T D", FP32)
    length, width = x.shape[2:]
    check.number("heads", heads, 1)
    check.number("hidden", hidden, 1)
    check.number("the number of blocks", len(weights), 1)
    if dtype not in FLOATS:
        raise ValueError(f"blocks: dtype must be {' or '.join(map(str, FLOATS))}, not {dtype}.")
    if width % heads:
        raise ValueError(f"blocks: width {width} does not split into {heads} heads.")
    check.number("the number of tokens", length, 1, largest(dtype)[0])
    check.number("the width", width, MIN_WIDTH, largest(dtype)[1])
    check.number("the head size", width // heads, 1, MAX_HEAD_SIZE)
    size = sum([math.prod(shape) for shape in shapes(int(width), int(hidden)).values()])
    for packed in weights:
        check.tensor("each of weights", packed, f"M {size}", FP32)
    uses = check.dropout(map_dropout), check.dropout(dropout)
    from fasticl_kernels.gpu import blocks as gpu

    settings = heads, hidden, is_gelu(activation, "blocks"), dtype
    each = [packed.contiguous() for packed in weights]
    return gpu.transformer_blocks(x.contiguous(), each, *settings, *uses[0], *uses[1])[0]
