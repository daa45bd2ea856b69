"""A finite training set, for any task: its prompts, the order in which training takes them, and the loss on it."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.tasks.base import Task
from fasticl.tasks.context import against_constant
from fasticl.tasks.evaluation import Chunk, EvaluationBatch
from fasticl.tasks.prompts import Layout, Prompts, position_losses
from fasticl.tasks.random import Random
from fasticl_kernels.philox import Stream

# Steps that no run reaches, so that any curriculum has ended.
TRAINED_ON, HELD_OUT, _ORDER = range(1 << 30, (1 << 30) + 3)
_MAX_NUMBERS = 1 << 28


def set_numbers(layout: Layout, size: float) -> int:
    """How many a set of that size holds: its inputs, positions, targets and weights."""
    inputs = layout.tokens * (1 if layout.symbols else layout.features)
    return int(size) * (inputs + len(layout.reads) * (2 + (1 if layout.classes else layout.outputs)))


def check_size(layout: Layout, size: float) -> None:
    if set_numbers(layout, size) > _MAX_NUMBERS:
        raise SettingsError(
            f"--train-prompts {size}: a training set may hold {_MAX_NUMBERS:,} numbers, which is "
            f"{_MAX_NUMBERS // set_numbers(layout, 1):,} of these prompts. Use fewer, or inf."
        )


def _draw(task: Task, step: int, chunk: Chunk) -> Prompts:
    """Each prompt is independent of the others, even where the task would share a prefix."""
    steps = range(step, step + 1)
    rng = chunk.source(chunk.seed, Stream.TRAIN, steps, chunk.prompts, device=chunk.device, first=chunk.first)
    rng.shares_prefixes = False
    return task.draw(rng)._replace(prefix=0, queries=1)


def _losses(targets: Tensor, outputs: Tensor) -> dict[str, Tensor]:
    return {"loss": position_losses(outputs, targets)}


def draw_against_constant(task: Task, step: int, chunk: Chunk) -> EvaluationBatch:
    """Some of the prompts that are `TRAINED_ON`, or of those of a step of training."""
    prompts = _draw(task, step, chunk)
    return EvaluationBatch(prompts.packed, None, partial(against_constant, targets=prompts.targets, mask=prompts.mask))


def draw_evaluation_batch(task: Task, step: int, chunk: Chunk) -> EvaluationBatch:
    """Some of the prompts that are `TRAINED_ON`, or of those `HELD_OUT`, to be measured by the loss of training."""
    prompts = _draw(task, step, chunk)
    return EvaluationBatch(prompts.packed, prompts.mask, partial(_losses, prompts.targets))


@lru_cache(maxsize=16)
def _orders(seed: int, size: int, passes: range) -> Tensor:
    """Of these passes through a set, end to end."""
    rng = Random(seed, Stream.TRAIN, range(_ORDER, _ORDER + 1), len(passes), first=passes.start)
    return rng.words(size).argsort(dim=1, stable=True).flatten()


@dataclass(frozen=True)
class TrainingSet:
    """A smaller set is the start of a larger one. Each pass through it is in a new order."""

    task: Task
    layout: Layout
    seed: int
    size: int
    source: type[Random] = Random
    device: str = "cpu"

    @cached_property
    def prompts(self) -> Prompts:
        """Drawn in the chunks in which a test draws them."""
        each, device = self.layout.test_chunk, torch.device(self.device)
        parts = [
            _draw(self.task, TRAINED_ON, Chunk(self.source, self.seed, first, min(each, self.size - first), device))
            for first in range(0, self.size, each)
        ]
        return Prompts._make(torch.cat(field) if isinstance(field[0], Tensor) else field[0] for field in zip(*parts))

    def batches(self, steps: range, batch: int) -> Prompts:
        """Those of these steps, end to end."""
        first, count = steps.start * batch, len(steps) * batch
        passes = range(first // self.size, (first + count - 1) // self.size + 1)
        rows = _orders(self.seed, self.size, passes)[first % self.size :][:count].to(self.device)
        return Prompts._make(field[rows] if isinstance(field, Tensor) else field for field in self.prompts)
