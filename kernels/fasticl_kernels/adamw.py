"""Gradient clipping and AdamW over a stack's flat buffer, each model with its own settings."""

import torch
from torch import Tensor

from fasticl_kernels.calls import listed
from fasticl_kernels.validate import FP32, INT64, Arguments


def clipped_gradients(grads: Tensor, norm: Tensor, clip: Tensor) -> Tensor:
    """As `clip_grad_norm_` leaves grads [M, P], whose norms are [M, 1]. A `clip` of 0 is none."""
    return grads * torch.where(clip > 0, (clip / (norm + 1e-6)).clamp(max=1), 1)


def adamw_reference(
    params: Tensor, grads: Tensor, mean: Tensor, square: Tensor, hyper: Tensor, lr: Tensor, step: Tensor,
    only_decay: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The definition of `adamw`: update `params`, `mean` and `square`, and return each model's gradient norm [M].

    params, grads, mean, square  [M, P] fp32; `grads` is only read
    hyper                        [M, 5] fp32: 1 - beta1, 1 - beta2, eps, weight decay, clip (0 for none)
    lr                           [M] fp32
    step                         [] int64, counted from 0
    only_decay                   [M, P] uint8: 1 for the weights that take no step here, such as Muon's

    This is `clip_grad_norm_` and then `torch.optim.AdamW`, for each model. The norm is the one before clipping.
    The betas come as distances from 1 because fp32 holds 0.001 far better than it holds 0.999.
    """
    rate1, rate2, eps, decay, clip = hyper[:, :, None].unbind(1)
    norm = grads.square().sum(1, keepdim=True).sqrt()
    clipped = clipped_gradients(grads, norm, clip)
    mean.lerp_(clipped, rate1)
    square.lerp_(clipped.square(), rate2)
    filled1, filled2 = (-((step + 1) * (-rate).log1p()).expm1() for rate in (rate1, rate2))  # 1 - beta^t
    move = lr[:, None] / filled1 * mean / (square.sqrt() / filled2.sqrt() + eps)
    params.mul_(1 - lr[:, None] * decay).sub_(move if only_decay is None else move.where(only_decay == 0, 0))
    return norm[:, 0]


@listed
def adamw(
    params: Tensor, grads: Tensor, mean: Tensor, square: Tensor, hyper: Tensor, lr: Tensor, step: Tensor,
    only_decay: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`adamw_reference` in three launches, whatever the number of models and parameters."""
    check = Arguments("adamw")
    for name, tensor in (("params", params), ("grads", grads), ("mean", mean), ("square", square)):
        check.tensor(name, tensor, "M P", FP32)
    check.tensor("hyper", hyper, "M 5", FP32)
    check.tensor("lr", lr, "M", FP32)
    check.tensor("step", step, "", INT64)
    if only_decay is not None:
        check.tensor("only_decay", only_decay, "M P", (torch.uint8,))
    check.number("P", params.shape[1], 1, 2**30)
    from fasticl_kernels.gpu import adamw as gpu

    state = [tensor.contiguous() for tensor in (params, mean, square)]
    norm = gpu.adamw(state[0], grads, state[1], state[2], hyper, lr, step, only_decay)
    for tensor, updated in zip((params, mean, square), state):
        if not tensor.is_contiguous():
            tensor.copy_(updated)
    return norm
