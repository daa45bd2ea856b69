"""The base class of the built-in models, their shared layers, and the initialisers that declare initial weights."""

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

Init = Callable[[Tensor], Tensor]  # maps uniform random numbers of a parameter's shape to its initial values


class Initialiser(NamedTuple):
    """A parameter, with the function that gives its initial values."""

    parameter: Tensor
    init: Init
    hidden: bool = False  # a matrix between hidden layers, which Muon updates and which may be multiplied in bf16


def normal(std: float) -> Init:
    return lambda u: std * torch.special.ndtri(u.double())


def uniform(fan_in: int) -> Init:
    """Return PyTorch's default initialisation for linear and recurrent layers: uniform within ±1/sqrt(fan_in)."""
    return lambda u: (2 * u - 1) / math.sqrt(fan_in)


def layer_initialisers(
    layer: nn.Module | None, init: Init = torch.ones_like, hidden: bool = False
) -> Iterator[Initialiser]:
    """Yield the initialisers of a linear layer, an embedding or a norm, or nothing if `layer` is None.

    The weight gets `init`, whose default suits a norm. The bias is initialised to zero.
    """
    for name, parameter in layer.named_parameters() if layer else ():
        yield Initialiser(parameter, init, hidden) if name == "weight" else Initialiser(parameter, torch.zeros_like)


def torch_initialisers(layer: Any) -> Iterator[Initialiser]:
    """Yield initialisers that give a linear layer the default initialisation of `nn.Linear`."""
    return (Initialiser(parameter, uniform(layer.in_features)) for parameter in layer.parameters())


@torch.no_grad()
def initialise(initialisers: Iterable[Initialiser]) -> None:
    """Fill the parameters from PyTorch's global generator, as a layer inside a user-defined model needs."""
    for parameter, init, _ in initialisers:
        if not parameter.is_meta:
            parameter.copy_(init(torch.rand_like(parameter).clamp(min=2**-24)))


def head_size(width: int, heads: int, what: str = "Width") -> int:
    """Return the size of one head, or raise if `heads` does not divide `width`. `what` names `width` in the error."""
    if width % heads:
        fits = ", ".join(str(count) for count in range(1, width + 1) if width % count == 0)
        raise SettingsError(f"{what} {width} does not split into {heads} heads. Set heads to one of: {fits}.")
    return width // heads


def make_norm(kind: str, width: int) -> nn.Module:
    return {"layer": nn.LayerNorm, "rms": nn.RMSNorm, "none": nn.Identity}[kind](width, eps=1e-5)


class AlwaysOnDropout(nn.Dropout):
    """Dropout that stays on in eval mode."""

    def train(self, mode: bool = True) -> "AlwaysOnDropout":
        return self


class CausalConvolution(nn.Conv1d):
    """A depthwise causal convolution over the tokens of x [B, T, channels], followed by SiLU."""

    def __init__(self, channels: int, taps: int, bias: bool = True) -> None:
        super().__init__(channels, channels, taps, groups=channels, padding=taps - 1, bias=bias)

    def initialisers(self) -> Iterator[Initialiser]:
        return (Initialiser(parameter, uniform(self.kernel_size[0])) for parameter in self.parameters())

    def forward(self, x: Tensor) -> Tensor:
        return silu(super().forward(x.mT)[..., : x.shape[1]].mT)


class Embedding(nn.Embedding):
    """An embedding that is computed as a product with one-hot vectors, unless the vocabulary is large.

    On a GPU, the gradient of a table look-up would need atomic additions.
    """

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)  # on the meta device, the default initialisation takes seconds to load

    def forward(self, tokens: Tensor) -> Tensor:
        if self.num_embeddings > MAX_ONE_HOT:
            return super().forward(tokens.long())
        return one_hot(tokens.long(), self.num_embeddings).to(self.weight.dtype) @ self.weight


class SequenceModel(nn.Module):
    """The base class of the built-in models: an embedding, a sequence of blocks, a norm and a read-out.

    It maps inputs [B, T, features], or integer tokens [B, T], to [B, T, outputs]. T may be shorter than in training.
    The constructor of a subclass takes the task's layout, and then the model's settings.
    """

    compiles = True  # False where a loop over tokens would make the graph too long to compile
    activations: int  # roughly how many numbers are saved for the backward pass, per sequence

    def __init__(
        self, layout: Layout, width: int, blocks: Sequence[nn.Module], norm: str = "layer",
        read_in: str = "plain", read_out: str = "plain",
    ) -> None:  # fmt: skip
        super().__init__()
        self.layout, self.width, self.read_in, self.read_out = layout, width, read_in, read_out
        has_table = layout.symbols and read_in == "plain"
        self.embed: nn.Module = Embedding(layout.features, width) if has_table else nn.Linear(layout.features, width)
        self.position: Tensor | None = None
        self.dropout: nn.Module = nn.Dropout(0)
        self.blocks = nn.ModuleList(blocks)
        self.norm = make_norm(norm, width)
        self.readout: nn.Module = nn.Linear(width, layout.outputs)

    def initialisers(self) -> Iterator[Initialiser]:
        """Yield an initialiser for every parameter, in the order of the flat buffer."""
        yield from self._embed_initialisers(normal(1) if self.layout.symbols else uniform(self.layout.features))
        yield from self._body_initialisers()

    def _body_initialisers(self) -> Iterator[Initialiser]:
        """Yield the initialisers of the blocks, the final norm and the read-out."""
        for block in self.blocks:
            yield from block.initialisers()  # type: ignore[operator]
        yield from layer_initialisers(self.norm)
        yield from self._readout_initialisers(uniform(self.width))

    def _embed_initialisers(self, default: Init) -> Iterator[Initialiser]:
        return torch_initialisers(self.embed) if self.read_in == "torch" else layer_initialisers(self.embed, default)

    def _readout_initialisers(self, default: Init) -> Iterator[Initialiser]:
        return (
            torch_initialisers(self.readout) if self.read_out == "torch" else layer_initialisers(self.readout, default)
        )

    def adjust_initial_weights(self, weights: dict[str, Tensor]) -> None:
        """Change the weights in place after the initialisers have drawn them. By default, this does nothing."""

    def hidden_states(self, inputs: Tensor) -> list[Tensor]:
        """Return the embedded inputs, followed by the output of each block."""
        if self.layout.symbols and not isinstance(self.embed, Embedding):
            inputs = one_hot(inputs.long(), self.layout.features).to(next(self.parameters()).dtype)
        x = self.embed(inputs)
        hidden = [self.dropout(x if self.position is None else x + self.position[: x.shape[1]])]
        for block in self.blocks:
            hidden.append(block(hidden[-1]))
        return hidden

    def trace(self, inputs: Tensor, ablated: Collection[Head] = ()) -> Trace:
        """Run the model with the `ablated` heads off, and return its output, hidden states and attention maps."""
        with Maps(len(inputs), None, ablated) as attention:
            hidden = self.hidden_states(inputs)
        return Trace(self.readout(self.norm(hidden[-1])), hidden, attention.maps)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.readout(self.norm(self.hidden_states(inputs)[-1]))
