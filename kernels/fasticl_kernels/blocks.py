"""A transformer's blocks as one op, for sequences that are short and narrow enough to stay on the chip."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl_kernels.attention import attention_reference
from fasticl_kernels.calls import listed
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


class Span(NamedTuple):
    """Where the blocks lie in a flat buffer: one after another, from `start`."""

    start: int
    layers: int
    qkv_bias: bool = True


def shapes(width: int, hidden: int, qkv_bias: bool = True) -> dict[str, tuple[int, ...]]:
    """A block's parameters, in the order in which they are packed."""
    D, F = width, hidden
    return {
        "attention_norm.weight": (D,),
        "attention_norm.bias": (D,),
        "qkv.weight": (3 * D, D),
        **({"qkv.bias": (3 * D,)} if qkv_bias else {}),
        "mix.weight": (D, D),
        "mix.bias": (D,),
        "mlp_norm.weight": (D,),
        "mlp_norm.bias": (D,),
        "up.weight": (F, D),
        "up.bias": (F,),
        "down.weight": (D, F),
        "down.bias": (D,),
    }


def size(width: int, hidden: int, qkv_bias: bool = True) -> int:
    """Of one block's parameters."""
    return sum([math.prod(shape) for shape in shapes(int(width), int(hidden), qkv_bias).values()])


def unpack(flat: Tensor, span: Span, width: int, hidden: int) -> list[dict[str, Tensor]]:
    """Views [M, ...] of each block's parameters."""
    each, start = shapes(width, hidden, span.qkv_bias), span.start
    layers: list[dict[str, Tensor]] = []
    for _ in range(span.layers):
        layers.append({})
        for name, shape in each.items():
            layers[-1][name] = flat[:, start : start + math.prod(shape)].unflatten(1, shape)
            start += math.prod(shape)
    return layers


def flat_blocks_reference(
    x: Tensor, heads: int, hidden: int, activation: str, dtype: torch.dtype, map_dropout: Dropout | None,
    dropout: Dropout | None, flat: Tensor, span: Span,
) -> Tensor:  # fmt: skip
    """The definition of `flat_blocks`: x [M, B, T, D] through the pre-norm blocks that lie in flat [M, P], in fp32.

    The dropouts name the first block's sites: of its attention map, and of its first branch. `dtype` is what the
    kernels round products' operands and the stream's gradient to; the definition rounds nothing.
    """

    def later(use: Dropout | None, sites: int) -> Dropout | None:
        return None if use is None else use._replace(site=use.site + sites)

    def pair(own: dict[str, Tensor], name: str) -> tuple[Tensor, Any]:
        return own[f"{name}.weight"], own.get(f"{name}.bias")

    for layer, own in enumerate(unpack(flat, span, x.shape[3], hidden)):
        projected = norm_linear_reference(x, *pair(own, "attention_norm"), *pair(own, "qkv"))
        attended = attention_reference(projected, heads, later(map_dropout, SITES * layer))
        x = linear_residual_reference(attended, *pair(own, "mix"), x, later(dropout, SITES * layer))
        mlp = *pair(own, "mlp_norm"), *pair(own, "up"), *pair(own, "down")
        x = norm_mlp_reference(x, *mlp, later(dropout, SITES * layer + 1), activation)
    return x


@listed
def flat_blocks(
    x: Tensor, heads: int, hidden: int, activation: str, dtype: torch.dtype, map_dropout: Dropout | None,
    dropout: Dropout | None, flat: Tensor, span: Span,
) -> Tensor:  # fmt: skip
    """`flat_blocks_reference`. The kernels read each weight where it lies, and write its gradient at the same place.

    Neither qkv nor the hidden layer is stored: the backward pass computes both again.
    """
    check = Arguments("flat_blocks")
    check.tensor("x", x, "M B T D", FP32)
    length, width = x.shape[2:]
    check.number("heads", heads, 1)
    check.number("hidden", hidden, 1)
    check.number("the number of blocks", span.layers, 1)
    if dtype not in FLOATS:
        raise ValueError(f"flat_blocks: dtype must be {' or '.join(map(str, FLOATS))}, not {dtype}.")
    if width % heads:
        raise ValueError(f"flat_blocks: width {width} does not split into {heads} heads.")
    check.number("the number of tokens", length, 1, largest(dtype)[0])
    check.number("the width", width, MIN_WIDTH, largest(dtype)[1])
    check.number("the head size", width // heads, 1, MAX_HEAD_SIZE)
    check.tensor("flat", flat, "M P", FP32)
    check.number("span.start", span.start, 0)
    starts = [span.start + layer * size(width, hidden, span.qkv_bias) for layer in range(span.layers + 1)]
    check.number("P", flat.shape[1], starts[-1])
    uses = check.dropout(map_dropout), check.dropout(dropout)
    settings = starts, span.qkv_bias, heads, hidden, is_gelu(activation, "flat_blocks"), dtype
    from fasticl_kernels.gpu import blocks as gpu

    return gpu.transformer_blocks(x.contiguous(), flat.contiguous(), *settings, *uses[0], *uses[1])[0]


def _joined(x: Tensor, hidden: int, weights: Sequence[Tensor]) -> tuple[Tensor, Span]:
    check = Arguments("blocks")
    check.number("the number of blocks", len(weights), 1)
    for packed in weights:
        check.tensor("each of weights", packed, f"M {size(x.shape[-1], hidden)}", (*FLOATS, torch.float64))
    return torch.cat(list(weights), dim=1), Span(0, len(weights))


def blocks_reference(
    x: Tensor, heads: int, hidden: int, activation: str, dtype: torch.dtype, map_dropout: Dropout | None,
    dropout: Dropout | None, *weights: Tensor,
) -> Tensor:  # fmt: skip
    """The definition of `blocks`."""
    settings = heads, hidden, activation, dtype, map_dropout, dropout
    return flat_blocks_reference(x, *settings, *_joined(x, hidden, weights))


def blocks(
    x: Tensor, heads: int, hidden: int, activation: str, dtype: torch.dtype, map_dropout: Dropout | None,
    dropout: Dropout | None, *weights: Tensor,
) -> Tensor:  # fmt: skip
    """`flat_blocks`, for blocks that each have a tensor [M, S] of their own."""
    return flat_blocks(x, heads, hidden, activation, dtype, map_dropout, dropout, *_joined(x, hidden, weights))
