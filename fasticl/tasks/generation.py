"""Greedy decoding, for the evaluation of a task that sets `generate = True`."""

from collections.abc import Callable

import torch
from torch import Tensor

from fasticl.tasks.prompts import Layout, Prompts, layout_of, read_positions


def _is_fed(positions: Tensor, mask: Tensor | None) -> Tensor:
    """Returns which reads [..., reads] supply the next token: all that count, except the last of each prompt."""
    counted = positions if mask is None else positions.where(mask > 0, -1)
    return (counted >= 0) & (counted < counted.amax(-1, keepdim=True))


def fault_in_generation(prompts: Prompts) -> str | None:
    """Describes why a model's outputs cannot be fed back into these prompts, or returns None if they can."""
    layout, positions = layout_of(prompts), read_positions(prompts)
    if not (layout.symbols and layout.classes):
        return "must give integer inputs and targets, because generate = True feeds the likeliest token back"
    is_fed = _is_fed(positions, prompts.mask)
    following = prompts.inputs.gather(1, (positions + 1).clamp(max=layout.tokens - 1))
    if (differs := is_fed & (following != prompts.targets)).any():
        return (
            f"gave a target at token {int(positions[differs][0])} that is not the next input token. With generate = "
            "True, the model's output takes the place of that token, so the two must be the same symbol. Give a weight "
            "of 0 to the positions that the model should not generate"
        )
    if layout.outputs > layout.features and is_fed.any():
        return (
            f"has {layout.outputs} classes but a vocabulary of {layout.features}, so not every output can be fed back"
        )
    return None


def exact_match(prompts: Prompts, outputs: Tensor) -> Tensor:
    """Returns 1 for each prompt whose likeliest class is right at every position that counts, and otherwise 0."""
    is_right = outputs.argmax(-1) == prompts.targets
    return (is_right if prompts.mask is None else is_right | (prompts.mask == 0)).all(1).float()


def decode(predict: Callable[[Tensor], Tensor], packed: Tensor, mask: Tensor | None, layout: Layout) -> Tensor:
    """Returns the outputs [..., count, reads, outputs] of a causal model that is fed its own likeliest tokens.

    The result is that of generating one token at a time, but each pass feeds back every position at once. The outputs
    of a pass are final up to the first position whose output differs from the token that followed it. A prompt is
    finished when no position differs, so a right answer takes a single pass.
    """
    packed, tokens = packed.clone(), layout.tokens
    reads = torch.arange(tokens, device=packed.device)[layout.read]
    positions = packed[..., tokens:].clone() if layout.picks else reads.expand(*packed.shape[:-1], -1)
    is_open, following = torch.ones_like(positions, dtype=torch.bool), (positions + 1).clamp(max=tokens - 1)
    is_fed, outputs = _is_fed(positions, mask), predict(packed).clone()
    while True:
        guesses = outputs.argmax(-1)
        differs = is_open & is_fed & (guesses != packed.gather(-1, following))
        rows = differs.any(-1).reshape(-1, differs.shape[-2]).any(0).nonzero()[:, 0]  # unfinished in some model
        if not len(rows):
            return outputs
        is_open = positions > positions.where(differs, tokens).amin(-1, keepdim=True)
        # The other reads write to a spare token, since two reads may have the same position.
        spare = torch.cat([packed, packed[..., :1]], -1)
        packed = spare.scatter(-1, following.where(differs, packed.shape[-1]), guesses)[..., :-1].contiguous()
        again = predict(packed[..., rows, :])
        outputs[..., rows, :, :] = again.where(is_open[..., rows, :, None], outputs[..., rows, :, :])
