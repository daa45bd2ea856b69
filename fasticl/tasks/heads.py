"""Heads of attention: their names, and the scores that say what each one does."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fasticl.tasks.prompts import Prompts


class Head(NamedTuple):
    layer: int  # among the maps of attention, in the order in which a forward pass makes them
    index: int  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"L{self.layer}H{self.index}"


def _followers(inputs: Tensor) -> Tensor:
    """[count, tokens, tokens]: for each token, the places of what followed it earlier in the prompt.

    A vector may never come twice. So it has the token that followed the nearest earlier one, wherever that stands.
    """
    places = torch.arange(inputs.shape[1], device=inputs.device)
    is_earlier, is_seen = places < places[:, None], places <= places[:, None]
    if not inputs.is_floating_point():
        return ((inputs[:, :, None] == inputs[:, None]) & is_earlier).roll(1, 2)
    apart = torch.cdist(inputs, inputs, compute_mode="donot_use_mm_for_euclid_dist")
    following = (apart.where(is_earlier, math.inf).argmin(2) + 1).clamp(max=len(places) - 1)
    return (apart.gather(1, following[..., None].expand_as(apart)) == 0) & is_seen & is_earlier.any(1, keepdim=True)


def _weights_of_reads(prompts: Prompts) -> Tensor:
    """[count, tokens]: each token's weight in the loss."""
    count, tokens = prompts.inputs.shape[:2]
    weights = torch.zeros(count, tokens, device=prompts.inputs.device)
    mask = weights.new_ones(prompts.targets.shape[:2]) if prompts.mask is None else prompts.mask
    every = torch.arange(tokens, device=weights.device).expand(count, -1)
    return weights.scatter_add(1, every[:, prompts.read] if isinstance(prompts.read, slice) else prompts.read, mask)


def head_scores(prompts: Prompts, maps: list[Tensor]) -> dict[str, list[Tensor]]:
    """Each [count, heads] for each map [count, heads, tokens, tokens]. A map of another shape has only an entropy."""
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
