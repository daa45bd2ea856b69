"""The built-in optimisers, implemented with the Triton kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fasticl.backends.fast_path import FastPath
from fasticl.optimisers.adamw import AdamW
from fasticl.optimisers.base import Matrix, Optimiser, TrainingState
from fasticl.optimisers.muon import Muon
from fasticl_kernels import adamw, muon


def _hyper(optimiser: AdamW) -> Tensor:
    """Return the settings [M, 5] in the order that the kernels take them."""
    columns = 1 - optimiser.beta1, 1 - optimiser.beta2, optimiser.eps, optimiser.weight_decay, optimiser.clip
    return torch.cat(columns, dim=1).float()


def _is_small(matrix: Matrix) -> bool:
    return min(matrix.rows, matrix.columns) <= muon.MAX_SHORT_SIDE


class _FusedAdamW(AdamW):
    def update(self, state: TrainingState, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        return adamw.adamw(state.params, grads, state.exp_avg, state.exp_avg_sq, _hyper(self), lr[:, 0], step)[:, None]


@dataclass
class _FusedMuon(Muon):
    """Muon, in place. Large matrices use PyTorch's matrix products, which take longer than their launches anyway."""

    in_matrices: Tensor  # [M, P]: 1 for each weight of a hidden matrix
    small_matrices: Tensor  # [M, K, 3]: the offset, rows and columns of each matrix that the kernel updates

    @classmethod
    def tables(cls, hidden: list[Matrix], size: int) -> dict[str, Tensor]:
        in_matrices = torch.zeros(size, dtype=torch.uint8)
        for matrix in hidden:
            in_matrices[matrix.span] = 1
        small = torch.tensor(list(filter(_is_small, hidden)), dtype=torch.int64)
        return {"in_matrices": in_matrices, "small_matrices": small.view(-1, 3)}

    def update(self, state: TrainingState, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        params, exp_avg, exp_avg_sq = state
        hyper = _hyper(self)
        norm = adamw.adamw(params, grads, exp_avg, exp_avg_sq, hyper, lr[:, 0], step, self.in_matrices)
        if sides := [min(matrix.rows, matrix.columns) for matrix in self.hidden if _is_small(matrix)]:
            muon.muon(params, grads, exp_avg, hyper, lr[:, 0], norm, self.small_matrices, max(sides))
        large = [matrix for matrix in self.hidden if not _is_small(matrix)]
        for matrix, update in self.matrix_updates(large, exp_avg, grads, norm[:, None], lr):
            params[:, matrix.span] -= update
        return norm[:, None]


OPTIMISERS: dict[str, FastPath[type[Optimiser]]] = {
    "adamw": FastPath(_FusedAdamW, "beta1 beta2 eps weight_decay clip"),
    "muon": FastPath(_FusedMuon, "beta1 beta2 eps weight_decay clip"),
}
