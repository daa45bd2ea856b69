"""The MLP half of a fused block: layer norm, MLP and residual. One program owns BLOCK_ROWS rows of one model.

    x, out                        [M, rows, D]  fp32; rows = B * T
    x_hat, grad, grad_x, dropped  [M, rows, D]  in the matrices' dtype; x_hat is x at mean 0 and variance 1
    inverse_std                   [M, rows]  fp32
    up, down                      [M, F, D], [M, D, F]  with the norm's gain and shift folded into up and its bias

Unlike the backward pass of `norm_mlp`, this backward pass reads no fp32 activations.
"""

import triton
import triton.language as tl

from fasticl_kernels.gpu.mlp import dropout_backward, mlp_backward, mlp_forward
from fasticl_kernels.gpu.norm import standardise, standardise_backward
from fasticl_kernels.gpu.random import drop_factors
from fasticl_kernels.gpu.tiles import load, split_program, store, store_rounded


@triton.jit(do_not_specialize=["rows", "length", "site", "threshold"])
def block_mlp_forward(
    x_ptr: tl.tensor, up_ptr: tl.tensor, up_bias_ptr: tl.tensor, down_ptr: tl.tensor, down_bias_ptr: tl.tensor,
    seeds_ptr: tl.tensor, step_ptr: tl.tensor, out_ptr: tl.tensor, x_hat_ptr: tl.tensor, inverse_std_ptr: tl.tensor,
    rows: int, length: int, site: int, threshold: int, scale: float,
    D: tl.constexpr, F: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    GELU: tl.constexpr,
) -> None:  # fmt: skip
    """out = x + dropout(activation(x_hat up^T + up_bias) down^T + down_bias)."""
    model, tile = split_program(tl.cdiv(rows, BLOCK_ROWS))
    first, remaining = model * rows + tile * BLOCK_ROWS, rows - tile * BLOCK_ROWS
    row, d = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_D)
    x_rows, x_hat_rows = (x_ptr + first * D, remaining, D, D, 1), (x_hat_ptr + first * D, remaining, D, D, 1)

    x_hat, inverse_std = standardise(load(x_rows, row, d), d, D)
    tl.store(inverse_std_ptr + first + row[:, None], inverse_std, mask=row[:, None] < remaining)
    x_hat = store_rounded(x_hat_rows, row, d, x_hat)
    out = mlp_forward(x_hat, x_hat_rows, up_ptr, up_bias_ptr, down_ptr, model, D, F, BLOCK_N, GELU)
    out += tl.load(down_bias_ptr + model * D + d, mask=d < D, other=0.0)[None, :]
    if seeds_ptr is not None:
        model_row, dropout = tile * BLOCK_ROWS + row, (seeds_ptr, step_ptr, site, threshold, scale)
        out *= drop_factors(dropout, model, model_row[:, None] // length, model_row % length, 0, D, BLOCK_D)
    store((out_ptr + first * D, remaining, D, D, 1), row, d, out + load(x_rows, row, d))


@triton.jit(do_not_specialize=["rows", "length", "site", "threshold"])
def block_mlp_backward(
    grad_ptr: tl.tensor, x_hat_ptr: tl.tensor, inverse_std_ptr: tl.tensor, up_ptr: tl.tensor,
    up_bias_ptr: tl.tensor, down_ptr: tl.tensor, seeds_ptr: tl.tensor, step_ptr: tl.tensor, grad_x_ptr: tl.tensor,
    dropped_ptr: tl.tensor, parts_ptr: tl.tensor, rows: int, length: int, site: int, threshold: int, scale: float,
    D: tl.constexpr, F: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    GELU: tl.constexpr,
) -> None:  # fmt: skip
    """Computes grad_x and dropped = dropout(grad). parts [M, tiles, D] add up to the gradient of down_bias."""
    model, tile = split_program(tl.cdiv(rows, BLOCK_ROWS))
    first, remaining = model * rows + tile * BLOCK_ROWS, rows - tile * BLOCK_ROWS
    row, d = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_D)
    grad_rows, dropped_rows = (grad_ptr + first * D, remaining, D, D, 1), (dropped_ptr + first * D, remaining, D, D, 1)
    x_hat_rows = (x_hat_ptr + first * D, remaining, D, D, 1)

    parts_ptr += tl.program_id(0).to(tl.int64) * D
    dropout = (step_ptr, site, threshold, scale)
    dropout_backward(
        grad_rows, dropped_rows, parts_ptr, seeds_ptr, dropout, model, tile, length, D, BLOCK_ROWS, BLOCK_D
    )
    dropped, x_hat = load(dropped_rows, row, d), load(x_hat_rows, row, d)
    grad_x_hat = mlp_backward(
        dropped, dropped_rows, x_hat, x_hat_rows, up_ptr, up_bias_ptr, down_ptr, model, D, F, BLOCK_N, GELU
    )
    tl.debug_barrier()  # forces a reload from cache, so the rows are not held in registers through the loop
    inverse_std = tl.load(inverse_std_ptr + first + row, mask=row < remaining, other=0.0)
    grad_x = standardise_backward(grad_x_hat, load(x_hat_rows, row, d), inverse_std[:, None], D)
    store((grad_x_ptr + first * D, remaining, D, D, 1), row, d, grad_x + load(grad_rows, row, d))
