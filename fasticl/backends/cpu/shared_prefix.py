"""Joins prompts that share a prefix into one sequence, so that the CPU kernels compute the prefix once."""

import torch
from torch import Tensor

from fasticl.backends.compiler.statements import Sharing
from fasticl.grid.cell import Cell
from fasticl.tasks.prompts import Layout, Prompts
from fasticl.tasks.random import Random
from fasticl_kernels.philox import Stream


def sharing_of(prompts: Prompts, batch: int) -> Sharing | None:
    """Return how the prompts can be joined, or None if they share nothing or the batch splits a prefix's queries."""
    if prompts.queries == 1 or not prompts.prefix or batch % prompts.queries:
        return None
    return Sharing(prompts.prefix, prompts.inputs.shape[1] - prompts.prefix, prompts.queries)


def first_sharing(cell: Cell) -> Sharing | None:
    """Return how the prompts of the cell's first step could be joined, if its batch held whole groups of queries."""
    if cell.train_prompts:
        return None
    prompts = cell.task.draw(Random(cell["seed"], Stream.TRAIN, range(1), 1), cell.layout)
    return sharing_of(prompts._replace(inputs=prompts.packed), prompts.queries)


def joined(prompts: Prompts, layout: Layout, sharing: Sharing, shared_reads: int | None = None) -> Prompts:
    """Return one sequence for each prefix, which has the same loss as the separate prompts.

    For a compiled module, the sequence has the first `shared_reads` reads once, and then each query's other reads. For
    a hand-written kernel, which gives no such number, it is read at every token.
    """

    def at_each_read(values: Tensor) -> Tensor:
        if shared_reads is not None or len(layout.reads) == layout.tokens:
            return values
        spread = values.new_zeros(len(values), layout.tokens, *values.shape[2:])
        spread[:, layout.read] = values
        return spread

    def join(values: Tensor, shared: int, sum_prefixes: bool = False) -> Tensor:
        prefixes, queries = values.unflatten(0, (-1, sharing.queries)).tensor_split([shared], 2)
        return torch.cat([prefixes.sum(1) if sum_prefixes else prefixes[:, 0], queries.flatten(1, 2)], 1)

    reads = sharing.prefix if shared_reads is None else shared_reads
    mask = torch.ones(prompts.targets.shape[:2]) if prompts.mask is None else prompts.mask
    targets, mask = join(at_each_read(prompts.targets), reads), join(at_each_read(mask), reads, sum_prefixes=True)
    return Prompts(join(prompts.inputs, sharing.prefix), targets, mask=mask)
