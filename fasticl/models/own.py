"""A user's own nn.Module, stacked with torch.func."""

import inspect
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fasticl.errors import UserCodeError
from fasticl.models.base import Counters, Forward, Model, Parameter, Weights
from fasticl.settings.catalog import LAYOUT_ARGUMENTS
from fasticl.usercode import blaming, place

_GLOBAL_GENERATOR = threading.RLock()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """A module draws from PyTorch's global generator, so that is set from the cell, and put back."""
    with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


class _Trial(NamedTuple):
    """What running the module once has shown."""

    module: nn.Module
    obstacle: str | None  # why vmap cannot take it
    looks_ahead: bool


class OwnModel(Model):
    drops_in_tests = False

    def module(self, seed: int = 0) -> nn.Module:
        layout = self.layout
        known = dict(zip(LAYOUT_ARGUMENTS, (layout.features, layout.features, layout.outputs, layout.tokens)))
        wanted = {name: known[name] for name in inspect.signature(self.cls).parameters if name in known}
        with blaming(self.cls, "__init__"), _seeded(seed):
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

    def stacked(self, device: str) -> Forward:
        module, obstacle, _ = self._trial

        def one(own: Weights, x: Tensor) -> Tensor:
            return torch.func.functional_call(module, own, (x,))[:, self.layout.read]

        def forward(weights: Weights, inputs: Tensor, counters: Counters | None) -> Tensor:
            with blaming(self.cls, "forward"), _GLOBAL_GENERATOR, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # vmap's and cuDNN's advice on speed, at every step
                module.to(device).train(counters is not None)
                if obstacle is None:
                    return torch.vmap(one)(weights, inputs)
                outputs = []
                for m in range(len(inputs)):
                    # PyTorch's CPU generator reads only the low 32 bits of a seed.
                    with _seeded(int(counters.seeds[m]) * 0x9E3779B1 + int(counters.step) if counters else 0):
                        outputs.append(one({name: value[m] for name, value in weights.items()}, inputs[m]))
                return torch.stack(outputs)

        return forward

    def notes(self) -> list[str]:
        name, notes = self.cls.__name__, []
        if self._trial.obstacle:
            notes.append(f"vmap cannot take {name} ({self._trial.obstacle}), so it trains one model at a time.")
        if self._trial.looks_ahead:
            notes.append(f"Warning: {name}'s predictions depend on later tokens, so it may see its own labels.")
        return notes


def _learned(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in module.named_parameters() if value.requires_grad}


def _try_out(model: OwnModel) -> _Trial:
    module, layout, where = model.module(), model.layout, place(model.cls, "forward")
    if not _learned(module):
        raise UserCodeError(f"{model.cls.__name__} has no parameters to train.")
    with _seeded(0):
        shape = 3, layout.tokens
        x = torch.randint(layout.features, shape) if layout.symbols else torch.randn(*shape, layout.features)
    changed = x.clone()
    changed[:, -1] = (x[:, -1] + 1) % layout.features if layout.symbols else x[:, -1] + 1

    def fixed(of: nn.Module) -> list[Tensor]:
        return [*of.buffers(), *(value for value in of.parameters() if not value.requires_grad)]

    with blaming(model.cls, "forward"), _seeded(0):
        output = module.train()(x)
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
        earlier = [t for t in layout.reads if t < layout.tokens - 1]
        looks_ahead = not torch.allclose(module.eval()(x)[:, earlier], module(changed)[:, earlier], atol=1e-6)

    stacked = {name: torch.stack([value.detach()] * 2).requires_grad_() for name, value in _learned(module).items()}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = torch.vmap(lambda own: torch.func.functional_call(module.train(), own, (x,)))(stacked)
            outputs.sum().backward()
    except Exception as error:  # it ran without vmap, so whatever this is, vmap is the cause
        return _Trial(model.module(), str(error).splitlines()[0].split(". ")[0].rstrip("."), looks_ahead)
    return _Trial(module, None, looks_ahead)
