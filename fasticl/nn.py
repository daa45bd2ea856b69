"""Layers for a module of your own. Each is causal, maps [batch, tokens, width] to the same, and initialises itself."""

from fasticl.models.layers import Attention, DeltaNet, Gru, LinearAttention, Lstm, Mamba, Mamba2

__all__ = ["Attention", "DeltaNet", "Gru", "LinearAttention", "Lstm", "Mamba", "Mamba2"]
