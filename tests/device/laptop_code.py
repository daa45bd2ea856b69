"""Tasks and modules as people write them on a laptop, with no thought about devices."""

import functools
import types

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fasticl

GAINS = torch.tensor([1.0, 2.0])
WEIGHTS = torch.linspace(0.5, 1, 4)


@functools.cache
def ramp(length):
    return torch.arange(length) / length


def adder(shift):
    return lambda x: x + shift


class Careless(fasticl.Task):
    """Uses CPU tensors from everywhere in every hook. Its `sample` can be traced."""

    scale: float = 1.0
    learns_in_context = True
    shifted = staticmethod(adder(torch.tensor([0.5, -0.5])))

    def __post_init__(self):
        self.signs = torch.tensor([1.0, -1.0])

    @functools.cached_property
    def offsets(self):
        return torch.linspace(0, 1, 2)

    def inputs(self, rng):
        return self.shifted(rng.normal(4, 2) * GAINS * self.signs + self.offsets) + ramp(4)[:, None]

    def sample(self, rng):
        x = self.inputs(rng) + rng.pool(3).normal(1, 2)
        return fasticl.Prompts(x, self.scale * x[..., 0], mask=WEIGHTS.expand(rng.count, -1))

    def tests(self):
        return {"train": self, "larger": self.replace(scale=float(GAINS[1]))}

    def test_metrics(self, prompts, outputs):
        errors = outputs[..., 0] - prompts.targets
        return {"late": errors.square() * torch.arange(4), "size": torch.from_numpy(np.abs(errors.numpy()))}

    def test_baselines(self, prompts, pool=None):
        return {"pooled": (WEIGHTS * prompts.inputs[..., 1] + (pool.normal(1, 2) @ GAINS).mean())[..., None]}

    def scores(self, losses):
        return {"ratio": (torch.tensor([losses["train"], losses["larger"]]) @ GAINS)}

    def early_and_late(self, probe):
        prompts = self.sample(probe.random())
        errors = (probe.predict(prompts.packed)[..., 0] - prompts.targets).square() * WEIGHTS
        return errors[:, 0], errors[:, -1]

    def probe_sizes(self, prompts, trace):
        sizes = [(hidden.norm(dim=2) * WEIGHTS).numpy().sum(1) for hidden in trace.hidden]
        return {"size": [torch.from_numpy(size) + prompts.targets @ ramp(4) for size in sizes]}


class ThroughNumpy(Careless):
    def inputs(self, rng):
        return torch.from_numpy(np.tanh(super().inputs(rng).numpy()))


class IntegerProduct(Careless):
    """Can be traced, but CUDA cannot multiply matrices of integers."""

    def inputs(self, rng):
        return (rng.integers(3, 4, 2) @ torch.tensor([[1, 1], [0, 1]])).float()


class FollowsTheDevice(Careless):
    """Names the devices of its tensors, as a careful user does."""

    def inputs(self, rng):
        return rng.normal(4, 2) * GAINS.to(rng.device) + torch.ones(2, device=rng.device)


class Small(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.first, self.last = nn.Linear(features, 4), nn.Linear(4, outputs)
        self.make()

    def make(self):
        pass

    def change(self, x):
        return x

    def forward(self, x):
        return self.last(self.change(self.first(x)).tanh().cumsum(1))


class KeepsTensors(Small):
    """Has tensors that `Module.to` does not move, and tables that its first call fills."""

    def make(self):
        self.gain, self.parts, self.table, self.by_device = torch.randn(4), [{"shift": (WEIGHTS,)}], None, {}

    def change(self, x):
        if self.table is None:
            self.table = torch.arange(16, device=x.device).cos()[:, None]
        if x.device.type not in self.by_device:
            self.by_device[x.device.type] = torch.arange(4.0).sin()
        return x * self.gain * self.table[: x.shape[1]] + self.parts[0]["shift"][0] + self.by_device[x.device.type]


class SharesTensors(Small):
    """Uses tensors from a global, a class, a closure, a cache and NumPy."""

    signs = torch.tensor([1.0, -1.0, 1.0, -1.0])

    def make(self):
        self.shifted = adder(torch.randn(4))

    def change(self, x):
        x = self.shifted(x * WEIGHTS * self.signs) + ramp(x.shape[1])[:, None] + torch.from_numpy(np.ones(4, "float32"))
        return x + WEIGHTS[(x > 0).long()]


class KeepsStatistics(Small):
    """Updates CPU tensors in place, sends values through NumPy, and makes a tensor inside a checkpoint."""

    def make(self):
        self.state, self.count = types.SimpleNamespace(mean=torch.zeros(4)), torch.zeros(1)

    def change(self, x):
        if self.training:
            self.state.mean += self.first.bias.detach() / 10
            self.count += 0.1
        signs = torch.from_numpy(np.sign(self.first.bias.detach().numpy()))
        x = checkpoint(lambda x: (x * torch.arange(4) * WEIGHTS).sin(), x, use_reentrant=False)
        return x * signs + self.state.mean + self.count


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, grad):
        return 2 * grad


class OwnKernel(Small):
    """Calls its own autograd function only on a GPU, where that fails under vmap."""

    def change(self, x):
        return 2 * x if x.device.type == "cpu" else Doubled.apply(x)


class WrongOnTheGpu(Small):
    def change(self, x):
        return 2 * x if x.device.type == "cpu" else 3 * x


class Noisy(Small):
    """Adds noise that differs between devices, as that of their generators does."""

    def change(self, x):
        return x + self.training * torch.randn(4) * (1 if x.device.type == "cpu" else -1)


class CpuGenerator(Small):
    def make(self):
        self.generator = torch.Generator().manual_seed(0)

    def change(self, x):
        return x + self.training * torch.randn(4, generator=self.generator)


class SplitsOneTensor(Small):
    """Has two parameters in separate parts of one block of memory, which a move may pull apart."""

    def make(self):
        self.gain, self.shift = map(nn.Parameter, torch.randn(2, 4))

    def change(self, x):
        return x * self.gain + self.shift


class ViewsAWeight(Small):
    def make(self):
        self.row = self.last.weight.data[0]

    def change(self, x):
        return x + self.row / 100


class Attends(Small):
    def change(self, x):
        return functional.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0]
