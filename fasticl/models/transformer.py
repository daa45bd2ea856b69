"""A GPT-2-style transformer: pre-norm, with learned positions."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fasticl.errors import SettingsError
from fasticl.models.sequence import Dropout, SequenceModel, Start, layer_starts, normal
from fasticl.tasks.prompts import Layout


class Block(nn.Module):
    def __init__(
        self, layer: int, width: int, heads: int, hidden: int, qkv_bias: bool, activation: str, dropout: float,
        test_dropout: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        self.heads, self.activation = heads, {"relu": nn.ReLU(), "gelu": nn.GELU("tanh")}[activation]
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, qkv_bias), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.drop_map = Dropout(dropout, 3 * layer + 1, in_tests=test_dropout)
        self.drop_mix, self.drop_mlp = Dropout(dropout, 3 * layer + 2), Dropout(dropout, 3 * layer + 3)

    def starts(self, std: Callable[[int], float], branch_scale: float) -> Iterator[Start]:
        for norm, inner, outer in ((self.attention_norm, self.qkv, self.mix), (self.mlp_norm, self.up, self.down)):
            yield from layer_starts(norm)
            yield from layer_starts(inner, normal(std(inner.in_features)), hidden=True)
            yield from layer_starts(outer, normal(std(outer.in_features) * branch_scale), hidden=True)

    def forward(self, x: Tensor, maps: list[Tensor]) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        maps.append((q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(later, -math.inf).softmax(-1))
        x = x + self.drop_mix(self.mix((self.drop_map(maps[-1]) @ v).transpose(1, 2).flatten(2)))
        return x + self.drop_mlp(self.down(self.activation(self.up(self.mlp_norm(x)))))


class Transformer(SequenceModel):
    position: Tensor

    def __init__(
        self, layout: Layout, layers: int, width: int, heads: int, mlp_ratio: int, dropout: float, qkv_bias: bool,
        init: str, init_scale: float, embed_std: float, readout_std: float, embed_dropout: bool, test_dropout: bool,
        activation: str, scale_residuals: bool, first_head: str, read_in: str, read_out: str,
    ) -> None:  # fmt: skip
        if width % heads:
            fits = ", ".join(str(count) for count in range(1, width + 1) if width % count == 0)
            raise SettingsError(f"Width {width} does not split into {heads} heads. Set heads to one of: {fits}.")
        block = width, heads, width * mlp_ratio, qkv_bias, activation, dropout, test_dropout
        super().__init__(layout, width, [Block(layer, *block) for layer in range(layers)], True, read_in, read_out)
        self.position = nn.Parameter(torch.zeros(layout.tokens, width))
        self.dropout = Dropout(dropout if embed_dropout else 0, site=0)
        self.heads, self.first_head, self.branch_scale = (
            heads,
            first_head,
            (2 * layers) ** -0.5 if scale_residuals else 1,
        )
        self.init, self.init_scale, self.embed_std, self.readout_std = init, init_scale, embed_std, readout_std
        self.activations = layers * layout.tokens * (width * (12 + 2 * mlp_ratio) + 3 * heads * layout.tokens)

    def _std(self, fan_in: int) -> float:
        return self.init_scale / math.sqrt(fan_in if self.init == "fan-in" else 1)

    def starts(self) -> Iterator[Start]:
        yield from self._embed_starts(
            normal(self.embed_std if self.layout.symbols else self._std(self.layout.features))
        )
        yield Start(self.position, normal(self.embed_std))
        for block in self.blocks:
            yield from block.starts(self._std, self.branch_scale)  # type: ignore[operator]
        yield from layer_starts(self.norm)
        yield from self._readout_starts(normal(self.readout_std))

    def adjust_start(self, weights: dict[str, Tensor]) -> None:
        """Makes the first head look at the previous token, which training otherwise waits for on a long plateau.

        A quarter of the stream, up to 8 coordinates, holds sinusoids of the position and nothing else. The head's
        keys read them, and its queries read them turned back by one token. All else stays random.
        """
        pairs = min(self.width // self.heads, self.width // 4, 8) // 2
        if self.first_head == "random" or not pairs:
            return
        used, turn = 2 * pairs, 2 / 2.5 ** torch.arange(pairs, dtype=torch.float64)  # radians a token
        angles = torch.arange(self.layout.tokens)[:, None] * turn
        weights["position"][:, :used] = torch.cat([angles.cos(), angles.sin()], dim=1)
        if "embed.bias" in weights:
            weights["embed.weight"][:used], weights["embed.bias"][:used] = 0, 0
        else:
            weights["embed.weight"][:, :used] = 0
        cos, sin = turn.cos().diag(), turn.sin().diag()
        back = torch.cat([torch.cat([cos, sin], dim=1), torch.cat([-sin, cos], dim=1)])
        for rows, matrix in zip(weights["blocks.0.qkv.weight"].chunk(3), (back, torch.eye(used))):
            rows[:used] = 0
            rows[:used, :used] = 4 * matrix
