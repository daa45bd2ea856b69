"""The names of attention heads, and the scores of `fasticl eval --probe heads`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fasticl.tasks.prompts import Prompts


class Head(NamedTuple):
    layer: int  # counts attention maps, in the order in which a forward pass computes them
    index: int  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"L{self.layer}H{self.index}"


def _followers(inputs: Tensor) -> Tensor:
    """Marks, for each token, the positions that follow its earlier occurrences, as [count, tokens, tokens].

    A continuous token may never recur. For those, it takes the token that followed the nearest earlier vector, and
    marks every position so far that holds that token.
    """
    positions = torch.arange(inputs.shape[1], device=inputs.device)
    is_earlier, is_seen = positions < positions[:, None], positions <= positions[:, None]
    if not inputs.is_floating_point():
        return ((inputs[:, :, None] == inputs[:, None]) & is_earlier).roll(1, 2)
    distances = torch.cdist(inputs, inputs, compute_mode="donot_use_mm_for_euclid_dist")
    following = (distances.where(is_earlier, math.inf).argmin(2) + 1).clamp(max=len(positions) - 1)
    return (
        (distances.gather(1, following[..., None].expand_as(distances)) == 0)
        & is_seen
        & is_earlier.any(1, keepdim=True)
    )


def _weights_of_reads(prompts: Prompts) -> Tensor:
    """Returns each token's weight in the loss, as [count, tokens]."""
    count, tokens = prompts.inputs.shape[:2]
    weights = torch.zeros(count, tokens, device=prompts.inputs.device)
    mask = weights.new_ones(prompts.targets.shape[:2]) if prompts.mask is None else prompts.mask
    every = torch.arange(tokens, device=weights.device).expand(count, -1)
    return weights.scatter_add(1, every[:, prompts.read] if isinstance(prompts.read, slice) else prompts.read, mask)


def head_scores(prompts: Prompts, maps: list[Tensor]) -> dict[str, list[Tensor]]:
    """Returns each score as a list, with a tensor [count, heads] for each map [count, heads, tokens, tokens].

    A map of another shape gets only an entropy, and NaN for the other scores.
    """
    followers = _followers(prompts.inputs)
    weights = _weights_of_reads(prompts) * followers.any(2)
    wanted = followers * (weights / weights.sum(1, keepdim=True))[..., None]
    scores: dict[str, list[Tensor]] = {"induction": [], "previous_token": [], "entropy": []}
    for layer in maps:
        is_square, blank = layer.shape[2:] == followers.shape[1:], layer.new_full(layer.shape[:2], math.nan)
        scores["induction"].append(torch.einsum("chqk,cqk->ch", layer, wanted) if is_square else blank)
        scores["previous_token"].append(layer.diagonal(-1, 2, 3).mean(2) if is_square else blank)
        scores["entropy"].append(torch.special.entr(layer).sum(3).mean(2))
    return scores
