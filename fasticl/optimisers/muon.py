"""The Muon optimiser (Jordan et al. 2024) for the hidden matrices, with AdamW for all other parameters."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from fasticl.optimisers.adamw import AdamW
from fasticl.optimisers.base import Matrix, TrainingState
from fasticl_kernels.newton_schulz import LR_SCALE, orthogonalise_reference


class Muon(AdamW):
    """Matches torch.optim.Muon with Nesterov momentum beta1 and adjust_lr_fn="match_rms_adamw", but wholly in fp32."""

    def matrix_updates(
        self, matrices: list[Matrix], exp_avg: Tensor, grads: Tensor, norm: Tensor, lr: Tensor
    ) -> Iterator[tuple[Matrix, Tensor]]:
        """Yield each matrix with the update [M, rows * columns] to subtract. Matrices of one shape are batched."""
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.rows, matrix.columns].append(matrix)
        for shape, group in by_shape.items():
            momentum, gradient = (torch.cat([flat[:, matrix.span] for matrix in group], 1) for flat in (exp_avg, grads))
            nesterov = momentum.lerp(self.clipped(gradient, norm), (1 - self.beta1).float())
            directions = orthogonalise_reference(nesterov.unflatten(1, (len(group), *shape))).flatten(2)
            yield from zip(group, (lr[:, None] * (LR_SCALE * math.sqrt(max(shape))) * directions).unbind(1))

    def update(self, state: TrainingState, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        decayed = self.decayed(state.params, lr)
        norm = super().update(state, grads, lr, step)  # AdamW's exp_avg is also Muon's momentum
        for matrix, update in self.matrix_updates(self.hidden, state.exp_avg, grads, norm, lr):
            state.params[:, matrix.span] = decayed[:, matrix.span] - update
        return norm
