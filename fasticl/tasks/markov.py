"""In-context Markov chains (Edelman et al. 2024), from a finite pool as in Park et al. 2024."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from fasticl.tasks.base import Task
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.random import Random
from fasticl.tasks.scoring import distance

_MAX_PROBABILITIES = 1 << 20  # the most transition probabilities in a pool that the retrieval baselines use


class Markov(Task):
    """A prompt is a walk on one of n Markov chains, and the model predicts each next state.

    Each row of a chain's transition matrix is uniform on the simplex.
    """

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
        """Draws unnormalised transition matrices, [count, states, states]."""
        return -rng.uniform(self.states, self.states).log()

    def sample(self, rng: Random) -> Prompts:
        rows = self._rows(rng.pool(self.n))
        edges = (rows.cumsum(-1) / rows.sum(-1, keepdim=True))[..., :-1]
        walk, prompt = [rng.integers(self.states)], torch.arange(rng.count)
        for uniform in rng.uniform(self.length).unbind(1):
            walk.append((edges[prompt, walk[-1]] < uniform[:, None]).sum(-1))
        tokens = torch.stack(walk, dim=1)
        return Prompts(tokens[:, :-1], tokens[:, 1:], vocabulary=self.states)

    def tests(self) -> dict[str, Task]:
        return {"pool": self, "fresh": self.replace(n=math.inf)}

    def test_baselines(self, prompts: Prompts, pool: Random | None = None) -> dict[str, Tensor]:
        """Computes the four algorithms of Park et al.

        The unigram and the bigram count what the prompt shows, with add-one smoothing. Their retrieval versions weight
        the pool's chains by likelihood. The bigram is optimal on fresh chains, and bigram retrieval on the pool's.
        """
        tokens = prompts.inputs
        seen = torch.nn.functional.one_hot(tokens, self.states).float()
        same = (tokens[:, :, None] == tokens[:, None, :-1]).tril(-1)  # the earlier visits to this state
        counted = {"unigram": (1 + seen.cumsum(1)).log(), "bigram": (1 + same.float() @ seen[:, 1:]).log()}
        if pool is None:
            return counted
        rows = self._rows(pool)
        return counted | _retrieval_baselines(tokens, rows / rows.sum(-1, keepdim=True))

    def test_metrics(self, prompts: Prompts, outputs: Tensor) -> dict[str, Tensor]:
        """Measures the KL divergence from the bigram. On fresh chains it is the excess loss, without sampling noise."""
        return {"divergence": distance(outputs, self.test_baselines(prompts)["bigram"], classes=True)}


def _stationary(chains: Tensor) -> Tensor:
    """Returns the stationary distributions [chains, states].

    It solves p (I - T + 1) = 1, where the ones add the condition that p sums to 1.
    """
    system = torch.eye(chains.shape[1], device=chains.device) - chains.double() + 1
    return torch.linalg.solve(system.mT, system.new_ones(*chains.shape[:2], 1))[..., 0].float()


def _retrieval_baselines(tokens: Tensor, chains: Tensor) -> dict[str, Tensor]:
    """Returns the logits of the chains' posterior mean prediction.

    Unigram retrieval weights a chain by its likelihood of the states so far, and bigram retrieval by that of the
    transitions.
    """
    of_states, of_steps = _stationary(chains).log().T, chains.log().permute(1, 2, 0)  # the chains are the last axis
    evidence = [of_states.new_zeros(len(tokens), len(chains))] * 2
    predictions = []
    for position, token in enumerate(tokens.unbind(1)):
        step = of_steps[tokens[:, position - 1], token] if position else 0  # a walk starts anywhere, whatever its chain
        evidence = [evidence[0] + of_states[token], evidence[1] + step]
        mean_chains = (torch.stack(evidence, 1).softmax(-1) @ chains.flatten(1)).unflatten(2, chains.shape[1:])
        predictions.append(mean_chains[torch.arange(len(tokens), device=tokens.device), :, token])
    unigram, bigram = torch.stack(predictions, 1).log().unbind(2)
    return {"unigram_retrieval": unigram, "bigram_retrieval": bigram}
