"""DeltaNet (Schlag et al. 2021) in the form of Yang et al. 2024, with short convolutions, unit keys and SwiGLU."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fasticl.models.sequence import (
    CausalConvolution,
    Initialiser,
    SequenceModel,
    head_size,
    layer_initialisers,
    make_norm,
    uniform,
)
from fasticl.models.transformer import SwiGlu
from fasticl.tasks.prompts import Layout


def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> Tensor:
    """Run the delta rule: each token moves what the memory stores under its key toward its value, by `beta`.

    `q`, `k`, `v` and the result are [B, T, heads, size], and `beta` is [B, T, heads].
    """
    memory, outputs = q.new_zeros(*k[:, 0].shape, v.shape[-1]), []  # [B, heads, key, value]
    for query, key, value, strength in zip(*(x.unbind(1) for x in (q * q.shape[-1] ** -0.5, k, v, beta))):
        error = strength[..., None] * (value - (key[..., None] * memory).sum(-2))
        memory = memory + key[..., None] * error[..., None, :]
        outputs.append((query[..., None] * memory).sum(-2))
    return torch.stack(outputs, dim=1)


def _l2_normalise(x: Tensor) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()


class DeltaNetBlock(nn.Module):
    """A pre-norm residual block: the delta rule, and then a SwiGLU MLP unless `hidden` is 0."""

    def __init__(self, width: int, heads: int, hidden: int, conv: int) -> None:
        super().__init__()
        self.heads, self.mixer_norm = heads, make_norm("rms", width)
        self.qkv, self.beta = nn.Linear(width, 3 * width, False), nn.Linear(width, heads, False)
        self.conv = CausalConvolution(3 * width, conv, bias=False)
        self.head_norm, self.mix = make_norm("rms", head_size(width, heads)), nn.Linear(width, width, False)
        self.mlp = nn.Sequential()
        if hidden:
            up, down = nn.Linear(width, 2 * hidden, False), nn.Linear(hidden, width, False)
            self.mlp = nn.Sequential(make_norm("rms", width), up, SwiGlu(), down)

    def initialisers(self) -> Iterator[Initialiser]:
        yield from self.conv.initialisers()
        for layer in (self.mixer_norm, self.qkv, self.beta, self.head_norm, self.mix, *self.mlp):
            if isinstance(layer, nn.Linear):
                yield Initialiser(layer.weight, uniform(layer.in_features), hidden=layer is not self.beta)
            else:
                yield from layer_initialisers(layer)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.mixer_norm(x)
        q, k, v = self.conv(self.qkv(normed)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        outputs = delta_rule(_l2_normalise(q), _l2_normalise(k), v, self.beta(normed).sigmoid())
        x = x + self.mix(self.head_norm(outputs).flatten(2))
        return x + self.mlp(x) if self.mlp else x


class DeltaNetModel(SequenceModel):
    """The `deltanet` architecture: a sequence of DeltaNet blocks."""

    compiles = False

    def __init__(
        self,
        layout: Layout,
        layers: int,
        width: int,
        heads: int,
        mlp_ratio: int,
        conv: int,
        read_in: str,
        read_out: str,
    ) -> None:
        blocks = [DeltaNetBlock(width, heads, width * mlp_ratio, conv) for _ in range(layers)]
        super().__init__(layout, width, blocks, "rms", read_in, read_out)
        self.activations = layers * layout.tokens * width * (24 + 4 * mlp_ratio + 2 * width // heads)
