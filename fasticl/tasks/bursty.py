"""Bursty classification (Chan et al. 2022), with Gaussian classes as in Reddy 2023."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.tasks.base import Task
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.random import Random

_MAX_CLASSES, _MAX_RANKED = 1 << 31, 1 << 20


class Bursty(Task):
    """A prompt has items with their labels, and then a query item to label.

    The model can know the query's label from training, from the prompt, or from both. There are n classes, and class c
    has the label c mod `labels`. Each class in a prompt occurs `burst` times, and the query belongs to one of them.
    With a burst of 0, every item's class is drawn independently.
    """

    n: float
    dim: int
    examples: int
    labels: int
    burst: int
    scatter: float
    zipf: float
    evaluated_on: str = ""  # in evaluation, "absent" keeps the query's class out of the prompt

    axes = ("n", "burst")
    phases: ClassVar = {"in-context": "novel_error", "in-weights": "absent_error"}
    threshold = 0.25
    learns_in_context = True

    def __post_init__(self) -> None:
        if self.burst and self.examples % self.burst:
            raise SettingsError(f"{self.examples} examples do not split into bursts of {self.burst}. Change --burst.")
        if self.zipf and self.n > _MAX_RANKED:
            raise SettingsError(f"--zipf ranks the classes, so it needs an --n of {_MAX_RANKED} or fewer.")

    @property
    def _weights(self) -> Tensor:
        """The unnormalised Zipf probability of each class."""
        return torch.arange(1, int(self.n) + 1, dtype=torch.float64) ** -self.zipf

    def _classes(self, rng: Random, count: int) -> Tensor:
        """Draws `count` classes for each prompt."""
        if not self.zipf:
            return rng.integers(int(min(self.n, _MAX_CLASSES)), count)
        mass = self._weights.cumsum(0)
        return torch.searchsorted(mass, rng.uniform(count) * mass[-1])

    def _other_classes(self, rng: Random, query: Tensor) -> Tensor:
        """Draws classes [count, examples] like `_classes`, but never the query's class [count, 1].

        If there is only one class, the result is a new class.
        """
        if not self.zipf or self.n == 1:
            others = rng.integers(max(int(min(self.n, _MAX_CLASSES)) - 1, 1), self.examples)
            return others + (others >= query)
        weights = self._weights
        mass = weights.cumsum(0)
        drawn = rng.uniform(self.examples) * (mass[-1] - weights[query])
        is_before = drawn < mass[query] - weights[query]
        before, after = (torch.searchsorted(mass, level) for level in (drawn, drawn + weights[query]))
        return before.minimum(query - 1).where(is_before, after.maximum(query + 1))

    def sample(self, rng: Random) -> Prompts:
        if self.evaluated_on == "absent":
            query = self._classes(rng, 1)
            classes = torch.cat([self._other_classes(rng, query), query], dim=1)
        elif self.burst:
            shown = self._classes(rng, self.examples // self.burst)
            order = rng.uniform(self.examples).argsort(dim=1, stable=True)
            classes = torch.cat([shown.gather(1, order // self.burst), shown[:, :1]], dim=1)
        else:
            classes = self._classes(rng, self.examples + 1)
        labels = classes % self.labels
        items = rng.shared(classes).normal(self.dim) + self.scatter * rng.normal(self.examples + 1, self.dim)
        pairs = items / math.sqrt(1 + self.scatter**2), rng.shared(labels, pool=1).normal(self.dim)
        tokens = torch.stack(pairs, dim=2).flatten(1, 2)[:, :-1] / math.sqrt(self.dim)
        return Prompts(tokens, labels[:, -1:], read=slice(-1, None), classes=self.labels)

    def tests(self) -> dict[str, Task]:
        """A `novel` class can be labelled only from the prompt, and an `absent` class only from the weights."""
        novel = self.replace(n=math.inf, zipf=0.0, burst=self.burst or 1)
        return {"train": self, "novel": novel, "absent": self.replace(evaluated_on="absent")}
