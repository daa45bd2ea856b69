"""The probe `linear`, which fits each of the prompts' extras from each layer, and scores it on held-out prompts."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.settings.schema import Columns
from fasticl.tasks.base import Task
from fasticl.tasks.datasets import row_hashes
from fasticl.tasks.evaluation import Chunk, Trace, stack_rows
from fasticl.tasks.prompts import last_positions, map_tensors

MIN_PROMPTS = 2048  # by default. With few more prompts than features, a fit would understate what a layer holds
_HELD_OUT = 4  # one prompt in this many
_RIDGE_PENALTIES = torch.logspace(-8, 2, 11, dtype=torch.float64, device="cpu")  # for each prompt of the fit
_LOGISTIC_PENALTY, _LOGISTIC_STEPS = 1.0, 200
_MAX_LOGITS = 1 << 26


def _standardised(fitted: Tensor, held_out: Tensor) -> tuple[Tensor, Tensor]:
    """Centres and scales both sets of features by the first. A feature that varies only by rounding becomes zero."""
    mean, spread = fitted.mean(0), fitted.std(0)
    scale = (1 / spread).where(spread > 1e-5 * mean.abs(), 0)
    return (fitted - mean) * scale, (held_out - mean) * scale


def _r_squared(x: Tensor, y: Tensor, new_x: Tensor, new_y: Tensor) -> float:
    """Fits a ridge regression, whose penalty has the lowest leave-one-out error, and returns its R² on new data."""
    mean, (u, singular, vh) = y.mean(0), torch.linalg.svd(x, full_matrices=False)
    projected = u.T @ (y - mean)

    def left_out_error(penalty: Tensor) -> float:
        kept = singular**2 / (singular**2 + penalty)
        leverage = u.square() @ kept + 1 / len(x)
        return float(((y - mean - u @ (kept[:, None] * projected)) / (1 - leverage)[:, None]).square().sum())

    penalty = min(len(x) * _RIDGE_PENALTIES, key=left_out_error)
    predicted = mean + new_x @ vh.T @ ((singular / (singular**2 + penalty))[:, None] * projected)
    total = (new_y - new_y.mean(0)).square().sum()
    return float(1 - (new_y - predicted).square().sum() / total) if total > 0 else math.nan


def _accuracy(x: Tensor, y: Tensor, new_x: Tensor, new_y: Tensor) -> float:
    """Fits a logistic regression to each column of the classes `y`, and returns the mean accuracy on new data."""
    from scipy.optimize import minimize

    x, new_x = (torch.cat([rows, torch.ones_like(rows[:, :1])], 1) for rows in (x, new_x))
    is_class = torch.nn.functional.one_hot(y).double()  # [count, columns, classes]

    def value_and_gradient(flat: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        weights = torch.from_numpy(flat).view(x.shape[1], -1)
        log_probs = (x @ weights).view_as(is_class).log_softmax(-1)
        gradient = x.T @ (log_probs.exp() - is_class).flatten(1) + _LOGISTIC_PENALTY * weights
        value = _LOGISTIC_PENALTY * weights.square().sum() / 2 - (log_probs * is_class).sum()
        return float(value) / len(x), gradient.flatten().numpy() / len(x)

    start = torch.zeros(x.shape[1] * is_class[0].numel(), dtype=torch.float64).numpy()
    found = minimize(value_and_gradient, start, method="L-BFGS-B", jac=True, options={"maxiter": _LOGISTIC_STEPS}).x
    logits = (new_x @ torch.from_numpy(found).view(x.shape[1], -1)).view(*new_y.shape, -1)
    return float((logits.argmax(-1) == new_y).double().mean())


def _scores(name: str, features: Tensor, latent: Tensor, is_held_out: Tensor) -> dict[str, float]:
    """Returns the columns of one extra at one layer."""
    is_real = latent.is_floating_point()
    latent = latent.double() if is_real else latent.unique(return_inverse=True)[1]
    if not is_real and latent.numel() * (int(latent.max()) + 1) > _MAX_LOGITS:
        raise SettingsError(
            f"--probe linear takes the integer extra '{name}' as classes, and has too many of them to fit. Give it as "
            "floats, or use fewer --prompts."
        )
    y, new_y = latent[~is_held_out], latent[is_held_out]
    if min(len(y), len(new_y)) < 2 or not (features.isfinite().all() and latent.isfinite().all()):
        return dict.fromkeys([f"{name}_r2"] if is_real else [f"{name}_accuracy", f"{name}_chance"], math.nan)
    x, new_x = _standardised(features[~is_held_out], features[is_held_out])
    if is_real:
        return {f"{name}_r2": _r_squared(x, y, new_x, new_y)}
    chance = float((new_y == y.mode(0).values).double().mean())
    return {f"{name}_accuracy": _accuracy(x, y, new_x, new_y), f"{name}_chance": chance}


def run_linear_probe(task: Task, chunks: Iterator[Chunk], trace: Callable[[Tensor], Trace]) -> Columns:
    """Returns a row for each layer. The features are the layer's output at each prompt's last position that counts.

    A prompt is held out according to a hash of its inputs, so equal prompts are never on both sides.
    """
    hidden, extras, hashes = defaultdict(list), defaultdict(list), []
    for chunk in chunks:
        prompts = task.draw(chunk.random())
        if not prompts.extras:
            raise SettingsError(
                f"--probe linear fits the extras of the prompts, and {type(task).__name__} has none. Pass the latents "
                "to fit as Prompts(..., extras={'name': tensor}), or as further keys of a dataset's samples."
            )
        last = last_positions(prompts)
        rows = (last >= 0).nonzero()[:, 0]
        for layer, states in enumerate(trace(prompts.inputs).hidden):
            hidden[layer].append(states.reshape(*states.shape[:2], -1)[rows, last[rows]].cpu())
        for name, values in prompts.extras.items():
            extras[name].append(values.reshape(len(values), -1)[rows].cpu())
        hashes.append(row_hashes(map_tensors(Tensor.cpu, prompts))[rows.cpu()])
    is_held_out, rows_by_layer = (torch.cat(hashes) >> 8) % _HELD_OUT == 0, []
    for layer, parts in hidden.items():
        features, row = torch.cat(parts).double(), dict[str, Any](layer=layer)
        for name, latent in extras.items():
            row |= _scores(name, features, torch.cat(latent), is_held_out)
        rows_by_layer.append(row)
    return stack_rows(rows_by_layer)
