"""The `mamba2` architecture (Dao and Gu 2024), with one group, computed in its quadratic form."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from fasticl.models.mamba import MixerBlock, step_bias
from fasticl.models.sequence import (
    CausalConvolution,
    Initialiser,
    SequenceModel,
    head_size,
    initialise,
    layer_initialisers,
    uniform,
)
from fasticl.tasks.prompts import Layout


class Mamba2Mixer(nn.Module):
    """Mamba-2's mixer. Its state dict is interchangeable with that of `mamba_ssm.Mamba2`."""

    def __init__(self, width: int, channels: int, heads: int, state: int, conv: int) -> None:
        super().__init__()
        head_size(channels, heads, "Width times expand")
        self.channels, self.heads, self.state = channels, heads, state
        self.in_proj = nn.Linear(width, 2 * channels + 2 * state + heads, False)
        self.conv1d = CausalConvolution(channels + 2 * state, conv)
        self.dt_bias, self.A_log, self.D = (nn.Parameter(torch.zeros(heads)) for _ in range(3))
        self.norm, self.out_proj = nn.RMSNorm(channels, eps=1e-5), nn.Linear(channels, width, False)
        initialise(self.initialisers())

    def initialisers(self) -> Iterator[Initialiser]:
        yield Initialiser(self.in_proj.weight, uniform(self.in_proj.in_features), hidden=True)
        yield from self.conv1d.initialisers()
        yield Initialiser(self.dt_bias, step_bias)
        yield Initialiser(self.A_log, lambda u: (1 + 15 * u).log())  # rates of decay from 1 to 16
        yield Initialiser(self.D, torch.ones_like)
        yield from layer_initialisers(self.norm)
        yield Initialiser(self.out_proj.weight, uniform(self.channels), hidden=True)

    def forward(self, x: Tensor) -> Tensor:
        z, mixed, dt = self.in_proj(x).split([self.channels, self.channels + 2 * self.state, self.heads], dim=-1)
        u, B, C = self.conv1d(mixed).split([self.channels, self.state, self.state], dim=-1)
        u, dt = u.unflatten(-1, (self.heads, -1)).transpose(1, 2), softplus(dt + self.dt_bias).mT  # heads before tokens
        cumulative_decay = (dt * self.A_log.exp()[:, None]).cumsum(-1)
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        decay = (cumulative_decay[..., None, :] - cumulative_decay[..., None]).masked_fill(later, -math.inf).exp()
        y = (decay * (C @ B.mT)[:, None] * dt[..., None, :]) @ u + self.D[:, None, None] * u
        return self.out_proj(self.norm(y.transpose(1, 2).flatten(2) * silu(z)))


class Mamba2Model(SequenceModel):
    """The `mamba2` architecture: a sequence of Mamba-2 mixers."""

    def __init__(
        self, layout: Layout, layers: int, width: int, heads: int, state: int, conv: int, expand: int, block: str,
        read_in: str, read_out: str,
    ) -> None:  # fmt: skip
        residual = block == "residual"
        blocks = [
            MixerBlock(width, Mamba2Mixer(width, expand * width, heads, state, conv), residual) for _ in range(layers)
        ]
        super().__init__(layout, width, blocks, "layer" if residual else "none", read_in, read_out)
        self.activations = layers * layout.tokens * (14 * expand * width + 5 * heads * layout.tokens)
