"""In-context Markov chains (Edelman et al. 2024), from a finite pool as in Park et al. 2024."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from fasticl.tasks.base import Task
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.random import Random
from fasticl.tasks.scoring import distance

_MAX_PROBABILITIES = 1 << 20  # in a pool that the baselines retrieve from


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
    learns_in_context = True

    def _largest_pool(self) -> int:
        return min(super()._largest_pool(), _MAX_PROBABILITIES // self.states**2)

    def _rows(self, rng: Random) -> Tensor:
        """[count, states, states]: a chain's, each in proportion to its probabilities."""
        return -rng.uniform(self.states, self.states).log()

    def sample(self, rng: Random) -> Prompts:
        rows = self._rows(rng.pool(self.n))
        edges = (rows.cumsum(-1) / rows.sum(-1, keepdim=True))[..., :-1]
        walk, prompt = [rng.integers(self.states)], torch.arange(rng.count)
        for roll in rng.uniform(self.length).unbind(1):
            walk.append((edges[prompt, walk[-1]] < roll[:, None]).sum(-1))
        tokens = torch.stack(walk, dim=1)
        return Prompts(tokens[:, :-1], tokens[:, 1:], vocabulary=self.states)

    def tests(self) -> dict[str, Task]:
        return {"pool": self, "fresh": self.replace(n=math.inf)}

    def test_baselines(self, prompts: Prompts, pool: Random | None = None) -> dict[str, Tensor]:
        """Park et al.'s four algorithms. Two count what the prompt shows, plus one, and two weigh the pool's chains.

        On a fresh chain nothing does better than the bigram, and on the pool's, than bigram retrieval.
        """
        tokens = prompts.inputs
        seen = torch.nn.functional.one_hot(tokens, self.states).float()
        same = (tokens[:, :, None] == tokens[:, None, :-1]).tril(-1)  # the earlier visits to this state
        counted = {"unigram": (1 + seen.cumsum(1)).log(), "bigram": (1 + same.float() @ seen[:, 1:]).log()}
        if pool is None:
            return counted
        rows = self._rows(pool)
        return counted | _retrieving(tokens, rows / rows.sum(-1, keepdim=True))

    def test_metrics(self, prompts: Prompts, outputs: Tensor) -> dict[str, Tensor]:
        """Kullback-Leibler, from the bigram's prediction: on fresh chains, the excess loss, free of noise."""
        return {"divergence": distance(outputs, self.test_baselines(prompts)["bigram"], classes=True)}


def _stationary(chains: Tensor) -> Tensor:
    """[chains, states]. It solves p (I - T + 1) = 1, where the ones add the condition that p sums to 1."""
    system = torch.eye(chains.shape[1], device=chains.device) - chains.double() + 1
    return torch.linalg.solve(system.mT, system.new_ones(*chains.shape[:2], 1))[..., 0].float()


def _retrieving(tokens: Tensor, chains: Tensor) -> dict[str, Tensor]:
    """Logits of the chains' mean prediction, each weighed by its likelihood of the states so far or of the steps."""
    of_states, of_steps = _stationary(chains).log().T, chains.log().permute(1, 2, 0)  # the chains are the last axis
    evidence = [of_states.new_zeros(len(tokens), len(chains))] * 2
    guesses = []
    for place, token in enumerate(tokens.unbind(1)):
        step = of_steps[tokens[:, place - 1], token] if place else 0  # a walk starts anywhere, whatever its chain
        evidence = [evidence[0] + of_states[token], evidence[1] + step]
        mean_chains = (torch.stack(evidence, 1).softmax(-1) @ chains.flatten(1)).unflatten(2, chains.shape[1:])
        guesses.append(mean_chains[torch.arange(len(tokens), device=tokens.device), :, token])
    unigram, bigram = torch.stack(guesses, 1).log().unbind(2)
    return {"unigram_retrieval": unigram, "bigram_retrieval": bigram}
