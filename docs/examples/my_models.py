"""Two user-defined models: the laptop preset's transformer, and a transformer that applies one block repeatedly."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.drop(self.mlp(x))


class Transformer(nn.Module):
    def __init__(
        self, features, outputs, tokens, width: int = 16, heads: int = 2, layers: int = 4, dropout: float = 0.0
    ):
        super().__init__()
        self.embed = nn.Linear(features, width)
        self.position = nn.Parameter(0.05 * torch.randn(tokens, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, x):
        return self.out(self.blocks(self.embed(x) + self.position))


class Looped(Transformer):
    def __init__(self, features, outputs, tokens, width: int = 16, heads: int = 2, loops: int = 4):
        super().__init__(features, outputs, tokens, width, heads, layers=1)
        self.loops = loops

    def forward(self, x):
        x = self.embed(x) + self.position
        for _ in range(self.loops):
            x = self.blocks(x)
        return self.out(x)
