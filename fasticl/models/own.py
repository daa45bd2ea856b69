"""A user's own nn.Module: what it is made of, and which ways of running it are safe."""

import inspect
import pickle
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from fasticl.errors import UserCodeError
from fasticl.models.base import Counters, Forward, Model, Parameter, Weights, seeded
from fasticl.models.check import disagreement, outcome_of
from fasticl.models.intercept import Intercept
from fasticl.settings.catalog import LAYOUT_ARGUMENTS
from fasticl.usercode.blame import blaming, place

_LONGEST_GRAPH = 3000  # ops in a forward pass. torch.compile would take many minutes over more


def _just_call(function: Any = None, *arguments: Any, **named: Any) -> Any:
    if function is None:  # as a decorator
        return lambda decorated: decorated
    options = (
        "use_reentrant preserve_rng_state context_fn determinism_check debug early_stop respect_saved_tensors_hooks"
    )
    return function(*arguments, **{name: value for name, value in named.items() if name not in options.split()})


@contextmanager
def _without_checkpoints() -> Iterator[None]:
    """Checkpointing changes no number, but it runs the module again once its weights and dropout sites have gone.

    The function's code is swapped, since a user's file has imported the function itself. What it has
    decorated calls `_checkpoint_impl`.
    """
    checkpoint = inspect.unwrap(torch.utils.checkpoint.checkpoint)
    code, checkpoint.__code__ = checkpoint.__code__, _just_call.__code__
    try:
        with mock.patch("torch.utils.checkpoint._checkpoint_impl", lambda f, a, k, **_: f(*a, **k), create=True):
            yield
    finally:
        checkpoint.__code__ = code


class _Trial(NamedTuple):
    """What running the module once has shown."""

    module: nn.Module
    looks_ahead: bool
    drops_in_tests: bool
    hidden_state: str | None


class OwnModel(Model):
    def module(self, seed: int = 0) -> nn.Module:
        layout = self.layout
        known = dict(zip(LAYOUT_ARGUMENTS, (layout.features, layout.features, layout.outputs, layout.tokens)))
        wanted = {name: known[name] for name in inspect.signature(self.cls).parameters if name in known}
        with blaming(self.cls, "__init__"), seeded(seed):
            return self.cls(**wanted, **dict(self.settings))

    @cached_property
    def _trial(self) -> _Trial:
        return _try_out(self)

    @cached_property
    def parameters(self) -> list[Parameter]:
        """Muon takes the matrices that touch neither the inputs nor the outputs: all but the first and last."""
        learned = _learned(self._trial.module)
        inner = [name for name, value in learned.items() if value.ndim == 2][1:-1]
        return [Parameter(name, tuple(value.shape), name in inner) for name, value in learned.items()]

    @property
    def activations(self) -> int:
        return self.layout.tokens * (self.size // 4 + 32 * self.layout.tokens)

    def initial(self, seed: int) -> Tensor:
        return torch.cat([value.detach().float().flatten() for value in _learned(self.module(seed)).values()])

    @property
    def drops_in_tests(self) -> bool:
        return self._trial.drops_in_tests

    @property
    def hidden_state(self) -> str | None:
        return self._trial.hidden_state

    @cached_property
    def obstacle(self) -> str | None:
        try:
            difference = disagreement(self, partial(outcome_of, self, super().stacked("cpu")))
        except Exception as error:  # it ran without vmap, so whatever this is, vmap is the cause
            return str(error).splitlines()[0].split(". ")[0].rstrip(".")
        return difference and f"it gets {difference} wrong"

    @cached_property
    def _graph_length(self) -> int | None:
        """Of a forward pass on tensors that have no values. None if it needs them."""
        from torch.fx.experimental.proxy_tensor import make_fx

        if self.obstacle or self.hidden_state:
            return None
        forward, inputs = self.stacked("cpu"), self.layout.random_inputs(2, torch.Generator())[None]
        counters = Counters(torch.zeros(1, dtype=torch.int64), torch.tensor(0))
        try:
            tracer = make_fx(lambda *tensors: forward(*tensors), tracing_mode="fake", _allow_non_fake_inputs=True)
            return len(tracer(self.views(self.initial(0)[None]), inputs, counters).graph.nodes)
        except Exception:  # as above
            return None

    @property
    def captures(self) -> bool:
        return self._graph_length is not None

    @property
    def compiles(self) -> bool:
        return self._graph_length is not None and self._graph_length <= _LONGEST_GRAPH

    @cached_property
    def untrained(self) -> tuple[dict[str, str], Weights]:
        module = self._trial.module
        first = {value: name for name, value in _learned(module).items()}
        others = {n: value for n, value in module.state_dict(keep_vars=True).items() if first.get(value) != n}
        shared = {name: first[value] for name, value in others.items() if value in first}
        fixed = {name: value for name, value in others.items() if name not in shared and isinstance(value, Tensor)}
        return shared, {
            name: value.detach().to(torch.float32 if value.dtype == torch.bfloat16 else value.dtype)
            for name, value in fixed.items()
        }

    @contextmanager
    def running(self, module: nn.Module, training: bool) -> Iterator[None]:
        with super().running(module, training), _without_checkpoints(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # vmap's and cuDNN's advice on speed, at every step
            yield

    def stacked(self, device: str, intercept: type[Intercept] = Intercept) -> Forward:
        inner = self.one_by_one(device) if self.obstacle else super().stacked(device, intercept)

        def forward(weights: Weights, inputs: Tensor, counters: Counters | None) -> Tensor:
            with blaming(self.cls, "forward"), torch.device(device):
                return inner(weights, inputs, counters)

        return forward

    def notes(self) -> list[str]:
        if not self._trial.looks_ahead:
            return []
        return [f"Warning: {self.cls.__name__}'s predictions depend on later tokens, so it may see its own labels."]


def _python_state(module: nn.Module) -> dict[str, Any]:
    """What a forward pass may depend on that is no tensor, by how to say that it changed."""
    numbers = {
        f"it changes self.{name} as it runs": value
        for part in module.modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float)
    }
    return numbers | {
        "it draws random numbers outside PyTorch": pickle.dumps((random.getstate(), np.random.get_state()))
    }


def _learned(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in module.named_parameters() if value.requires_grad}


def _try_out(model: OwnModel) -> _Trial:
    module, layout, where = model.module(), model.layout, place(model.cls, "forward")
    if not _learned(module):
        raise UserCodeError(f"{model.cls.__name__} has no parameters to train.")
    shape, x = (3, layout.tokens), layout._replace(picks=False).random_inputs(3, torch.Generator().manual_seed(0))
    changed = x.clone()
    changed[:, -1] = (x[:, -1] + 1) % layout.features if layout.symbols else x[:, -1] + 1

    def fixed(of: nn.Module) -> list[Tensor]:
        return [*of.buffers(), *(value for value in of.parameters() if not value.requires_grad)]

    with blaming(model.cls, "forward"), seeded(0), model.running(module, training=True):
        output, before = module(x), _python_state(module)
        module(x)
        changes = [change for change, value in _python_state(module).items() if value != before.get(change)]
        wanted = [*shape, layout.outputs]
        if not isinstance(output, Tensor) or list(output.shape) != wanted:
            got = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise UserCodeError(
                f"{where} gave {got} for inputs {list(x.shape)}. It must give [batch, tokens, outputs] = {wanted}."
            )
        if not all(map(torch.equal, fixed(module), fixed(model.module(seed=1)))):
            raise UserCodeError(
                f"{model.cls.__name__} has buffers or frozen parameters that are random or change in training (as "
                "BatchNorm's do). Only trained parameters are kept for each cell: make the others constant."
            )
        earlier = [t for t in (range(layout.tokens) if layout.picks else layout.reads) if t < layout.tokens - 1]
        with Intercept(len(x)) as calls:
            looks_ahead = not torch.allclose(module.eval()(x)[:, earlier], module(changed)[:, earlier], atol=1e-6)
    return _Trial(module, looks_ahead, calls.drops, next(iter(changes), None))
