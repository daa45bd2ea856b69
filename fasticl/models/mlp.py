"""The `mlp` architecture: a baseline that applies an MLP to the whole prompt (Tong and Pehlevan 2025)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fasticl.models.sequence import Initialiser, SequenceModel, layer_initialisers, normal
from fasticl.tasks.prompts import Layout


class _FirstLayer(nn.Module):
    """For each token, applies a ReLU layer to the flattened prompt with all later tokens replaced by zeros."""

    def __init__(self, tokens: int, features: int, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(tokens, features, width)), nn.Parameter(torch.zeros(width))

    def initialisers(self) -> Iterator[Initialiser]:
        return layer_initialisers(self, normal((2 / self.weight.shape[:2].numel()) ** 0.5))

    def forward(self, x: Tensor) -> Tensor:
        per_token = torch.einsum("btf,tfw->btw", x, self.weight[: x.shape[1]])
        return (per_token.cumsum(1) + self.bias).relu()


class _HiddenLayer(nn.Linear):
    def initialisers(self) -> Iterator[Initialiser]:
        return layer_initialisers(self, normal((2 / self.in_features) ** 0.5), hidden=True)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).relu()


class Mlp(SequenceModel):
    """Applies `layers` ReLU layers and then the read-out. Integer tokens first pass through an embedding table."""

    def __init__(self, layout: Layout, layers: int, width: int, read_out: str) -> None:
        first = _FirstLayer(layout.tokens, width if layout.symbols else layout.features, width)
        blocks = [first, *(_HiddenLayer(width, width) for _ in range(layers - 1))]
        super().__init__(layout, width, blocks, "none", read_out=read_out)
        if not layout.symbols:
            self.embed = nn.Identity()
        self.activations = layout.tokens * width * (3 + 2 * layers)
