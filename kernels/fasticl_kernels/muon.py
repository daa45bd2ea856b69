"""Muon's Newton-Schulz iteration, for many small matrices."""

from torch import Tensor

from fasticl_kernels.newton_schulz import orthogonalise_reference as orthogonalise_reference
from fasticl_kernels.validate import FP32, Arguments

MAX_SHORT_SIDE = 64


def orthogonalise(x: Tensor) -> Tensor:
    """`orthogonalise_reference` in one launch. It has no gradient."""
    check = Arguments("orthogonalise")
    check.tensor("x", x, "M K rows columns", FP32)
    check.number("the shorter side", min(x.shape[2], x.shape[3]), 1, MAX_SHORT_SIDE)
    from fasticl_kernels.gpu import muon as gpu

    return gpu.orthogonalise(x)
