"""What any task's test measures: loss and accuracy, the task's own metrics, and the same of its baselines."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from fasticl.tasks.prompts import Prompts, position_losses


def mean_and_error(values: Tensor) -> tuple[Any, Any]:
    """The mean along the last axis, and its standard error, as Python numbers or lists."""
    values = values.double()
    return values.mean(-1).tolist(), (values.std(-1) / math.sqrt(values.shape[-1])).tolist()


def standard_metrics(prompts: Prompts, outputs: Tensor) -> dict[str, Tensor]:
    """Each [count, reads]."""
    found = {"loss": position_losses(outputs, prompts.targets)}
    if not prompts.targets.is_floating_point():
        found["accuracy"] = (outputs.argmax(-1) == prompts.targets).float()
    return found


class Tally:
    """Adds up one test, a chunk of prompts at a time."""

    def __init__(self, test_on: str) -> None:
        self._test_on = test_on
        self._each: dict[str, list[Tensor]] = defaultdict(list)  # one number a prompt
        self._sums: dict[str, Any] = defaultdict(float)  # one a position
        self._counted: Any = 0

    def add(self, metrics: dict[str, Tensor], mask: Tensor | None) -> None:
        """A metric is [count, reads] or [count]."""
        by_read = {name: values for name, values in metrics.items() if values.ndim == 2}
        for name, values in (metrics | self._add_reads(by_read, mask) if by_read else metrics).items():
            self._each[name].append(values)

    def _add_reads(self, metrics: dict[str, Tensor], mask: Tensor | None) -> dict[str, Tensor]:
        """Adds to the sums at each position, and returns each prompt's one number."""
        counts = torch.ones_like(next(iter(metrics.values()))) if mask is None else (mask > 0).float()
        last = counts.cumsum(1).argmax(1, keepdim=True)
        self._counted += counts.double().sum(0)
        each = {}
        for name, values in metrics.items():
            kept = values.where(counts > 0, 0)
            self._sums[name] += kept.double().sum(0)
            if self._test_on == "all":
                each[name] = kept.sum(1) / counts.sum(1).clamp(min=1)
            else:
                each[name] = values.gather(1, last)[:, 0]
        return each

    def result(self) -> dict[str, float]:
        """The mean of each metric, and the standard error of the first."""
        found = {name: mean_and_error(torch.cat(chunks)) for name, chunks in self._each.items()}
        first, *others = found
        return {first: found[first][0], f"{first}_se": found[first][1]} | {name: found[name][0] for name in others}

    def by_position(self) -> list[dict[str, Any]]:
        """A row for each read that ever counts."""
        means = {name: (sums / self._counted).tolist() for name, sums in self._sums.items()}
        positions = (self._counted > 0).nonzero()[:, 0].tolist()
        return [{"position": position} | {name: means[name][position] for name in means} for position in positions]
