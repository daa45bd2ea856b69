"""A GPT-2-style transformer: pre-norm, ReLU, learned positions."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fasticl.errors import SettingsError
from fasticl.models.sequence import Dropout, Init, SequenceModel, Start, layer_starts, normal
from fasticl.tasks.prompts import Layout


class Block(nn.Module):
    def __init__(self, layer: int, width: int, heads: int, hidden: int, qkv_bias: bool, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, qkv_bias), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.drop_map, self.drop_mix, self.drop_mlp = (Dropout(dropout, 3 * layer + site) for site in (1, 2, 3))

    def starts(self, matrix: Callable[[int], Init]) -> Iterator[Start]:
        for norm, inner, outer in ((self.attention_norm, self.qkv, self.mix), (self.mlp_norm, self.up, self.down)):
            yield from layer_starts(norm)
            yield from layer_starts(inner, matrix(inner.in_features), hidden=True)
            yield from layer_starts(outer, matrix(outer.in_features), hidden=True)

    def forward(self, x: Tensor, maps: list[Tensor]) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        maps.append((q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(later, -math.inf).softmax(-1))
        x = x + self.drop_mix(self.mix((self.drop_map(maps[-1]) @ v).transpose(1, 2).flatten(2)))
        return x + self.drop_mlp(self.down(self.up(self.mlp_norm(x)).relu()))


class Transformer(SequenceModel):
    position: Tensor

    def __init__(
        self, layout: Layout, layers: int, width: int, heads: int, mlp_ratio: int, dropout: float, qkv_bias: bool,
        init: str, init_scale: float, embed_std: float, readout_std: float,
    ) -> None:  # fmt: skip
        if width % heads:
            fits = ", ".join(str(count) for count in range(1, width + 1) if width % count == 0)
            raise SettingsError(f"Width {width} does not split into {heads} heads. Set heads to one of: {fits}.")
        blocks = [Block(layer, width, heads, width * mlp_ratio, qkv_bias, dropout) for layer in range(layers)]
        super().__init__(layout, width, blocks)
        self.position, self.dropout = nn.Parameter(torch.zeros(layout.tokens, width)), Dropout(dropout, site=0)
        self.init, self.init_scale, self.embed_std, self.readout_std = init, init_scale, embed_std, readout_std
        self.activations = layers * layout.tokens * (width * (12 + 2 * mlp_ratio) + 3 * heads * layout.tokens)

    def _matrix(self, fan_in: int) -> Init:
        return normal(self.init_scale / math.sqrt(fan_in if self.init == "fan-in" else 1))

    def starts(self) -> Iterator[Start]:
        table = normal(self.embed_std)
        yield from layer_starts(self.embed, table if self.layout.symbols else self._matrix(self.layout.features))
        yield Start(self.position, table)
        for block in self.blocks:
            yield from block.starts(self._matrix)  # type: ignore[operator]
        yield from layer_starts(self.norm)
        yield from layer_starts(self.readout, normal(self.readout_std))
