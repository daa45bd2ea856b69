"""Folds each layer norm of a block into the linear layer after it, and unfolds the gradients.

A layer norm followed by a linear layer equals one linear layer on the normalised rows:

    folded = weight * gain        folded_bias = bias + weight @ shift

The kernels that run over the rows therefore need no gain or shift, and the gradients of both are derived from those of
the folded layer.

`packed` [M, S] is one block's slice of a flat buffer, in which consecutive models are `stride` elements apart. Its
order is that of `fasticl_kernels.blocks.shapes`. Each half of the block holds a gain, a shift, an inner layer [N, D]
with its biases, and an outer layer of K * D weights with its biases. (N, K) is (3D, D) for attention and (F, F) for the
MLP. QKV_BIASES is the number of qkv biases: 3D or 0.
"""

import triton
import triton.language as tl

from fasticl_kernels.gpu.tiles import load, split_program, store


@triton.jit
def _fold_half(
    half_ptr: tl.tensor, inner_ptr: tl.tensor, inner_bias_ptr: tl.tensor, outer_ptr: tl.tensor,
    outer_bias_ptr: tl.tensor, model: tl.tensor, n: tl.tensor, d: tl.tensor,
    D: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BIASES: tl.constexpr,
) -> None:  # fmt: skip
    gain, shift = tl.load(half_ptr + d, mask=d < D, other=0.0), tl.load(half_ptr + D + d, mask=d < D, other=0.0)
    weight = load((half_ptr + 2 * D, N, D, D, 1), n, d)
    store((inner_ptr + model * N * D, N, D, D, 1), n, d, weight * gain[None, :])
    bias = tl.load(half_ptr + 2 * D + N * D + n, mask=n < BIASES, other=0.0)
    tl.store(inner_bias_ptr + model * N + n, bias + tl.sum(weight * shift[None, :], 1), mask=n < N)
    half_ptr += 2 * D + N * D + BIASES
    store((outer_ptr + model * K * D, K, D, D, 1), n, d, load((half_ptr, K, D, D, 1), n, d))
    tl.store(outer_bias_ptr + model * D + n, tl.load(half_ptr + K * D + n, mask=n < D, other=0.0), mask=n < D)


@triton.jit(do_not_specialize=["packed_ptr", "stride"])
def block_fold(
    packed_ptr: tl.tensor, qkv_ptr: tl.tensor, qkv_bias_ptr: tl.tensor, mix_ptr: tl.tensor, mix_bias_ptr: tl.tensor,
    up_ptr: tl.tensor, up_bias_ptr: tl.tensor, down_ptr: tl.tensor, down_bias_ptr: tl.tensor, stride: int,
    D: tl.constexpr, F: tl.constexpr, QKV_BIASES: tl.constexpr, TILES: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the four matrices in the compute dtype, and their biases in fp32. A program owns BLOCK_N rows of each."""
    FIRST_HALF: tl.constexpr = 4 * D * D + 3 * D + QKV_BIASES
    model, tile = split_program(TILES)
    n, d = tile * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)
    packed_ptr += model * stride
    _fold_half(packed_ptr, qkv_ptr, qkv_bias_ptr, mix_ptr, mix_bias_ptr, model, n, d, D, 3 * D, D, QKV_BIASES)
    _fold_half(packed_ptr + FIRST_HALF, up_ptr, up_bias_ptr, down_ptr, down_bias_ptr, model, n, d, D, F, F, F)


@triton.jit
def _summed(parts: tl.tuple, n: tl.tensor, d: tl.tensor, N: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """Returns a tile of a matrix [N, D] by adding up its partial sums. `parts` is (pointer, count, stride)."""
    total = tl.zeros((n.shape[0], d.shape[0]), tl.float32)
    for part in range(parts[1]):
        total += load((parts[0] + part * parts[2], N, D, D, 1), n, d)
    return total


@triton.jit
def _summed_vector(parts: tl.tuple, n: tl.tensor, N: tl.constexpr) -> tl.tensor:
    total = tl.zeros((8, n.shape[0]), tl.float32)
    for first in range(0, parts[1], 8):
        total += load((parts[0], parts[1], N, parts[2], 1), first + tl.arange(0, 8), n)
    return tl.sum(total, 0)


@triton.jit
def _unfold_inner(
    half_ptr: tl.tensor, grad_ptr: tl.tensor, parts: tl.tuple, bias_parts: tl.tuple, d: tl.tensor,
    biases: tl.tensor, D: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    gain, shift = tl.load(half_ptr + d, mask=d < D, other=0.0), tl.load(half_ptr + D + d, mask=d < D, other=0.0)
    grad_gain, grad_shift = tl.zeros((BLOCK_N, d.shape[0]), tl.float32), tl.zeros((BLOCK_N, d.shape[0]), tl.float32)
    for start in range(0, N, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        folded, bias = _summed(parts, n, d, N, D), _summed_vector(bias_parts, n, N)
        weight = load((half_ptr + 2 * D, N, D, D, 1), n, d)
        grad_gain += folded * weight
        grad_shift += bias[:, None] * weight
        store((grad_ptr + 2 * D, N, D, D, 1), n, d, folded * gain[None, :] + bias[:, None] * shift[None, :])
        tl.store(grad_ptr + 2 * D + N * D + n, bias, mask=n < biases)
    tl.store(grad_ptr + d, tl.sum(grad_gain, 0), mask=d < D)
    tl.store(grad_ptr + D + d, tl.sum(grad_shift, 0), mask=d < D)


@triton.jit
def _sum_outer(
    grad_ptr: tl.tensor, parts: tl.tuple, bias_parts: tl.tuple, d: tl.tensor,
    D: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    for start in range(0, K, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        store((grad_ptr, K, D, D, 1), n, d, _summed(parts, n, d, K, D))
    tl.store(grad_ptr + K * D + d, _summed_vector(bias_parts, d, D), mask=d < D)


@triton.jit(do_not_specialize=["packed_ptr", "grad_ptr", "stride", "spans", "mlp_spans", "row_tiles"])
def block_unfold(
    packed_ptr: tl.tensor, qkv_ptr: tl.tensor, mix_ptr: tl.tensor, mlp_ptr: tl.tensor, down_bias_ptr: tl.tensor,
    grad_ptr: tl.tensor, stride: int, spans: int, mlp_spans: int, row_tiles: int,
    D: tl.constexpr, F: tl.constexpr, QKV_BIASES: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Computes grad [M, S] from the partial sums of `linear_weights`, `norm_mlp_weights` and `block_mlp_backward`.

    One program owns BLOCK_D columns of one of the four layers.
    """
    QKV: tl.constexpr = 3 * D * D + 3 * D
    MIX: tl.constexpr = D * D + D
    MLP: tl.constexpr = 2 * F * D + F
    BEFORE_MIX: tl.constexpr = 2 * D + 3 * D * D + QKV_BIASES
    FIRST_HALF: tl.constexpr = BEFORE_MIX + MIX
    model, job = split_program((D + BLOCK_D - 1) // BLOCK_D * 4)
    layer, tile = job % 4, job // 4
    d = tile * BLOCK_D + tl.arange(0, BLOCK_D)
    packed_ptr += model * stride
    grad_ptr += model * stride
    qkv_ptr += model * spans * QKV
    mix_ptr += model * spans * MIX
    mlp_ptr += model * mlp_spans * MLP
    if layer == 0:
        qkv, qkv_bias = (qkv_ptr, spans, QKV), (qkv_ptr + 3 * D * D, spans, QKV)
        _unfold_inner(packed_ptr, grad_ptr, qkv, qkv_bias, d, tl.where(tile == 0, QKV_BIASES, 0), D, 3 * D, BLOCK_N)
    elif layer == 1:
        _sum_outer(grad_ptr + BEFORE_MIX, (mix_ptr, spans, MIX), (mix_ptr + D * D, spans, MIX), d, D, D, BLOCK_N)
    elif layer == 2:
        up, up_bias = (mlp_ptr, mlp_spans, MLP), (mlp_ptr + 2 * F * D, mlp_spans, MLP)
        biases = tl.where(tile == 0, F, 0)
        _unfold_inner(packed_ptr + FIRST_HALF, grad_ptr + FIRST_HALF, up, up_bias, d, biases, D, F, BLOCK_N)
    else:
        down, down_bias = (mlp_ptr + F * D, mlp_spans, MLP), (down_bias_ptr + model * row_tiles * D, row_tiles, D)
        _sum_outer(grad_ptr + FIRST_HALF + 2 * D + F * D + F, down, down_bias, d, D, F, BLOCK_N)
