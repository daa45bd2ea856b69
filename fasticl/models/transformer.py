"""The `transformer` architecture: a pre-norm transformer that is GPT-2 with ReLU at its default settings."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, scaled_dot_product_attention, silu

from fasticl.errors import SettingsError
from fasticl.models.sequence import (
    AlwaysOnDropout,
    Initialiser,
    SequenceModel,
    head_size,
    layer_initialisers,
    make_norm,
    normal,
)
from fasticl.settings.catalog import planted_pairs
from fasticl.tasks.prompts import Layout


def _angles(tokens: int, pairs: int, like: Tensor) -> Tensor:
    """Return the angles [tokens, pairs] of sinusoidal and rotary position encodings.

    Each pair of coordinates has its own frequency, from 1 radian per token down to 1/10,000.
    """
    positions, pair_indices = (
        torch.arange(count, device=like.device, dtype=torch.float32) for count in (tokens, pairs)
    )
    return positions[:, None] * 10_000 ** (-pair_indices / pairs)


class Sinusoids(nn.Module):
    """Adds sinusoidal position encodings (Vaswani et al. 2017), with the sines in the first half of the width."""

    def forward(self, x: Tensor) -> Tensor:
        angles = _angles(x.shape[1], (x.shape[2] + 1) // 2, x)
        return x + torch.cat([angles.sin(), angles.cos()], dim=1)[:, : x.shape[2]]


def add_positions(model: SequenceModel, kind: str) -> None:
    """Add learned or sinusoidal positions to the model's embedding. The other kinds act inside attention."""
    if kind == "learned":
        model.position = nn.Parameter(torch.zeros(model.layout.tokens, model.width))
    if kind == "sinusoidal":
        model.dropout = nn.Sequential(Sinusoids(), model.dropout)


def _apply_rope(x: Tensor) -> Tensor:
    """Apply rotary position encoding (Su et al. 2021). Coordinate i of a head is paired with i + size / 2."""
    first, second = x.chunk(2, dim=-1)
    angles = _angles(first.shape[-2], first.shape[-1], x)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _alibi_slopes(heads: int, geometric: bool) -> list[float]:
    """Return each head's ALiBi slope (Press et al. 2022).

    With `geometric`, the slopes run from 2^(-8 / heads) to 2^-8, as in the paper's text. The authors' code uses that
    sequence for the largest power of two that does not exceed `heads`, and gives the other heads slopes in between.
    """
    regular = heads if geometric else 1 << (heads.bit_length() - 1)
    return [2 ** (-8 / regular * (head - regular - 0.5 if head > regular else head)) for head in range(1, heads + 1)]


def local_slopes(heads: int) -> list[float]:
    """Return the slopes 1, 1/4, 1/16 and so on. The last of several heads gets 0, so that it can attend anywhere."""
    return [0.0 if 0 < head == heads - 1 else 0.25**head for head in range(heads)]


def _distance_bias(slopes: list[float], tokens: int, like: Tensor) -> Tensor:
    """Return a causal attention bias [heads, tokens, tokens] that falls with distance, at each head's slope."""
    positions = torch.arange(tokens, device=like.device)
    ahead = positions - positions[:, None]
    return torch.stack([slope * ahead for slope in slopes]).masked_fill(ahead > 0, -math.inf).to(like.dtype)


class SwiGlu(nn.Module):
    """The SwiGLU activation (Shazeer 2020). The first half of its input gates the second half."""

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return silu(gate) * value


class Switches(NamedTuple):
    """The settings that select a variant of the transformer block."""

    positions: str
    attention: str
    norm: str
    activation: str
    qkv_bias: bool
    dropout: float
    test_dropout: bool


class TransformerBlock(nn.Module):
    """A pre-norm residual block: attention, and then an MLP unless `hidden` is 0.

    With `is_local`, the attention is biased toward nearby tokens.
    """

    def __init__(self, width: int, heads: int, hidden: int, switches: Switches, is_local: bool) -> None:
        super().__init__()
        if head_size(width, heads) % 2 and switches.positions == "rope":
            raise SettingsError(
                f"--positions rope rotates pairs of coordinates, so a head's size must be even, not {width // heads}. "
                "Change --width or --heads."
            )
        self.heads, self.hidden, self.switches = heads, hidden, switches
        self.slopes = local_slopes(heads) if is_local else [0.0] * heads
        if switches.positions.startswith("alibi"):
            alibi = _alibi_slopes(heads, switches.positions == "alibi-geometric")
            self.slopes = [local + extra for local, extra in zip(self.slopes, alibi)]
        self.attention_norm = make_norm(switches.norm, width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, switches.qkv_bias), nn.Linear(width, width)
        self.drop_map = (AlwaysOnDropout if switches.test_dropout else nn.Dropout)(switches.dropout)
        self.drop = nn.Dropout(switches.dropout)
        if hidden:
            self.activation = {"relu": nn.ReLU(), "gelu": nn.GELU("tanh"), "swiglu": SwiGlu()}[switches.activation]
            self.mlp_norm = make_norm(switches.norm, width)
            self.up = nn.Linear(width, 2 * hidden if switches.activation == "swiglu" else hidden)
            self.down = nn.Linear(hidden, width)

    def initialisers(
        self, std: Callable[[int], float] = lambda fan_in: fan_in**-0.5, branch_scale: float = 1
    ) -> Iterator[Initialiser]:
        """Yield each parameter's initialiser.

        `std` maps a matrix's fan-in to its standard deviation. `branch_scale` scales the last matrix of each branch.
        """
        mlp = [(self.mlp_norm, self.up, self.down)] if self.hidden else []
        for norm, inner, outer in [(self.attention_norm, self.qkv, self.mix), *mlp]:
            yield from layer_initialisers(norm)
            yield from layer_initialisers(inner, normal(std(inner.in_features)), hidden=True)
            yield from layer_initialisers(outer, normal(std(outer.in_features) * branch_scale), hidden=True)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Apply causal attention. The arguments and the result are [B, heads, T, size]."""
        positions = self.switches.positions
        rotate = _apply_rope if positions == "rope" else nn.Identity()
        bias = _distance_bias(self.slopes, q.shape[2], q) if any(self.slopes) else None
        if self.switches.attention == "softmax":
            dropout_p = self.drop_map.p if self.drop_map.training else 0
            return scaled_dot_product_attention(rotate(q), rotate(k), v, bias, dropout_p, is_causal=bias is None)
        # Linear attention (Katharopoulos et al. 2020). Rotated weights may be negative, so the divisor is computed
        # without the rotation, as in Su et al. 2021.
        q, k = elu(q) + 1, elu(k) + 1
        decay = torch.ones(q.shape[2], q.shape[2], device=q.device).tril() if bias is None else bias.exp()
        weights = q @ k.mT * decay
        total = weights.sum(-1, keepdim=True) + 1e-6
        if positions == "rope":
            weights = rotate(q) @ rotate(k).mT * decay
        return self.drop_map(weights).to(v.dtype) @ v / total

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.drop(self.mix(self.attend(q, k, v).transpose(1, 2).flatten(2)))
        return x + self.drop(self.down(self.activation(self.up(self.mlp_norm(x))))) if self.hidden else x


class Transformer(SequenceModel):
    """The `transformer` architecture. docs/reference/models.md describes its settings."""

    def __init__(
        self, layout: Layout, layers: int, width: int, heads: int, mlp_ratio: int, dropout: float, qkv_bias: bool,
        init: str, init_scale: float, embed_std: float, readout_std: float, embed_dropout: bool, test_dropout: bool,
        activation: str, scale_residuals: bool, first_head: str, read_in: str, read_out: str,
        positions: str, attention: str, norm: str, local_layers: int,
    ) -> None:  # fmt: skip
        switches = Switches(positions, attention, norm, activation, qkv_bias, dropout, test_dropout)
        blocks = [
            TransformerBlock(width, heads, width * mlp_ratio, switches, layer < local_layers) for layer in range(layers)
        ]
        super().__init__(layout, width, blocks, norm, read_in, read_out)
        self.dropout = nn.Dropout(dropout if embed_dropout else 0)
        add_positions(self, positions)
        self.heads, self.first_head = heads, first_head
        self.branch_scale = (2 * layers) ** -0.5 if scale_residuals else 1
        self.init, self.init_scale, self.embed_std, self.readout_std = init, init_scale, embed_std, readout_std
        self.activations = layers * layout.tokens * (width * (12 + 2 * mlp_ratio) + 3 * heads * layout.tokens)

    def _std(self, fan_in: int) -> float:
        return self.init_scale / math.sqrt(fan_in if self.init == "fan-in" else 1)

    def initialisers(self) -> Iterator[Initialiser]:
        yield from self._embed_initialisers(
            normal(self.embed_std if self.layout.symbols else self._std(self.layout.features))
        )
        if self.position is not None:
            yield Initialiser(self.position, normal(self.embed_std))
        for block in self.blocks:
            yield from block.initialisers(self._std, self.branch_scale)  # type: ignore[operator]
        yield from layer_initialisers(self.norm)
        yield from self._readout_initialisers(normal(self.readout_std))

    def adjust_initial_weights(self, weights: dict[str, Tensor]) -> None:
        """With `--first-head previous`, make the first head attend to the previous token.

        Training otherwise spends a long plateau learning such a head. A quarter of the residual stream, up to 8
        coordinates, holds only sinusoids of the position. The head's keys read them, and its queries read them rotated
        back by one token. All other weights stay random.
        """
        pairs = planted_pairs(self.width, self.heads)
        if self.first_head != "previous" or self.position is None or not pairs:
            return
        used, frequencies = 2 * pairs, 2 / 2.5 ** torch.arange(pairs, dtype=torch.float64)  # radians per token
        angles = torch.arange(self.layout.tokens)[:, None] * frequencies
        weights["position"][:, :used] = torch.cat([angles.cos(), angles.sin()], dim=1)
        if "embed.bias" in weights:
            weights["embed.weight"][:used], weights["embed.bias"][:used] = 0, 0
        else:
            weights["embed.weight"][:, :used] = 0
        cos, sin = frequencies.cos().diag(), frequencies.sin().diag()
        back = torch.cat([torch.cat([cos, sin], dim=1), torch.cat([-sin, cos], dim=1)])
        for rows, matrix in zip(weights["blocks.0.qkv.weight"].chunk(3), (back, torch.eye(used))):
            rows[:used] = 0
            rows[:used, :used] = 4 * matrix
