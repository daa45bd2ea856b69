"""Multi-query associative recall (Arora et al. 2023, "Zoology")."""

from typing import ClassVar

import torch
from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.tasks.base import Task
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.random import Random

_POWER = 0.01  # a query comes after a gap g with a weight of g^(_POWER - 1), as in that paper


def _distinct(rng: Random, choices: int, count: int) -> Tensor:
    """Draws `count` different integers below `choices` for each prompt, in random order.

    It uses Floyd's algorithm, whose cost does not depend on `choices`.
    """
    chosen = rng.integers(choices - count + 1, 1)
    for highest in range(choices - count + 1, choices):
        drawn = rng.integers(highest + 1, 1)
        chosen = torch.cat([chosen, drawn.masked_fill((chosen == drawn).any(1, keepdim=True), highest)], dim=1)
    return chosen.gather(1, rng.uniform(count).argsort(dim=1, stable=True))


class Recall(Task):
    """A prompt lists keys with their values, and then repeats each key among blanks. The target is its value.

    Token 0 is the blank. Keys come from the lower half of the vocabulary, and values from the upper half.
    """

    vocab: int
    pairs: int
    length: int

    phases: ClassVar = {"recalls": "train_error"}
    otherwise = "forgets"
    threshold = 0.1
    test_on = "all"
    may_look_ahead = True  # only blanks and other keys follow a query

    def __post_init__(self) -> None:
        if 4 * self.pairs > self.length:
            raise SettingsError(f"{self.pairs} pairs and their queries need a --length of {4 * self.pairs} or more.")
        if self.pairs >= self.vocab // 2:
            raise SettingsError(f"{self.pairs} different keys need a --vocab of {2 * self.pairs + 2} or more.")

    def sample(self, rng: Random) -> Prompts:
        half, slots = self.vocab // 2, self.length // 2 - self.pairs
        keys, values = 1 + _distinct(rng, half - 1, self.pairs), half + _distinct(rng, self.vocab - half, self.pairs)
        # Taking the shortest exponential waits samples slots without replacement, and favours the early slots.
        waits = -rng.uniform(slots).log() * torch.arange(1, slots + 1) ** (1 - _POWER)
        positions = 2 * self.pairs + 2 * waits.argsort(dim=1, stable=True)[:, : self.pairs].sort().values
        order = rng.uniform(self.pairs).argsort(dim=1, stable=True)
        listed = torch.stack([keys, values], dim=2).flatten(1)
        tokens = torch.nn.functional.pad(listed, (0, self.length - 2 * self.pairs))
        tokens = tokens.scatter(1, positions, keys.gather(1, order))
        return Prompts(tokens, values.gather(1, order), read=positions, vocabulary=self.vocab)
