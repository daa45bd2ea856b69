"""Causal attention by the online softmax (Dao 2023), with no score matrix in memory.

    qkv, grad_qkv  [M, B, T, 3, H, HEAD]
    out, grad      [M, B, T, H, HEAD]
    log_sum        [M, B, H, T]  fp32: log2 of each query's softmax denominator
    kept           [M, B, H, ceil(T / 32), T]  int32: the dropout mask, with one bit for each key of each query

One program owns BLOCK tokens of one head of one sequence. Scores are in base 2, because exp2 is a hardware instruction.
Generating the dropout mask costs as much as the softmax of a small head, so it is generated once and read three times.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasticl_kernels.gpu.launch import blocks, launch, operator
from fasticl_kernels.gpu.random import DROPOUT_STREAM, philox
from fasticl_kernels.gpu.tiles import dot, dot_transposed, load, split_program, store
from fasticl_kernels.gpu.tuning import attention_tiles
from fasticl_kernels.philox import drop_threshold

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["batch", "length", "site", "threshold"])
def _attention_mask(
    seeds_ptr: tl.tensor, step_ptr: tl.tensor, mask_offset_ptr: tl.tensor, kept_ptr: tl.tensor, batch: int, length: int,
    site: int, threshold: int,
    H: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `kept` for 32 queries, one per thread. Words that cover only future keys are zero."""
    groups = tl.cdiv(length, 32)
    stacked_head, tile = split_program(groups)
    sequence, head = stacked_head // H, (stacked_head % H).to(tl.int32)
    if mask_offset_ptr is not None:  # noqa: SIM102  (the outer test is resolved at compile time)
        if tl.load(mask_offset_ptr + sequence // batch) > 0:
            return
    seed, step = tl.load(seeds_ptr + sequence // batch), tl.load(step_ptr)
    query = tile * 32 + tl.arange(0, 32)
    first_block = (head * length + query) * tl.cdiv(length, 8)
    for group in range(groups):
        bits = tl.zeros((32,), tl.int32)
        if group <= tile:
            for block in tl.static_range(4):
                words = philox(seed, DROPOUT_STREAM, site, sequence % batch, step, first_block + group * 4 + block)
                for half in tl.static_range(8):
                    drawn = ((words[half // 2] >> (half % 2 * 16)) & 0xFFFF).to(tl.int32)
                    bits |= (drawn >= threshold).to(tl.int32) << (block * 8 + half)
        tl.store(kept_ptr + (stacked_head * groups + group) * length + query, bits, mask=query < length)


@triton.jit
def _kept_bits(
    kept_ptr: tl.tensor, stacked_head: tl.tensor, query: tl.tensor, first_key: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """Returns, for each query, a word whose bit i says whether key `first_key + i` is kept. BLOCK must divide 32."""
    group = stacked_head * tl.cdiv(length, 32) + first_key // 32
    return tl.load(kept_ptr + group * length + query, mask=query < length, other=0) >> (first_key % 32)


@triton.jit(do_not_specialize=["length"])
def _attention_forward(
    qkv_ptr: tl.tensor, kept_ptr: tl.tensor, out_ptr: tl.tensor, log_sum_ptr: tl.tensor, length: int, map_scale: float,
    H: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr, BLOCK_HEAD: tl.constexpr,
) -> None:  # fmt: skip
    """out = dropout(softmax(q k^T / sqrt(HEAD))) v, for BLOCK queries. `map_scale` is 1 / (1 - rate)."""
    D: tl.constexpr = H * HEAD
    SCALE: tl.constexpr = HEAD**-0.5
    stacked_head, tile = split_program(tl.cdiv(length, BLOCK))
    sequence, head = stacked_head // H, (stacked_head % H).to(tl.int32)
    qkv_ptr += sequence * length * 3 * D + head * HEAD
    queries, keys = (qkv_ptr, length, HEAD, 3 * D, 1), (qkv_ptr + D, length, HEAD, 3 * D, 1)
    values = (qkv_ptr + 2 * D, length, HEAD, 3 * D, 1)
    query, d, bit = tile * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_HEAD), 1 << tl.arange(0, BLOCK)

    q = load(queries, query, d)
    row_max, row_sum = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    out = tl.zeros((BLOCK, BLOCK_HEAD), tl.float32)
    for start in range(0, (tile + 1) * BLOCK, BLOCK):
        key = start + tl.arange(0, BLOCK)
        score = dot_transposed(q, queries, query, load(keys, key, d), keys, key) * (SCALE * LOG2_E)
        score = tl.where(key[None, :] <= query[:, None], score, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(score, 1))
        weight, rescale = tl.exp2(score - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weight, 1)
        if kept_ptr is not None:
            kept = (_kept_bits(kept_ptr, stacked_head, query, start, length)[:, None] & bit[None, :]) != 0
            weight = tl.where(kept, weight, 0.0)
        out = dot(weight.to(q.dtype), load(values, key, d), out * rescale[:, None])
    out *= (map_scale / row_sum)[:, None]
    store((out_ptr + sequence * length * D + head * HEAD, length, HEAD, D, 1), query, d, out)
    tl.store(log_sum_ptr + stacked_head * length + query, row_max + tl.log2(row_sum), mask=query < length)


@triton.jit(do_not_specialize=["length"])
def _attention_backward(
    grad_ptr: tl.tensor, qkv_ptr: tl.tensor, out_ptr: tl.tensor, log_sum_ptr: tl.tensor, kept_ptr: tl.tensor,
    grad_qkv_ptr: tl.tensor, length: int, map_scale: float,
    H: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr, BLOCK_HEAD: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the gradients of q, k and v at BLOCK tokens.

    As keys, these tokens pair with the later tokens, and as queries with the earlier ones. Every program therefore does
    the same amount of work, and no two programs write to the same address. Queries past the end of the sequence have a
    zero `grad` and add nothing.
    """
    D: tl.constexpr = H * HEAD
    SCALE: tl.constexpr = HEAD**-0.5
    stacked_head, tile = split_program(tl.cdiv(length, BLOCK))
    sequence, head = stacked_head // H, (stacked_head % H).to(tl.int32)
    qkv_offset, out_offset = sequence * length * 3 * D + head * HEAD, sequence * length * D + head * HEAD
    queries, keys = (qkv_ptr + qkv_offset, length, HEAD, 3 * D, 1), (qkv_ptr + qkv_offset + D, length, HEAD, 3 * D, 1)
    values = (qkv_ptr + qkv_offset + 2 * D, length, HEAD, 3 * D, 1)
    grads, outs = (grad_ptr + out_offset, length, HEAD, D, 1), (out_ptr + out_offset, length, HEAD, D, 1)
    log_sum_ptr += stacked_head * length
    token, d, bit = tile * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_HEAD), 1 << tl.arange(0, BLOCK)

    # 1. As keys. Tiles are [keys, queries].
    k, v = load(keys, token, d), load(values, token, d)
    grad_k, grad_v = tl.zeros((BLOCK, BLOCK_HEAD), tl.float32), tl.zeros((BLOCK, BLOCK_HEAD), tl.float32)
    for start in range(tile * BLOCK, length, BLOCK):
        query = start + tl.arange(0, BLOCK)
        q, grad = load(queries, query, d), load(grads, query, d)
        log_sum = tl.load(log_sum_ptr + query, mask=query < length, other=0.0)
        mean_grad = tl.sum(grad.to(tl.float32) * load(outs, query, d).to(tl.float32), 1)
        score = dot_transposed(k, keys, token, q, queries, query) * (SCALE * LOG2_E) - log_sum[None, :]
        weight = tl.exp2(tl.where(token[:, None] <= query[None, :], score, float("-inf")))
        dropped, grad_weight = weight, dot_transposed(v, values, token, grad, grads, query)
        if kept_ptr is not None:
            kept = (_kept_bits(kept_ptr, stacked_head, query, tile * BLOCK, length)[None, :] & bit[:, None]) != 0
            dropped, grad_weight = tl.where(kept, weight, 0.0), tl.where(kept, grad_weight * map_scale, 0.0)
        grad_v = dot(dropped.to(k.dtype), grad, grad_v)
        grad_k = dot((weight * (grad_weight - mean_grad[None, :])).to(k.dtype), q, grad_k)
    store((grad_qkv_ptr + qkv_offset + D, length, HEAD, 3 * D, 1), token, d, grad_k * SCALE)
    store((grad_qkv_ptr + qkv_offset + 2 * D, length, HEAD, 3 * D, 1), token, d, grad_v * map_scale)

    # 2. As queries. Tiles are [queries, keys].
    q, grad = load(queries, token, d), load(grads, token, d)
    log_sum = tl.load(log_sum_ptr + token, mask=token < length, other=0.0)
    mean_grad = tl.sum(grad.to(tl.float32) * load(outs, token, d).to(tl.float32), 1)
    grad_q = tl.zeros((BLOCK, BLOCK_HEAD), tl.float32)
    for start in range(0, (tile + 1) * BLOCK, BLOCK):
        key = start + tl.arange(0, BLOCK)
        k = load(keys, key, d)
        score = dot_transposed(q, queries, token, k, keys, key) * (SCALE * LOG2_E) - log_sum[:, None]
        weight = tl.exp2(tl.where(key[None, :] <= token[:, None], score, float("-inf")))
        grad_weight = dot_transposed(grad, grads, token, load(values, key, d), values, key)
        if kept_ptr is not None:
            kept = (_kept_bits(kept_ptr, stacked_head, token, start, length)[:, None] & bit[None, :]) != 0
            grad_weight = tl.where(kept, grad_weight * map_scale, 0.0)
        grad_q = dot((weight * (grad_weight - mean_grad[:, None])).to(k.dtype), k, grad_q)
    store((grad_qkv_ptr + qkv_offset, length, HEAD, 3 * D, 1), token, d, grad_q * SCALE)


def _launch(
    kernel: Any, reads: tuple[Tensor | None, ...], writes: tuple[Tensor, ...], out: Tensor, heads: int, rate: float
) -> None:
    models, batch, length, width = out.shape
    tiles = attention_tiles(width // heads, out.dtype)
    programs = models * batch * heads * blocks(length, tiles["BLOCK"])
    launch(kernel, programs, reads, writes, length, 1 / (1 - rate), H=heads, HEAD=width // heads, **tiles)


def draw_mask(
    seeds: Tensor, step: Tensor | None, mask_offset: Tensor | None, rate: float, site: int, batch: int, heads: int,
    length: int,
) -> Tensor:  # fmt: skip
    """Returns the dropout mask `kept`.

    A model with a positive `mask_offset` [M] reuses the mask of the model that many rows before it, which has the same
    seed. Its own part of the mask is left unwritten.
    """
    models, groups = seeds.shape[0], blocks(length, 32)
    kept = seeds.new_empty(models, batch, heads, groups, length, dtype=torch.int32)
    launch(
        _attention_mask, models * batch * heads * groups, (seeds, step, mask_offset), (kept,),
        batch, length, site, drop_threshold(rate), H=heads, num_warps=1,
    )  # fmt: skip
    return kept


@operator
def attention_mask(seeds: Tensor, step: Tensor, rate: float, site: int, batch: int, heads: int, length: int) -> Tensor:
    return draw_mask(seeds, step, None, rate, site, batch, heads, length)


@operator
def attention(qkv: Tensor, kept: Tensor | None, heads: int, rate: float) -> tuple[Tensor, Tensor]:
    models, batch, length, qkv_width = qkv.shape
    out = qkv.new_empty(models, batch, length, qkv_width // 3)
    log_sum = qkv.new_empty(models, batch, heads, length, dtype=torch.float32)
    _launch(_attention_forward, (qkv, kept), (out, log_sum), out, heads, rate)
    return out, log_sum


@operator
def attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, log_sum: Tensor, kept: Tensor | None, heads: int, rate: float
) -> Tensor:
    grad_qkv = qkv.new_empty(qkv.shape)
    _launch(_attention_backward, (grad, qkv, out, log_sum, kept), (grad_qkv,), out, heads, rate)
    return grad_qkv


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    qkv, kept, *ctx.scalars = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would allocate a zero gradient for `log_sum`
    ctx.save_for_backward(qkv, *output, kept)


def _gradients(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return attention_backward(grad, *ctx.saved_tensors, *ctx.scalars), None, None, None


attention.register_autograd(_gradients, setup_context=_save)
