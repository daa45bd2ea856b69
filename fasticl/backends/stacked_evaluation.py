"""Draws and measures one test for all of a stack's models at once."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fasticl.backends.fast_path import FastPath
from fasticl.backends.stack import Samplers
from fasticl.grid.cell import Cell
from fasticl.process import GLOBAL_STATE
from fasticl.settings import catalog
from fasticl.tasks.base import Task
from fasticl.tasks.cap import CapRegression
from fasticl.tasks.evaluation import Chunk, EvaluationBatch
from fasticl.tasks.hcg import Guidance, accuracy, training_tables
from fasticl.tasks.random import Random
from fasticl_kernels import cap, hcg
from fasticl_kernels.hcg_tokens import HcgTables, stack_tables
from fasticl_kernels.philox import Stream
from fasticl_kernels.sphere import band_table

_MIN_MODELS = 3  # for which vmap is quicker than a loop
Draw = Callable[[Chunk], EvaluationBatch]


def _seeds(cells: Sequence[Cell], chunk: Chunk) -> Tensor:
    return torch.tensor([cell["seed"] for cell in cells], device=chunk.device)


def _cap(cells: Sequence[Cell], tests: Sequence[Any] | None, chunk: Chunk, samplers: Samplers) -> EvaluationBatch:
    tasks: Sequence[Any] = tests or [cell.task for cell in cells]
    task, seeds, on_device = tasks[0], _seeds(cells, chunk), partial(torch.tensor, device=chunk.device)
    (question,) = task.evaluated_on or [task.as_in_training()]
    bands = [own.band(question) for own in tasks]
    places = {band: place for place, band in enumerate(dict.fromkeys(bands))}
    tables = torch.stack([band_table(task.dim, *band) for band in places]).to(chunk.device)
    pools = on_device([int(own.n) if question.pooled and own.n < math.inf else 0 for own in tasks])
    what = seeds, seeds.new_zeros(()), tables[on_device([places[band] for band in bands])], pools
    noise_std = on_device([math.sqrt(own.noise_var) for own in tasks])
    sizes = chunk.prompts, task.examples, task.dim, Stream.TEST, chunk.first
    sample = cap.cap_batch if samplers is Samplers.KERNELS else cap.cap_batch_reference
    tokens, clean = sample(*what, noise_std, *sizes)
    if any(own.noise_var for own in tasks):
        clean = sample(*what, torch.zeros_like(noise_std), *sizes)[1]

    def measure(outputs: Tensor) -> dict[str, Tensor]:
        if tests is None:
            return task.measure_context(clean, outputs)
        errors = task.metrics(outputs, clean)["mse"]
        return {"mse": errors if question.context is None else errors[..., question.context]}

    return EvaluationBatch(tokens, None, measure)


_CAP = FastPath(_cap, "phi n dim examples noise_var band_step")


def _hcg(cells: Sequence[Cell], tests: Sequence[Any] | None, chunk: Chunk, samplers: Samplers) -> EvaluationBatch:
    tasks: list[Any] = [cell.task for cell in cells]
    task, seeds = tasks[0], _seeds(cells, chunk)
    each = (
        [test.evaluated_on for test in tests] if tests else [training_tables(cell.task, cell["seed"]) for cell in cells]
    )
    tables = HcgTables(*(table.to(chunk.device) for table in stack_tables(each)))
    sizes = chunk.prompts, task.examples, task.prefix, Stream.TEST, task.named_blanks, chunk.first
    sample = hcg.hcg_batch if samplers is Samplers.KERNELS else hcg.hcg_batch_reference
    tokens, targets, _ = sample(seeds, seeds.new_zeros(()), tables, *sizes)
    if tests:
        return EvaluationBatch(tokens, None, partial(accuracy, targets))
    guesses = torch.tensor([[own.blind_loss] for own in tasks], device=chunk.device)
    return EvaluationBatch(tokens, None, partial(task.measure_context, targets, guesses))


def _settings_of(task: Task) -> dict[str, Any]:
    return {name: value for name, value in vars(task).items() if name in catalog.SETTINGS}


def _sampler_for(task: Any) -> tuple[Callable[..., EvaluationBatch], tuple[Any, ...]] | None:
    """What draws the tests of many such tasks in one call, and the settings that they must share."""
    if type(task) is CapRegression and not _CAP.lacks(_settings_of(task)):
        return _CAP.code, (task.dim, task.examples)
    if type(task) is Guidance:
        return _hcg, (task.inputs, task.row_count, task.examples, task.prefix, task.named_blanks, task.learns_index)
    return None


def has_sampler(task: Task) -> bool:
    return _sampler_for(task) is not None


def kind_of(task: Task) -> Hashable:
    """Tasks of one kind can be tested together. Without a sampler, each set of settings is a kind of its own."""
    return _sampler_for(task) or task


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
    seeds, first = _seeds(cells, chunk), draw(replace(chunk, seed=cells[0]["seed"]))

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
    if samplers is not Samplers.TASKS and (found := _sampler_for(cells[0].task)):
        return found[0](cells, tests, chunk, samplers)
    return for_each_seed(tests[0].draw_condition if tests else cells[0].task.draw_convergence_batch, cells, chunk)


def for_each_seed(draw: Draw, cells: Sequence[Cell], chunk: Chunk) -> EvaluationBatch:
    """One task's trial for all these cells, with the model axis first."""
    return (_over_seeds if len(cells) >= _MIN_MODELS else _one_by_one)(draw, cells, chunk)
