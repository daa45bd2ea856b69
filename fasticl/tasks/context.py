"""Each prompt's loss with little context and with much, from which a model is marked as not using its context."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fasticl.tasks.prompts import Prompts, position_losses
from fasticl.tasks.scoring import mean_and_error

Losses = NDArray[Any]


def _counted(losses: Tensor, mask: Tensor | None) -> Tensor:
    return torch.ones_like(losses, dtype=torch.bool) if mask is None else mask > 0


def quarters(losses: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
    """Of losses [..., reads]: the number of positions that count, and the means over their first and last quarter."""
    counts = _counted(losses, mask)
    rank, total = counts.cumsum(-1), counts.sum(-1, keepdim=True)
    quarter = (total // 4).clamp(min=1)
    early, late = (
        losses.where(counts & part, 0).sum(-1) / quarter[..., 0] for part in (rank <= quarter, rank > total - quarter)
    )
    return {"early": early, "late": late, "positions": total[..., 0]}


def against_a_guess(losses: Tensor, guess: Tensor | float) -> dict[str, Tensor]:
    """For a task whose every question has all its context: the loss of a blind guess stands for little context."""
    return {"early": torch.zeros_like(losses) + guess, "late": losses}


def measure_context(prompts: Prompts, outputs: Tensor, baselines: list[Tensor]) -> dict[str, Tensor]:
    """What `early_and_late` needs of any task's prompts. Each has the prompts as its first axis."""

    def of(predicted: Tensor) -> dict[str, Tensor]:
        return quarters(position_losses(predicted.float().view_as(outputs), prompts.targets), prompts.mask)

    found = of(outputs) | {"blind": of(torch.zeros_like(outputs))["late"]}
    if baselines:
        found["baselines"] = torch.stack([torch.stack([own["early"], own["late"]], 1) for own in map(of, baselines)], 1)
    return found


def early_and_late(measured: dict[str, Losses]) -> tuple[Losses, Losses]:
    """For one model. Both are less what the best baseline that learns from context still loses."""
    early, late = measured["early"], measured["late"]
    if "positions" not in measured:
        return early, late
    usable, asked = measured["positions"] > 1, measured["positions"] > 0
    if not usable.any():  # one position has no earlier one
        return (measured["blind"][asked], late[asked]) if "blind" in measured else (early[:0], late[:0])
    floors = []
    for own_early, own_late in np.moveaxis(measured["baselines"][usable], 0, 2) if "baselines" in measured else ():
        fall, error = mean_and_error(own_early - own_late)
        floors += [float(own_late.mean())] if fall > 3 * error else []
    floor = min(floors, default=0.0)
    return early[usable] - floor, late[usable] - floor
