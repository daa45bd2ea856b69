"""Layers that use the patterns of real modules: extra state, tied weights, integer arithmetic and train/eval modes.

Each layer maps x [B, T, D] to the same shape. Its second argument, `integers` [B, T], is computed from the prompt.
`HABITS` maps a layer's name to its class and the backend that must train it on a CPU, or None if it must be refused.
"""

import enum
import itertools
import random
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from tests.compiler.pieces import Chain

HABITS = {}


def trains_on(backend):
    def register(cls):
        HABITS[cls.__name__] = cls, backend
        return cls

    return register


class Habit(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)
        self.make(width)

    def make(self, width):
        pass

    def forward(self, x, integers):
        return self.layer(x)


@trains_on("cpu")
class FrozenLayer(Habit):
    def make(self, width):
        self.layer.requires_grad_(False)


@trains_on("cpu")
class RandomConstants(Habit):
    def make(self, width):
        self.register_buffer("kept", torch.randn(width))
        self.register_buffer("unsaved", torch.randn(width), persistent=False)
        self.loose, self.order, self.gain = torch.randn(width), np.random.permutation(width).tolist(), random.random()

    def forward(self, x, integers):
        return self.gain * self.layer(x * self.kept + self.unsaved)[..., self.order] * self.loose


@trains_on("cpu")
class FilledAtFirstCall(Habit):
    def make(self, width):
        self.register_buffer("angles", torch.zeros(16, width), persistent=False)
        self.filled, self.kind = 0, None

    def forward(self, x, integers):
        if self.filled < x.shape[1]:
            self.filled, self.kind = x.shape[1], x.dtype
            self.angles[: self.filled] = torch.arange(self.filled)[:, None] * 0.5 ** torch.arange(x.shape[2])
        return self.layer(x * self.angles[: x.shape[1]].cos())


@trains_on("cpu")
class Lazy(Habit):
    def make(self, width):
        self.layer = nn.LazyLinear(width)


@trains_on("cpu")
class StoresItsOutput(Habit):
    def forward(self, x, integers):
        self.last_output = self.layer(x)
        return self.last_output


@trains_on("cpu")
class Tied(Habit):
    def make(self, width):
        self.other, self.again = nn.Linear(width, width), self.layer
        self.other.weight = self.layer.weight

    def forward(self, x, integers):
        return self.again(self.other(self.layer(x).tanh()))


@trains_on("cpu")
class PartlyUnused(Habit):
    def make(self, width):
        self.table, self.stopped = nn.Embedding(9, width), nn.Parameter(torch.randn(width))

    def forward(self, x, integers):
        return self.layer(x * self.stopped.detach())


@trains_on("cpu")
class ExemptFromDecay(Habit):
    def make(self, width):
        self.zero_gradient = nn.Parameter(torch.ones(1))
        self.zero_gradient._no_weight_decay = self.layer.weight._no_weight_decay = True

    def forward(self, x, integers):
        return self.layer(x) + 0 * self.zero_gradient


@trains_on("cpu")
class AtItsBound(Habit):
    def make(self, width):
        self.low, self.high = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.ones(width))

    def forward(self, x, integers):
        return self.layer(x * self.low.clamp(min=0) + x * self.high.clamp(torch.zeros(1), torch.ones(1)))


@trains_on("cpu")
class ByMode(Habit):
    def forward(self, x, integers):
        return self.layer(x) * 1.5 if self.training else self.layer(x).clamp(-1, 1)


@trains_on("cpu")
class SmallHash(Habit):
    def make(self, width):
        self.table = nn.Embedding(11, width)

    def forward(self, x, integers):
        return self.layer(x) + self.table(((integers * 41 / 41).long() * 31 + (integers - 5) // 3) % 11)


@trains_on("reference")
class LargeHash(SmallHash):
    def forward(self, x, integers):
        return self.layer(x) + self.table(((integers + 4000) * 4160 + integers) % 11)


@trains_on("reference")
class LogBuckets(SmallHash):
    def forward(self, x, integers):
        return self.layer(x) + self.table((integers.abs() + 1).log2().floor().long() % 11)


@trains_on("plain")
class Normed(Habit):
    def make(self, width):
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x, integers):
        return self.layer(self.norm(x.mT).mT)


@trains_on("plain")
class Counter(Habit):
    def make(self, width):
        self.calls = 0

    def forward(self, x, integers):
        self.calls += self.training
        return self.layer(x) * (1 + self.calls / 10)


class Phase(enum.Enum):
    SHUT, OPEN = range(2)


@dataclass(slots=True)
class Clock:
    calls: int = 0
    phase: Phase = Phase.SHUT


@trains_on("plain")
class OpensLate(Habit):
    """Skips its layer for the first three training calls, so the layer has no gradient until the fourth."""

    def make(self, width):
        self.kept = {"clock": Clock()}

    def forward(self, x, integers):
        clock = self.kept["clock"]
        clock.calls += self.training
        clock.phase = Phase(int(clock.calls > 3))
        return self.layer(x) if clock.phase is Phase.OPEN else x


@trains_on("plain")
class CountsInAClosure(Habit):
    def make(self, width):
        calls = 0

        def scale(layer, arguments, output):
            nonlocal calls
            calls += layer.training
            return output / (1 + calls / 10)

        self.layer.register_forward_hook(scale)


@trains_on("plain")
class Remembers(Habit):
    def make(self, width):
        self.history = deque(maxlen=2)

    def forward(self, x, integers):
        if self.training:
            self.history.append(self.layer.bias.detach().clone())
        return self.layer(x) + sum(self.history)


@trains_on("plain")
class CachedInEvalMode(Habit):
    def make(self, width):
        self.cached = None

    def train(self, mode=True):
        self.cached = None if mode else self.cached
        return super().train(mode)

    def forward(self, x, integers):
        matrix = self.layer.weight.tanh() if self.cached is None else self.cached
        self.cached = None if self.training else matrix
        return x @ matrix


@trains_on("plain")
class ScaledByFirstBatch(Habit):
    def make(self, width):
        self.scale = None

    def forward(self, x, integers):
        self.scale = x.detach().std() if self.scale is None else self.scale
        return self.layer(x / self.scale)


@trains_on("plain")
class OwnGenerator(Habit):
    def make(self, width):
        self.generator = np.random.default_rng(0)

    def forward(self, x, integers):
        return self.layer(x) * (not self.training or self.generator.random() > 0.1)


@trains_on("plain")
class ClipsTheBatch(Habit):
    def forward(self, x, integers):
        return self.layer(x / (x.norm() / 15).clamp(min=1))


@trains_on("plain")
class Hooked(Habit):
    def make(self, width):
        self.layer.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))


@trains_on("plain")
class Projected(Habit):
    def forward(self, x, integers):
        if self.training:
            self.layer.weight.data.clamp_(-0.5, 0.5)
        return self.layer(x)


@trains_on("plain")
class TiedByStorage(Tied):
    def make(self, width):
        self.other, self.again = nn.Linear(width, width), self.layer
        self.other.weight.data = self.layer.weight.data


@trains_on("plain")
class Complex(Habit):
    def make(self, width):
        self.turn = nn.Parameter(torch.exp(3j * torch.rand(width)))

    def forward(self, x, integers):
        return (self.layer(x) * self.turn).real


CALLS = [0]


@trains_on(None)
class CountsInAGlobal(Habit):
    def forward(self, x, integers):
        CALLS[0] += 1
        return self.layer(x)


class Tally:
    calls = 0


class CountsInAClass(Habit):
    def forward(self, x, integers):
        Tally.calls += 1
        return self.layer(x)


@trains_on(None)
class Unseeded(Habit):
    def make(self, width):
        self.shift = torch.from_numpy(np.random.default_rng().normal(size=width)).float()

    def forward(self, x, integers):
        return self.layer(x + self.shift)


class Iterates(Habit):
    def make(self, width):
        self.ticks = itertools.count()


class Habitual(Chain):
    """A `Chain` with the `Habit` layers that `habits` names, joined by '+', before its readout."""

    def __init__(self, features, outputs, tokens, habits: str = "", pieces: str = "", width: int = 6, symbols=False):
        super().__init__(features, outputs, tokens, pieces, width, symbols)
        self.habits = nn.ModuleList(globals()[name](width) for name in habits.split("+"))

    def forward(self, x):
        integers = (3 * x[..., 0]).floor().long() if x.is_floating_point() else x
        x = self.stream(x)
        for habit in self.habits:
            x = x + habit(x, integers)
        return self.out(x)
