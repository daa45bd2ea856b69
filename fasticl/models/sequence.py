"""What the built-in models share: the embedding, the read-out, and how initial weights are declared."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, silu

from fasticl.errors import SettingsError
from fasticl.interception.attention_maps import Maps
from fasticl.tasks.evaluation import Trace
from fasticl.tasks.heads import Head
from fasticl.tasks.prompts import MAX_ONE_HOT, Layout

Init = Callable[[Tensor], Tensor]  # from uniform numbers of the parameter's shape


class Initialiser(NamedTuple):
    """How a parameter begins."""

    parameter: Tensor
    init: Init
    hidden: bool = False  # a matrix between hidden layers: Muon's to update, and multiplied in low precision


def normal(std: float) -> Init:
    return lambda u: std * torch.special.ndtri(u.double())


def uniform(fan_in: int) -> Init:
    """PyTorch's default for linear and recurrent layers."""
    return lambda u: (2 * u - 1) / math.sqrt(fan_in)


def layer_initialisers(
    layer: nn.Module | None, init: Init = torch.ones_like, hidden: bool = False
) -> Iterator[Initialiser]:
    """Of a linear layer, an embedding or (by default) a norm, if there is one. A bias starts at zero."""
    for name, parameter in layer.named_parameters() if layer else ():
        yield Initialiser(parameter, init, hidden) if name == "weight" else Initialiser(parameter, torch.zeros_like)


def torch_initialisers(layer: Any) -> Iterator[Initialiser]:
    """As nn.Linear starts by default."""
    return (Initialiser(parameter, uniform(layer.in_features)) for parameter in layer.parameters())


@torch.no_grad()
def initialise(initialisers: Iterable[Initialiser]) -> None:
    """From PyTorch's global generator, for a layer in a module of a user's."""
    for parameter, init, _ in initialisers:
        if not parameter.is_meta:
            parameter.copy_(init(torch.rand_like(parameter).clamp(min=2**-24)))


def head_size(width: int, heads: int, what: str = "Width") -> int:
    if width % heads:
        fits = ", ".join(str(count) for count in range(1, width + 1) if width % count == 0)
        raise SettingsError(f"{what} {width} does not split into {heads} heads. Set heads to one of: {fits}.")
    return width // heads


def make_norm(kind: str, width: int) -> nn.Module:
    return {"layer": nn.LayerNorm, "rms": nn.RMSNorm, "none": nn.Identity}[kind](width, eps=1e-5)


class AlwaysOnDropout(nn.Dropout):
    """Stays on in eval mode."""

    def train(self, mode: bool = True) -> "AlwaysOnDropout":
        return self


class CausalConvolution(nn.Conv1d):
    """Of each channel of x [B, T, channels] by itself, then SiLU."""

    def __init__(self, channels: int, taps: int, bias: bool = True) -> None:
        super().__init__(channels, channels, taps, groups=channels, padding=taps - 1, bias=bias)

    def initialisers(self) -> Iterator[Initialiser]:
        return (Initialiser(parameter, uniform(self.kernel_size[0])) for parameter in self.parameters())

    def forward(self, x: Tensor) -> Tensor:
        return silu(super().forward(x.mT)[..., : x.shape[1]].mT)


class Embedding(nn.Embedding):
    """As a product unless the vocabulary is large, since on a GPU the gradient of a look-up needs atomics."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)  # the default takes seconds to load on the meta device

    def forward(self, tokens: Tensor) -> Tensor:
        if self.num_embeddings > MAX_ONE_HOT:
            return super().forward(tokens.long())
        return one_hot(tokens.long(), self.num_embeddings).to(self.weight.dtype) @ self.weight


class SequenceModel(nn.Module):
    """Maps inputs [B, T, features], or tokens [B, T], to [B, T, outputs]. T may be shorter than in training.

    A subclass takes the layout and then its settings.
    """

    compiles = True  # False where a loop over tokens would make the graph too long to compile
    activations: int  # roughly how many numbers the backward pass keeps for one sequence

    def __init__(
        self, layout: Layout, width: int, blocks: Sequence[nn.Module], norm: str = "layer",
        read_in: str = "plain", read_out: str = "plain",
    ) -> None:  # fmt: skip
        super().__init__()
        self.layout, self.width, self.read_in, self.read_out = layout, width, read_in, read_out
        table = layout.symbols and read_in == "plain"
        self.embed: nn.Module = Embedding(layout.features, width) if table else nn.Linear(layout.features, width)
        self.position: Tensor | None = None
        self.dropout: nn.Module = nn.Dropout(0)
        self.blocks = nn.ModuleList(blocks)
        self.norm = make_norm(norm, width)
        self.readout: nn.Module = nn.Linear(width, layout.outputs)

    def initialisers(self) -> Iterator[Initialiser]:
        """Every parameter, in the order of the flat buffer. Each block lists its own."""
        yield from self._embed_starts(normal(1) if self.layout.symbols else uniform(self.layout.features))
        yield from self._body_starts()

    def _body_starts(self) -> Iterator[Initialiser]:
        for block in self.blocks:
            yield from block.initialisers()  # type: ignore[operator]
        yield from layer_initialisers(self.norm)
        yield from self._readout_starts(uniform(self.width))

    def _embed_starts(self, plain: Init) -> Iterator[Initialiser]:
        return torch_initialisers(self.embed) if self.read_in == "torch" else layer_initialisers(self.embed, plain)

    def _readout_starts(self, plain: Init) -> Iterator[Initialiser]:
        return torch_initialisers(self.readout) if self.read_out == "torch" else layer_initialisers(self.readout, plain)

    def adjust_initial_weights(self, weights: dict[str, Tensor]) -> None:
        """May change the initial weights, in place, once `starts` has drawn them."""

    def hidden_states(self, inputs: Tensor) -> list[Tensor]:
        if self.layout.symbols and not isinstance(self.embed, Embedding):
            inputs = one_hot(inputs.long(), self.layout.features).to(next(self.parameters()).dtype)
        x = self.embed(inputs)
        hidden = [self.dropout(x if self.position is None else x + self.position[: x.shape[1]])]
        for block in self.blocks:
            hidden.append(block(hidden[-1]))
        return hidden

    def trace(self, inputs: Tensor, ablated: Collection[Head] = ()) -> Trace:
        """The output, with the hidden states and attention maps behind it."""
        with Maps(len(inputs), None, ablated) as attention:
            hidden = self.hidden_states(inputs)
        return Trace(self.readout(self.norm(hidden[-1])), hidden, attention.maps)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.readout(self.norm(self.hidden_states(inputs)[-1]))
