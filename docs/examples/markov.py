"""In-context Markov chains: does a model memorise its training chains, or learn to estimate any chain?"""

import math

import torch

import fasticl


class Markov(fasticl.Task):
    n: float = math.inf  # chains in the training pool
    sharpness: float = 2.0  # how uneven the transition probabilities are
    states: int = 3
    length: int = 24

    # A cell is in the first phase whose evaluation condition has a loss below the threshold.
    phases = {"generalises": "fresh", "memorises": "pool"}
    otherwise = "neither"
    threshold = 0.04

    def sample(self, rng):
        chain = (self.sharpness * rng.pool(self.n).normal(self.states, self.states)).softmax(-1)
        rows, dice = torch.arange(rng.count), rng.uniform(self.length - 1)
        tokens = [rng.integers(self.states)]
        for roll in dice.unbind(1):
            tokens.append((chain[rows, tokens[-1]].cumsum(-1)[:, :-1] < roll[:, None]).sum(-1))
        tokens = torch.stack(tokens, dim=1)
        # The target is the true distribution of the next token, so the loss has no sampling noise.
        return fasticl.Prompts(tokens, chain[rows[:, None], tokens], vocabulary=self.states)

    def tests(self):
        return {"pool": self, "fresh": self.replace(n=math.inf)}
