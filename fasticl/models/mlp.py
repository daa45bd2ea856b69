"""An MLP on the whole prompt, as a baseline (Tong and Pehlevan 2025)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fasticl.models.sequence import Initialiser, SequenceModel, layer_initialisers, normal
from fasticl.tasks.prompts import Layout


class _FirstLayer(nn.Module):
    """At each token, a layer on the flattened prompt, with zeros for the later tokens."""

    def __init__(self, tokens: int, features: int, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(tokens, features, width)), nn.Parameter(torch.zeros(width))

    def initialisers(self) -> Iterator[Initialiser]:
        return layer_initialisers(self, normal((2 / self.weight.shape[:2].numel()) ** 0.5))

    def forward(self, x: Tensor) -> Tensor:
        each = torch.einsum("btf,tfw->btw", x, self.weight[: x.shape[1]])
        return (each.cumsum(1) + self.bias).relu()


class _HiddenLayer(nn.Linear):
    def initialisers(self) -> Iterator[Initialiser]:
        return layer_initialisers(self, normal((2 / self.in_features) ** 0.5), hidden=True)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).relu()


class Mlp(SequenceModel):
    """`layers` of ReLU units, then the read-out. Symbols are first looked up in a table."""

    def __init__(self, layout: Layout, layers: int, width: int, read_out: str) -> None:
        first = _FirstLayer(layout.tokens, width if layout.symbols else layout.features, width)
        blocks = [first, *(_HiddenLayer(width, width) for _ in range(layers - 1))]
        super().__init__(layout, width, blocks, "none", read_out=read_out)
        if not layout.symbols:
            self.embed = nn.Identity()
        self.activations = layout.tokens * width * (3 + 2 * layers)
