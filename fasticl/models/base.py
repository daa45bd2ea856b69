"""A module class with its settings, as a stack sees it: one flat buffer, and a forward pass for many models."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl.models.sequence import Dropout
from fasticl.optimisers.base import Matrix
from fasticl.tasks.prompts import Layout
from fasticl.tasks.random import Random
from fasticl_kernels.philox import Stream

Weights = dict[str, Tensor]  # views [M, ...] of the flat buffer


class Counters(NamedTuple):
    """What dropout's masks are counted from."""

    seeds: Tensor  # [M]
    step: Tensor  # []
    training: bool = True  # in a test, only the dropout that is meant to stay on acts


Forward = Callable[[Weights, Tensor, Counters | None], Tensor]  # inputs [M, B, tokens, ...] to [M, B, reads, outputs]


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    hidden: bool


@dataclass(frozen=True)
class Model:
    """A built-in model. Equal ones share a stack and a build."""

    cls: Any
    settings: tuple[tuple[str, Any], ...]
    layout: Layout

    def module(self) -> Any:
        """One such model as an ordinary module. Its weights mean nothing."""
        with torch.random.fork_rng(devices=[]):
            return self.cls(self.layout, **dict(self.settings))

    @cached_property
    def _outline(self) -> Any:
        """The module, with no memory behind its parameters."""
        with torch.device("meta"):
            return self.cls(self.layout, **dict(self.settings))

    @cached_property
    def parameters(self) -> list[Parameter]:
        """In the order of the flat buffer."""
        names = {parameter: name for name, parameter in self._outline.named_parameters()}
        found = [Parameter(names.pop(own), tuple(own.shape), hidden) for own, _, hidden in self._outline.starts()]
        assert not names, f"{self.cls.__name__}.starts leaves out {', '.join(names.values())}"
        return found

    @cached_property
    def size(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self.parameters)

    @property
    def activations(self) -> int:
        return self._outline.activations

    @property
    def hidden_matrices(self) -> list[Matrix]:
        found, offset = [], 0
        for parameter in self.parameters:
            if parameter.hidden:
                found.append(Matrix(offset, *parameter.shape))
            offset += math.prod(parameter.shape)
        return found

    def views(self, flat: Tensor) -> Weights:
        """Named views of flat [..., P]."""
        pieces = flat.split([math.prod(parameter.shape) for parameter in self.parameters], dim=-1)
        return {p.name: piece.reshape(flat.shape[:-1] + p.shape) for p, piece in zip(self.parameters, pieces)}

    def initial(self, seed: int) -> Tensor:
        """[P], the same on every back end."""
        numbers = self.views(Random(seed, Stream.INIT, range(1), 1).uniform(self.size)[0]).values()
        flat = torch.cat([start.init(u).float().flatten() for start, u in zip(self._outline.starts(), numbers)])
        self._outline.adjust_start(self.views(flat))
        return flat

    @property
    def drops_in_tests(self) -> bool:
        return any(part.p and part.in_tests for part in self._outline.modules() if isinstance(part, Dropout))

    def stacked(self, device: str) -> Forward:
        """The general path: the module under vmap."""
        module = self.module().to(device).eval()
        drops = {f"{name}.counters": part for name, part in module.named_modules() if isinstance(part, Dropout)}

        def one(own: Weights, x: Tensor) -> Tensor:
            return torch.func.functional_call(module, own, (x,), tie_weights=False)[:, self.layout.read]

        def forward(weights: Weights, inputs: Tensor, counters: Counters | None) -> Tensor:
            if counters:
                pairs = torch.stack(torch.broadcast_tensors(counters.seeds, counters.step), dim=1)
                weights = weights | {name: pairs for name, part in drops.items() if counters.training or part.in_tests}
            return torch.vmap(one)(weights, inputs)

        return forward

    def check(self) -> None:
        """Raises if the module cannot be made with these settings."""
        _ = self.parameters

    def notes(self) -> list[str]:
        """What a user should be told before training."""
        return []
