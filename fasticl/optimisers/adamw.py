"""torch.optim.AdamW, for each model of a stack."""

from dataclasses import dataclass

from torch import Tensor

from fasticl.optimisers.base import Optimiser, TrainingState


@dataclass
class AdamW(Optimiser):
    beta1: Tensor
    beta2: Tensor
    eps: Tensor

    def update(self, state: TrainingState, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        norm = grads.norm(dim=1, keepdim=True)
        grads = self.clipped(grads, norm)
        mean = state.exp_avg.lerp_(grads, (1 - self.beta1).float()) / (1 - self.beta1 ** (step + 1)).float()
        square = (
            state.exp_avg_sq.lerp_(grads.square(), (1 - self.beta2).float()) / (1 - self.beta2 ** (step + 1)).float()
        )
        state.params.copy_(self.decayed(state.params, lr) - lr * mean / (square.sqrt() + self.eps.float()))
        return norm
