"""Layers for user-defined models.

Each layer is causal, maps a tensor of shape [batch, tokens, width] to one of the same shape, includes its own residual
connection, and draws its initial weights from PyTorch's global generator.
"""

from fasticl.models.layers import Attention, DeltaNet, Gru, LinearAttention, Lstm, Mamba, Mamba2

__all__ = ["Attention", "DeltaNet", "Gru", "LinearAttention", "Lstm", "Mamba", "Mamba2"]
