"""Changes a module's inputs to find whether its outputs depend on later tokens, or on other sequences of the batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from fasticl.tasks.prompts import Prompts

ForwardFunction = Callable[[Tensor], Tensor]  # a deterministic map from inputs to the outputs at every token
_MIN_CHANGE = 3e-4  # relative to the largest output. A causal FFT convolution moves earlier outputs by about 1e-6
_MAX_CUTS = 16  # the most rounds of cuts to try. Each costs one or two forward passes


def _changes(before: Tensor, after: Tensor) -> Tensor:
    """Return [batch, tokens]: the largest change in each token's outputs, or 0 where it could be rounding error."""
    before, after = (outputs.float().nan_to_num(0, 0, 0) for outputs in (before, after))
    before, after = (outputs.where(outputs > -1e4, 0) for outputs in (before, after))  # ignore masked-out logits
    changes = (after - before).abs().amax(-1)
    return changes.where(changes > _MIN_CHANGE * before.abs().max(), 0)


def sees_other_sequences(run: ForwardFunction, inputs: Tensor) -> bool:
    """Return whether the outputs of the first or the last sequence change when all the other sequences are replaced."""
    before = run(inputs)
    for kept in (0, len(inputs) - 1):
        changed = inputs[1].expand_as(inputs).clone()
        changed[kept] = inputs[kept]
        if _changes(before, run(changed))[kept].any():
            return True
    return False


def token_that_sees_ahead(run: ForwardFunction, prompts: Prompts, mixes_sequences: bool) -> int | None:
    """Return the position of a prediction that depends on later tokens, or None if none is found.

    Each prompt is cut after one of the positions that the task reads, and its later tokens are replaced by another
    prompt's. One forward pass therefore tries many cuts. If the module mixes sequences, as BatchNorm does, every token
    has a slight effect on every output. A prediction then counts only if the later tokens of its own prompt matter much
    more than those of the other prompts.
    """
    inputs, (count, tokens) = prompts.inputs, prompts.inputs.shape[:2]
    positions, rows, before = torch.arange(tokens), torch.arange(count), run(prompts.inputs)
    reads = positions[prompts.read].expand(count, -1) if isinstance(prompts.read, slice) else prompts.read
    is_read = torch.zeros(count, tokens, dtype=torch.bool).scatter(1, reads, True)
    order = torch.randperm(reads.shape[1], generator=torch.Generator().manual_seed(0))

    def changes(cuts: Tensor, is_replaced: Tensor) -> Tensor:
        is_later = positions > cuts[:, None]
        is_new = is_later & is_replaced[:, None]
        # Rolling by two makes the even (or odd) prompts swap among themselves, which hardly moves batch statistics.
        changed = torch.where(is_new[..., None] if inputs.ndim > 2 else is_new, inputs.roll(2, 0), inputs)
        return _changes(before, run(changed)) * (is_read & ~is_later)

    for attempt in range(min(len(order) if mixes_sequences else -(-4 * len(order) // count), _MAX_CUTS)):
        if mixes_sequences:
            cuts, is_even = reads[0, order[attempt]].expand(count), rows % 2 == 0
            even, odd = changes(cuts, is_even), changes(cuts, ~is_even)
            from_self, from_others = even.where(is_even[:, None], odd), odd.where(is_even[:, None], even)
            found = (from_self.sum(0) > 3 * from_others.sum(0)) & ((from_self > 0).sum(0) > count // 4)
        else:
            found = changes(reads[rows, order[(rows + attempt * count) % len(order)]], rows >= 0).any(0)
        if found.any():
            return int(found.nonzero()[0])
    return None
