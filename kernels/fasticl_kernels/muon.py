"""Muon's step (Jordan et al. 2024), for many small matrices."""

import math

from torch import Tensor

from fasticl_kernels.adamw import clipped_gradients
from fasticl_kernels.calls import listed
from fasticl_kernels.newton_schulz import RATE_SCALE
from fasticl_kernels.newton_schulz import orthogonalise_reference as orthogonalise_reference
from fasticl_kernels.validate import FP32, INT64, Arguments

MAX_SHORT_SIDE = 64


def orthogonalise(x: Tensor) -> Tensor:
    """`orthogonalise_reference` in one launch. It has no gradient."""
    check = Arguments("orthogonalise")
    check.tensor("x", x, "M K rows columns", FP32)
    check.number("the shorter side", min(x.shape[2], x.shape[3]), 1, MAX_SHORT_SIDE)
    from fasticl_kernels.gpu import muon as gpu

    return gpu.orthogonalise(x)


def muon_reference(
    params: Tensor, grads: Tensor, mean: Tensor, hyper: Tensor, lr: Tensor, norm: Tensor, matrices: Tensor,
    short_side: int,
) -> None:  # fmt: skip
    """The definition of `muon`: move some matrices of `params` against their orthogonalised Nesterov momentum.

    It follows `adamw`, which has only decayed those matrices. The first five arguments are the same as there, and
    `norm` [M] is what that returned. `matrices` [M, K, 3] gives each one's offset, rows and columns, and no matrix's
    shorter side is over `short_side`.
    """
    rate1, clip = hyper[:, :1], hyper[:, 4:]
    ahead = mean.lerp(clipped_gradients(grads, norm[:, None], clip), rate1)
    for model, own in enumerate(matrices.tolist()):
        for offset, rows, columns in own:
            place = model, slice(offset, offset + rows * columns)
            direction = orthogonalise_reference(ahead[place].view(1, 1, rows, columns)).flatten()
            params[place] -= lr[model] * RATE_SCALE * math.sqrt(max(rows, columns)) * direction


@listed
def muon(
    params: Tensor, grads: Tensor, mean: Tensor, hyper: Tensor, lr: Tensor, norm: Tensor, matrices: Tensor,
    short_side: int,
) -> None:  # fmt: skip
    """`muon_reference` in one launch, whatever the matrices' shapes. It trusts the values in `matrices`."""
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
