"""The `triton` backend, which is `reference` with a fused model, sampler and optimiser wherever the cell has them."""

import importlib.util
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fasticl.backends.fast_path import optimiser_path, task_path, why_no_model_path
from fasticl.backends.fused_calls import FusedAttention
from fasticl.backends.gpu import fused_models
from fasticl.backends.gpu.fused_optimisers import OPTIMISERS
from fasticl.backends.gpu.samplers import TASKS
from fasticl.backends.reference import FlatForward, ReferenceStack
from fasticl.backends.stack import Engine, FusedSampler, Logger, Samplers
from fasticl.backends.stacked_evaluation import draw_together, has_sampler
from fasticl.grid import machine
from fasticl.grid.cell import Cell
from fasticl.optimisers.base import Optimiser
from fasticl.stacking.model_spec import Forward, StackOutputs
from fasticl.tasks.evaluation import Chunk
from fasticl.tasks.random import Random
from fasticl_kernels import random
from fasticl_kernels.calls import Call, record_calls


def interpreting() -> bool:
    """Return whether Triton runs its kernels in the interpreter, on the CPU."""
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on")


class TritonRandom(Random):
    """A `Random` that generates its words with the Triton kernel."""

    _words = staticmethod(random.random_words)


class TritonStack(ReferenceStack):
    """Takes the step of `ReferenceStack`, with each part replaced by its row of `MODELS`, `TASKS` or `OPTIMISERS`."""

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
        sizes = sampler.sizes(cell) if sampler else None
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
        meta_chunk = Chunk(cls.source, cell["seed"], 0, 1, torch.device("meta"))
        with record_calls() as sampler_calls:
            meta_chunk.random().words(1)
            if has_sampler(cell.task):
                draw_together([cell], None, meta_chunk, cls.samplers)
        return sampler_calls + super().calls(engine, cell, trains)

    def _pick_forward(self, cell: Cell) -> FlatForward:
        if self.why_no_fast_path(cell):
            return super()._pick_forward(cell)
        forward = partial(fused_models.forward, cell, self.engine.dtype)
        return lambda *arguments: StackOutputs(forward(*arguments))

    def _general_forward(self) -> Forward:
        in_bf16 = self.engine.precision == "bf16"  # a CUDA graph cannot keep autocast's cache
        return torch.autocast(self.engine.device, torch.bfloat16, in_bf16, False)(
            self.model.stacked(self.engine.device, FusedAttention)
        )

    def _pick_optimiser(self, cell: Cell) -> type[Optimiser]:
        fused = None if self.model.info.no_decay else optimiser_path(OPTIMISERS, cell)  # the kernels decay all weights
        return fused or cell.optimiser

    @classmethod
    def fused_sampler(cls, cells: Sequence[Cell]) -> FusedSampler | None:
        fused = task_path(TASKS, cells[0])
        return fused.make(cells) if fused else None
