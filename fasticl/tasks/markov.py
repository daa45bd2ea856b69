"""In-context Markov chains (Edelman et al. 2024), from a finite pool as in Park et al. 2024."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from fasticl.tasks.base import Task
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.random import Random


class Markov(Task):
    """A walk on one of n chains, each of whose rows is uniform on the simplex. At each token, say the next."""

    n: float
    states: int
    length: int

    axes = ("n",)
    phases: ClassVar = {"generalises": "fresh_divergence"}
    otherwise = "memorises"
    threshold = 0.02
    test_on = "all"

    def sample(self, rng: Random) -> Prompts:
        rows = -rng.pool(self.n).uniform(self.states, self.states).log()
        edges = (rows.cumsum(-1) / rows.sum(-1, keepdim=True))[..., :-1]
        walk, prompt = [rng.integers(self.states)], torch.arange(rng.count)
        for roll in rng.uniform(self.length).unbind(1):
            walk.append((edges[prompt, walk[-1]] < roll[:, None]).sum(-1))
        tokens = torch.stack(walk, dim=1)
        return Prompts(tokens[:, :-1], tokens[:, 1:], vocabulary=self.states)

    def tests(self) -> dict[str, Task]:
        return {"pool": self, "fresh": self.replace(n=math.inf)}

    def test_baselines(self, prompts: Prompts) -> dict[str, Tensor]:
        """Counts so far, plus one. On a fresh chain, nothing does better than the bigram's."""
        tokens = prompts.inputs
        seen = torch.nn.functional.one_hot(tokens, self.states).float()
        same = (tokens[:, :, None] == tokens[:, None, :-1]).tril(-1)  # the earlier visits to this state
        return {"unigram": (1 + seen.cumsum(1)).log(), "bigram": (1 + same.float() @ seen[:, 1:]).log()}

    def test_metrics(self, prompts: Prompts, outputs: Tensor) -> dict[str, Tensor]:
        """Kullback-Leibler, from the bigram's prediction: on fresh chains, the excess loss, free of noise."""
        best = self.test_baselines(prompts)["bigram"].log_softmax(-1)
        return {"divergence": (best.exp() * (best - outputs.log_softmax(-1))).sum(-1)}
