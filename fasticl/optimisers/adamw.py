"""The AdamW optimiser for a stack."""

from dataclasses import dataclass

from torch import Tensor

from fasticl.optimisers.base import Optimiser, TrainingState


@dataclass
class AdamW(Optimiser):
    """Applies the update of torch.optim.AdamW to each model, with that model's own settings."""

    beta1: Tensor
    beta2: Tensor
    eps: Tensor

    def update(self, state: TrainingState, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        norm = grads.norm(dim=1, keepdim=True)
        grads = self.clipped(grads, norm)
        exp_avg = state.exp_avg.lerp_(grads, (1 - self.beta1).float())
        m_hat = exp_avg / (1 - self.beta1 ** (step + 1)).float()
        exp_avg_sq = state.exp_avg_sq.lerp_(grads.square(), (1 - self.beta2).float())
        v_hat = exp_avg_sq / (1 - self.beta2 ** (step + 1)).float()
        state.params.copy_(self.decayed(state.params, lr) - lr * m_hat / (v_hat.sqrt() + self.eps.float()))
        return norm
