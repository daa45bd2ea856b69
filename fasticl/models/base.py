"""The interface of an architecture, and the embedding and read-out that the built-in ones share."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fasticl.random import Random
from fasticl.tasks.prompts import Layout
from fasticl_kernels.cpu.model import Shape
from fasticl_kernels.philox import Dropout, Stream

Weights = dict[str, Tensor]  # views [M, ...] of the flat buffer
Init = Callable[[Tensor], Tensor]  # from uniform numbers of the parameter's shape


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    init: Init
    hidden: bool = False  # a matrix between hidden layers: Muon's to update, and multiplied in low precision


def normal(std: float) -> Init:
    return lambda u: std * torch.special.ndtri(u.double())


def uniform(fan_in: int) -> Init:
    """PyTorch's default for linear and recurrent layers."""
    return lambda u: (2 * u - 1) / math.sqrt(fan_in)


def norm(name: str, width: int) -> list[Parameter]:
    return [
        Parameter(f"{name}.weight", (width,), torch.ones_like),
        Parameter(f"{name}.bias", (width,), torch.zeros_like),
    ]


def linear(name: str, inputs: int, outputs: int, init: Init, bias: bool = True, hidden: bool = True) -> list[Parameter]:
    weight = Parameter(f"{name}.weight", (outputs, inputs), init, hidden)
    return [weight, Parameter(f"{name}.bias", (outputs,), torch.zeros_like)] if bias else [weight]


def embedding(layout: Layout, width: int, table: Init, projection: Init) -> list[Parameter]:
    if layout.symbols:
        return [Parameter("embed.weight", (layout.features, width), table)]
    return linear("embed", layout.features, width, projection, hidden=False)


class Pass(NamedTuple):
    """How one forward pass runs."""

    fused: bool = False  # with the Triton ops, or with their definitions
    seeds: Tensor | None = None  # [M]; with `step`, only in training
    step: Tensor | None = None

    def op(self, module: object, name: str) -> Callable[..., Tensor]:
        return getattr(module, name if self.fused else f"{name}_reference")

    def dropout(self, rate: float, site: int) -> Dropout | None:
        return (
            Dropout(rate, self.seeds, self.step, site)
            if rate and self.seeds is not None and self.step is not None
            else None
        )


class Model:
    """An architecture with its settings. Instances are hashable: equal ones share a stack and a build."""

    ops: tuple[str, ...] = ()  # the Triton ops that `forward` uses
    compiles = True  # False where a loop over tokens would make the graph too long to compile

    def parameters(self, layout: Layout) -> list[Parameter]:
        """In the order of the flat buffer, named as in `module`."""
        raise NotImplementedError

    def forward(self, weights: Weights, inputs: Tensor, layout: Layout, how: Pass) -> Tensor:
        """[M, B, reads, outputs] from inputs [M, B, tokens, ...]."""
        raise NotImplementedError

    def module(self, layout: Layout) -> nn.Module:
        """One such model as an ordinary module."""
        raise NotImplementedError

    def body(self) -> tuple[str, tuple[int, ...]] | None:
        """The C++ template of the `cpu` back end, and its arguments."""
        return None

    def activations(self, layout: Layout) -> int:
        """Roughly how many numbers the plain PyTorch backward pass keeps for one sequence."""
        raise NotImplementedError

    def notes(self, layout: Layout) -> list[str]:
        """What a user should be told before training."""
        return []

    def unsupported_by_triton(self) -> str | None:
        return None

    def kernel_sizes(self) -> dict[str, Any]:
        """What its Triton kernels are compiled for, as fields of `fasticl_kernels.examples.Shape`."""
        return {}

    def initial(self, layout: Layout, seed: int) -> Tensor:
        """[P], the same on every back end."""
        parameters = parameters_of(self, layout)
        sizes = [math.prod(parameter.shape) for parameter in parameters]
        numbers = Random(seed, Stream.INIT, range(1), 1).uniform(sum(sizes))[0].split(sizes)
        return torch.cat([p.init(u.view(p.shape)).float().flatten() for p, u in zip(parameters, numbers)])

    def shape(self, layout: Layout) -> Shape | None:
        body = self.body()
        return None if body is None else Shape(*body, **layout._asdict())


@lru_cache(maxsize=64)
def parameters_of(model: Model, layout: Layout) -> list[Parameter]:
    return model.parameters(layout)


def parameter_count(model: Model, layout: Layout) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters_of(model, layout))


def views(flat: Tensor, parameters: list[Parameter]) -> Weights:
    """Named views of flat [..., P]."""
    pieces = flat.split([math.prod(parameter.shape) for parameter in parameters], dim=-1)
    return {p.name: piece.reshape(flat.shape[:-1] + p.shape) for p, piece in zip(parameters, pieces)}


def hidden_matrices(parameters: list[Parameter]) -> list[tuple[int, int, int]]:
    """(offset, rows, columns) of each hidden matrix in the flat buffer."""
    found, offset = [], 0
    for parameter in parameters:
        if parameter.hidden:
            found.append((offset, parameter.shape[0], parameter.shape[1]))
        offset += math.prod(parameter.shape)
    return found


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [M, B, T, in] through each model's own linear layer, multiplied in the weight's type."""
    out = (x.flatten(1, 2).to(weight.dtype) @ weight.mT).unflatten(1, x.shape[1:3])
    return out if bias is None else out + bias[:, None, None]


def embed(weights: Weights, inputs: Tensor, layout: Layout) -> Tensor:
    table = weights["embed.weight"]
    if layout.symbols:  # a product, since the gradient of a look-up needs atomics
        return project(inputs[..., None] == torch.arange(layout.features, device=inputs.device), table.mT)
    return project(inputs, table, weights["embed.bias"])


def layer_norm(weights: Weights, name: str, x: Tensor) -> Tensor:
    gain, shift = (weights[f"{name}.{part}"][:, None, None] for part in ("weight", "bias"))
    return nn.functional.layer_norm(x, x.shape[-1:]) * gain + shift


def read_out(weights: Weights, x: Tensor, layout: Layout) -> Tensor:
    x = x[:, :, layout.read]
    x = layer_norm(weights, "norm", x) if "norm.weight" in weights else x
    return project(x, weights["readout.weight"], weights["readout.bias"])
