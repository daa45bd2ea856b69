"""Muon (Jordan et al. 2024) for the hidden matrices, and AdamW for the rest."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from fasticl.optimisers.adamw import AdamW
from fasticl.optimisers.base import Matrix, TrainingState
from fasticl_kernels.newton_schulz import LR_SCALE, orthogonalise_reference


class Muon(AdamW):
    """torch.optim.Muon with Nesterov momentum beta1 and adjust_lr_fn="match_rms_adamw", but wholly in fp32."""

    def moves(
        self, matrices: list[Matrix], mean: Tensor, grads: Tensor, norm: Tensor, lr: Tensor
    ) -> Iterator[tuple[Matrix, Tensor]]:
        """What to take from each matrix, [M, rows * columns]. Those of one shape share their products."""
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.rows, matrix.columns].append(matrix)
        for shape, alike in by_shape.items():
            momentum, gradient = (torch.cat([flat[:, matrix.place] for matrix in alike], 1) for flat in (mean, grads))
            ahead = momentum.lerp(self.clipped(gradient, norm), (1 - self.beta1).float())
            directions = orthogonalise_reference(ahead.unflatten(1, (len(alike), *shape))).flatten(2)
            yield from zip(alike, (lr[:, None] * (LR_SCALE * math.sqrt(max(shape))) * directions).unbind(1))

    def update(self, state: TrainingState, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        decayed = self.decayed(state.params, lr)
        norm = super().update(state, grads, lr, step)  # its mean is the momentum
        for matrix, move in self.moves(self.hidden, state.exp_avg, grads, norm, lr):
            state.params[:, matrix.place] = decayed[:, matrix.place] - move
        return norm
