"""What the built-in models share: the embedding, the read-out, dropout, and how initial weights are declared."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fasticl.tasks.prompts import Layout
from fasticl_kernels import philox

Init = Callable[[Tensor], Tensor]  # from uniform numbers of the parameter's shape


class Start(NamedTuple):
    """How a parameter begins."""

    parameter: Tensor
    init: Init
    hidden: bool = False  # a matrix between hidden layers: Muon's to update, and multiplied in low precision


class Trace(NamedTuple):
    """A forward pass, opened up."""

    output: Tensor  # [B, T, outputs]
    hidden: list[Tensor]  # [B, T, width]: the embedding, then each block's output
    attention: list[Tensor]  # [B, heads, T, T] for each block that attends


def normal(std: float) -> Init:
    return lambda u: std * torch.special.ndtri(u.double())


def uniform(fan_in: int) -> Init:
    """PyTorch's default for linear and recurrent layers."""
    return lambda u: (2 * u - 1) / math.sqrt(fan_in)


def layer_starts(layer: nn.Module | None, init: Init = torch.ones_like, hidden: bool = False) -> Iterator[Start]:
    """Of a linear layer, an embedding or (by default) a norm, if there is one. A bias starts at zero."""
    for name, parameter in layer.named_parameters() if layer else ():
        yield Start(parameter, init, hidden) if name == "weight" else Start(parameter, torch.zeros_like)


class Dropout(nn.Dropout):
    """In a stack, its mask is counted from the cell's seed and step, and from `site`, its place in the model."""

    counters: Tensor | None  # the seed and the step

    def __init__(self, rate: float, site: int) -> None:
        super().__init__(rate)
        self.site = site
        self.register_buffer("counters", None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.counters is None or not self.p:
            return super().forward(x)
        dropout = philox.Dropout(self.p, self.counters[:1], self.counters[1], self.site)
        return philox.dropout_reference(x.flatten(1, -2)[None], dropout).view_as(x)


class Embedding(nn.Embedding):
    """As a product, since the gradient of a look-up needs atomics."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)  # the default takes seconds to load on the meta device

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.one_hot(tokens.long(), self.num_embeddings).to(self.weight.dtype) @ self.weight


class SequenceModel(nn.Module):
    """Maps inputs [B, T, features], or tokens [B, T], to [B, T, outputs]. T may be shorter than in training.

    A subclass takes the layout and then its settings. A block takes x and a list to put its attention map in.
    """

    compiles = True  # False where a loop over tokens would make the graph too long to compile
    activations: int  # roughly how many numbers the backward pass keeps for one sequence

    def __init__(self, layout: Layout, width: int, blocks: Sequence[nn.Module], final_norm: bool = True) -> None:
        super().__init__()
        self.layout, self.width = layout, width
        self.embed = Embedding(layout.features, width) if layout.symbols else nn.Linear(layout.features, width)
        self.position: Tensor | None = None
        self.dropout, self.blocks = Dropout(0, site=0), nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width) if final_norm else nn.Identity()
        self.readout = nn.Linear(width, layout.outputs)

    def starts(self) -> Iterator[Start]:
        """Every parameter, in the order of the flat buffer. Each block lists its own."""
        yield from layer_starts(self.embed, normal(1) if self.layout.symbols else uniform(self.layout.features))
        for block in self.blocks:
            yield from block.starts()  # type: ignore[operator]
        yield from layer_starts(self.norm)
        yield from layer_starts(self.readout, uniform(self.width))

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
