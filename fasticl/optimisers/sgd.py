"""The SGD optimiser for a stack."""

from torch import Tensor

from fasticl.optimisers.base import Optimiser, TrainingState


class Sgd(Optimiser):
    """Applies the update of torch.optim.SGD, without momentum, to each model."""

    def update(self, state: TrainingState, grads: Tensor, lr: Tensor, step: Tensor) -> Tensor:
        norm = grads.norm(dim=1, keepdim=True)
        state.params.copy_(self.decayed(state.params, lr) - lr * self.clipped(grads, norm))
        return norm
