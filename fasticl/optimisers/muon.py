"""Muon (Jordan et al. 2024) for the hidden matrices, and AdamW for the rest."""

import math

from torch import Tensor

from fasticl.optimisers.adamw import AdamW
from fasticl.optimisers.base import State


def _orthogonalised(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps on [M, rows, columns]."""
    if x.shape[1] < x.shape[2]:
        return _orthogonalised(x.mT).mT
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x.mT @ x
        x = 3.4445 * x + x @ (-4.775 * gram + 2.0315 * gram @ gram)
    return x


class Muon(AdamW):
    """torch.optim.Muon with Nesterov momentum beta1 and adjust_lr_fn="match_rms_adamw", but wholly in fp32."""

    def update(self, state: State, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        spans = [slice(offset, offset + rows * columns) for offset, rows, columns in self.hidden]
        decayed = [state.params[:, span] * (1 - lr * self.weight_decay.float()) for span in spans]
        norm = super().update(state, grads, lr, step)
        ahead = state.mean.lerp(self.clipped(grads, norm), (1 - self.beta1).float())  # AdamW's mean is the momentum
        for span, start, (_, rows, columns) in zip(spans, decayed, self.hidden):
            direction = _orthogonalised(ahead[:, span].unflatten(1, (rows, columns))).flatten(1)
            state.params[:, span] = start - lr * 0.2 * math.sqrt(max(rows, columns)) * direction
        return norm
