"""Joins prompts that share a prefix into one sequence, so that the hand-written CPU kernels compute the prefix once."""

from typing import NamedTuple

import torch
from torch import Tensor

from fasticl.tasks.prompts import Layout, Prompts


class Sharing(NamedTuple):
    """The layout of a joined sequence, as tokens.h takes it: one prefix, followed by its queries end to end."""

    prefix: int  # tokens in the prefix
    length: int  # tokens in each query
    queries: int  # queries that follow each prefix

    @property
    def tokens(self) -> int:
        return self.prefix + self.queries * self.length


def sharing_of(prompts: Prompts, batch: int) -> Sharing | None:
    """Return how the prompts can be joined, or None if they share nothing or the batch splits a prefix's queries."""
    if prompts.queries == 1 or not prompts.prefix or batch % prompts.queries:
        return None
    return Sharing(prompts.prefix, prompts.inputs.shape[1] - prompts.prefix, prompts.queries)


def joined(prompts: Prompts, layout: Layout, sharing: Sharing) -> Prompts:
    """Return one sequence for each prefix. It is read at every token, and has the same loss as the separate prompts."""

    def at_every_token(values: Tensor) -> Tensor:
        if len(layout.reads) == layout.tokens:
            return values
        spread = values.new_zeros(len(values), layout.tokens, *values.shape[2:])
        spread[:, layout.read] = values
        return spread

    def join(values: Tensor, sum_prefixes: bool = False) -> Tensor:
        prefixes, queries = values.unflatten(0, (-1, sharing.queries)).split([sharing.prefix, sharing.length], 2)
        return torch.cat([prefixes.sum(1) if sum_prefixes else prefixes[:, 0], queries.flatten(1, 2)], 1)

    mask = torch.ones(prompts.targets.shape[:2]) if prompts.mask is None else prompts.mask
    return Prompts(join(prompts.inputs), join(at_every_token(prompts.targets)), mask=join(at_every_token(mask), True))
