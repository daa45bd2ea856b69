"""The attention half of a fused block: layer norm, qkv, attention, output projection (`mix`) and residual.

    x, out           [M, B, T, D]  fp32
    x_hat, attended  [M, B, T, D]  x normalised to mean 0 and variance 1, and the heads' outputs
    inverse_std      [M, B, T]  fp32
    qkv, mix         [M, 3D, D], [M, D, D]  with the norm's gain and shift folded into qkv and its bias
    log_sum, kept    as in `attention`; model m reads the dropout mask of model m - mask_offset[m]
    map_scale        1 / (1 - rate) of the attention dropout; `scale` is the same for the residual branch

One program owns one sequence. A head's q, k and v are computed from `x_hat` and stay in registers, as tuples of TILES
tiles of BLOCK tokens. Pairs of tiles above the diagonal are skipped. Between stages, a program reads back what it has
just stored, which is still in cache.
"""

# Triton has no lists, so the code appends tiles to tuples, which mypy rejects.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from fasticl_kernels.gpu.attention import LOG2_E
from fasticl_kernels.gpu.norm import standardise, standardise_backward
from fasticl_kernels.gpu.random import drop_factors
from fasticl_kernels.gpu.tiles import dot, load, store


@triton.jit
def _matmul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _project(
    rows: tl.tuple, weight_ptr: tl.tensor, bias_ptr: tl.tensor, first: tl.tensor, d: tl.tensor, e: tl.tensor,
    D: tl.constexpr, HEAD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns HEAD outputs of the qkv layer, starting at output `first`, for each tile of `rows`."""
    weight = load((weight_ptr + first * D, D, HEAD, 1, D), d, e)
    bias = tl.load(bias_ptr + first + e, mask=e < HEAD, other=0.0)
    tiles = ()
    for i in tl.static_range(len(rows)):
        tiles += ((_matmul(rows[i], weight) + bias[None, :]).to(weight.dtype),)
    return tiles


@triton.jit
def _load_tiles(matrix: tl.tuple, in_tile: tl.tensor, d: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    tiles = ()
    for i in tl.static_range(TILES):
        tiles += (load(matrix, in_tile + i * in_tile.shape[0], d),)
    return tiles


@triton.jit
def _kept(kept_ptr: tl.tensor, query: tl.tensor, length: tl.tensor, FIRST_KEY: tl.constexpr) -> tl.tensor:
    """Returns a square tile [queries, keys] of one head's dropout mask. It spans one or two words of 32 keys."""
    key = tl.arange(0, query.shape[0])[None, :]
    kept_ptr += FIRST_KEY // 32 * length + query
    word = tl.load(kept_ptr, mask=query < length, other=0)[:, None]
    if query.shape[0] > 32:
        second = tl.load(kept_ptr + length, mask=query < tl.where(length > FIRST_KEY + 32, length, 0), other=0)
        word = tl.where(key < 32, word, second[:, None])
    return (word & (1 << (key % 32))) != 0


@triton.jit(do_not_specialize=["batch", "length", "site", "threshold"])
def block_attention_forward(
    x_ptr: tl.tensor, qkv_ptr: tl.tensor, qkv_bias_ptr: tl.tensor, mix_ptr: tl.tensor, mix_bias_ptr: tl.tensor,
    kept_ptr: tl.tensor, mask_offset_ptr: tl.tensor, seeds_ptr: tl.tensor, step_ptr: tl.tensor, out_ptr: tl.tensor,
    x_hat_ptr: tl.tensor, inverse_std_ptr: tl.tensor, attended_ptr: tl.tensor, log_sum_ptr: tl.tensor,
    batch: int, length: int, map_scale: float, site: int, threshold: int, scale: float,
    D: tl.constexpr, HEAD: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr, BLOCK_HEAD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """out = x + dropout(attention(x_hat qkv^T + qkv_bias) mix^T + mix_bias)."""
    H: tl.constexpr = D // HEAD
    SCALE: tl.constexpr = HEAD**-0.5 * LOG2_E
    sequence = tl.program_id(0).to(tl.int64)
    model, offset = sequence // batch, sequence * length * D
    xs, x_hat_rows = (x_ptr + offset, length, D, D, 1), (x_hat_ptr + offset, length, D, D, 1)
    qkv_ptr += model * 3 * D * D
    qkv_bias_ptr += model * 3 * D
    d, e, in_tile = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_HEAD), tl.arange(0, BLOCK)
    if kept_ptr is not None:
        kept_ptr += (sequence - tl.load(mask_offset_ptr + model) * batch) * H * tl.cdiv(length, 32) * length

    # 1. The norm.
    for start in tl.range(0, length, BLOCK_ROWS, num_stages=1):
        row = start + tl.arange(0, BLOCK_ROWS)
        x_hat, inverse_std = standardise(load(xs, row, d), d, D)
        store(x_hat_rows, row, d, x_hat)
        tl.store(inverse_std_ptr + sequence * length + row[:, None], inverse_std, mask=row[:, None] < length)
    tl.debug_barrier()

    # 2. Each head, by the online softmax in base 2.
    rows = _load_tiles(x_hat_rows, in_tile, d, TILES)
    for head in tl.range(H, disable_licm=True):
        queries = _project(rows, qkv_ptr, qkv_bias_ptr, head * HEAD, d, e, D, HEAD)
        keys = _project(rows, qkv_ptr, qkv_bias_ptr, D + head * HEAD, d, e, D, HEAD)
        values = _project(rows, qkv_ptr, qkv_bias_ptr, 2 * D + head * HEAD, d, e, D, HEAD)
        for i in tl.static_range(TILES):
            query, q = i * BLOCK + in_tile, queries[i]
            row_max, row_sum = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
            attended = tl.zeros((BLOCK, BLOCK_HEAD), tl.float32)
            for j in tl.static_range(i + 1):
                score = _matmul(q, tl.trans(keys[j]))
                if j == i:
                    score = tl.where(in_tile[None, :] <= in_tile[:, None], score, float("-inf"))
                new_max = tl.maximum(row_max, tl.max(score, 1) * SCALE)
                weight, rescale = tl.exp2(score * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
                row_max, row_sum = new_max, row_sum * rescale + tl.sum(weight, 1)
                if kept_ptr is not None:
                    kept = _kept(kept_ptr + head * tl.cdiv(length, 32) * length, query, length, j * BLOCK)
                    weight = tl.where(kept, weight, 0.0)
                attended = dot(weight.to(q.dtype), values[j], attended * rescale[:, None])
            attended *= (map_scale / row_sum)[:, None]
            store((attended_ptr + offset + head * HEAD, length, HEAD, D, 1), query, e, attended)
            tl.store(
                log_sum_ptr + (sequence * H + head) * length + query, row_max + tl.log2(row_sum), mask=query < length
            )
    tl.debug_barrier()

    # 3. Mix, dropout and the residual, BLOCK_N columns at a time.
    for start in tl.range(0, length, BLOCK, num_stages=1):
        token = start + in_tile
        heads = load((attended_ptr + offset, length, D, D, 1), token, d)
        for first in range(0, D, BLOCK_N):
            n = first + tl.arange(0, BLOCK_N)
            out = _matmul(heads, load((mix_ptr + model * D * D, D, D, 1, D), d, n))
            out += tl.load(mix_bias_ptr + model * D + n, mask=n < D, other=0.0)[None, :]
            if seeds_ptr is not None:
                dropout = (seeds_ptr, step_ptr, site, threshold, scale)
                out *= drop_factors(dropout, model, sequence % batch, token, first, D, BLOCK_N)
            store((out_ptr + offset, length, D, D, 1), token, n, out + load(xs, token, n))


@triton.jit(do_not_specialize=["batch", "length", "site", "threshold"])
def block_attention_backward(
    grad_ptr: tl.tensor, x_hat_ptr: tl.tensor, inverse_std_ptr: tl.tensor, attended_ptr: tl.tensor,
    log_sum_ptr: tl.tensor, qkv_ptr: tl.tensor, qkv_bias_ptr: tl.tensor, mix_ptr: tl.tensor, kept_ptr: tl.tensor,
    mask_offset_ptr: tl.tensor, seeds_ptr: tl.tensor, step_ptr: tl.tensor, grad_x_ptr: tl.tensor,
    dropped_ptr: tl.tensor, grad_qkv_ptr: tl.tensor, batch: int, length: int, map_scale: float, site: int,
    threshold: int, scale: float,
    D: tl.constexpr, HEAD: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr, BLOCK_HEAD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Computes grad_x, and the output gradients of mix (`dropped` [M, B, T, D]) and qkv (`grad_qkv` [M, B, T, 3D])."""
    H: tl.constexpr = D // HEAD
    SCALE: tl.constexpr = HEAD**-0.5
    sequence = tl.program_id(0).to(tl.int64)
    model, offset = sequence // batch, sequence * length * D
    grads, x_hat_rows = (grad_ptr + offset, length, D, D, 1), (x_hat_ptr + offset, length, D, D, 1)
    dropped_rows = (dropped_ptr + offset, length, D, D, 1)
    qkv_ptr += model * 3 * D * D
    qkv_bias_ptr += model * 3 * D
    grad_qkv_ptr += 3 * offset
    d, e, in_tile = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_HEAD), tl.arange(0, BLOCK)
    if kept_ptr is not None:
        kept_ptr += (sequence - tl.load(mask_offset_ptr + model) * batch) * H * tl.cdiv(length, 32) * length

    # 1. Backward through the branch's dropout and mix. Until stage 3, grad_x holds the gradient of `attended`.
    for start in tl.range(0, length, BLOCK_ROWS, num_stages=1):
        row = start + tl.arange(0, BLOCK_ROWS)
        dropped = load(grads, row, d).to(tl.float32)
        if seeds_ptr is not None:
            dropout = (seeds_ptr, step_ptr, site, threshold, scale)
            dropped *= drop_factors(dropout, model, sequence % batch, row, 0, D, BLOCK_D)
        store(dropped_rows, row, d, dropped)
    tl.debug_barrier()
    for start in tl.range(0, length, BLOCK, num_stages=1, disable_licm=True):
        token = start + in_tile
        branch = load(dropped_rows, token, d)
        for first in tl.range(0, D, BLOCK_N, num_stages=2):
            n = first + tl.arange(0, BLOCK_N)
            grad_heads = _matmul(branch, load((mix_ptr + model * D * D, D, D, D, 1), d, n))
            store((grad_x_ptr + offset, length, D, D, 1), token, n, grad_heads * map_scale)
    tl.debug_barrier()

    # 2. Each head. A tile of scores is computed once, and used for the gradients of q, k and v.
    rows = _load_tiles(x_hat_rows, in_tile, d, TILES)
    for head in tl.range(H, disable_licm=True):
        queries = _project(rows, qkv_ptr, qkv_bias_ptr, head * HEAD, d, e, D, HEAD)
        keys = _project(rows, qkv_ptr, qkv_bias_ptr, D + head * HEAD, d, e, D, HEAD)
        values = _project(rows, qkv_ptr, qkv_bias_ptr, 2 * D + head * HEAD, d, e, D, HEAD)
        zeros = tl.zeros((BLOCK, BLOCK_HEAD), tl.float32)
        grad_keys, grad_values = (), ()
        for _ in tl.static_range(TILES):
            grad_keys += (zeros,)
            grad_values += (zeros,)
        for i in tl.static_range(TILES - 1, -1, -1):  # in reverse, so that each iteration completes one tile of keys
            query, q = i * BLOCK + in_tile, queries[i]
            grad = load((grad_x_ptr + offset + head * HEAD, length, HEAD, D, 1), query, e)
            attended = load((attended_ptr + offset + head * HEAD, length, HEAD, D, 1), query, e)
            mean_grad = tl.sum(grad.to(tl.float32) * attended.to(tl.float32), 1) / map_scale
            log_sum_row = log_sum_ptr + (sequence * H + head) * length + query
            log_sum = tl.load(log_sum_row, mask=query < length, other=float("inf"))  # no weights past the end

            grad_q, keys_so_far, values_so_far = zeros, grad_keys, grad_values
            grad_keys, grad_values = (), ()
            for j in tl.static_range(i, -1, -1):
                score = _matmul(q, tl.trans(keys[j])) * (SCALE * LOG2_E) - log_sum[:, None]
                if j == i:
                    score = tl.where(in_tile[None, :] <= in_tile[:, None], score, float("-inf"))
                weight, grad_weight = tl.exp2(score), _matmul(grad, tl.trans(values[j]))
                kept_weight = weight
                if kept_ptr is not None:
                    kept = _kept(kept_ptr + head * tl.cdiv(length, 32) * length, query, length, j * BLOCK)
                    kept_weight = tl.where(kept, weight, 0.0)
                grad_score = (kept_weight * grad_weight - weight * mean_grad[:, None]).to(q.dtype)
                grad_v = dot(tl.trans(kept_weight.to(q.dtype)), grad, values_so_far[j])
                grad_k = dot(tl.trans(grad_score), q, keys_so_far[j])
                grad_q = dot(grad_score, keys[j], grad_q)
                if j == i:
                    store((grad_qkv_ptr + D + head * HEAD, length, HEAD, 3 * D, 1), query, e, grad_k * SCALE)
                    store((grad_qkv_ptr + 2 * D + head * HEAD, length, HEAD, 3 * D, 1), query, e, grad_v)
                else:
                    grad_keys, grad_values = (grad_k,) + grad_keys, (grad_v,) + grad_values  # noqa: RUF005
            store((grad_qkv_ptr + head * HEAD, length, HEAD, 3 * D, 1), query, e, grad_q * SCALE)
    tl.debug_barrier()

    # 3. Backward through qkv and the norm, plus the gradient of the skip connection.
    for start in tl.range(0, length, BLOCK, num_stages=1, disable_licm=True):
        token = start + in_tile
        grad_x_hat = tl.zeros((BLOCK, BLOCK_D), tl.float32)
        for first in tl.range(0, 3 * D, BLOCK_N, num_stages=3):
            n = first + tl.arange(0, BLOCK_N)
            grad_qkv = load((grad_qkv_ptr, length, 3 * D, 3 * D, 1), token, n)
            grad_x_hat = dot(grad_qkv, load((qkv_ptr, 3 * D, D, D, 1), n, d), grad_x_hat)
        inverse_std = tl.load(inverse_std_ptr + sequence * length + token, mask=token < length, other=0.0)
        grad_x = standardise_backward(grad_x_hat, load(x_hat_rows, token, d), inverse_std[:, None], D)
        store((grad_x_ptr + offset, length, D, D, 1), token, d, grad_x + load(grads, token, d))
