"""Hypothesis-class guidance prompts: from counters to tokens, targets and mask. `hcg_tokens` has their layout."""

import itertools

import torch
from torch import Tensor

from fasticl_kernels.calls import listed
from fasticl_kernels.hcg_tokens import HcgTables, loss_masks, whole_prompts
from fasticl_kernels.philox import Stream, words
from fasticl_kernels.validate import INT64, Arguments


def hcg_batch_reference(
    seeds: Tensor, step: Tensor, tables: HcgTables, batch: int, examples: int, prefix: bool,
    stream: int = Stream.TRAIN, named_blanks: bool = False, first: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The definition of `hcg_batch`: tokens and targets (int64) and mask (fp32), each [M, B, prompt length - 1].

    `seeds` is [M] and `step` is [], both int64. The targets are the tokens shifted by one. `first` is the first
    sequence's place in the step's whole batch.
    """
    index, number = torch.arange(first, first + batch, device=seeds.device), itertools.count()

    def draw(count: int) -> Tensor:
        return words(seeds[:, None], stream, next(number), index, step, count)

    prompt = whole_prompts(draw, tables, examples, prefix, named_blanks)
    mask = loss_masks(prompt.shape[-1], examples, prefix, seeds.device)[tables.loss_mask]
    return prompt[..., :-1], prompt[..., 1:], mask[:, None].repeat(1, batch, 1)


@listed
def hcg_batch(
    seeds: Tensor, step: Tensor, tables: HcgTables, batch: int, examples: int, prefix: bool,
    stream: int = Stream.TRAIN, named_blanks: bool = False, first: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`hcg_batch_reference` in one launch, token for token."""
    check = Arguments("hcg_batch")
    check.tensor("seeds", seeds, "M", INT64)
    check.tensor("step", step, "", INT64)
    for name, table, axes in zip(HcgTables._fields, tables, ("M C L", "M C L", "M", "M X", "M", "M")):
        check.tensor(f"tables.{name}", table, axes, INT64)
    check.number("X, the number of inputs,", tables.thresholds.shape[1], 1, 32)
    check.number("L, the number of rows,", tables.classes.shape[2], 1, 512)
    check.number("batch", batch, 1)
    check.number("examples", examples, 1, 512)
    check.number("stream", int(stream), 0)
    check.number("first", first, 0, 2**30)
    from fasticl_kernels.gpu import hcg as gpu

    return gpu.hcg_batch(seeds, step, *tables, batch, examples, bool(prefix), int(stream), bool(named_blanks), first)
