"""Muon (Jordan et al. 2024) for the hidden matrices, and AdamW for the rest."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from fasticl.optimisers.adamw import AdamW
from fasticl.optimisers.base import State
from fasticl_kernels.newton_schulz import orthogonalise_reference


class Muon(AdamW):
    """torch.optim.Muon with Nesterov momentum beta1 and adjust_lr_fn="match_rms_adamw", but wholly in fp32.

    Matrices of one shape are taken together, so the number of ops does not grow with the layers.
    """

    def orthogonalised(self, matrices: Tensor) -> Tensor:
        """[M, K, rows, columns], each with its singular values taken near 1."""
        return orthogonalise_reference(matrices)

    def update(self, state: State, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        decayed = self.decayed(state.params, lr)
        norm = super().update(state, grads, lr, step)
        ahead = state.mean.lerp(self.clipped(grads, norm), (1 - self.beta1).float())  # AdamW's mean is the momentum

        by_shape = defaultdict(list)
        for offset, rows, columns in self.hidden:
            by_shape[rows, columns].append(offset)
        moved: dict[int, Tensor] = {}
        for (rows, columns), offsets in by_shape.items():
            start, momentum = (_gathered(flat, offsets, rows * columns) for flat in (decayed, ahead))
            direction = self.orthogonalised(momentum.unflatten(2, (rows, columns))).flatten(2)
            rate = lr[:, None] * (0.2 * math.sqrt(max(rows, columns)))
            moved.update(zip(offsets, (start - rate * direction).unbind(1)))
        state.params.copy_(_replaced(state.params, moved))
        return norm


def _gathered(flat: Tensor, offsets: list[int], size: int) -> Tensor:
    """[M, K, size] from flat [M, P]."""
    return torch.stack([flat[:, offset : offset + size] for offset in offsets], dim=1)


def _replaced(flat: Tensor, spans: dict[int, Tensor]) -> Tensor:
    """flat [M, P], with each of `spans` in place of what starts at its offset."""
    pieces, end = [], 0
    for offset in sorted(spans):
        pieces += [flat[:, end:offset], spans[offset]]
        end = offset + spans[offset].shape[1]
    return torch.cat([*pieces, flat[:, end:]], dim=1)
