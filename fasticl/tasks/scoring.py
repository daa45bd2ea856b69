"""What any task's test measures: loss and accuracy, the task's own metrics, and the same of its baselines."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fasticl.tasks.prompts import Prompts, position_losses


def mean_and_error(values: NDArray[Any]) -> tuple[float, float]:
    """The mean of independent values, and its standard error."""
    with np.errstate(all="ignore"):  # a model's losses may be infinite
        error = values.std(dtype=float, ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
        return float(values.mean(dtype=float)), float(error)


def standard_metrics(prompts: Prompts, outputs: Tensor) -> dict[str, Tensor]:
    """Each [count, reads]."""
    found = {"loss": position_losses(outputs, prompts.targets)}
    if not prompts.targets.is_floating_point():
        found["accuracy"] = (outputs.argmax(-1) == prompts.targets).float()
    return found


def distance(outputs: Tensor, baseline: Tensor, classes: bool) -> Tensor:
    """[count, reads]: the mean squared difference, or for classes the divergence KL(baseline, model)."""
    if not classes:
        return (outputs - baseline).square().mean(-1)
    theirs = baseline.log_softmax(-1)
    return (theirs.exp() * (theirs - outputs.log_softmax(-1))).where(theirs.exp() > 0, 0).sum(-1)


class Totals(NamedTuple):
    """One model's test, added up."""

    means: dict[str, float]  # of each metric, with the standard error of the first after it
    at_reads: dict[str, NDArray[np.float64]]
    counted: NDArray[np.bool_]  # whether each read ever counts

    def by_position(self) -> list[dict[str, Any]]:
        """A row for each read that ever counts."""
        means = {name: values.tolist() for name, values in self.at_reads.items()}
        positions = np.flatnonzero(self.counted).tolist()
        return [{"position": position} | {name: means[name][position] for name in means} for position in positions]


def _weighted_mean_and_error(values: Tensor, weights: Tensor) -> Tensor:
    """[2, M], over the prompts of [M, count] that have a weight."""
    weights, count = weights.double(), (weights > 0).sum(1)
    values, total = values.double().where(weights > 0, 0), weights.sum(1)
    mean = (values * weights).sum(1) / total
    variance = ((values - mean[:, None]) * weights).square().sum(1) / (count - 1)
    return torch.stack([mean, ((variance * count).sqrt() / total).where(count > 1, torch.nan)])


class MetricAccumulator:
    """Adds up one test of M models, a chunk of prompts at a time. The mask weighs each position as in training."""

    def __init__(self, test_on: str) -> None:
        self._test_on = test_on
        self._each: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # each prompt's number and weight
        self._sums: dict[str, Any] = defaultdict(float)  # [M, reads]
        self._weights: Any = 0

    def add(self, metrics: dict[str, Tensor], mask: Tensor | None) -> None:
        """A metric is [M, count, reads], or [M, count] to count once for each prompt with a question."""
        by_read = {name: values for name, values in metrics.items() if values.ndim == 3}
        weighted = self._add_reads(by_read, mask) if by_read else {}
        for name, values in metrics.items():
            if name not in weighted:
                weighted[name] = values, torch.ones_like(values) if mask is None else (mask > 0).any(2).float()
            self._each[name].append(weighted[name])

    def _add_reads(self, metrics: dict[str, Tensor], mask: Tensor | None) -> dict[str, tuple[Tensor, Tensor]]:
        """Adds to the sums at each position, and returns each prompt's one number with its weight."""
        weights = torch.ones_like(next(iter(metrics.values()))) if mask is None else mask
        last, totals = (weights > 0).cumsum(2).argmax(2, keepdim=True), weights.sum(2)
        self._weights += weights.sum(1, dtype=torch.float64)
        each = {}
        for name, values in metrics.items():
            weighted = values.where(weights > 0, 0) * weights
            self._sums[name] += weighted.sum(1, dtype=torch.float64)
            if self._test_on == "all":
                each[name] = weighted.sum(2) / totals, totals
            else:
                each[name] = values.gather(2, last)[..., 0], weights.gather(2, last)[..., 0]
        return each

    def totals(self) -> list[Totals]:
        """For each model."""
        found = [
            _weighted_mean_and_error(*(torch.cat(part, dim=1) for part in zip(*chunks)))
            for chunks in self._each.values()
        ]
        first, *others = self._each
        rows = torch.cat([found[0], *(pair[:1] for pair in found[1:])]).T.tolist()
        at_reads = {name: (sums / self._weights).numpy(force=True) for name, sums in self._sums.items()}
        counted = (self._weights > 0).numpy(force=True) if at_reads else np.zeros((len(rows), 0), dtype=bool)
        names = first, f"{first}_se", *others
        return [
            Totals(dict(zip(names, row)), {name: values[model] for name, values in at_reads.items()}, counted[model])
            for model, row in enumerate(rows)
        ]
