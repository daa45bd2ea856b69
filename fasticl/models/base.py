"""A module class with its settings, as a stack sees it: one flat buffer, and a forward pass for many models."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fasticl.models.intercept import Intercept
from fasticl.models.sequence import TestDropout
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


GLOBAL_STATE = threading.RLock()  # held by the thread that is using PyTorch's generator or its switches


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A module draws from PyTorch's global generator, so that is set from the cell, and put back."""
    with GLOBAL_STATE, torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


class _OwnBackward(torch.autograd.Function):
    """Joins a module's output, and the gradients that its parameters get, to the weights that they were copied from."""

    @staticmethod
    def forward(context: Any, graph: list[Tensor], *weights: Tensor) -> Tensor:
        context.graph = graph
        return graph[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        output, *parameters = context.graph
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        if output.requires_grad:
            output.backward(gradient)
        return None, *(parameter.grad for parameter in parameters)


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
    origin: object = None  # of a user's class, whose globals may have changed between two grids

    def module(self) -> Any:
        """One such model as an ordinary module. Its weights mean nothing."""
        with GLOBAL_STATE, torch.random.fork_rng(devices=[]):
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
        return any(part.p for part in self._outline.modules() if isinstance(part, TestDropout))

    @property
    def hidden_state(self) -> str | None:
        """Why the module must really run at every step, and cannot be traced once."""
        return None

    @property
    def obstacle(self) -> str | None:
        """Why vmap cannot stack it."""
        return None

    @property
    def captures(self) -> bool:
        """Whether a step can be a CUDA graph."""
        return True

    @property
    def compiles(self) -> bool:
        """Whether a step is short enough for torch.compile."""
        return self.cls.compiles

    @property
    def untrained(self) -> tuple[dict[str, str], Weights]:
        """The rest of the state dict: further names of shared parameters, and buffers and frozen parameters."""
        return {}, {}

    @contextmanager
    def running(self, module: nn.Module, training: bool) -> Iterator[None]:
        """Every run of the module is inside this."""
        module.train(training)
        for part in module.modules():
            if isinstance(part, TestDropout):
                part.train()
        with GLOBAL_STATE:
            yield

    def stacked(self, device: str, intercept: type[Intercept] = Intercept) -> Forward:
        """The general path: the module under vmap."""
        module = self.module().to(device)
        first = {parameter: name for name, parameter in module.named_parameters()}
        # A module that is used twice is named once here, and a weight that two modules share is named in each.
        slots = {
            f"{path}.{name}".lstrip("."): first[parameter]
            for path, part in module.named_modules()
            for name, parameter in part.named_parameters(recurse=False, remove_duplicate=False)
            if parameter.requires_grad
        }

        def forward(weights: Weights, inputs: Tensor, counters: Counters | None) -> Tensor:
            def one(own: Weights, x: Tensor, seed: Tensor | None = None) -> Tensor:
                with intercept(len(x), seed, counters.step if counters else None) as calls:
                    placed = {slot: own[name] for slot, name in slots.items()}
                    return calls.read(partial(functional_call, module, placed, tie_weights=False), x, self.layout)

            with self.running(module, bool(counters and counters.training)):
                return torch.vmap(one)(weights, inputs, *([counters.seeds] if counters else []))

        return forward

    def one_by_one(self, device: str, layout: Layout | None = None) -> Forward:
        """Each model as a module of its own, with its own backward pass. This defines what the other paths do.

        `layout` is that of the prompts, if it is not the one that the model was made for.
        """
        modules: list[nn.Module] = []

        def forward(weights: Weights, inputs: Tensor, counters: Counters | None) -> Tensor:
            modules.extend(self.module().to(device) for _ in range(len(inputs) - len(modules)))
            outputs = []
            for m, (module, x) in enumerate(zip(modules, inputs)):
                seed, step = (counters.seeds[m], counters.step) if counters else (None, None)
                with torch.no_grad():
                    for name, values in weights.items():
                        module.get_parameter(name).copy_(values[m])
                # For randomness other than dropout's. PyTorch's CPU generator reads 32 bits of a seed.
                other = seeded(int(counters.seeds[m]) * 0x9E3779B1 + int(counters.step) if counters else 0)
                running = self.running(module, bool(counters and counters.training))
                with running, other, Intercept(len(x), seed, step) as calls:
                    output = calls.read(module, x, layout or self.layout, lazily=False)
                own = [module.get_parameter(name) for name in weights]
                outputs.append(_OwnBackward.apply([output, *own], *(values[m] for values in weights.values())))
            return torch.stack(outputs)

        return forward

    def takes(self, layout: Layout) -> bool:
        """Whether it runs on prompts of another length."""
        try:
            with torch.no_grad():
                self.module().eval()(layout._replace(picks=False).random_inputs(1, torch.Generator()))
        except (RuntimeError, IndexError, AssertionError, ValueError):
            return False
        return True

    def check(self) -> None:
        """Raises if the module cannot be made with these settings."""
        _ = self.parameters

    def notes(self) -> list[str]:
        """What a user should be told before training."""
        return []
