"""The interface of a stack in training, whichever back end runs it."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fasticl.cell import Cell
from fasticl.random import Random
from fasticl.tasks.prompts import Prompts
from fasticl.training.engines import Engine
from fasticl_kernels.philox import Stream


class State(NamedTuple):
    """One model's flat buffers, each [P]."""

    params: Tensor
    mean: Tensor
    square: Tensor


class Stack:
    """Models of one shape at one step. Data is drawn a block of steps at a time.

    Blocks start at multiples of their length, which depends on the shape alone. So a task's PyTorch code sees the
    same tensors, and rounds the same way, wherever a run was broken off.
    """

    def __init__(self, engine: Engine, cell: Cell) -> None:
        self.engine, self.model, self.layout, self.batch = engine, cell.model, cell.layout, cell["batch"]
        per_step = self.batch * self.layout.tokens * (3 if self.layout.symbols else self.layout.features)
        self.block = max(1, min((1 << 22 if engine.device == "cuda" else 1 << 18) // per_step, 256, cell["steps"]))
        self.cells: Sequence[Cell] = ()
        self.seconds: dict[str, float] = defaultdict(float)
        self._drawn: range | None = None

    def load(self, cells: Sequence[Cell], states: Sequence[State]) -> None:
        """Puts other models of the same shape in the stack."""
        self.cells, self._drawn = cells, None

    def state(self, index: int) -> State:
        """On the CPU. It may change with the next step."""
        raise NotImplementedError

    def predict(self, index: int, inputs: Tensor) -> Tensor:
        """One model's outputs [count, reads, outputs], without dropout."""
        raise NotImplementedError

    def _prepare(self, block: range) -> None:
        raise NotImplementedError

    def _run(self, steps: range) -> Tensor:
        raise NotImplementedError

    def advance(self, start: int, stop: int) -> Tensor:
        """Trains from `start` to `stop` or to the end of its block, and returns the losses [M, steps taken]."""
        first = start - start % self.block
        block = range(first, first + self.block)
        if block != self._drawn:
            with self.timing("data"):
                self._prepare(block)
            self._drawn = block
        return self._run(range(start, min(stop, block.stop)))

    def _draw(self, cell: Cell, block: range) -> Prompts:
        rng = Random(
            cell["seed"], Stream.TRAIN, block, self.batch, self.engine.backend, torch.device(self.engine.device)
        )
        return cell.task.draw(rng, self.layout)

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - began


def make_stack(engine: Engine, cell: Cell, size: int) -> Stack:
    """An empty stack for up to `size` models like this cell."""
    from fasticl.training.cpu_stack import CpuStack
    from fasticl.training.torch_stack import TorchStack

    return CpuStack(engine, cell) if engine.backend == "cpu" else TorchStack(engine, cell, size)
