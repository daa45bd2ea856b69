"""Bursty classification (Chan et al. 2022), with Gaussian classes as in Reddy 2023."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.tasks.base import Task
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.random import Random

_ENDLESS, _MAX_RANKED = 1 << 31, 1 << 20


class Bursty(Task):
    """Items with their labels, then an item to label. Its class may be known from training, from the prompt, or both.

    There are n classes, and class c has label c mod `labels`. Each class in a prompt comes `burst` times, and the
    query's is one of them. With a burst of 0, every item's class is drawn on its own.
    """

    n: float
    dim: int
    examples: int
    labels: int
    burst: int
    scatter: float
    zipf: float
    evaluated_on: str = ""  # as a test: "absent" keeps the query's class out of the prompt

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
        return torch.arange(1, int(self.n) + 1, dtype=torch.float64) ** -self.zipf

    def _classes(self, rng: Random, count: int) -> Tensor:
        if not self.zipf:
            return rng.integers(int(min(self.n, _ENDLESS)), count)
        mass = self._weights.cumsum(0)
        return torch.searchsorted(mass, rng.uniform(count) * mass[-1])

    def _other_classes(self, rng: Random, query: Tensor) -> Tensor:
        """[count, examples]: as `_classes`, but never the query's [count, 1]. If it is the only one, a new class."""
        if not self.zipf or self.n == 1:
            others = rng.integers(max(int(min(self.n, _ENDLESS)) - 1, 1), self.examples)
            return others + (others >= query)
        weights = self._weights
        mass = weights.cumsum(0)
        drawn = rng.uniform(self.examples) * (mass[-1] - weights[query])
        is_before = drawn < mass[query] - weights[query]
        before, after = (torch.searchsorted(mass, place) for place in (drawn, drawn + weights[query]))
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
        """Classes that were never trained on need the prompt. One that is absent from the prompt needs the weights."""
        novel = self.replace(n=math.inf, zipf=0.0, burst=self.burst or 1)
        return {"train": self, "novel": novel, "absent": self.replace(evaluated_on="absent")}
