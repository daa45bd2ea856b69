"""The interface of an optimiser."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class TrainingState(NamedTuple):
    """Flat buffers, each [P] for a model or [M, P] for a stack. An optimiser keeps what it likes in the last two."""

    params: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor

    @classmethod
    def of_weights(cls, params: Tensor) -> "TrainingState":
        """With an optimiser that has taken no step."""
        return cls(params, params.new_zeros(params.shape), params.new_zeros(params.shape))


class Matrix(NamedTuple):
    """A matrix between hidden layers, and its place in the flat buffer."""

    offset: int
    rows: int
    columns: int

    @property
    def place(self) -> slice:
        return slice(self.offset, self.offset + self.rows * self.columns)


@dataclass
class Optimiser:
    """Each further field is a setting of `catalog.OPTIMISER`, and holds every model's value, [M, 1] in fp64."""

    hidden: list[Matrix]
    no_decay: int  # this many weights, at the buffer's end, do not decay
    clip: Tensor
    weight_decay: Tensor

    @classmethod
    def tables(cls, hidden: list[Matrix], size: int) -> dict[str, Tensor]:
        """Further fields of a fast path, for one model of `size` weights. They are kept on the device."""
        return {}

    def clipped(self, grads: Tensor, norm: Tensor) -> Tensor:
        """As `clip_grad_norm_` leaves each model's gradient."""
        return grads * (self.clip.float() / (norm + 1e-6)).clamp(max=1).where(self.clip > 0, 1)

    def decayed(self, params: Tensor, lr: Tensor) -> Tensor:
        shrunk = params * (1 - lr * self.weight_decay.float())
        return torch.cat([shrunk[:, : -self.no_decay], params[:, -self.no_decay :]], dim=1) if self.no_decay else shrunk

    def update(self, state: TrainingState, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        """One step, in place, at rates `lr` [M, 1]; `step` counts from 0. Returns the gradients' norms [M, 1]."""
        raise NotImplementedError
