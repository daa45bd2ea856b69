"""The finite training set of `--train-prompts`: its prompts, their order in training, and the loss on them."""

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

# The training set, the held-out prompts and the shuffles are drawn at steps that no run reaches, by which any
# curriculum has ended.
TRAINED_ON, HELD_OUT, _ORDER = range(1 << 30, (1 << 30) + 3)
_MAX_NUMBERS = 1 << 28


def set_numbers(layout: Layout, size: float) -> int:
    """Returns the number of scalars in a training set of this size: its inputs, positions, targets and weights."""
    inputs = layout.tokens * (1 if layout.symbols else layout.features)
    return int(size) * (inputs + len(layout.reads) * (2 + (1 if layout.classes else layout.outputs)))


def check_size(layout: Layout, size: float) -> None:
    """Raises SettingsError if a training set of this size is too large to keep in memory."""
    if set_numbers(layout, size) > _MAX_NUMBERS:
        raise SettingsError(
            f"--train-prompts {size}: a training set may hold {_MAX_NUMBERS:,} numbers, which is "
            f"{_MAX_NUMBERS // set_numbers(layout, 1):,} of these prompts. Use fewer, or inf."
        )


def _draw(task: Task, step: int, chunk: Chunk) -> Prompts:
    """Draws a chunk of one step's training prompts. They are independent, even if the task shares prefixes."""
    steps = range(step, step + 1)
    rng = chunk.source(chunk.seed, Stream.TRAIN, steps, chunk.prompts, device=chunk.device, first=chunk.first)
    rng.shares_prefixes = False
    return task.draw(rng)._replace(prefix=0, queries=1)


def _losses(targets: Tensor, outputs: Tensor) -> dict[str, Tensor]:
    return {"loss": position_losses(outputs, targets)}


def draw_against_constant(task: Task, step: int, chunk: Chunk) -> EvaluationBatch:
    """Draws a chunk to compare a model with the best constant. `step` is `TRAINED_ON` or a training step."""
    prompts = _draw(task, step, chunk)
    return EvaluationBatch(prompts.packed, None, partial(against_constant, targets=prompts.targets, mask=prompts.mask))


def draw_evaluation_batch(task: Task, step: int, chunk: Chunk) -> EvaluationBatch:
    """Draws a chunk to measure with the training loss. `step` is `TRAINED_ON` or `HELD_OUT`."""
    prompts = _draw(task, step, chunk)
    return EvaluationBatch(prompts.packed, prompts.mask, partial(_losses, prompts.targets))


@lru_cache(maxsize=16)
def _orders(seed: int, size: int, passes: range) -> Tensor:
    """Returns the order of the prompts in each of these passes through a training set, concatenated."""
    rng = Random(seed, Stream.TRAIN, range(_ORDER, _ORDER + 1), len(passes), first=passes.start)
    return rng.words(size).argsort(dim=1, stable=True).flatten()


@dataclass(frozen=True)
class TrainingSet:
    """A fixed set of training prompts, which is shuffled anew for each pass.

    A smaller set is the start of a larger one.
    """

    task: Task
    layout: Layout
    seed: int
    size: int
    source: type[Random] = Random
    device: str = "cpu"

    @cached_property
    def prompts(self) -> Prompts:
        """The whole set. It is drawn in the same chunks as an evaluation draws it."""
        chunk_size, device = self.layout.test_chunk, torch.device(self.device)
        parts = [
            _draw(
                self.task, TRAINED_ON, Chunk(self.source, self.seed, first, min(chunk_size, self.size - first), device)
            )
            for first in range(0, self.size, chunk_size)
        ]
        return Prompts._make(torch.cat(field) if isinstance(field[0], Tensor) else field[0] for field in zip(*parts))

    def batches(self, steps: range, batch: int) -> Prompts:
        """Returns the batches of these training steps, concatenated."""
        first, count = steps.start * batch, len(steps) * batch
        passes = range(first // self.size, (first + count - 1) // self.size + 1)
        rows = _orders(self.seed, self.size, passes)[first % self.size :][:count].to(self.device)
        return Prompts._make(field[rows] if isinstance(field, Tensor) else field for field in self.prompts)
