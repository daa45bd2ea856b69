"""Draws the evaluation prompts of the `cap` and `hcg` tasks for a whole stack in one call, through `TASKS`."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl.backends.fast_path import FastPath
from fasticl.backends.stack import Samplers
from fasticl.grid.cell import Cell
from fasticl.tasks.base import Task
from fasticl.tasks.cap import CapRegression
from fasticl.tasks.evaluation import Chunk, EvaluationBatch
from fasticl.tasks.hcg import Guidance, accuracy, training_tables
from fasticl_kernels import cap, hcg
from fasticl_kernels.hcg_tokens import HcgTables, stack_tables
from fasticl_kernels.philox import Stream
from fasticl_kernels.sphere import band_table


class EvaluationSampler(NamedTuple):
    """A sampler for the evaluation prompts of many cells. `draw` takes the arguments of `draw_together`."""

    draw: Callable[[Sequence[Cell], Sequence[Any] | None, Chunk, Samplers], EvaluationBatch]
    sizes: Callable[[Any], Hashable]  # tasks share a call only if this returns equal values for them


def _seeds(cells: Sequence[Cell], chunk: Chunk) -> Tensor:
    return torch.tensor([cell["seed"] for cell in cells], device=chunk.device)


def _cap(cells: Sequence[Cell], conditions: Sequence[Any] | None, chunk: Chunk, samplers: Samplers) -> EvaluationBatch:
    tasks: Sequence[Any] = conditions or [cell.task for cell in cells]
    first, seeds, on_device = tasks[0], _seeds(cells, chunk), partial(torch.tensor, device=chunk.device)
    (condition,) = first.evaluated_on or [first.as_in_training()]
    bands = [task.band(condition) for task in tasks]
    rows = {band: row for row, band in enumerate(dict.fromkeys(bands))}
    tables = torch.stack([band_table(first.dim, *band) for band in rows]).to(chunk.device)
    pools = on_device([int(task.n) if condition.pooled and task.n < math.inf else 0 for task in tasks])
    arguments = seeds, seeds.new_zeros(()), tables[on_device([rows[band] for band in bands])], pools
    noise_std = on_device([math.sqrt(task.noise_var) for task in tasks])
    sizes = chunk.prompts, first.examples, first.dim, Stream.TEST, chunk.first
    sample = cap.cap_batch if samplers is Samplers.KERNELS else cap.cap_batch_reference
    tokens, clean = sample(*arguments, noise_std, *sizes)
    if any(task.noise_var for task in tasks):  # errors are measured against the targets without noise
        clean = sample(*arguments, torch.zeros_like(noise_std), *sizes)[1]

    def measure(outputs: Tensor) -> dict[str, Tensor]:
        if conditions is None:
            return first.measure_context(clean, outputs)
        errors = first.metrics(outputs, clean)["mse"]
        return {"mse": errors if condition.context is None else errors[..., condition.context]}

    return EvaluationBatch(tokens, None, measure)


def _hcg(cells: Sequence[Cell], conditions: Sequence[Any] | None, chunk: Chunk, samplers: Samplers) -> EvaluationBatch:
    tasks: list[Any] = [cell.task for cell in cells]
    first, seeds = tasks[0], _seeds(cells, chunk)
    if conditions:
        per_cell = [condition.evaluated_on for condition in conditions]
    else:
        per_cell = [training_tables(cell.task, cell["seed"]) for cell in cells]
    tables = HcgTables(*(table.to(chunk.device) for table in stack_tables(per_cell)))
    sizes = chunk.prompts, first.examples, first.prefix, Stream.TEST, first.named_blanks, chunk.first
    sample = hcg.hcg_batch if samplers is Samplers.KERNELS else hcg.hcg_batch_reference
    tokens, targets, _ = sample(seeds, seeds.new_zeros(()), tables, *sizes)
    if conditions:
        return EvaluationBatch(tokens, None, partial(accuracy, targets))
    chance_losses = torch.tensor([[task.blind_loss] for task in tasks], device=chunk.device)
    return EvaluationBatch(tokens, None, partial(first.measure_context, targets, chance_losses))


def _cap_sizes(task: Any) -> Hashable:
    return task.dim, task.examples


def _hcg_sizes(task: Any) -> Hashable:
    return task.inputs, task.row_count, task.examples, task.prefix, task.named_blanks, task.learns_index


# A row applies to exactly its class, because a subclass may draw or measure differently.
TASKS: dict[type[Task], FastPath[EvaluationSampler]] = {
    CapRegression: FastPath(EvaluationSampler(_cap, _cap_sizes), "phi n dim examples noise_var band_step"),
    Guidance: FastPath(
        EvaluationSampler(_hcg, _hcg_sizes),
        "inputs examples class_size test_sizes rows id_pool ood_pool "
        "train_classes test_classes test_share named_blanks disparity prefix prefix_weight queries",
        sampling=("iid", "opt-t"),
        loss_on=("all", "context", "labels", "index", "unindexed"),
    ),
}
