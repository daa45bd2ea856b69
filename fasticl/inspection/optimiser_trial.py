"""Tries a user's optimiser on a made-up loss, to find what it needs and whether its state can be stored."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fasticl.errors import UserCodeError
from fasticl.inspection.shared_state import shared_state
from fasticl.stacking.attributes import same
from fasticl.stacking.model_spec import ModelSpec
from fasticl.stacking.user_optimiser import OptimiserSpec, OptimiserState, UserOptimiser
from fasticl.usercode.tracebacks import method_location

_STEPS = 6  # before the state is stored, and again afterwards


class OptimiserInfo(NamedTuple):
    """What the trial has found."""

    needs_closure: bool  # whether `step` must be given a function that computes the loss again
    why_plain: str | None  # why the optimiser needs the plain loop, if it does
    distance: float  # how far the weights moved, for a fingerprint


class _Trial:
    """An optimiser on a model's real parameters, whose loss is their squared distance from a fixed point."""

    def __init__(
        self,
        spec: OptimiserSpec,
        model: ModelSpec,
        weights: list[Tensor] | None = None,
        stored: OptimiserState | None = None,
    ) -> None:
        self.module: nn.Module = model.module(0)
        self._trained = [self.module.get_parameter(name) for name in model.info.trained]
        initial = list(model.views(model.initial(0)).values())
        with torch.no_grad():
            for parameter, values in zip(self.module.parameters() if weights else self._trained, weights or initial):
                parameter.copy_(values)
        generator = torch.Generator().manual_seed(0)
        self._goals = [values + 0.1 * torch.randn(values.shape, generator=generator) for values in initial]
        self.start = self.weights()
        self.optimiser = UserOptimiser(spec, model, self.module, 0, stored or {})

    def weights(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self.module.parameters()]

    @torch.no_grad()
    def _loss(self) -> Tensor:
        """Return the loss, and set the gradients."""
        loss = torch.zeros(())
        for parameter, goal in zip(self._trained, self._goals):
            parameter.grad = gradient = (parameter - goal) * (1 + goal.square())
            loss += (gradient * (parameter - goal)).sum() / 2
        return loss

    def take_steps(self, first: int, with_closure: bool) -> "_Trial":
        for step in range(first, first + _STEPS):
            self._loss()
            self.optimiser.step(step, 1.0, self._loss if with_closure else None)
        return self


def _refusal(spec: OptimiserSpec, method: str, what: str) -> UserCodeError:
    return UserCodeError(f"{method_location(spec.cls, method)} {what}.")


def _first_steps(spec: OptimiserSpec, model: ModelSpec) -> tuple[_Trial, bool]:
    """Take the first steps, and return whether they needed a closure."""
    trial = _Trial(spec, model)
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in trial.module.parameters()):  # noqa: SLF001
        raise _refusal(spec, "__init__", "sets hooks on the gradients, which would not run. Do that work in step")
    try:
        return trial.take_steps(0, with_closure=False), False
    except UserCodeError as error:
        try:
            return _Trial(spec, model).take_steps(0, with_closure=True), True
        except UserCodeError:
            raise error from error.__cause__


@lru_cache(maxsize=4096)
def try_optimiser(spec: OptimiserSpec, model: ModelSpec) -> OptimiserInfo:
    """Return what the optimiser needs, or raise if it would not train as it does in a plain PyTorch loop."""
    if all(callable(getattr(spec.cls, name, None)) for name in ("train", "eval")):
        raise _refusal(
            spec,
            "eval",
            "switches to other weights for evaluation, but fasticl evaluates the weights that it trains. Use an "
            "optimiser without train and eval methods",
        )
    trial, needs_closure = _first_steps(spec, model)
    resumed = _Trial(spec, model, trial.weights(), trial.optimiser.state())
    shared = shared_state(trial.optimiser.pytorch)
    trial.take_steps(_STEPS, needs_closure)
    if changed := [*shared_state(trial.optimiser.pytorch).changed_since(shared)]:
        raise _refusal(spec, "step", f"changes {changed[0]}, which every cell would share. Keep it on self")
    if not same(resumed.take_steps(_STEPS, needs_closure).weights(), weights := trial.weights()):
        raise _refusal(
            spec,
            "step",
            "takes other steps once its state has been stored and restored, so training could not be resumed. Keep its "
            "state in self.state, in tensors that share no memory, and draw random numbers from the global generators",
        )
    names = [name for name, _ in trial.module.named_parameters()]
    moved = {name for name, before, after in zip(names, trial.start, weights) if not same(before, after)}
    why_plain = "the optimiser computes the loss again within a step" if needs_closure else None
    if untrained := moved.difference(model.info.trained):
        why_plain = f"the optimiser changes {min(untrained)}, which has no gradient"
    update = torch.cat([(after - before).flatten().abs().float() for before, after in zip(trial.start, weights)])
    return OptimiserInfo(needs_closure, why_plain, float(update.nan_to_num(0, 0, 0).norm()))
