"""The `mamba` architecture (Gu and Dao 2023)."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from fasticl.models.sequence import (
    CausalConvolution,
    Initialiser,
    SequenceModel,
    initialise,
    layer_initialisers,
    uniform,
)
from fasticl.tasks.prompts import Layout


def step_bias(u: Tensor) -> Tensor:
    """Map uniform numbers to a bias whose softplus, the initial step size, is log-uniform from 0.001 to 0.1."""
    return torch.expm1(0.001 * 100 ** u.double()).log()


class MambaMixer(nn.Module):
    """Mamba's selective state-space mixer. Its state dict is interchangeable with that of `mamba_ssm.Mamba`."""

    def __init__(self, width: int, channels: int, state: int, conv: int) -> None:
        super().__init__()
        self.rank, self.state = math.ceil(width / 16), state
        self.in_proj, self.out_proj = nn.Linear(width, 2 * channels, False), nn.Linear(channels, width, False)
        self.conv1d = CausalConvolution(channels, conv)
        self.x_proj, self.dt_proj = nn.Linear(channels, self.rank + 2 * state, False), nn.Linear(self.rank, channels)
        self.A_log, self.D = nn.Parameter(torch.zeros(channels, state)), nn.Parameter(torch.ones(channels))
        initialise(self.initialisers())

    def initialisers(self) -> Iterator[Initialiser]:
        """Yield each parameter's initialiser. Coordinate n of the state initially decays at the rate n + 1."""
        width, channels = self.out_proj.weight.shape
        yield Initialiser(self.in_proj.weight, uniform(width), hidden=True)
        yield from self.conv1d.initialisers()
        yield Initialiser(self.x_proj.weight, uniform(channels), hidden=True)
        yield Initialiser(self.dt_proj.weight, uniform(self.rank))
        yield Initialiser(self.dt_proj.bias, step_bias)
        yield Initialiser(self.A_log, lambda u: torch.arange(1, self.state + 1).log().expand_as(u))
        yield Initialiser(self.D, torch.ones_like)
        yield Initialiser(self.out_proj.weight, uniform(channels), hidden=True)

    def forward(self, x: Tensor) -> Tensor:
        x, z = self.in_proj(x).chunk(2, dim=-1)
        u = self.conv1d(x)
        low_rank, B, C = self.x_proj(u).split([self.rank, self.state, self.state], dim=-1)
        delta, A = softplus(self.dt_proj(low_rank)), -self.A_log.exp()
        state, outputs = u.new_zeros(()), []
        for delta_t, drive_t, B_t, C_t in zip(*(tensor.unbind(1) for tensor in (delta, delta * u, B, C))):
            state = (delta_t[..., None] * A).exp() * state + drive_t[..., None] * B_t[:, None]  # [B, channels, state]
            outputs.append((state * C_t[:, None]).sum(-1))
        return self.out_proj((torch.stack(outputs, dim=1) + self.D * u) * silu(z))


class MixerBlock(nn.Module):
    """Wraps a mixer in a pre-norm residual block, or applies the mixer alone if `residual` is false."""

    def __init__(self, width: int, mixer: Any, residual: bool) -> None:
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(width) if residual else None, mixer

    def initialisers(self) -> Iterator[Initialiser]:
        yield from layer_initialisers(self.norm)
        yield from self.mixer.initialisers()

    def forward(self, x: Tensor) -> Tensor:
        return self.mixer(x) if self.norm is None else x + self.mixer(self.norm(x))


class MambaModel(SequenceModel):
    """The `mamba` architecture: a sequence of Mamba mixers."""

    compiles = False

    def __init__(
        self, layout: Layout, layers: int, width: int, state: int, conv: int, expand: int, block: str, read_in: str,
        read_out: str,
    ) -> None:  # fmt: skip
        residual = block == "residual"
        blocks = [MixerBlock(width, MambaMixer(width, expand * width, state, conv), residual) for _ in range(layers)]
        super().__init__(layout, width, blocks, "layer" if residual else "none", read_in, read_out)
        self.activations = layers * layout.tokens * expand * width * (14 + 4 * state)
