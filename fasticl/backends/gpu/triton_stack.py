"""The `triton` back end: `reference`, with a fused model, sampler and optimiser wherever the cell has them."""

import importlib.util
import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fasticl.backends.fast_path import FastPath, optimiser_path, task_path, why_no_model_path
from fasticl.backends.fused_calls import FusedAttention
from fasticl.backends.gpu import fused_models
from fasticl.backends.gpu.fused_optimisers import OPTIMISERS
from fasticl.backends.reference import FlatForward, ReferenceStack
from fasticl.backends.stack import Engine, FusedSampler, Logger, Samplers
from fasticl.backends.stacked_evaluation import draw_together, has_sampler
from fasticl.grid import machine
from fasticl.grid.cell import Cell
from fasticl.optimisers.base import Optimiser
from fasticl.stacking.model_spec import Forward
from fasticl.tasks.evaluation import Chunk
from fasticl.tasks.hcg import PAPER_TRAIN_CLASSES, training_tables
from fasticl.tasks.random import Random
from fasticl_kernels import cap, hcg, random
from fasticl_kernels.calls import Call, record_calls
from fasticl_kernels.hcg_tokens import stack_tables
from fasticl_kernels.sphere import band_table


def _cap(cells: Sequence[Cell]) -> FusedSampler:
    tasks = [cell.task_arguments for cell in cells]
    batch, examples, dim = cells[0]["batch"], tasks[0]["examples"], tasks[0]["dim"]
    tensors = (
        torch.stack([band_table(dim, 0.0, task["phi"]) for task in tasks]),
        torch.tensor([0 if task["n"] == math.inf else task["n"] for task in tasks]),
        torch.tensor([math.sqrt(task["noise_var"]) for task in tasks]),
    )
    return FusedSampler(tensors, lambda *arguments: (*cap.cap_batch(*arguments, batch, examples, dim), None))  # type: ignore[call-arg]


def _hcg_sizes(cell: Cell) -> tuple[int, int, bool, bool, int]:
    """With the layout, all that a stack's cells must share. The last is the room for classes in each one's tables."""
    task: Any = cell.task
    return (
        task.inputs,
        task.examples,
        task.prefix,
        task.named_blanks,
        max(sum(task.train_counts().values()), PAPER_TRAIN_CLASSES),
    )


def _hcg(cells: Sequence[Cell]) -> FusedSampler:
    batch, (_, examples, prefix, named_blanks, room) = cells[0]["batch"], _hcg_sizes(cells[0])

    def draw(seeds: Tensor, step: Tensor, *tables: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return hcg.hcg_batch(seeds, step, hcg.HcgTables(*tables), batch, examples, prefix, named_blanks=named_blanks)

    each = [training_tables(cell.task, cell["seed"]) for cell in cells]
    return FusedSampler(stack_tables(each, room), draw)


TASKS: dict[str, FastPath[Callable[[Sequence[Cell]], FusedSampler]]] = {
    "cap": FastPath(_cap, "phi n dim examples noise_var band_step"),
    "hcg": FastPath(
        _hcg,
        "inputs examples class_size test_sizes rows id_pool ood_pool "
        "train_classes test_classes test_share named_blanks disparity prefix",
        sampling=("iid", "opt-t"),
        loss_on=("all", "context", "labels", "index", "unindexed"),
    ),
}


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on")


class TritonRandom(Random):
    _words = staticmethod(random.random_words)


class TritonStack(ReferenceStack):
    source, samplers = TritonRandom, Samplers.KERNELS

    @staticmethod
    def why_unavailable() -> str | None:
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed (pip install triton)"
        if interpreting():
            return None
        if not torch.cuda.is_available():
            return "there is no CUDA GPU (TRITON_INTERPRET=1 runs the kernels, slowly, without one)"
        return machine.why_no_triton_kernels()

    @staticmethod
    def why_no_fast_path(cell: Cell) -> str | None:
        return why_no_model_path(fused_models.MODELS, cell) or fused_models.too_large(cell)

    @classmethod
    def key(cls, cell: Cell) -> tuple[Any, ...]:
        sampler = task_path(TASKS, cell)
        sizes = _hcg_sizes(cell) if sampler is _hcg else None
        return cls.why_no_fast_path(cell), optimiser_path(OPTIMISERS, cell), sampler, sizes

    @classmethod
    def compiles(cls, cell: Cell) -> bool:
        return not cls.why_no_fast_path(cell) or super().compiles(cell)

    @classmethod
    def tune(cls, engine: Engine, cell: Cell, logger: Logger) -> None:
        if not cls.why_no_fast_path(cell):
            fused_models.tune(cell, engine, logger)

    @classmethod
    def calls(cls, engine: Engine, cell: Cell, trains: bool) -> list[Call]:
        no_values = Chunk(cls.source, cell["seed"], 0, 1, torch.device("meta"))
        with record_calls() as of_samplers:
            no_values.random().words(1)
            if has_sampler(cell.task):
                draw_together([cell], None, no_values, cls.samplers)
        return of_samplers + super().calls(engine, cell, trains)

    def _pick_forward(self, cell: Cell) -> FlatForward:
        if self.why_no_fast_path(cell):
            return super()._pick_forward(cell)
        return partial(fused_models.forward, cell, self.engine.dtype)

    def _general_forward(self) -> Forward:
        in_bf16 = self.engine.precision == "bf16"  # a CUDA graph cannot keep autocast's cache
        return torch.autocast(self.engine.device, torch.bfloat16, in_bf16, False)(
            self.model.stacked(self.engine.device, FusedAttention)
        )

    def _pick_optimiser(self, cell: Cell) -> type[Optimiser]:
        fused = None if self.model.info.no_decay else optimiser_path(OPTIMISERS, cell)  # those decay every weight
        return fused or cell.optimiser

    @classmethod
    def fused_sampler(cls, cells: Sequence[Cell]) -> FusedSampler | None:
        fused = task_path(TASKS, cells[0])
        return fused(cells) if fused else None
