"""Causal self-attention for a stack of small models."""

import math

import torch
from torch import Tensor

from fasticl_kernels.calls import recorded
from fasticl_kernels.philox import Dropout, dropout_reference
from fasticl_kernels.validate import FLOATS, MAX_HEAD_SIZE, Arguments


def attention_reference(qkv: Tensor, heads: int, dropout: Dropout | None = None) -> Tensor:
    """The reference implementation of `attention`, in plain PyTorch."""
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(3, 0, 1, 4, 2, 5)  # each [M, B, H, T, D / H]
    length, head_size = q.shape[-2:]
    future = torch.ones(length, length, dtype=torch.bool, device=qkv.device).triu(1)
    scores = (q @ k.mT).to(torch.promote_types(qkv.dtype, torch.float32)) / math.sqrt(head_size)
    weights = scores.masked_fill(future, -math.inf).softmax(-1)
    weights = dropout_reference(weights.flatten(2, 3), dropout).view_as(scores)
    return (weights.to(qkv.dtype) @ v).transpose(2, 3).flatten(3)


@recorded
def attention(qkv: Tensor, heads: int, dropout: Dropout | None = None) -> Tensor:
    """Computes causal multi-head self-attention without storing the score matrix.

    With dropout, the backward pass needs the mask, which is saved as one bit for each score.

    Args:
        qkv: [M, B, T, 3D] in fp32, bf16 or fp16. The last axis holds q, then k, then v, each with its heads side by
            side.
        heads: The number of heads, H. The head size D / H must be an integer from 1 to 256.
        dropout: Dropout on the attention probabilities, or None. The mask is drawn for the shape [M, B, H * T, T].

    Returns:
        The heads' outputs side by side, [M, B, T, D] in the dtype of `qkv`.

    Raises:
        ValueError: If `qkv` has the wrong shape, dtype or device, or `heads` or `dropout` is invalid.
    """
    check = Arguments("attention")
    check.tensor("qkv", qkv, "M B T 3D", FLOATS)
    check.number("heads", heads, 1)
    if qkv.shape[3] % (3 * heads):
        raise ValueError(f"attention: qkv's last axis, {qkv.shape[3]}, does not split into 3 x {heads} heads.")
    check.number("the head size", qkv.shape[3] // (3 * heads), 1, MAX_HEAD_SIZE)
    seeds, step, rate, site = check.dropout(dropout)
    from fasticl_kernels.gpu import attention as gpu

    kept = None if seeds is None else gpu.attention_mask(seeds, step, rate, site, qkv.shape[1], heads, qkv.shape[2])
    return gpu.attention(qkv.contiguous(), kept, heads, rate)[0]
