"""A module class with its settings, as a stack sees it: one flat buffer, and a forward pass for many models."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fasticl.interception.calls import Intercept
from fasticl.interception.running import running
from fasticl.models.sequence import AlwaysOnDropout
from fasticl.optimisers.base import Matrix
from fasticl.process import GLOBAL_STATE
from fasticl.stacking.extra_state import ExtraState
from fasticl.tasks.base import Task
from fasticl.tasks.prompts import Layout
from fasticl.tasks.random import Random
from fasticl_kernels.philox import Stream

Weights = dict[str, Tensor]  # views [M, ...] of the flat buffer


class DropoutCounters(NamedTuple):
    """What dropout's masks are counted from."""

    seeds: Tensor  # [M]
    step: Tensor  # []
    training: bool = True  # in a test, only the dropout that is meant to stay on acts


Forward = Callable[
    [Weights, Tensor, DropoutCounters | None], Tensor
]  # inputs [M, B, tokens, ...] to [M, B, reads, outputs]


class ParameterSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    hidden: bool


@dataclass(frozen=True)
class ModuleInfo:
    """What is known of a module. A built-in one declares it, and a user's is inspected."""

    parameters: list[ParameterSpec]  # of the flat buffer: those in fp32 that get a gradient, with the `spared` last
    shapes: dict[str, tuple[int, ...]]  # of every parameter, trained or not
    hidden: dict[str, tuple[int, ...]]  # Muon's parameters, each with the rows and columns of its matrices
    activations: int  # the numbers that a forward pass makes for one sequence
    drops_in_training: bool
    drops_in_evaluation: bool
    no_decay: int = 0  # weights that do not decay
    other_weights: int = 0  # that train, but are not fp32
    unread: set[str] = field(default_factory=set)  # parameters that no op reads
    fills_itself: bool = False  # whether its first calls leave something behind, such as a table
    scratch: set[str] = field(default_factory=set)  # attributes that each call sets, and that none reads
    why_impure: str | None = None  # why it needs an instance of its own
    refusal: str | None = None  # why it cannot be trained as its author meant

    @property
    def trained(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]


def size_of(parameters: list[ParameterSpec]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters)


def views_of(parameters: list[ParameterSpec], flat: Tensor) -> Weights:
    pieces = flat.split([math.prod(parameter.shape) for parameter in parameters], dim=-1)
    return {p.name: piece.reshape(flat.shape[:-1] + p.shape) for p, piece in zip(parameters, pieces)}


@dataclass(frozen=True)
class ModelSpec:
    """A built-in model. Equal ones share a stack and a build."""

    cls: Any
    settings: tuple[tuple[str, Any], ...]
    layout: Layout

    def module(self, seed: int = 0) -> Any:
        """One such model as an ordinary module. Its weights mean nothing."""
        with GLOBAL_STATE, torch.random.fork_rng(devices=[]):
            return self.cls(self.layout, **dict(self.settings))

    @cached_property
    def _outline(self) -> Any:
        """The module, with no memory behind its parameters."""
        with torch.device("meta"):
            return self.cls(self.layout, **dict(self.settings))

    @cached_property
    def info(self) -> ModuleInfo:
        module = self._outline
        names = {parameter: name for name, parameter in module.named_parameters()}
        found = [ParameterSpec(names.pop(own), tuple(own.shape), hidden) for own, _, hidden in module.initialisers()]
        assert not names, f"{self.cls.__name__}.starts leaves out {', '.join(names.values())}"
        dropouts = [part for part in module.modules() if isinstance(part, nn.Dropout) and part.p]
        return ModuleInfo(
            parameters=found,
            shapes={name: shape for name, shape, _ in found},
            hidden={name: shape for name, shape, hidden in found if hidden},
            activations=module.activations,
            drops_in_training=bool(dropouts),
            drops_in_evaluation=any(isinstance(part, AlwaysOnDropout) for part in dropouts),
        )

    @property
    def parameters(self) -> list[ParameterSpec]:
        return self.info.parameters

    @cached_property
    def size(self) -> int:
        return size_of(self.parameters)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.info.shapes

    @property
    def hidden(self) -> dict[str, tuple[int, ...]]:
        return self.info.hidden

    @property
    def hidden_matrices(self) -> list[Matrix]:
        found, offset, hidden = [], 0, self.hidden
        for name, shape, _ in self.parameters:
            end = offset + math.prod(shape)
            if name in hidden:
                found += [Matrix(start, *hidden[name]) for start in range(offset, end, math.prod(hidden[name]))]
            offset = end
        return found

    @property
    def other_weights(self) -> int:
        return self.info.other_weights

    def views(self, flat: Tensor) -> Weights:
        """Named views of flat [..., P]."""
        return views_of(self.parameters, flat)

    def initial(self, seed: int) -> Tensor:
        """[P], the same on every back end."""
        numbers = self.views(Random(seed, Stream.INIT, range(1), 1).uniform(self.size)[0]).values()
        flat = torch.cat([start.init(u).float().flatten() for start, u in zip(self._outline.initialisers(), numbers)])
        self._outline.adjust_initial_weights(self.views(flat))
        return flat

    @property
    def why_impure(self) -> str | None:
        """Why each cell needs an instance of the module, which must really run at every step."""
        return None

    @property
    def captures(self) -> bool:
        """Whether a step can be a CUDA graph."""
        return True

    @property
    def compiles(self) -> bool:
        """Whether a step is short enough for torch.compile."""
        return self._outline.compiles

    def extra_state(self, seed: int) -> ExtraState:
        """All of a cell's module but the flat buffer, on any path but a plain loop."""
        return ExtraState()

    def why_needs_plain_loop(self, rest: ExtraState) -> str | None:
        """Why a stored cell can go on only in a plain loop."""
        return None

    def template(self) -> nn.Module:
        """A module to trace or to stack."""
        return self.module()

    def examples(self, count: int) -> Tensor:
        """Packed inputs to trace it on."""
        return self.layout.random_inputs(count, torch.Generator().manual_seed(0))

    def stacked(self, device: str, intercept: type[Intercept] = Intercept) -> Forward:
        """The general path: the module under vmap."""
        module = self.template().to(device)
        first = {parameter: name for name, parameter in module.named_parameters()}
        trained = set(self.info.trained)
        # A module that is used twice is named once here, and a weight that two modules share is named in each.
        slots = {
            f"{path}.{name}".lstrip("."): first[parameter]
            for path, part in module.named_modules()
            for name, parameter in part.named_parameters(recurse=False, remove_duplicate=False)
            if first[parameter] in trained
        }

        def forward(weights: Weights, inputs: Tensor, counters: DropoutCounters | None) -> Tensor:
            def one(own: Weights, x: Tensor, seed: Tensor | None = None) -> Tensor:
                with intercept(len(x), seed, counters.step if counters else None) as calls:
                    placed = {slot: own[name] for slot, name in slots.items()}
                    return calls.read(partial(functional_call, module, placed, tie_weights=False), x, self.layout)

            with running(module, bool(counters and counters.training)):
                return torch.vmap(one)(weights, inputs, *([counters.seeds] if counters else []))

        return forward

    def takes(self, layout: Layout) -> bool:
        """Whether it runs on prompts of another length."""
        try:
            with torch.no_grad():
                self.module().eval()(layout._replace(picks=False).random_inputs(1, torch.Generator()))
        except (RuntimeError, IndexError, AssertionError, ValueError):
            return False
        return True

    def check(self, task: Task) -> None:
        """Raises if the module cannot be made with these settings, or cannot be trained on this task."""
        _ = self.parameters

    def notes(self, optimiser: str) -> list[str]:
        """What a user should be told before training."""
        return []
