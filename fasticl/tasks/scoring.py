"""The metrics that every task has, and their averages over an evaluation condition's prompts."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fasticl.tasks.prompts import Layout


def mean_and_error(values: NDArray[Any]) -> tuple[float, float]:
    """Returns the mean of independent values, and its standard error."""
    with np.errstate(all="ignore"):  # a model's losses may be infinite
        error = values.std(dtype=float, ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
        return float(values.mean(dtype=float)), float(error)


def distance(outputs: Tensor, baseline: Tensor, classes: bool) -> Tensor:
    """Returns the mean squared difference, or for classes KL(baseline || model), as [count, reads]."""
    if not classes:
        return (outputs - baseline).square().mean(-1)
    log_probs = baseline.log_softmax(-1)
    return (log_probs.exp() * (log_probs - outputs.log_softmax(-1))).where(log_probs.exp() > 0, 0).sum(-1)


class Totals(NamedTuple):
    """One model's averaged metrics in one evaluation condition."""

    means: dict[str, float]  # each metric's mean; the first is followed by its standard error, as NAME_se
    at_reads: dict[str, NDArray[np.float64]]  # each metric's mean at each read position
    counted: NDArray[np.bool_]  # whether each read position has a non-zero weight in some prompt
    layout: Layout | None = None  # of the condition's prompts
    skipped: str = ""  # why the model cannot take the condition, if it cannot. The means are then NaN
    is_partial: bool = False  # whether metrics that need the model are missing, because a placeholder stood for it

    def by_position(self) -> list[dict[str, Any]]:
        """Returns a row of means for each read position that has a non-zero weight in some prompt."""
        means = {name: values.tolist() for name, values in self.at_reads.items()}
        positions = np.flatnonzero(self.counted).tolist()
        return [{"position": position} | {name: means[name][position] for name in means} for position in positions]


def _weighted_mean_and_error(values: Tensor, weights: Tensor) -> Tensor:
    """Returns means and standard errors [2, ...] of values [..., count], over the prompts with a non-zero weight."""
    weights, count = weights.double(), (weights > 0).sum(-1)
    values, total = values.double().where(weights > 0, 0), weights.sum(-1)
    mean = (values * weights).sum(-1) / total
    variance = ((values - mean[..., None]) * weights).square().sum(-1) / (count - 1)
    return torch.stack([mean, ((variance * count).sqrt() / total).where(count > 1, torch.nan)])


class MetricAccumulator:
    """Accumulates the metrics of M models in one evaluation condition, one chunk of prompts at a time.

    The mask weights each position as it does in training.
    """

    def __init__(self, test_on: str) -> None:
        self._test_on = test_on
        self._per_prompt: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # values and weights
        self._sums: dict[str, Any] = defaultdict(float)  # [M, reads]
        self._weights: Any = 0

    def add(self, metrics: dict[str, Tensor], mask: Tensor | None) -> None:
        """Adds one chunk. A metric is [M, count, reads] or [M, count].

        A metric of shape [M, count] counts once for each prompt that has a position with a non-zero weight.
        """
        by_read = {name: values for name, values in metrics.items() if values.ndim == 3}
        weighted = self._add_reads(by_read, mask) if by_read else {}
        for name, values in metrics.items():
            if name not in weighted:
                weighted[name] = values, torch.ones_like(values) if mask is None else (mask > 0).any(2).float()
            self._per_prompt[name].append(weighted[name])

    def _add_reads(self, metrics: dict[str, Tensor], mask: Tensor | None) -> dict[str, tuple[Tensor, Tensor]]:
        """Adds to the sums at each position, and returns each prompt's value and weight according to `test_on`."""
        weights = torch.ones_like(next(iter(metrics.values()))) if mask is None else mask
        last, totals = (weights > 0).cumsum(2).argmax(2, keepdim=True), weights.sum(2)
        self._weights += weights.sum(1, dtype=torch.float64)
        per_prompt = {}
        for name, values in metrics.items():
            weighted = values.where(weights > 0, 0) * weights
            self._sums[name] += weighted.sum(1, dtype=torch.float64)
            if self._test_on == "all":
                per_prompt[name] = weighted.sum(2) / totals, totals
            else:
                per_prompt[name] = values.gather(2, last)[..., 0], weights.gather(2, last)[..., 0]
        return per_prompt

    def totals(self) -> list[Totals]:
        """Returns the totals of each model."""
        chunks = [[torch.cat(part, dim=1) for part in zip(*pairs)] for pairs in self._per_prompt.values()]
        means, errors = _weighted_mean_and_error(*map(torch.stack, zip(*chunks)))
        first, *others = self._per_prompt
        rows = torch.cat([means[:1], errors[:1], means[1:]]).T.tolist()
        at_reads = {name: (sums / self._weights).numpy(force=True) for name, sums in self._sums.items()}
        counted = (self._weights > 0).numpy(force=True) if at_reads else np.zeros((len(rows), 0), dtype=bool)
        names = first, f"{first}_se", *others
        return [
            Totals(dict(zip(names, row)), {name: values[model] for name, values in at_reads.items()}, counted[model])
            for model, row in enumerate(rows)
        ]
