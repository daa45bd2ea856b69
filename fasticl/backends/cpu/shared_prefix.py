"""Prompts that share a prefix, laid end to end behind one copy of it, as the hand-written CPU kernels take them."""

from typing import NamedTuple

import torch
from torch import Tensor

from fasticl.tasks.prompts import Layout, Prompts


class Sharing(NamedTuple):
    """The numbers of tokens.h."""

    prefix: int
    length: int  # of a query
    queries: int

    @property
    def tokens(self) -> int:
        return self.prefix + self.queries * self.length


def sharing_of(prompts: Prompts, batch: int) -> Sharing | None:
    """None if there is nothing to share, or if a batch ends in a prefix with fewer queries than the others."""
    if prompts.queries == 1 or not prompts.prefix or batch % prompts.queries:
        return None
    return Sharing(prompts.prefix, prompts.inputs.shape[1] - prompts.prefix, prompts.queries)


def joined(prompts: Prompts, layout: Layout, sharing: Sharing) -> Prompts:
    """One sequence for each prefix, which is read at every token, and has the loss of its separate prompts."""

    def at_every_token(values: Tensor) -> Tensor:
        if len(layout.reads) == layout.tokens:
            return values
        spread = values.new_zeros(len(values), layout.tokens, *values.shape[2:])
        spread[:, layout.read] = values
        return spread

    def join(values: Tensor, adds_up: bool = False) -> Tensor:
        prefixes, queries = values.unflatten(0, (-1, sharing.queries)).split([sharing.prefix, sharing.length], 2)
        return torch.cat([prefixes.sum(1) if adds_up else prefixes[:, 0], queries.flatten(1, 2)], 1)

    mask = torch.ones(prompts.targets.shape[:2]) if prompts.mask is None else prompts.mask
    return Prompts(join(prompts.inputs), join(at_every_token(prompts.targets)), mask=join(at_every_token(mask), True))
