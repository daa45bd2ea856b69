"""Muon (Jordan et al. 2024) over a stack's flat buffer, scaled so that it shares AdamW's learning rate."""

import math

from torch import Tensor


def muon_update(
    params: Tensor, mean: Tensor, grads: Tensor, hyper: Tensor, lr: Tensor, rows: int, columns: int
) -> Tensor:
    """The next value of one matrix [M, rows * columns], from its updated momentum and its clipped gradient.

    `hyper` and `lr` are as for `adamw`. This is torch.optim.Muon with Nesterov momentum beta1 and
    adjust_lr_fn="match_rms_adamw", but with the five Newton-Schulz steps in fp32 where that uses bf16.
    """
    x = mean.lerp(grads, hyper[:, :1]).unflatten(1, (rows, columns))
    x = x.mT if rows < columns else x
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x.mT @ x
        x = 3.4445 * x + x @ (-4.775 * gram + 2.0315 * gram @ gram)
    direction = (x.mT if rows < columns else x).flatten(1)
    return params * (1 - lr[:, None] * hyper[:, 3:4]) - lr[:, None] * 0.2 * math.sqrt(max(rows, columns)) * direction
