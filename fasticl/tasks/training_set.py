"""A finite training set, from `--train-prompts` or `Task.datasets`: its order in training, and the loss on it."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.tasks.base import Task
from fasticl.tasks.conditions import distinct_prompts
from fasticl.tasks.context import against_constant
from fasticl.tasks.datasets import TRAIN, datasets_of
from fasticl.tasks.evaluation import Chunk, EvaluationBatch
from fasticl.tasks.hooks import has_datasets, task_losses, user_loss
from fasticl.tasks.prompts import Layout, Prompts, map_tensors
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


def check_size(task: Task, layout: Layout, size: float) -> None:
    """Raises SettingsError if a training set of this size is too large to keep in memory, or exceeds the task's."""
    if size > (available := distinct_prompts(task)):
        raise SettingsError(
            f"--train-prompts {size}: the training set of {type(task).__name__} has only {available:,}. Use fewer, or "
            "inf for all of them."
        )
    if not has_datasets(type(task)) and set_numbers(layout, size) > _MAX_NUMBERS:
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


def draw_against_constant(task: Task, step: int, chunk: Chunk) -> EvaluationBatch:
    """Draws a chunk to compare a model with the best constant. `step` is `TRAINED_ON` or a training step."""
    prompts = _draw(task, step, chunk)
    compare = partial(against_constant, targets=prompts.targets, mask=prompts.mask, user_loss=user_loss(task, prompts))
    return EvaluationBatch(prompts.packed, None, compare)


def draw_evaluation_batch(task: Task, step: int, chunk: Chunk) -> EvaluationBatch:
    """Draws a chunk to measure with the training loss. `step` is `TRAINED_ON` or `HELD_OUT`."""
    prompts = _draw(task, step, chunk)
    return EvaluationBatch(prompts.packed, prompts.mask, lambda outputs: {"loss": task_losses(task, prompts, outputs)})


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
        return map_tensors(lambda *tensors: torch.cat(tensors), *parts)

    def batches(self, steps: range, batch: int) -> Prompts:
        """Returns the batches of these training steps, concatenated."""
        first, count = steps.start * batch, len(steps) * batch
        passes = range(first // self.size, (first + count - 1) // self.size + 1)
        rows = _orders(self.seed, self.size, passes)[first % self.size :][:count].to(self.device)
        if has_datasets(type(self.task)):
            return datasets_of(self.task).rows(TRAIN, rows)
        return map_tensors(lambda tensor: tensor[rows], self.prompts)
