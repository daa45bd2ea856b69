"""Finds, by changing them, which inputs a module's outputs depend on: later tokens, or other sequences of the batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from fasticl.tasks.prompts import Prompts

ForwardFunction = Callable[[Tensor], Tensor]  # from inputs to the outputs at every token, the same each time
_MIN_CHANGE = 3e-4  # of the largest output. A causal convolution by FFT moves earlier ones by about 1e-6
_MAX_CUTS = 16  # of a whole batch, each a run or two


def _changes(before: Tensor, after: Tensor) -> Tensor:
    """[batch, tokens]: the largest change in each token's outputs, or 0 if it may be rounding."""
    before, after = (outputs.float().nan_to_num(0, 0, 0) for outputs in (before, after))
    before, after = (outputs.where(outputs > -1e4, 0) for outputs in (before, after))  # not a class that is ruled out
    changes = (after - before).abs().amax(-1)
    return changes.where(changes > _MIN_CHANGE * before.abs().max(), 0)


def sees_other_sequences(run: ForwardFunction, inputs: Tensor) -> bool:
    """Keeps the first sequence, and then the last, and makes the others alike."""
    before = run(inputs)
    for kept in (0, len(inputs) - 1):
        changed = inputs[1].expand_as(inputs).clone()
        changed[kept] = inputs[kept]
        if _changes(before, run(changed))[kept].any():
            return True
    return False


def token_that_sees_ahead(run: ForwardFunction, prompts: Prompts, mixes_sequences: bool) -> int | None:
    """A token that is read, and whose output changes when later tokens are replaced by another prompt's.

    Each prompt is cut after one of its reads, so one run tries many. Where sequences meet, a batch's statistics carry a
    trace of every token. So there a prompt's own later tokens must matter much more than those of the others.
    """
    inputs, (count, tokens) = prompts.inputs, prompts.inputs.shape[:2]
    places, rows, before = torch.arange(tokens), torch.arange(count), run(prompts.inputs)
    reads = places[prompts.read].expand(count, -1) if isinstance(prompts.read, slice) else prompts.read
    is_read = torch.zeros(count, tokens, dtype=torch.bool).scatter(1, reads, True)
    order = torch.randperm(reads.shape[1], generator=torch.Generator().manual_seed(0))

    def changes(cuts: Tensor, is_replaced: Tensor) -> Tensor:
        is_later = places > cuts[:, None]
        is_new = is_later & is_replaced[:, None]
        # Rolled by two, half of the prompts swap among themselves, which hardly moves a batch's statistics.
        changed = torch.where(is_new[..., None] if inputs.ndim > 2 else is_new, inputs.roll(2, 0), inputs)
        return _changes(before, run(changed)) * (is_read & ~is_later)

    for first in range(min(len(order) if mixes_sequences else -(-4 * len(order) // count), _MAX_CUTS)):
        if mixes_sequences:
            cuts, is_even = reads[0, order[first]].expand(count), rows % 2 == 0
            even, odd = changes(cuts, is_even), changes(cuts, ~is_even)
            own, others = even.where(is_even[:, None], odd), odd.where(is_even[:, None], even)
            found = (own.sum(0) > 3 * others.sum(0)) & ((own > 0).sum(0) > count // 4)
        else:
            found = changes(reads[rows, order[(rows + first * count) % len(order)]], rows >= 0).any(0)
        if found.any():
            return int(found.nonzero()[0])
    return None
