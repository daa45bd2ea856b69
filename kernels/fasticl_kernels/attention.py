"""Causal self-attention for a stack of small models."""

import math

import torch
from torch import Tensor

from fasticl_kernels.philox import Dropout, dropout_reference


def attention_reference(qkv: Tensor, heads: int, dropout: Dropout | None = None) -> Tensor:
    """The definition of `attention`: qkv [M, B, T, 3D] to [M, B, T, D], in the same dtype.

    The thirds of the last axis are q, k and v, each `heads` heads side by side. Dropout acts on the
    probabilities, seen as [M, B, H * T, T].
    """
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(3, 0, 1, 4, 2, 5)  # each [M, B, H, T, D / H]
    length, size = q.shape[-2:]
    future = torch.ones(length, length, dtype=torch.bool, device=qkv.device).triu(1)
    scores = (q @ k.mT).to(torch.promote_types(qkv.dtype, torch.float32)) / math.sqrt(size)
    weights = scores.masked_fill(future, -math.inf).softmax(-1)
    weights = dropout_reference(weights.flatten(2, 3), dropout).view_as(scores)
    return (weights.to(qkv.dtype) @ v).transpose(2, 3).flatten(3)
