"""The optimisers of the `plain` backend, which act on a module's own parameters and skip any without a gradient.

They are separate from the optimisers for a stack, so that each can be checked against the other.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fasticl.errors import SettingsError
from fasticl_kernels.newton_schulz import LR_SCALE, orthogonalise_reference

ParameterGroups = list[dict[str, Any]]


class PlainRule(NamedTuple):
    """How the plain loop runs an optimiser. A checkpoint can hold only the state `exp_avg`, `exp_avg_sq` and `step`."""

    make: Callable[[ParameterGroups, Mapping[str, Any]], torch.optim.Optimizer]  # also takes the cell's settings
    has_state: bool
    muon_on_hidden: bool = False  # Muon updates the hidden matrices, and `make` gets only the other parameters


def _adamw(groups: ParameterGroups, settings: Mapping[str, Any]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, betas=(settings["beta1"], settings["beta2"]), eps=settings["eps"])


def _sgd(groups: ParameterGroups, settings: Mapping[str, Any]) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups)


OPTIMISERS = {
    "adamw": PlainRule(_adamw, has_state=True),
    "muon": PlainRule(_adamw, has_state=True, muon_on_hidden=True),
    "sgd": PlainRule(_sgd, has_state=False),
}


def _weight_decay(parameter: Tensor, settings: Mapping[str, Any]) -> float:
    return 0.0 if getattr(parameter, "_no_weight_decay", False) else settings["weight_decay"]


class PlainOptimiser:
    """Runs the row of `OPTIMISERS` that the settings name. Muon's step is that of torch.optim.Muon, but in fp32."""

    def __init__(self, module: nn.Module, hidden: Mapping[str, tuple[int, ...]], settings: Mapping[str, Any]) -> None:
        if (rule := OPTIMISERS.get(settings["optimiser"])) is None:
            raise SettingsError(
                f"The plain backend does not implement --optimiser {settings['optimiser']}. "
                f"Use one of: {', '.join(OPTIMISERS)}."
            )
        self._settings, self._parameters = settings, dict(module.named_parameters())
        hidden = hidden if rule.muon_on_hidden else {}
        self._hidden: dict[Tensor, tuple[int, ...]] = {
            self._parameters[name]: matrix for name, matrix in hidden.items()
        }
        others = [parameter for parameter in self._parameters.values() if parameter not in self._hidden]
        groups = [
            {
                "params": [parameter for parameter in others if _weight_decay(parameter, settings) == decay],
                "weight_decay": decay,
            }
            for decay in {0.0, settings["weight_decay"]}
        ]
        self.has_state, self._pytorch = rule.has_state, rule.make(groups, settings)
        self._muon: dict[Tensor, dict[str, Tensor]] = {}

    def _states(self, parameter: Tensor) -> Any:
        return self._muon if parameter in self._hidden else self._pytorch.state

    def moments(self, name: str) -> tuple[Tensor, int] | None:
        """Return a parameter's stacked `exp_avg` and `exp_avg_sq` and its update count, or None if it has no state."""
        state = self._states(parameter := self._parameters[name]).get(parameter)
        return (torch.stack([state["exp_avg"], state["exp_avg_sq"]]), int(state["step"])) if state else None

    def set_moments(self, name: str, moments: Tensor, updates: int) -> None:
        """Restore the state that `moments` returned."""
        parameter = self._parameters[name]
        exp_avg, exp_avg_sq = (values.to(parameter, copy=True) for values in moments)
        state = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq, "step": torch.tensor(float(updates))}
        self._states(parameter)[parameter] = state

    def step(self, lr: float) -> bool:
        """Clip the gradients and update the parameters. Return False, without updating, if they are not finite."""
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), self._settings["clip"] or math.inf)
        if not norm.isfinite():
            return False
        for group in self._pytorch.param_groups:
            group["lr"] = lr
        self._pytorch.step()
        for name, parameter in self._parameters.items():
            if parameter in self._hidden and parameter.grad is not None:
                self._muon_step(name, parameter, parameter.grad, lr)
        return True

    @torch.no_grad()
    def _muon_step(self, name: str, parameter: Tensor, grad: Tensor, lr: float) -> None:
        if parameter not in self._muon:
            self.set_moments(name, torch.zeros(2, *parameter.shape), 0)
        state, matrix, beta = self._muon[parameter], self._hidden[parameter], self._settings["beta1"]
        state["step"] += 1
        nesterov = state["exp_avg"].lerp_(grad, 1 - beta).lerp(grad, 1 - beta)
        direction = orthogonalise_reference(nesterov.reshape(1, -1, *matrix).float()).reshape(parameter.shape)
        parameter.mul_(1 - lr * _weight_decay(parameter, self._settings))
        parameter.sub_(direction.to(parameter), alpha=lr * LR_SCALE * math.sqrt(max(matrix)))
