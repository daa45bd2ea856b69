"""Draws the prompts of one evaluation condition, and measures the outputs, for all of a stack's models at once.

A task with a row in `evaluation_samplers.TASKS` uses that sampler. Any other runs its own code, under vmap if it can.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fasticl.backends.evaluation_samplers import TASKS, EvaluationSampler
from fasticl.backends.stack import Samplers
from fasticl.grid.cell import Cell
from fasticl.process import GLOBAL_STATE
from fasticl.settings import catalog
from fasticl.tasks.base import Task
from fasticl.tasks.evaluation import Chunk, EvaluationBatch
from fasticl.tasks.random import Random

_MIN_MODELS = 3  # with at least this many models, vmap is quicker than a loop
Draw = Callable[[Chunk], EvaluationBatch]


def _sampler_for(task: Task) -> EvaluationSampler | None:
    """Return the task's sampler from `TASKS`, or None if it has none that implements its settings."""
    path = TASKS.get(type(task))
    settings = {name: value for name, value in vars(task).items() if name in catalog.SETTINGS}
    return path.code if path and not path.first_unsupported(settings) else None


def has_sampler(task: Task) -> bool:
    """Return whether the task's evaluation prompts can be drawn by a sampler from `TASKS`."""
    return _sampler_for(task) is not None


def evaluation_key(task: Task) -> Hashable:
    """Return a key that is equal for tasks that can be evaluated together. Without a sampler, they must be equal."""
    sampler = _sampler_for(task)
    return (sampler, sampler.sizes(task)) if sampler else task


def _one_by_one(draw: Draw, cells: Sequence[Cell], chunk: Chunk) -> EvaluationBatch:
    """Draw a batch for each seed in a loop, and stack the results."""
    by_seed = {seed: draw(replace(chunk, seed=seed)) for seed in {cell["seed"] for cell in cells}}
    batches = [by_seed[cell["seed"]] for cell in cells]

    def measure(outputs: Tensor) -> dict[str, Tensor]:
        per_model = [batch.measure(rows) for batch, rows in zip(batches, outputs)]
        return {name: torch.stack([metrics[name] for metrics in per_model]) for name in per_model[0]}

    masks = [batch.mask for batch in batches if batch.mask is not None]
    return EvaluationBatch(
        torch.stack([batch.inputs for batch in batches]), torch.stack(masks) if masks else None, measure
    )


class _BatchNewTensors(TorchFunctionMode):
    """Gives vmap's axis to new tensors such as `torch.zeros`, so that a task can write into them under vmap."""

    def __init__(self, seed: Tensor) -> None:
        super().__init__()
        self._seed = seed

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), kwargs: Any = None) -> Any:
        result = function(*arguments, **kwargs or {})
        is_new = function in (torch.zeros, torch.ones, torch.full, torch.empty)
        return result + self._seed.new_zeros((), dtype=result.dtype) if is_new else result


def _under_vmap(function: Callable[..., Any], seeds: Tensor, *tensors: Tensor) -> Any:
    def for_one_seed(seed: Tensor, *per_seed: Tensor) -> Any:
        with _BatchNewTensors(seed):
            return function(seed, *per_seed)

    with GLOBAL_STATE, warnings.catch_warnings(action="ignore"):  # vmap warns about ops that it runs slowly
        return torch.vmap(for_one_seed)(seeds, *tensors)


def _over_seeds(draw: Draw, cells: Sequence[Cell], chunk: Chunk) -> EvaluationBatch:
    """Draw for all seeds under vmap. If that raises or gives different prompts, use a loop instead."""
    seeds = torch.tensor([cell["seed"] for cell in cells], device=chunk.device)
    first = draw(replace(chunk, seed=cells[0]["seed"]))

    def drawn(seed: Any) -> list[Tensor]:
        inputs, mask, _ = draw(replace(chunk, seed=seed, source=Random))
        return [inputs] if mask is None else [inputs, mask]

    def measured(seed: Any, outputs: Tensor) -> dict[str, Tensor]:
        return draw(replace(chunk, seed=seed, source=Random)).measure(outputs)

    def measure(outputs: Tensor) -> dict[str, Tensor]:
        with suppress(Exception):
            return _under_vmap(measured, seeds, outputs)
        return _one_by_one(draw, cells, chunk).measure(outputs)

    with suppress(Exception):
        inputs, *masks = _under_vmap(drawn, seeds)
        torch.testing.assert_close(inputs[0], first.inputs)
        return EvaluationBatch(inputs, masks[0] if masks else None, measure)
    return _one_by_one(draw, cells, chunk)


def draw_together(
    cells: Sequence[Cell], conditions: Sequence[Task] | None, chunk: Chunk, samplers: Samplers
) -> EvaluationBatch:
    """Draw a chunk of each cell's evaluation condition, with the model axis first in every tensor.

    If `conditions` is None, draw the prompts for the convergence flags. The cells' tasks must have the same
    `evaluation_key`.
    """
    if samplers is not Samplers.TASKS and (sampler := _sampler_for(cells[0].task)):
        return sampler.draw(cells, conditions, chunk, samplers)
    return for_each_seed(
        conditions[0].draw_condition if conditions else cells[0].task.draw_convergence_batch, cells, chunk
    )


def for_each_seed(draw: Draw, cells: Sequence[Cell], chunk: Chunk) -> EvaluationBatch:
    """Call one task's `draw` for the seed of each cell, and return one batch with the model axis first."""
    return (_over_seeds if len(cells) >= _MIN_MODELS else _one_by_one)(draw, cells, chunk)
