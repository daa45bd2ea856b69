"""Draws the training prompts of the `cap` and `hcg` tasks with the Triton samplers. The backend uses only `TASKS`."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl.backends.fast_path import FastPath
from fasticl.backends.stack import FusedSampler
from fasticl.grid.cell import Cell
from fasticl.tasks.hcg import PAPER_TRAIN_CLASSES, training_tables
from fasticl_kernels import cap, hcg
from fasticl_kernels.hcg_tokens import stack_tables
from fasticl_kernels.sphere import band_table


class TrainingSampler(NamedTuple):
    """A task's sampler on the `triton` backend."""

    make: Callable[[Sequence[Cell]], FusedSampler]  # builds the sampler for the cells of one stack
    sizes: Callable[[Cell], Hashable]  # cells share a stack only if this returns equal values for them


def _cap_sizes(cell: Cell) -> tuple[int, int]:
    return cell.task_arguments["examples"], cell.task_arguments["dim"]


def _cap(cells: Sequence[Cell]) -> FusedSampler:
    tasks = [cell.task_arguments for cell in cells]
    batch, (examples, dim) = cells[0]["batch"], _cap_sizes(cells[0])

    def draw(seeds: Tensor, step: Tensor, bands: Tensor, pools: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, None]:
        return *cap.cap_batch(seeds, step, bands, pools, noise, batch, examples, dim), None

    tensors = (
        torch.stack([band_table(dim, 0.0, task["phi"]) for task in tasks]),
        torch.tensor([0 if task["n"] == math.inf else task["n"] for task in tasks]),  # 0 means no pool
        torch.tensor([math.sqrt(task["noise_var"]) for task in tasks]),
    )
    return FusedSampler(tensors, draw)


class _HcgSizes(NamedTuple):
    inputs: int
    examples: int
    prefix: bool
    named_blanks: bool
    max_classes: int  # each cell's tables are padded to this many classes


def _hcg_sizes(cell: Cell) -> _HcgSizes:
    task: Any = cell.task
    max_classes = max(sum(task.train_counts().values()), PAPER_TRAIN_CLASSES)
    return _HcgSizes(task.inputs, task.examples, task.prefix, task.named_blanks, max_classes)


def _hcg(cells: Sequence[Cell]) -> FusedSampler:
    batch, (_, examples, prefix, named_blanks, max_classes) = cells[0]["batch"], _hcg_sizes(cells[0])

    def draw(seeds: Tensor, step: Tensor, *tables: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return hcg.hcg_batch(seeds, step, hcg.HcgTables(*tables), batch, examples, prefix, named_blanks=named_blanks)

    per_cell = [training_tables(cell.task, cell["seed"]) for cell in cells]
    return FusedSampler(stack_tables(per_cell, max_classes), draw)


TASKS: dict[str, FastPath[TrainingSampler]] = {
    "cap": FastPath(TrainingSampler(_cap, _cap_sizes), "phi n dim examples noise_var band_step"),
    "hcg": FastPath(
        TrainingSampler(_hcg, _hcg_sizes),
        "inputs examples class_size test_sizes rows id_pool ood_pool "
        "train_classes test_classes test_share named_blanks disparity prefix",
        sampling=("iid", "opt-t"),
        loss_on=("all", "context", "labels", "index", "unindexed"),
    ),
}
