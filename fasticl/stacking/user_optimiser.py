"""Runs a `torch.optim.Optimizer` that the user has named, on the parameters of a module on the CPU."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fasticl.errors import FasticlError, UserCodeError
from fasticl.process import seeded
from fasticl.stacking.attributes import Attributes, Tree, difference, restore_value
from fasticl.stacking.model_spec import ModelSpec
from fasticl.usercode.gpu_names import NAMES_A_GPU, cpu_for_gpu
from fasticl.usercode.tracebacks import explain, method_location, user_methods

OptimiserState = dict[str, Tree]  # empty before the optimiser has been constructed
_NAMED = ("named_parameters", "named_params")  # a first argument with one of these names receives the names too


@dataclass(frozen=True)
class OptimiserSpec:
    """An optimiser's class, with the keyword arguments of its constructor."""

    cls: Any
    arguments: tuple[tuple[str, Any], ...]

    @contextmanager
    def running(self, method: str, seed: int) -> Iterator[None]:
        """Seed the global generators for a call of the user's code, and explain any error in it."""
        try:
            with seeded(seed), cpu_for_gpu(self.cls in NAMES_A_GPU):
                yield
        except (FasticlError, MemoryError):
            raise
        except Exception as error:
            files = {function.__code__.co_filename for function in user_methods(self.cls)}
            raise explain(error, files, f"{self.cls.__name__}.{method}") from error

    def construct(self, module: nn.Module, seed: int) -> Any:
        is_named = next(iter(inspect.signature(self.cls).parameters), "") in _NAMED
        with self.running("__init__", seed):
            parameters = module.named_parameters() if is_named else module.parameters()
            return self.cls(list(parameters), **dict(self.arguments))


class UserOptimiser:
    """One cell's optimiser.

    Its stored state is all that differs from an optimiser that was just constructed on the seed's initial weights. A
    warm start with other settings therefore keeps the moments, and takes the new hyperparameters.
    """

    def __init__(
        self, spec: OptimiserSpec, model: ModelSpec, module: nn.Module, seed: int, stored: OptimiserState
    ) -> None:
        self._spec, self._seed, self._parameters = spec, seed, list(module.parameters())
        weights = {name: module.get_parameter(name).detach().clone() for name in model.info.trained}
        _set_weights(module, model.views(model.initial(seed)))
        self.pytorch = spec.construct(module, seed)
        self._as_constructed = self._tree()
        _set_weights(module, weights)
        if not stored:
            self.pytorch = spec.construct(module, seed)
            return
        try:
            restore_value(vars(self.pytorch), stored["attributes"], self._parameters)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UserCodeError(
                f"{method_location(spec.cls, 'step')} keeps something that cannot be stored with a cell. Keep numbers, "
                "text and tensors, or lists and dicts of those."
            ) from None

    def _tree(self) -> Tree:
        return Attributes({"": vars(self.pytorch)}, (self.pytorch,), self._parameters).trees[""]

    def state(self) -> OptimiserState:
        """Return a copy of the optimiser's state."""
        return {"attributes": difference(self._tree(), self._as_constructed)}

    def step(self, number: int, lr_factor: float, closure: Callable[[], Tensor] | None = None) -> None:
        """Update the parameters from their `grad`, with each group's learning rate multiplied by `lr_factor`."""
        groups = [(group, group["lr"]) for group in self.pytorch.param_groups if group.get("lr") is not None]
        scaled = [lr * lr_factor for _, lr in groups]
        for (group, _), lr in zip(groups, scaled):
            group["lr"] = lr
        # The offset keeps these random numbers apart from those of the module's own step.
        with self._spec.running("step", self._seed * 0x9E3779B1 + number + (1 << 30)):
            self.pytorch.step(*([closure] if closure else []))
        for (group, lr), used in zip(groups, scaled):
            group["lr"] = lr if group["lr"] is used else group["lr"] / lr_factor  # it may adapt its own rate


@torch.no_grad()
def _set_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    for name, values in weights.items():
        module.get_parameter(name).copy_(values)


class FlatOptimiser:
    """Runs a user's optimiser on the flat buffer of one of a stack's models.

    The optimiser sees an ordinary module, whose parameters have their own memory and get new gradients at every step.
    """

    def __init__(self, spec: OptimiserSpec, model: ModelSpec, seed: int, flat: Tensor, stored: OptimiserState) -> None:
        module = model.module(seed)
        _set_weights(module, model.views(flat))
        self._parameters = [module.get_parameter(name) for name in model.info.trained]
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._are_flat = [parameter.ndim == 1 for parameter in self._parameters]
        self._optimiser = UserOptimiser(spec, model, module, seed, stored)
        self.state = self._optimiser.state

    @torch.no_grad()
    def write_weights(self, flat: Tensor) -> None:
        torch.cat([p if is_flat else p.flatten() for p, is_flat in zip(self._parameters, self._are_flat)], out=flat)

    def step(self, gradient: Tensor, number: int, lr_factor: float) -> None:
        """Take one step with a flat gradient."""
        pieces = gradient.clone().split_with_sizes(self._sizes)
        for parameter, piece, is_flat in zip(self._parameters, pieces, self._are_flat):
            parameter.grad = piece if is_flat else piece.view_as(parameter)
        self._optimiser.step(number, lr_factor)
