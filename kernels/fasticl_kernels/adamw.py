"""Gradient clipping and AdamW on a stack's flat parameter buffer, with separate hyperparameters for each model."""

import torch
from torch import Tensor

from fasticl_kernels.calls import recorded
from fasticl_kernels.validate import FP32, INT64, Arguments


def clipped_gradients(grads: Tensor, norm: Tensor, clip: Tensor) -> Tensor:
    """Returns grads [M, P] clipped as by `clip_grad_norm_`, given their norms [M, 1]. A `clip` of 0 turns it off."""
    return grads * torch.where(clip > 0, (clip / (norm + 1e-6)).clamp(max=1), 1)


def adamw_reference(
    params: Tensor, grads: Tensor, mean: Tensor, square: Tensor, hyper: Tensor, lr: Tensor, step: Tensor,
    only_decay: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The reference implementation of `adamw`, in plain PyTorch."""
    one_minus_beta1, one_minus_beta2, eps, weight_decay, clip = hyper[:, :, None].unbind(1)
    norm = grads.square().sum(1, keepdim=True).sqrt()
    clipped = clipped_gradients(grads, norm, clip)
    mean.lerp_(clipped, one_minus_beta1)
    square.lerp_(clipped.square(), one_minus_beta2)
    # Adam's bias corrections, 1 - beta^t.
    correction1, correction2 = (
        -((step + 1) * (-value).log1p()).expm1() for value in (one_minus_beta1, one_minus_beta2)
    )
    update = lr[:, None] / correction1 * mean / (square.sqrt() / correction2.sqrt() + eps)
    params.mul_(1 - lr[:, None] * weight_decay).sub_(update if only_decay is None else update.where(only_decay == 0, 0))
    return norm[:, 0]


@recorded
def adamw(
    params: Tensor, grads: Tensor, mean: Tensor, square: Tensor, hyper: Tensor, lr: Tensor, step: Tensor,
    only_decay: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Clips each model's gradient and takes one AdamW step, in place.

    For each model, this is `clip_grad_norm_` followed by `torch.optim.AdamW`. It takes three kernel launches, whatever
    the number of models and parameters.

    Args:
        params: The parameters, [M, P] fp32. Updated in place.
        grads: Their gradients, [M, P] fp32. Not modified.
        mean: Adam's first moment (`exp_avg` in PyTorch), [M, P] fp32. Updated in place.
        square: Adam's second moment (`exp_avg_sq` in PyTorch), [M, P] fp32. Updated in place.
        hyper: [M, 5] fp32, with the columns 1 - beta1, 1 - beta2, eps, weight decay and the largest gradient norm (0
            for no clipping). The betas are passed as 1 - beta because fp32 represents 0.001 far more precisely than
            0.999.
        lr: The learning rates, [M] fp32.
        step: The number of steps already taken, [] int64.
        only_decay: An optional mask, [M, P] uint8. Parameters marked with 1 get weight decay but no Adam update. Use it
            for the matrices that `muon` updates.

    Returns:
        Each model's gradient norm before clipping, [M] fp32.

    Raises:
        ValueError: If a tensor has the wrong shape, dtype or device, or P is above 2^30.
    """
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
