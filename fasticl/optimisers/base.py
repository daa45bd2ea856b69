"""Defines the base class of the optimisers, and the state that they update."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class TrainingState(NamedTuple):
    """The weights and optimiser state as flat buffers, each [P] for a model or [M, P] for a stack.

    The last two are named after AdamW's moments, but an optimiser may store anything in them.
    """

    params: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor

    @classmethod
    def of_weights(cls, params: Tensor) -> "TrainingState":
        """Return the state with these weights and an optimiser that has taken no step."""
        return cls(params, params.new_zeros(params.shape), params.new_zeros(params.shape))


class Matrix(NamedTuple):
    """A weight matrix between hidden layers, and its position in the flat buffer."""

    offset: int
    rows: int
    columns: int

    @property
    def span(self) -> slice:
        """The matrix's slice of the flat buffer."""
        return slice(self.offset, self.offset + self.rows * self.columns)


@dataclass
class Optimiser:
    """Updates every model of a stack at once. A subclass implements `update`.

    Each field after `no_decay` is a setting of `catalog.OPTIMISER`, and holds every model's value as [M, 1] in fp64.
    """

    hidden: list[Matrix]  # the matrices that Muon updates
    no_decay: int  # this many weights at the end of the buffer are exempt from weight decay
    clip: Tensor
    weight_decay: Tensor

    @classmethod
    def tables(cls, hidden: list[Matrix], size: int) -> dict[str, Tensor]:
        """Return a fused subclass's extra fields, for one model of `size` weights. They are kept on the device."""
        return {}

    def clipped(self, grads: Tensor, norm: Tensor) -> Tensor:
        """Return each model's gradient as `clip_grad_norm_` would leave it. A `clip` of 0 turns clipping off."""
        return grads * (self.clip.float() / (norm + 1e-6)).clamp(max=1).where(self.clip > 0, 1)

    def decayed(self, params: Tensor, lr: Tensor) -> Tensor:
        """Return the weights after one step of decoupled weight decay."""
        shrunk = params * (1 - lr * self.weight_decay.float())
        return torch.cat([shrunk[:, : -self.no_decay], params[:, -self.no_decay :]], dim=1) if self.no_decay else shrunk

    def update(self, state: TrainingState, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        """Take one step in place, and return the norms [M, 1] of the gradients before clipping.

        `grads` is [M, P], the learning rates `lr` are [M, 1], and `step` counts from 0.
        """
        raise NotImplementedError


@dataclass
class KeepGradient(Optimiser):
    """Changes no weight, and leaves the clipped gradients in `exp_avg`. A user's optimiser takes them from there."""

    def update(self, state: TrainingState, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        norm = grads.norm(dim=1, keepdim=True)
        state.exp_avg.copy_(self.clipped(grads, norm))
        return norm
