"""The Muon optimiser's update (Jordan et al. 2024), for many small matrices at once."""

import math

from torch import Tensor

from fasticl_kernels.adamw import clipped_gradients
from fasticl_kernels.calls import recorded
from fasticl_kernels.newton_schulz import LR_SCALE
from fasticl_kernels.newton_schulz import orthogonalise_reference as orthogonalise_reference
from fasticl_kernels.validate import FP32, INT64, Arguments

MAX_SHORT_SIDE = 64


def orthogonalise(x: Tensor) -> Tensor:
    """Approximately orthogonalises each matrix with five Newton-Schulz iterations, in one kernel launch.

    The op is not differentiable.

    Args:
        x: K matrices for each model, [M, K, rows, columns] fp32.

    Returns:
        Matrices of the same shape and dtype, with their singular values moved towards 1.

    Raises:
        ValueError: If `x` has the wrong shape, dtype or device, or both `rows` and `columns` are above 64.
    """
    check = Arguments("orthogonalise")
    check.tensor("x", x, "M K rows columns", FP32)
    check.number("the shorter side", min(x.shape[2], x.shape[3]), 1, MAX_SHORT_SIDE)
    from fasticl_kernels.gpu import muon as gpu

    return gpu.orthogonalise(x)


def muon_reference(
    params: Tensor, grads: Tensor, mean: Tensor, hyper: Tensor, lr: Tensor, norm: Tensor, matrices: Tensor,
    short_side: int,
) -> None:  # fmt: skip
    """The reference implementation of `muon`, in plain PyTorch."""
    one_minus_beta1, clip = hyper[:, :1], hyper[:, 4:]
    nesterov = mean.lerp(clipped_gradients(grads, norm[:, None], clip), one_minus_beta1)
    for model, model_matrices in enumerate(matrices.tolist()):
        for offset, rows, columns in model_matrices:
            index = model, slice(offset, offset + rows * columns)
            direction = orthogonalise_reference(nesterov[index].view(1, 1, rows, columns)).flatten()
            params[index] -= lr[model] * LR_SCALE * math.sqrt(max(rows, columns)) * direction


@recorded
def muon(
    params: Tensor, grads: Tensor, mean: Tensor, hyper: Tensor, lr: Tensor, norm: Tensor, matrices: Tensor,
    short_side: int,
) -> None:  # fmt: skip
    """Updates some matrices of `params` in place with their orthogonalised Nesterov momentum.

    Call `adamw` first, with these matrices marked in `only_decay`: it updates their momentum and applies their weight
    decay. This op takes one kernel launch, whatever the shapes of the matrices.

    Args:
        params: The parameters, [M, P] fp32. Updated in place.
        grads: Their gradients before clipping, [M, P] fp32.
        mean: The momentum (Adam's `exp_avg`) as `adamw` left it, [M, P] fp32. Not modified.
        hyper: The hyperparameters that were passed to `adamw`, [M, 5] fp32.
        lr: The learning rates, [M] fp32.
        norm: The gradient norms that `adamw` returned, [M] fp32.
        matrices: The offset in `params`, rows and columns of each matrix, [M, K, 3] int64. The values are not
            validated: the matrices must lie inside the buffer and must not overlap.
        short_side: An upper bound on min(rows, columns) over all the matrices, from 1 to 64.

    Returns:
        None.

    Raises:
        ValueError: If a tensor has the wrong shape, dtype or device, P is above 2^30, or `short_side` is out of range.
    """
    check = Arguments("muon")
    for name, tensor, axes in (
        ("params", params, "M P"), ("grads", grads, "M P"), ("mean", mean, "M P"), ("hyper", hyper, "M 5"),
        ("lr", lr, "M"), ("norm", norm, "M"),
    ):  # fmt: skip
        check.tensor(name, tensor, axes, FP32)
    check.tensor("matrices", matrices, "M K 3", INT64)
    check.number("P", params.shape[1], 1, 2**30)
    check.number("short_side", short_side, 1, MAX_SHORT_SIDE)
    from fasticl_kernels.gpu import muon as gpu

    updated = params.contiguous()
    gpu.muon(updated, grads, mean, hyper, lr, norm, matrices, short_side)
    if not params.is_contiguous():
        params.copy_(updated)
