"""Draws the training prompts of the `cap` and `hcg` tasks with the C++ samplers. The backend uses only `TASKS`."""

import math
from collections.abc import Callable
from typing import Any

from fasticl.backends.fast_path import FastPath
from fasticl.grid.cell import Cell
from fasticl.tasks.hcg import training_tables
from fasticl.tasks.prompts import Prompts
from fasticl_kernels.cpu import samplers
from fasticl_kernels.philox import Stream
from fasticl_kernels.sphere import band_table


def _cap(cell: Cell, steps: range) -> Prompts:
    task: Any = cell.task
    pool = 0 if task.n == math.inf else task.n  # 0 draws a new task vector for every prompt
    arguments = band_table(task.dim, 0.0, task.phi), pool, math.sqrt(task.noise_var), task.examples, task.dim
    return Prompts(*samplers.cap_steps(cell["seed"], Stream.TRAIN, steps, cell["batch"], *arguments))


def _hcg(cell: Cell, steps: range) -> Prompts:
    task: Any = cell.task
    arguments = training_tables(task, cell["seed"]), task.examples, task.prefix, task.named_blanks, task.queries
    prompts = task.from_tokens(*samplers.hcg_steps(cell["seed"], Stream.TRAIN, steps, cell["batch"], *arguments))
    return prompts._replace(mask=prompts.mask.contiguous())


# Each row's function returns a cell's batches for a range of steps, one after another.
TASKS: dict[str, FastPath[Callable[[Cell, range], Prompts]]] = {
    "cap": FastPath(_cap, "phi n dim examples noise_var band_step"),
    "hcg": FastPath(
        _hcg,
        "inputs examples class_size test_sizes rows id_pool ood_pool "
        "train_classes test_classes test_share named_blanks disparity prefix prefix_weight queries",
        sampling=("iid", "opt-t"),
        loss_on=("all", "context", "labels", "index", "unindexed"),
    ),
}
