"""Finds, by changing them, which inputs a module's outputs depend on: later tokens, or other sequences of the batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from fasticl.tasks.prompts import Prompts

Run = Callable[[Tensor], Tensor]  # from inputs to the outputs at every token, the same each time
_LEAST_CHANGE = 3e-4  # of the largest output. A causal convolution by FFT moves earlier ones by about 1e-6
_MOST_RUNS = 24


def _moved(before: Tensor, after: Tensor) -> Tensor:
    """[batch, tokens]"""
    before, after = (outputs.float().nan_to_num(0, 0, 0) for outputs in (before, after))
    before, after = (outputs.where(outputs > -1e4, 0) for outputs in (before, after))  # not a class that is ruled out
    return ((after - before).abs() > _LEAST_CHANGE * before.abs().max()).any(-1)


def sees_other_sequences(run: Run, inputs: Tensor) -> bool:
    """Keeps the first sequence, and then the last, and makes the others alike."""
    before = run(inputs)
    for kept in (0, len(inputs) - 1):
        changed = inputs[1].expand_as(inputs).clone()
        changed[kept] = inputs[kept]
        if _moved(before, run(changed))[kept].any():
            return True
    return False


def token_that_sees_ahead(run: Run, prompts: Prompts, sequences_meet: bool) -> int | None:
    """A token that is read, and whose output changes when later tokens are replaced by another prompt's.

    Each prompt is cut after one of its reads, and so one run tries them all, unless the sequences meet.
    """
    inputs, (count, tokens) = prompts.inputs, prompts.inputs.shape[:2]
    places, rows = torch.arange(tokens), torch.arange(count)
    reads = places[prompts.read].expand(count, -1) if isinstance(prompts.read, slice) else prompts.read
    is_read = torch.zeros(count, tokens, dtype=torch.bool).scatter(1, reads, True)
    order = torch.randperm(reads.shape[1], generator=torch.Generator().manual_seed(0))
    if sequences_meet:
        cuts = [reads[0, read].expand(count) for read in order[:_MOST_RUNS]]
    else:
        cuts = [reads[rows, order[(rows + first) % len(order)]] for first in range(0, 4 * len(order), count)]
    before = run(inputs)
    for cut in cuts[:_MOST_RUNS]:
        is_later = places > cut[:, None]
        changed = torch.where(is_later[..., None] if inputs.ndim > 2 else is_later, inputs.roll(1, 0), inputs)
        if (moved := _moved(before, run(changed)) & is_read & ~is_later).any():
            return int(moved.any(0).nonzero()[0])
    return None
