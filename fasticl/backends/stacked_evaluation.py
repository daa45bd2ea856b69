"""Draws and measures one test for all of a stack's models at once."""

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

_MIN_MODELS = 3  # for which vmap is quicker than a loop
Draw = Callable[[Chunk], EvaluationBatch]


def _sampler_for(task: Task) -> EvaluationSampler | None:
    """Return the task's sampler from `TASKS`, or None if it has none that implements its settings."""
    path = TASKS.get(type(task))
    settings = {name: value for name, value in vars(task).items() if name in catalog.SETTINGS}
    return path.code if path and not path.lacks(settings) else None


def has_sampler(task: Task) -> bool:
    return _sampler_for(task) is not None


def kind_of(task: Task) -> Hashable:
    """Tasks of one kind can be tested together. Without a sampler, each set of settings is a kind of its own."""
    sampler = _sampler_for(task)
    return (sampler, sampler.sizes(task)) if sampler else task


def _one_by_one(draw: Draw, cells: Sequence[Cell], chunk: Chunk) -> EvaluationBatch:
    by_seed = {seed: draw(replace(chunk, seed=seed)) for seed in {cell["seed"] for cell in cells}}
    trials = [by_seed[cell["seed"]] for cell in cells]

    def measure(outputs: Tensor) -> dict[str, Tensor]:
        each = [trial.measure(own) for trial, own in zip(trials, outputs)]
        return {name: torch.stack([metrics[name] for metrics in each]) for name in each[0]}

    masks = [trial.mask for trial in trials if trial.mask is not None]
    return EvaluationBatch(
        torch.stack([trial.inputs for trial in trials]), torch.stack(masks) if masks else None, measure
    )


class _BlanksForEachSeed(TorchFunctionMode):
    """A task may fill in a blank tensor, and vmap can only write into one that has its axis."""

    def __init__(self, seed: Tensor) -> None:
        super().__init__()
        self._seed = seed

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        result = function(*arguments, **named or {})
        is_blank = function in (torch.zeros, torch.ones, torch.full, torch.empty)
        return result + self._seed.new_zeros((), dtype=result.dtype) if is_blank else result


def _under_vmap(function: Callable[..., Any], seeds: Tensor, *tensors: Tensor) -> Any:
    def for_one_seed(seed: Tensor, *own: Tensor) -> Any:
        with _BlanksForEachSeed(seed):
            return function(seed, *own)

    with GLOBAL_STATE, warnings.catch_warnings(action="ignore"):  # its advice on speed
        return torch.vmap(for_one_seed)(seeds, *tensors)


def _over_seeds(draw: Draw, cells: Sequence[Cell], chunk: Chunk) -> EvaluationBatch:
    """One task's trial under vmap. Where its code cannot run there, or is itself at fault, a loop takes over."""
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
    cells: Sequence[Cell], tests: Sequence[Task] | None, chunk: Chunk, samplers: Samplers
) -> EvaluationBatch:
    """A chunk of each cell's test, or with None, of the prompts for its marks. The cells' tasks are of one kind.

    Every tensor of the trial has the model axis first.
    """
    if samplers is not Samplers.TASKS and (sampler := _sampler_for(cells[0].task)):
        return sampler.draw(cells, tests, chunk, samplers)
    return for_each_seed(tests[0].draw_condition if tests else cells[0].task.draw_convergence_batch, cells, chunk)


def for_each_seed(draw: Draw, cells: Sequence[Cell], chunk: Chunk) -> EvaluationBatch:
    """One task's trial for all these cells, with the model axis first."""
    return (_over_seeds if len(cells) >= _MIN_MODELS else _one_by_one)(draw, cells, chunk)
