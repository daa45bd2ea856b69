"""The per-prompt losses from which the convergence flags are computed.

They compare a model with the best constant prediction, and its loss early in a prompt with its loss late in it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fasticl.tasks.prompts import Prompts, position_losses
from fasticl.tasks.scoring import mean_and_error

Losses = NDArray[Any]
LossFunction = Callable[[Tensor], Tensor]  # maps outputs [count, reads, outputs] to a user-defined loss [count, reads]
_SEARCH_STEPS = 30


def _best_constant(loss: LossFunction, weights: Tensor, shape: torch.Size, guesses: list[Tensor]) -> Tensor:
    """Searches for the constant output with the lowest mean loss, starting from the best of the guesses."""
    from scipy.optimize import minimize

    tried = [(np.inf, guesses[0])]

    def value_and_gradient(point: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        constant = torch.tensor(point, dtype=torch.float32, requires_grad=True)
        with torch.enable_grad():
            mean = (loss(constant.expand(shape)).where(weights > 0, 0) * weights).sum()
            (gradient,) = torch.autograd.grad(mean, constant)
        tried.append((float(mean.detach().nan_to_num(np.inf)), constant.detach()))
        return tried[-1][0], gradient.nan_to_num(0, 0, 0).double().numpy()

    start = min((guess.flatten().numpy() for guess in guesses), key=lambda point: value_and_gradient(point)[0])
    minimize(value_and_gradient, start, method="L-BFGS-B", jac=True, options={"maxfun": _SEARCH_STEPS})
    return min(tried, key=lambda pair: pair[0])[1]


def against_constant(
    outputs: Tensor, targets: Tensor, mask: Tensor | None = None, user_loss: LossFunction | None = None
) -> dict[str, Tensor]:
    """Compares outputs [..., count, reads, outputs] with the best constant prediction, prompt by prompt.

    Returns each prompt's contribution to the loss of the `model` and of the `constant`, and whether the model
    `is_right` about all of the prompt's classes.

    The best constant is the targets' mean, or the class frequencies. If all targets are equal, that constant would be
    perfect, so an output of zero is used instead. For a user-defined loss, the best constant is found by a search.
    """
    loss = user_loss or partial(position_losses, targets=targets)
    losses = loss(outputs)
    weights = torch.ones_like(losses) if mask is None else mask
    weights = weights / weights.sum((-2, -1), keepdim=True).clamp(min=1e-30)
    if targets.is_floating_point():
        prediction = (targets.view_as(outputs) * weights[..., None]).sum((-3, -2), keepdim=True)
        is_right = weights == 0
    else:
        is_target = targets[..., None] == torch.arange(outputs.shape[-1], device=outputs.device)
        prediction = (is_target * weights[..., None]).sum((-3, -2), keepdim=True).log()
        is_right = (outputs.argmax(-1) == targets) | (weights == 0)
    if user_loss:
        guesses = [prediction.nan_to_num(neginf=-20), torch.zeros_like(prediction), outputs.mean((0, 1))]
        prediction = _best_constant(user_loss, weights, outputs.shape, guesses)
    model, best, zero = (
        (each.where(weights > 0, 0) * weights).sum(-1) * losses.shape[-2]
        for each in (losses, loss(prediction.expand_as(outputs)), loss(torch.zeros_like(outputs)))
    )
    if user_loss:
        return {"model": model, "constant": best, "is_right": is_right.all(-1)}
    fallback = zero.where(zero.sum(-1, keepdim=True) > 0, 1)
    values, is_masked = targets.reshape(*losses.shape, -1).float(), weights[..., None] == 0
    highest = values.masked_fill(is_masked, -torch.inf).amax((-3, -2))
    is_trivial = ((values == highest[..., None, None, :]) | is_masked).flatten(-3).all(-1, keepdim=True)
    return {"model": model, "constant": fallback.where(is_trivial, best), "is_right": is_right.all(-1)}


def quarters(losses: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
    """Averages losses [..., reads] over the first (`early`) and last (`late`) quarter of the weighted positions.

    It also returns the number of those `positions`.
    """
    counts = torch.ones_like(losses, dtype=torch.bool) if mask is None else mask > 0
    rank, total = counts.cumsum(-1), counts.sum(-1, keepdim=True)
    quarter = (total // 4).clamp(min=1)
    early, late = (
        losses.where(counts & part, 0).sum(-1) / quarter[..., 0] for part in (rank <= quarter, rank > total - quarter)
    )
    return {"early": early, "late": late, "positions": total[..., 0]}


def measure_context(
    prompts: Prompts, outputs: Tensor, baselines: list[Tensor], user_loss: LossFunction | None
) -> dict[str, Tensor]:
    """Measures all that the convergence flags need. The first axis of each result is the prompt."""
    loss = user_loss or partial(position_losses, targets=prompts.targets)

    def quarters_of(predicted: Tensor) -> dict[str, Tensor]:
        return quarters(loss(predicted.float().view_as(outputs)), prompts.mask)

    measured = quarters_of(outputs) | against_constant(outputs, prompts.targets, prompts.mask, user_loss)
    if baselines:
        measured["baselines"] = torch.stack(
            [torch.stack([each["early"], each["late"]], 1) for each in map(quarters_of, baselines)], 1
        )
    return measured


def early_and_late(measured: dict[str, Losses]) -> tuple[Losses, Losses]:
    """Returns one model's per-prompt losses with little context and with much.

    Of the baselines whose loss falls along the prompt by over three standard errors, the lowest late loss is subtracted
    from both.
    """
    early, late = measured["early"], measured["late"]
    if "positions" not in measured:  # the task defined the two losses itself
        return early, late
    if not (usable := measured["positions"] > 1).any():  # with one position, compare with the constant instead
        return measured["constant"], measured["model"]
    floors = []
    for baseline_early, baseline_late in (
        np.moveaxis(measured["baselines"][usable], 0, 2) if "baselines" in measured else ()
    ):
        fall, error = mean_and_error(baseline_early - baseline_late)
        floors += [float(baseline_late.mean())] if fall > 3 * error else []
    floor = min(floors, default=0.0)
    return early[usable] - floor, late[usable] - floor
