"""The built-in optimisers in the Triton kernels' ops."""

import torch
from torch import Tensor

from fasticl.backends.fast_path import FastPath
from fasticl.optimisers.adamw import AdamW
from fasticl.optimisers.base import Optimiser, State
from fasticl.optimisers.muon import Muon
from fasticl_kernels import adamw, muon


class _FusedAdamW(AdamW):
    def update(self, state: State, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        hyper = torch.cat([1 - self.beta1, 1 - self.beta2, self.eps, self.weight_decay, self.clip], dim=1).float()
        return adamw.adamw(state.params, grads, state.mean, state.square, hyper, lr[:, 0], step)[:, None]


class _FusedMuon(Muon, _FusedAdamW):
    """Muon on top of the fused AdamW. Large matrices keep PyTorch's products, which outlast their launches."""

    def orthogonalised(self, matrices: Tensor) -> Tensor:
        if min(matrices.shape[2:]) > muon.MAX_SHORT_SIDE:
            return super().orthogonalised(matrices)
        return muon.orthogonalise(matrices)


OPTIMISERS: dict[str, FastPath[type[Optimiser]]] = {
    "adamw": FastPath(_FusedAdamW, "beta1 beta2 eps weight_decay clip"),
    "muon": FastPath(_FusedMuon, "beta1 beta2 eps weight_decay clip"),
}
