"""What any task's test measures: loss and accuracy, the task's own metrics, and the same of its baselines."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from fasticl.tasks.prompts import Prompts, position_losses


def mean_and_error(values: Tensor, weights: Tensor | None = None) -> tuple[float, float]:
    """The weighted mean of independent values, and its standard error."""
    weights = torch.ones_like(values) if weights is None else weights
    values, weights = values[weights > 0].double(), weights[weights > 0].double()
    mean = (values * weights).sum() / weights.sum()
    if len(values) < 2:
        return float(mean), math.nan
    return float(mean), float(((values - mean) * weights).std() / weights.mean() / math.sqrt(len(values)))


def standard_metrics(prompts: Prompts, outputs: Tensor) -> dict[str, Tensor]:
    """Each [count, reads]."""
    found = {"loss": position_losses(outputs, prompts.targets)}
    if not prompts.targets.is_floating_point():
        found["accuracy"] = (outputs.argmax(-1) == prompts.targets).float()
    return found


class Tally:
    """Adds up one test, a chunk of prompts at a time. The mask weighs each position as it does in training."""

    def __init__(self, test_on: str) -> None:
        self._test_on = test_on
        self._each: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # each prompt's number and weight
        self._sums: dict[str, Any] = defaultdict(float)  # one a position
        self._weights: Any = 0

    def add(self, metrics: dict[str, Tensor], mask: Tensor | None) -> None:
        """A metric is [count, reads] or [count]. One of the second kind counts once for each prompt with a question."""
        by_read = {name: values for name, values in metrics.items() if values.ndim == 2}
        weighted = self._add_reads(by_read, mask) if by_read else {}
        for name, values in metrics.items():
            has_question = torch.ones_like(values) if mask is None else (mask > 0).any(1).float()
            self._each[name].append(weighted.get(name, (values, has_question)))

    def _add_reads(self, metrics: dict[str, Tensor], mask: Tensor | None) -> dict[str, tuple[Tensor, Tensor]]:
        """Adds to the sums at each position, and returns each prompt's one number with its weight."""
        weights = torch.ones_like(next(iter(metrics.values()))) if mask is None else mask
        last, totals = (weights > 0).cumsum(1).argmax(1, keepdim=True), weights.sum(1)
        self._weights += weights.double().sum(0)
        each = {}
        for name, values in metrics.items():
            weighted = values.where(weights > 0, 0) * weights
            self._sums[name] += weighted.double().sum(0)
            if self._test_on == "all":
                each[name] = weighted.sum(1) / totals, totals
            else:
                each[name] = values.gather(1, last)[:, 0], weights.gather(1, last)[:, 0]
        return each

    def result(self) -> dict[str, float]:
        """The mean of each metric, and the standard error of the first."""
        found = {name: mean_and_error(*map(torch.cat, zip(*chunks))) for name, chunks in self._each.items()}
        first, *others = found
        return {first: found[first][0], f"{first}_se": found[first][1]} | {name: found[name][0] for name in others}

    def by_position(self) -> list[dict[str, Any]]:
        """A row for each read that ever counts."""
        means = {name: (sums / self._weights).tolist() for name, sums in self._sums.items()}
        positions = (self._weights > 0).nonzero()[:, 0].tolist()
        return [{"position": position} | {name: means[name][position] for name in means} for position in positions]
