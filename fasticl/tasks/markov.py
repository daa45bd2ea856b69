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
_WEIGHTS_AT_ONCE = 1 << 17  # on a CPU, so that the posterior weights of a few prompts stay in the cache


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
    states = chains.shape[1]
    of_steps = chains.log().permute(1, 2, 0)  # the chains are the last axis
    of_steps = torch.cat([of_steps, torch.zeros_like(of_steps[:1])])  # a walk starts anywhere, whatever its chain
    log_likelihoods = torch.stack([_stationary(chains).log().T.expand_as(of_steps), of_steps], 2).flatten(0, 1)
    steps = states * torch.nn.functional.pad(tokens[:, :-1], (1, 0), value=states) + tokens
    size = max(_WEIGHTS_AT_ONCE // (2 * len(chains)), 1) if tokens.device.type == "cpu" else len(tokens)
    predictions = torch.cat([_posterior_predictions(part, log_likelihoods, chains) for part in steps.split(size)])
    unigram, bigram = predictions.log().unbind(2)
    return {"unigram_retrieval": unigram, "bigram_retrieval": bigram}


def _posterior_predictions(steps: Tensor, log_likelihoods: Tensor, chains: Tensor) -> Tensor:
    """Returns both baselines' probabilities of the next state, [count, length, 2, states].

    A step is states * (previous state) + state, which indexes `log_likelihoods` [steps, 2, chains].
    """
    evidence, predictions = log_likelihoods.new_zeros(()), []
    prompt, transitions = torch.arange(len(steps), device=steps.device), chains.flatten(1).T.contiguous()
    for step, state in zip(steps.unbind(1), (steps % chains.shape[1]).unbind(1)):
        evidence = log_likelihoods.index_select(0, step).add_(evidence)
        mean_chains = (evidence.softmax(-1) @ transitions.T).unflatten(2, chains.shape[1:])
        predictions.append(mean_chains[prompt, :, state])
    return torch.stack(predictions, 1)
