"""Tasks, models and optimisers as a researcher would write them."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import fasticl

CLASS_WEIGHTS = torch.tensor([1.0, 3.0, 0.5, 2.0])


def parity_samples(count, shortest, longest):
    strings = [[random.randrange(2) for _ in range(random.randint(shortest, longest))] for _ in range(count)]
    return [(bits, sum(bits) % 2) for bits in strings]


class Parity(fasticl.Task):
    """Strings of different lengths, with one label each."""

    size: int = 20
    longest: int = 9

    def datasets(self):
        longer = parity_samples(21, 11, 12)
        return {
            "train": [*parity_samples(self.size - 2, 8, self.longest), ([1] * 8, 0), ([1] * 9, 1)],
            "longer": longer,
        }


class Huber(fasticl.Task):
    """Running sums, with a loss that has a setting, and reads an extra."""

    delta: float = 0.5
    scale: float = 1.0
    test_on = "all"

    def sample(self, rng):
        x = rng.normal(6, 3)
        extras = {"weight": 1 + rng.uniform(), "first": x[:, 0], "is_up": x[:, -1, 0] > 0}
        return fasticl.Prompts(x, self.scale * x[..., 0].cumsum(1), extras=extras)

    def loss(self, outputs, prompts):
        losses = functional.huber_loss(outputs[..., 0], prompts.targets, reduction="none", delta=self.delta)
        return losses * prompts.extras["weight"][:, None]


class Counting(fasticl.Task):
    """A start symbol, and then `length` symbols that count up from it, modulo 4. The first is given."""

    length: int = 5
    generate = True

    def sample(self, rng):
        tokens = (rng.integers(4, 1) + torch.arange(self.length + 1) * (1 + rng.integers(2, 1))) % 4
        mask = (torch.arange(self.length) >= 1).expand(rng.count, -1)
        return fasticl.Prompts(tokens[:, :-1], tokens[:, 1:], mask=mask, vocabulary=4, extras={"start": tokens[:, 0]})

    def tests(self):
        return {"train": self, "longer": self.replace(length=self.length + 3)}


class Sparse(nn.Module):
    """Returns a penalty on its activations for each sequence."""

    def __init__(self, features, outputs, strength: float = 0.3):
        super().__init__()
        self.first, self.last, self.strength = nn.Linear(features, 8), nn.Linear(8, outputs), strength

    def penalty(self, hidden):
        return self.strength * hidden.abs().mean((1, 2))

    def forward(self, x):
        hidden = self.first(x).tanh().cumsum(1)
        return self.last(hidden), self.penalty(hidden)


class Momentum(torch.optim.Optimizer):
    """A smooth relative of Lion. It has a pair of betas, and a default that is written as an integer."""

    def __init__(self, params, lr=0.02, betas=(0.8, 0.95), weight_decay=0, softness=0.1, extra=0):
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay, softness=softness, extra=extra))

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("mean", torch.zeros_like(p))
                direction = torch.tanh(mean.lerp(p.grad, 1 - group["betas"][0]) / group["softness"])
                p.mul_(1 - group["lr"] * group["weight_decay"]).sub_((1 + group["extra"]) * group["lr"] * direction)
                mean.lerp_(p.grad, 1 - group["betas"][1])


class Table(torch.utils.data.Dataset):
    """A map-style dataset that draws its samples from NumPy as it is read."""

    def __len__(self):
        return 30

    def __getitem__(self, index):
        x = np.random.randn(6, 3)
        return {"inputs": x, "targets": x[:, 0].cumsum(), "index": index}
