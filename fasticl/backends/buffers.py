"""Defines the tensors on which the `reference` and `triton` backends take a step."""

from typing import NamedTuple

from torch import Tensor

from fasticl.optimisers.base import TrainingState


class Buffers(NamedTuple):
    """All the tensors that a step reads and writes."""

    state: TrainingState
    settings: dict[str, Tensor]  # the optimiser's settings and tables
    seeds: Tensor  # [M]
    step: Tensor  # []
    learning_rates: Tensor  # [block, M]
    losses: Tensor  # [block, M]
    data: list[Tensor]  # a block's prompts, or a fused sampler's tensors
