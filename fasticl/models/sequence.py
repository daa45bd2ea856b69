"""What the built-in models share: the embedding, the read-out, dropout, and how initial weights are declared."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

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


def torch_starts(layer: Any) -> Iterator[Start]:
    """As nn.Linear starts by default."""
    return (Start(parameter, uniform(layer.in_features)) for parameter in layer.parameters())


class Dropout(nn.Dropout):
    """In a stack, its mask is counted from the cell's seed and step, and from `site`, its place in the model."""

    counters: Tensor | None  # the seed and the step

    def __init__(self, rate: float, site: int, in_tests: bool = False) -> None:
        super().__init__(rate)
        self.site, self.in_tests = site, in_tests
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
        return one_hot(tokens.long(), self.num_embeddings).to(self.weight.dtype) @ self.weight


class SequenceModel(nn.Module):
    """Maps inputs [B, T, features], or tokens [B, T], to [B, T, outputs]. T may be shorter than in training.

    A subclass takes the layout and then its settings. A block takes x and a list to put its attention map in.
    """

    compiles = True  # False where a loop over tokens would make the graph too long to compile
    activations: int  # roughly how many numbers the backward pass keeps for one sequence

    def __init__(
        self, layout: Layout, width: int, blocks: Sequence[nn.Module], final_norm: bool = True,
        read_in: str = "plain", read_out: str = "plain",
    ) -> None:  # fmt: skip
        super().__init__()
        self.layout, self.width, self.read_in, self.read_out = layout, width, read_in, read_out
        table = layout.symbols and read_in == "plain"
        self.embed: nn.Module = Embedding(layout.features, width) if table else nn.Linear(layout.features, width)
        self.position: Tensor | None = None
        self.dropout, self.blocks = Dropout(0, site=0), nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width) if final_norm else nn.Identity()
        self.readout = nn.Linear(width, layout.outputs)

    def starts(self) -> Iterator[Start]:
        """Every parameter, in the order of the flat buffer. Each block lists its own."""
        yield from self._embed_starts(normal(1) if self.layout.symbols else uniform(self.layout.features))
        for block in self.blocks:
            yield from block.starts()  # type: ignore[operator]
        yield from layer_starts(self.norm)
        yield from self._readout_starts(uniform(self.width))

    def _embed_starts(self, plain: Init) -> Iterator[Start]:
        return torch_starts(self.embed) if self.read_in == "torch" else layer_starts(self.embed, plain)

    def _readout_starts(self, plain: Init) -> Iterator[Start]:
        return torch_starts(self.readout) if self.read_out == "torch" else layer_starts(self.readout, plain)

    def adjust_start(self, weights: dict[str, Tensor]) -> None:
        """May change the initial weights, in place, once `starts` has drawn them."""

    def trace(self, inputs: Tensor) -> Trace:
        """The output, with the hidden states and attention maps behind it."""
        if self.layout.symbols and not isinstance(self.embed, Embedding):
            inputs = one_hot(inputs.long(), self.layout.features).to(self.readout.weight.dtype)
        x = self.embed(inputs)
        hidden = [self.dropout(x if self.position is None else x + self.position[: x.shape[1]])]
        maps: list[Tensor] = []
        for block in self.blocks:
            hidden.append(block(hidden[-1], maps))
        return Trace(self.readout(self.norm(hidden[-1])), hidden, maps)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.trace(inputs).output
