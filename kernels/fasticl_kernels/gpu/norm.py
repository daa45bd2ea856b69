"""Device functions for layer norm on a tile of whole rows, forward and backward. Columns from D on are zero."""

import triton
import triton.language as tl

from fasticl_kernels.validate import NORM_EPS

EPS = tl.constexpr(NORM_EPS)


@triton.jit
def standardise(x: tl.tensor, column: tl.tensor, D: tl.constexpr) -> tl.tuple:
    centred = tl.where(column[None, :] < D, x - tl.sum(x, 1)[:, None] / D, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, 1) / D + EPS)[:, None]
    return centred * inverse_std, inverse_std


@triton.jit
def standardise_backward(grad: tl.tensor, x_hat: tl.tensor, inverse_std: tl.tensor, D: tl.constexpr) -> tl.tensor:
    mean_grad, mean_grad_x_hat = tl.sum(grad, 1)[:, None] / D, tl.sum(grad * x_hat, 1)[:, None] / D
    return (grad - mean_grad - x_hat * mean_grad_x_hat) * inverse_std


@triton.jit
def norm(x: tl.tensor, gain_ptr: tl.tensor, shift_ptr: tl.tensor, column: tl.tensor, D: tl.constexpr) -> tl.tensor:
    gain = tl.load(gain_ptr + column, mask=column < D, other=0.0)
    shift = tl.load(shift_ptr + column, mask=column < D, other=0.0)
    x_hat, _ = standardise(x, column, D)
    return x_hat * gain[None, :] + shift[None, :]


@triton.jit
def norm_backward(
    grad: tl.tensor, x: tl.tensor, gain_ptr: tl.tensor, parts_ptr: tl.tensor, column: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """Returns the gradient of x, and stores this tile's partial gradients of gain and shift at `parts_ptr` [2, D]."""
    x_hat, inverse_std = standardise(x, column, D)
    tl.store(parts_ptr + column, tl.sum(grad * x_hat, 0), mask=column < D)
    tl.store(parts_ptr + D + column, tl.sum(grad, 0), mask=column < D)
    grad *= tl.load(gain_ptr + column, mask=column < D, other=0.0)[None, :]
    return standardise_backward(grad, x_hat, inverse_std, D)
