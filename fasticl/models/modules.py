"""One trained cell as an ordinary nn.Module, to inspect or to train further."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fasticl.tasks.prompts import Layout
from fasticl_kernels import ssm


class Trace(NamedTuple):
    """A forward pass, opened up."""

    output: Tensor  # [B, T, outputs]
    hidden: list[Tensor]  # [B, T, width]: the embedding, then each block's output
    attention: list[Tensor]  # [B, heads, T, T] for each block that attends


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, qkv_bias: bool, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, qkv_bias), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor, maps: list[Tensor]) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        maps.append((q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(later, -math.inf).softmax(-1))
        x = x + self.dropout(self.mix((self.dropout(maps[-1]) @ v).transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(self.up(self.mlp_norm(x)).relu()))


class MambaMixer(nn.Module):
    """Its state dict loads into `mamba_ssm.Mamba`, and that one's into this."""

    def __init__(self, width: int, channels: int, state: int, conv: int, rank: int) -> None:
        super().__init__()
        self.in_proj, self.out_proj = nn.Linear(width, 2 * channels, False), nn.Linear(channels, width, False)
        self.conv1d = nn.Conv1d(channels, channels, conv, groups=channels, padding=conv - 1)
        self.x_proj, self.dt_proj = nn.Linear(channels, rank + 2 * state, False), nn.Linear(rank, channels)
        self.A_log, self.D = nn.Parameter(torch.zeros(channels, state)), nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        x, z = self.in_proj(x).chunk(2, dim=-1)
        u = nn.functional.silu(self.conv1d(x.mT)[..., : x.shape[1]].mT)
        low_rank, B, C = self.x_proj(u).split([self.dt_proj.in_features, *[self.A_log.shape[1]] * 2], dim=-1)
        operands = u, low_rank @ self.dt_proj.weight.T, -self.A_log.exp(), B, C, self.D, z, self.dt_proj.bias
        return self.out_proj(ssm.selective_scan_reference(*(operand[None] for operand in operands))[0])


class MambaBlock(nn.Module):
    def __init__(self, width: int, channels: int, state: int, conv: int, rank: int, residual: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width) if residual else None
        self.mixer = MambaMixer(width, channels, state, conv, rank)

    def forward(self, x: Tensor, maps: list[Tensor]) -> Tensor:
        return self.mixer(x) if self.norm is None else x + self.mixer(self.norm(x))


class RecurrentBlock(nn.Module):
    def __init__(self, layer: type[nn.RNNBase], width: int) -> None:
        super().__init__()
        self.rnn = layer(width, width, batch_first=True)  # type: ignore[call-arg, arg-type]

    def forward(self, x: Tensor, maps: list[Tensor]) -> Tensor:
        return self.rnn(x)[0]


class SequenceModel(nn.Module):
    """Maps inputs [B, T, features], or tokens [B, T], to [B, T, outputs]. T may be shorter than in training."""

    def __init__(
        self, layout: Layout, width: int, blocks: Sequence[nn.Module],
        positions: bool = False, final_norm: bool = True, dropout: float = 0.0,
    ) -> None:  # fmt: skip
        super().__init__()
        self.embed = nn.Embedding(layout.features, width) if layout.symbols else nn.Linear(layout.features, width)
        self.position = nn.Parameter(torch.zeros(layout.tokens, width)) if positions else None
        self.dropout, self.blocks = nn.Dropout(dropout), nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width) if final_norm else nn.Identity()
        self.readout = nn.Linear(width, layout.outputs)

    def trace(self, inputs: Tensor) -> Trace:
        """The output, with the hidden states and attention maps behind it."""
        x = self.embed(inputs)
        hidden = [self.dropout(x if self.position is None else x + self.position[: x.shape[1]])]
        maps: list[Tensor] = []
        for block in self.blocks:
            hidden.append(block(hidden[-1], maps))
        return Trace(self.readout(self.norm(hidden[-1])), hidden, maps)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.trace(inputs).output
