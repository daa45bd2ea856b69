"""Samples prompts for hypothesis-class guidance (HCG). `hcg_tokens` describes the layout of a prompt."""

import itertools

import torch
from torch import Tensor

from fasticl_kernels.calls import recorded
from fasticl_kernels.hcg_tokens import HcgTables, full_prompts, loss_masks
from fasticl_kernels.philox import Stream, words
from fasticl_kernels.validate import INT64, Arguments


def hcg_batch_reference(
    seeds: Tensor, step: Tensor, tables: HcgTables, batch: int, examples: int, prefix: bool,
    stream: int = Stream.TRAIN, named_blanks: bool = False, first: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The reference implementation of `hcg_batch`, in plain PyTorch."""
    index, draw_numbers = torch.arange(first, first + batch, device=seeds.device), itertools.count()

    def draw(count: int) -> Tensor:
        return words(seeds[:, None], stream, next(draw_numbers), index, step, count)

    prompt = full_prompts(draw, tables, examples, prefix, named_blanks)
    mask = loss_masks(prompt.shape[-1], examples, prefix, seeds.device)[tables.loss_mask]
    return prompt[..., :-1], prompt[..., 1:], mask[:, None].repeat(1, batch, 1)


@recorded
def hcg_batch(
    seeds: Tensor, step: Tensor, tables: HcgTables, batch: int, examples: int, prefix: bool,
    stream: int = Stream.TRAIN, named_blanks: bool = False, first: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Samples one batch of hypothesis-class guidance prompts for each model, in one kernel launch.

    The tokens are identical to those of `hcg_batch_reference`. The values in `tables` are not validated, because
    reading them would synchronise with the GPU.

    Args:
        seeds: Each model's seed, [M] int64.
        step: The training step, [] int64.
        tables: Each model's hypothesis classes and sampling options, with at most 32 inputs and 512 rows. Each count
            must be from 1 to the number of classes, and each class in use must have a member.
        batch: The number of prompts for each model, B.
        examples: The number of (x, y) pairs in a prompt, from 1 to 512.
        prefix: Whether a prompt starts with a table of its hypothesis class.
        stream: The `philox.Stream` to draw from.
        named_blanks: Whether a row of the prefix that holds no hypothesis keeps its index token.
        first: The index of the first prompt in the step's full batch, for sampling a batch in parts.

    Returns:
        The tokens (int64), the targets (int64) and the loss mask (fp32), each [M, B, prompt length - 1]. The targets
        are the tokens shifted by one position.

    Raises:
        ValueError: If a tensor has the wrong shape, dtype or device, or a size is out of range.
    """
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
