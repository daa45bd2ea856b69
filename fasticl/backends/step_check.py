"""Compares a compiled or captured training step with the eager step, for every model of a stack.

Both steps run the same four trials. A trial is one step from a made-up state, because a run's own first step can hide
a fault: its learning rate may be tiny, weights that start at zero block most gradients, and a diverged model has only
NaNs. The step also goes on to train other cells, with other settings.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fasticl.backends.buffers import Buffers
from fasticl.backends.stack import Logger, initial_state
from fasticl.stacking.model_spec import ModelSpec


class _Limits(NamedTuple):
    """Relative sizes that depend on the step's precision."""

    loss: float  # the error that is always allowed in the loss
    tensor: float  # the same, in a parameter's gradient, moments and update
    rounding: float  # the perturbation of the weights that stands for rounding errors


_LIMITS = {"fp32": _Limits(2e-4, 2e-3, 1e-5), "bf16": _Limits(1e-2, 4e-2, 2**-8)}
_ROUNDING_MARGIN = 4  # an error may also be this many times the effect of that perturbation
_GROSS = 100  # an error of this many times the allowed one fails the step even if only one trial shows it
_SUMS = 32  # the numbers that summarise a parameter; they give the norm of a difference to about an eighth
_CLIP = 0.1


class WrongStepError(Exception):
    """A step differs from the eager step, or could not be compared with it."""


class _Outcome(NamedTuple):
    """A summary of the buffers after one trial, on the CPU."""

    counter: int
    values: dict[str, Tensor]  # each [M, parts, sums]; the loss has one part, and the others have one per parameter


class StepCheck:
    """Holds the eager step's outcomes, and compares other steps with them. Every trial overwrites the buffers.

    The outcomes are small, and the eager step runs only here. It therefore never needs memory beside a CUDA graph's.
    During a trial, the check adds one copy of the stack's weights.
    """

    def __init__(
        self, eager: Callable[[], object], buffers: Buffers, model: ModelSpec, precision: str, logger: Logger
    ) -> None:
        self._buffers, self._model, self._logger = buffers, model, logger
        block, models = buffers.losses.shape
        self._steps = 0, 1, block + 2, block + 3
        generator, device = torch.Generator().manual_seed(0), buffers.step.device
        self._initial = initial_state(model, int(buffers.seeds[0])).params.to(device)
        self._normal = torch.randn(model.size, generator=generator, device="cpu").to(device)
        self._factors = (1 - torch.rand(block + 1, models, generator=generator, device="cpu") / 4).to(device)

        limits = _LIMITS[precision]
        self._expected = self._run(eager, "Taking eager steps to compare with")
        perturbed = self._run(eager, "Measuring the step's rounding errors", limits.rounding)
        self._allowed = [_allowed_errors(*pair, limits) for pair in zip(self._expected, perturbed)]

    def verify(self, take_step: Callable[[], object], what: str) -> None:
        """Raise `WrongStepError` unless `take_step` does what the eager step does.

        A small excess must show in two trials, for the same model and parameter. In one trial, a right step can put a
        ReLU's input on the other side of zero.
        """
        outcomes = self._run(take_step, f"Checking {what}")
        for outcome, expected in zip(outcomes, self._expected):
            if outcome.counter != expected.counter:
                raise WrongStepError(f"{what} leaves the step counter at {outcome.counter}, not {expected.counter}")
        if not any(allowed["loss"].isfinite().any() for allowed in self._allowed):
            raise WrongStepError(f"{what} cannot be checked, because no model's eager step gives finite numbers")
        for name in outcomes[0].values:
            excess = torch.stack([
                _excess(outcome.values[name], expected.values[name], allowed[name])
                for outcome, expected, allowed in zip(outcomes, self._expected, self._allowed)
            ])  # fmt: skip
            if wrong := (((excess > 1).sum(0) > 1) | (excess > _GROSS).any(0)).nonzero().tolist():
                where = "" if name == "loss" else f" of {self._model.parameters[wrong[0][1]].name}"
                raise WrongStepError(f"{what} differs from the eager step in the {name}{where}")

    def _run(self, take_step: Callable[[], object], label: str, rounding: float = 0) -> list[_Outcome]:
        """Run the trials, in two pairs of consecutive steps. Within a pair, only the step advances the counter."""
        buffers, outcomes = self._buffers, []
        for trial, step in self._logger.track(enumerate(self._steps), len(self._steps), label):
            if trial % 2 == 0:
                buffers.step.fill_(step)
            self._fill_weights(trial, rounding)
            self._fill_optimiser(trial)
            buffers.losses.zero_()
            before = buffers.state.params.clone()
            take_step()
            values = {
                "loss": buffers.losses.T[:, None].to("cpu", copy=True).double(),
                "first moment": self._summary(buffers.state.exp_avg),
                "second moment": self._summary(buffers.state.exp_avg_sq),
                "update": self._summary(before.sub_(buffers.state.params)),
            }
            del before
            outcomes.append(_Outcome(int(buffers.step), values))
        return outcomes

    def _noise(self, trial: int, use: int) -> Tensor:
        """Return normal random numbers [P], in a different order for each trial and use."""
        return self._normal.roll(1 + 4 * trial + use)

    def _fill_weights(self, trial: int, rounding: float) -> None:
        """Give each model its own weights near the initial ones, with none left at zero."""
        params, spread = self._buffers.state.params, (self._initial.abs() / 10).where(self._initial != 0, 0.02)
        params.copy_(spread * self._noise(trial, 0)).mul_(self._factors[-1, :, None]).add_(self._initial)
        if rounding:
            params.mul_(1 + rounding * self._noise(trial, 1))

    def _fill_optimiser(self, trial: int) -> None:
        """Set the moments, the settings and the learning rates, each differently for each model.

        Even trials show the bare gradient. Their large epsilon stops Adam from turning the rounding error of a zero
        gradient into a full-size update. Odd trials use every term of the update. Clipping gives their gradient a known
        size, and random moments of that size keep Adam's and Muon's updates well conditioned.
        """
        buffers, factors = self._buffers, self._factors[-1, :, None]
        size = _CLIP / math.sqrt(self._model.size) * (trial % 2)
        buffers.state.exp_avg.copy_(size * self._noise(trial, 2)).mul_(factors)
        buffers.state.exp_avg_sq.copy_(size**2 * (100 + 10 * self._noise(trial, 3).square())).mul_(factors)
        terms = (
            dict(clip=_CLIP, weight_decay=0.5, eps=10 * size) if trial % 2 else dict(clip=0, weight_decay=0, eps=1.0)
        )
        for name, value in (terms | dict(beta1=0.9, beta2=0.99)).items():
            if name in buffers.settings:
                buffers.settings[name].copy_(value * factors)
        buffers.learning_rates.copy_(
            self._factors[:-1]
        )  # near 1, so that the update is far above the weights' rounding

    def _summary(self, flat: Tensor) -> Tensor:
        """Reduce [M, P] to randomly signed sums [M, parameters, sums], which keep the norms of differences."""
        sizes, sums = [math.prod(parameter.shape) for parameter in self._model.parameters], []
        for values, normal in zip(flat.split(sizes, 1), self._normal.split(sizes)):
            signed = pad(values.where(normal > 0, -values), (0, -len(normal) % _SUMS))
            sums.append(signed.unflatten(1, (-1, _SUMS)).sum(1))
        return torch.stack(sums, 1).cpu().double()


def _allowed_errors(expected: _Outcome, perturbed: _Outcome, limits: _Limits) -> dict[str, Tensor]:
    """Return the largest error [M, parts] that rounding explains in each value. It is NaN for a diverged model."""
    everything = [value.flatten(1) for outcome in (expected, perturbed) for value in outcome.values.values()]
    is_finite, allowed = torch.cat(everything, 1).isfinite().all(1, keepdim=True), {}
    for name, value in expected.values.items():
        norms, effect = value.norm(dim=2), (perturbed.values[name] - value).norm(dim=2)
        whole = norms.norm(dim=1, keepdim=True)
        # One model's effect can be small by chance, so it is raised to the stack's median.
        effect = effect.fmax((effect / whole).nanmedian(0).values * whole)
        # A parameter whose true gradient is zero holds only rounding errors, which scale with the rest of the model.
        always = (limits.loss if name == "loss" else limits.tensor) * (norms + whole / 1000)
        allowed[name] = (always + _ROUNDING_MARGIN * effect).where(is_finite, torch.nan)
    return allowed


def _excess(actual: Tensor, expected: Tensor, allowed: Tensor) -> Tensor:
    """Return each error [M, parts] as a multiple of the allowed one, or 0 where the eager step has diverged."""
    error = (actual - expected).norm(dim=2)
    return (error / allowed).nan_to_num(math.inf, math.inf).where(allowed.isfinite() & (error != 0), 0)
