"""All the blocks of a transformer as one fused op, for models small enough that a sequence fits in on-chip memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl_kernels.attention import attention_reference
from fasticl_kernels.calls import recorded
from fasticl_kernels.layers import is_gelu, linear_residual_reference, norm_linear_reference, norm_mlp_reference
from fasticl_kernels.philox import SITES, Dropout
from fasticl_kernels.validate import FLOATS, FP32, Arguments

MAX_HEAD_SIZE = 32
MIN_WIDTH = 4  # at smaller widths, rounding the normalised rows destroys the layer norm's gradient


def largest(dtype: torch.dtype) -> tuple[int, int]:
    """Returns the largest sequence length and width that the fused blocks support in this dtype.

    The limits are lower in fp32, because an fp32 matrix product keeps its operands in registers.
    """
    return (64, 32) if dtype == torch.float32 else (128, 128)


def takes(length: int, width: int, heads: int, dtype: torch.dtype) -> bool:
    """Returns whether `blocks` and `flat_blocks` support this shape and dtype."""
    max_length, max_width = largest(dtype)
    return length <= max_length and MIN_WIDTH <= width <= max_width and width // heads <= MAX_HEAD_SIZE


class Span(NamedTuple):
    """The location of the blocks' parameters in a flat buffer: `layers` blocks in a row, from offset `start`."""

    start: int
    layers: int
    qkv_bias: bool = True


def shapes(width: int, hidden: int, qkv_bias: bool = True) -> dict[str, tuple[int, ...]]:
    """Returns the name and shape of each parameter of a block, in the order in which they are packed.

    `mix` is attention's output projection. `up` and `down` are the two layers of the MLP.
    """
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
    """Returns the number of parameters in one block."""
    return sum([math.prod(shape) for shape in shapes(int(width), int(hidden), qkv_bias).values()])


def unpack(flat: Tensor, span: Span, width: int, hidden: int) -> list[dict[str, Tensor]]:
    """Returns, for each block, its parameters by name as views [M, ...] of `flat`."""
    block_shapes, start = shapes(width, hidden, span.qkv_bias), span.start
    layers: list[dict[str, Tensor]] = []
    for _ in range(span.layers):
        layers.append({})
        for name, shape in block_shapes.items():
            layers[-1][name] = flat[:, start : start + math.prod(shape)].unflatten(1, shape)
            start += math.prod(shape)
    return layers


def flat_blocks_reference(
    x: Tensor, heads: int, hidden: int, activation: str, dtype: torch.dtype, map_dropout: Dropout | None,
    dropout: Dropout | None, flat: Tensor, span: Span,
) -> Tensor:  # fmt: skip
    """The reference implementation of `flat_blocks`, in plain PyTorch. It ignores `dtype` and rounds nothing."""

    def shift_site(base: Dropout | None, sites: int) -> Dropout | None:
        return None if base is None else base._replace(site=base.site + sites)

    def weight_and_bias(block: dict[str, Tensor], name: str) -> tuple[Tensor, Any]:
        return block[f"{name}.weight"], block.get(f"{name}.bias")

    for layer, block in enumerate(unpack(flat, span, x.shape[3], hidden)):
        projected = norm_linear_reference(x, *weight_and_bias(block, "attention_norm"), *weight_and_bias(block, "qkv"))
        attended = attention_reference(projected, heads, shift_site(map_dropout, SITES * layer))
        x = linear_residual_reference(attended, *weight_and_bias(block, "mix"), x, shift_site(dropout, SITES * layer))
        mlp = *weight_and_bias(block, "mlp_norm"), *weight_and_bias(block, "up"), *weight_and_bias(block, "down")
        x = norm_mlp_reference(x, *mlp, shift_site(dropout, SITES * layer + 1), activation)
    return x


@recorded
def flat_blocks(
    x: Tensor, heads: int, hidden: int, activation: str, dtype: torch.dtype, map_dropout: Dropout | None,
    dropout: Dropout | None, flat: Tensor, span: Span,
) -> Tensor:  # fmt: skip
    """Applies pre-norm transformer blocks whose parameters are stored in a flat buffer.

    The kernels read the weights directly from `flat`, and write the gradients at the same offsets of its gradient, so
    neither is copied. q, k, v and the MLP's hidden layer are not stored: the backward pass recomputes them.

    Args:
        x: The residual stream, [M, B, T, D] fp32.
        heads: The number of attention heads.
        hidden: The MLP's hidden size, F.
        activation: "relu", or "gelu" for GELU's tanh approximation.
        dtype: fp32, bf16 or fp16. The operands of matrix products and the residual stream's gradient are rounded to it.
        map_dropout: Dropout on the attention probabilities, or None. Block l uses site `map_dropout.site + 3 * l`.
        dropout: Dropout on the two residual branches, or None. Block l uses site `dropout.site + 3 * l` after
            attention, and the next site after the MLP.
        flat: The parameters, [M, P] fp32. Each block is packed in the order of `shapes`.
        span: The location of the blocks in `flat`.

    Returns:
        The residual stream after the last block, [M, B, T, D] fp32.

    Raises:
        ValueError: If a tensor has the wrong shape, dtype or device, another argument is invalid, or `takes` is false
            for this shape.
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
    dropouts = check.dropout(map_dropout), check.dropout(dropout)
    settings = starts, span.qkv_bias, heads, hidden, is_gelu(activation, "flat_blocks"), dtype
    from fasticl_kernels.gpu import blocks as gpu

    return gpu.transformer_blocks(x.contiguous(), flat.contiguous(), *settings, *dropouts[0], *dropouts[1])[0]


def _concatenate(x: Tensor, hidden: int, weights: Sequence[Tensor]) -> tuple[Tensor, Span]:
    check = Arguments("blocks")
    check.number("the number of blocks", len(weights), 1)
    for packed in weights:
        check.tensor("each of weights", packed, f"M {size(x.shape[-1], hidden)}", (*FLOATS, torch.float64))
    return torch.cat(list(weights), dim=1), Span(0, len(weights))


def blocks_reference(
    x: Tensor, heads: int, hidden: int, activation: str, dtype: torch.dtype, map_dropout: Dropout | None,
    dropout: Dropout | None, *weights: Tensor,
) -> Tensor:  # fmt: skip
    """The reference implementation of `blocks`, in plain PyTorch."""
    settings = heads, hidden, activation, dtype, map_dropout, dropout
    return flat_blocks_reference(x, *settings, *_concatenate(x, hidden, weights))


def blocks(
    x: Tensor, heads: int, hidden: int, activation: str, dtype: torch.dtype, map_dropout: Dropout | None,
    dropout: Dropout | None, *weights: Tensor,
) -> Tensor:  # fmt: skip
    """Applies pre-norm transformer blocks, given one parameter tensor for each block.

    This concatenates the tensors and calls `flat_blocks`.

    Args:
        x: The residual stream, [M, B, T, D] fp32.
        heads: The number of attention heads.
        hidden: The MLP's hidden size, F.
        activation: "relu", or "gelu" for GELU's tanh approximation.
        dtype: The dtype of the matrix products, as in `flat_blocks`.
        map_dropout: Dropout on the attention probabilities, as in `flat_blocks`, or None.
        dropout: Dropout on the two residual branches, as in `flat_blocks`, or None.
        *weights: One [M, S] fp32 tensor for each block, packed in the order of `shapes(D, F)`. S is `size(D, F)`.

    Returns:
        The residual stream after the last block, [M, B, T, D] fp32.

    Raises:
        ValueError: If a tensor has the wrong shape, dtype or device, another argument is invalid, or `takes` is false
            for this shape.
    """
    return flat_blocks(x, heads, hidden, activation, dtype, map_dropout, dropout, *_concatenate(x, hidden, weights))
