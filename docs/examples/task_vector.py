"""Linear regression in context, whose prompts carry the task vector for a linear probe."""

import torch

import fasticl


class Regression(fasticl.Task):
    dim: int = 3
    examples: int = 12

    def sample(self, rng):
        w = rng.normal(self.dim)
        x = rng.normal(self.examples, self.dim)
        y = (x * w[:, None]).sum(-1)
        tokens = torch.zeros(rng.count, 2 * self.examples - 1, self.dim + 1)
        tokens[:, 0::2, 1:], tokens[:, 1::2, 0] = x, y[:, :-1]
        return fasticl.Prompts(tokens, y, read=slice(0, None, 2), extras={"w": w, "answer": y[:, -1]})
