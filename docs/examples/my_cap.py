"""The built-in cap task, written as a user-defined task."""

import math

import torch

import fasticl


class MyCap(fasticl.Task):
    phi: float = 90.0
    n: float = math.inf
    dim: int = 3
    examples: int = 12

    def sample(self, rng):
        w = rng.pool(self.n).band(self.dim, 0, self.phi)  # [count, dim]
        x = rng.normal(self.examples, self.dim)
        y = (x * w[:, None]).sum(-1)
        tokens = torch.zeros(rng.count, 2 * self.examples - 1, self.dim)
        tokens[:, 0::2], tokens[:, 1::2, 0] = x, y[:, :-1]
        return fasticl.Prompts(tokens, y, read=slice(0, None, 2))  # predict y at each x

    def tests(self):
        return {"pool": self, "sphere": self.replace(phi=180.0, n=math.inf)}
