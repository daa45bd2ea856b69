"""The sampler of `fasticl_kernels.hcg`, in one kernel.

The kernel shuffles without sorting or gathering: each hypothesis and each example computes the rank of its random key,
and writes its tokens at that position.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasticl_kernels import hcg_tokens as hcg
from fasticl_kernels.gpu.launch import launch, operator, padded
from fasticl_kernels.gpu.random import words
from fasticl_kernels.gpu.tiles import split_program

LABEL, PAD, COMMA, ARROW, BLANK, INDEX = map(
    tl.constexpr, (hcg.LABEL, hcg.PAD, hcg.COMMA, hcg.ARROW, hcg.BLANK, hcg.INDEX)
)
ALL, CONTEXT, LABELS, UNINDEXED = (
    tl.constexpr(hcg.LOSS_MASKS.index(name)) for name in ("all", "context", "labels", "unindexed")
)


@triton.jit
def _ranks(
    seed: tl.tensor, stream: tl.tensor, draw: tl.tensor, index: tl.tensor, step: tl.tensor, slot: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Returns the rank of each slot's random key in a stable sort of the first `count` words of a draw."""
    key = words(seed, stream, draw, index, step, slot)[:, None]
    rank = tl.zeros(slot.shape, tl.int32)
    for start in range(0, count, 16):
        other = start + tl.arange(0, 16)
        other_key = words(seed, stream, draw, index, step, other)[None, :]
        before = (other_key < key) | ((other_key == key) & (other[None, :] < slot[:, None]))
        rank += tl.sum((before & (other[None, :] < count)).to(tl.int32), 1)
    return rank


@triton.jit
def _write(prompt: tl.tuple, position: tl.tensor, token: tl.tensor, valid: tl.tensor) -> None:
    """Writes tokens at their positions in `prompt`, which is (tokens_ptr, targets_ptr, their length)."""
    tl.store(prompt[0] + position, token, mask=valid & (position < prompt[2]))
    tl.store(prompt[1] + position - 1, token, mask=valid & (position > 0))


@triton.jit(do_not_specialize=["batch", "classes", "X", "L", "K", "rows", "stream", "named_blanks", "first"])
def _hcg_batch(
    seeds_ptr: tl.tensor, step_ptr: tl.tensor, classes_ptr: tl.tensor, teaching_ptr: tl.tensor, counts_ptr: tl.tensor,
    thresholds_ptr: tl.tensor, optimal_ptr: tl.tensor, loss_mask_ptr: tl.tensor, tokens_ptr: tl.tensor,
    targets_ptr: tl.tensor, mask_ptr: tl.tensor, batch: int, classes: int, X: int, L: int, K: int, rows: int,
    stream: int, named_blanks: int, first: int,
    BLOCK_X: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes tokens, targets and mask, each [M, B, length].

    One program owns one sequence. `rows` is L, or 0 if there is no prefix.
    """
    model, index = split_program(batch)
    index += first
    seed, step, zero = tl.load(seeds_ptr + model), tl.load(step_ptr), tl.zeros((), tl.int32)
    every_x, member, slot = tl.arange(0, BLOCK_X), tl.arange(0, BLOCK), tl.arange(0, BLOCK)
    first_example = rows * (3 * X + 3) + 4
    length = first_example + 3 * K
    offset = tl.program_id(0).to(tl.int64) * length
    prompt = (tokens_ptr + offset, targets_ptr + offset, length)

    # 1. Choose a class, and the hypothesis in it that labels the examples.
    class_index = (words(seed, stream, 0, index, step, zero) * tl.load(counts_ptr + model)) >> 32
    first_member = (model * classes + class_index) * L
    members = tl.load(classes_ptr + first_member + member, mask=member < L, other=-1)
    true_member = (words(seed, stream, 0, index, step, zero + 1) * tl.sum((members >= 0).to(tl.int64))) >> 32
    hypothesis, teaching = (
        tl.load(classes_ptr + first_member + true_member),
        tl.load(teaching_ptr + first_member + true_member),
    )

    # 2. Write each hypothesis's row: P P, three tokens for each input, and its index token.
    name = X + INDEX + _ranks(seed, stream, 2, index, step, member, L)
    row = _ranks(seed, stream, 1, index, step, member, L) * (3 * X + 3)
    shown, blank = member < rows, members < 0
    _write(prompt, row, X + PAD, shown)
    _write(prompt, row + 1, X + PAD, shown)
    _write(prompt, row + 3 * X + 2, tl.where(blank & (named_blanks == 0), X + BLANK, name), shown)
    triple, valid = row[:, None] + 2 + 3 * every_x[None, :], shown[:, None] & (every_x[None, :] < X)
    label = X + LABEL + ((members[:, None] >> every_x[None, :].to(tl.int64)) & 1).to(tl.int32)
    _write(prompt, triple, tl.where(blank[:, None], X + BLANK, every_x[None, :]), valid)
    _write(prompt, triple + 1, tl.where(blank[:, None], X + BLANK, label), valid)
    _write(prompt, triple + 2, X + tl.where(every_x[None, :] == X - 1, ARROW, COMMA), valid)

    # 3. The examples are either i.i.d., or the teaching set plus random repeats of its inputs, shuffled.
    pick = words(seed, stream, 3, index, step, slot)
    thresholds = tl.load(thresholds_ptr + model * X + every_x, mask=every_x < X, other=0)
    iid_x = tl.sum(((pick[:, None] >= thresholds[None, :]) & (every_x[None, :] < X)).to(tl.int32), 1)
    in_set = tl.where(every_x < X, (teaching >> every_x.to(tl.int64)) & 1, 0).to(tl.int32)
    size = tl.sum(in_set)
    element = tl.where(slot < size, slot, ((pick * size) >> 32).to(tl.int32))
    teaching_x = tl.sum((tl.cumsum(in_set, 0)[None, :] <= element[:, None]).to(tl.int32), 1)
    teach = (tl.load(optimal_ptr + model) == 1) & (size > 0)
    x = tl.where(teach, teaching_x, iid_x)
    order = tl.where(teach, _ranks(seed, stream, 4, index, step, slot, K), slot)
    _write(prompt, first_example + 3 * order, x, slot < K)
    _write(prompt, first_example + 3 * order + 1, X + LABEL + ((hypothesis >> x.to(tl.int64)) & 1), slot < K)
    _write(prompt, first_example + 3 * order + 2, X + tl.where(order == K - 1, ARROW, COMMA), slot < K)
    _write(prompt, first_example - 4 + tl.arange(0, 4), X + PAD, tl.arange(0, 4) < 4)
    tl.store(targets_ptr + offset + length - 1, tl.sum(tl.where(member == true_member, name, 0)))

    # 4. The loss mask depends on each target's position relative to the first example's x.
    kind = tl.load(loss_mask_ptr + model)
    for start in range(0, length, 256):
        target = start + tl.arange(0, 256)
        position = target + 1 - first_example
        chosen = (kind == ALL) | ((position >= 0) & ((kind == CONTEXT) | ((kind == LABELS) & (position % 3 == 1))))
        counted = tl.where(position == 3 * K, rows > 0, chosen)
        counted = tl.where(kind == UNINDEXED, position < 3 * K - 1, counted)
        tl.store(mask_ptr + offset + target, tl.where(counted, 1.0, 0.0), mask=target < length)


@operator
def hcg_batch(
    seeds: Tensor, step: Tensor, classes: Tensor, teaching: Tensor, counts: Tensor, thresholds: Tensor,
    optimal: Tensor, loss_mask: Tensor, batch: int, examples: int, prefix: bool, stream: int, named_blanks: bool,
    first: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (models, class_count, rows), inputs = classes.shape, thresholds.shape[1]
    shape = models, batch, hcg.prompt_length(inputs, rows, examples, prefix) - 1
    outputs = seeds.new_empty(shape), seeds.new_empty(shape), seeds.new_empty(shape, dtype=torch.float32)
    launch(
        _hcg_batch, models * batch, (seeds, step, classes, teaching, counts, thresholds, optimal, loss_mask), outputs,
        batch, class_count, inputs, rows, examples, rows if prefix else 0, stream, int(named_blanks), first,
        BLOCK_X=padded(inputs), BLOCK=padded(max(rows, examples)),
    )  # fmt: skip
    return outputs
