"""The interface of a stack in training, whichever back end runs it."""

import dataclasses
import math
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fasticl.grid.cell import Cell
from fasticl.optimisers.base import TrainingState
from fasticl.optimisers.schedule import learning_rates
from fasticl.stacking.extra_state import ExtraState
from fasticl.stacking.model_spec import ModelSpec
from fasticl.tasks.evaluation import Predictor
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.random import Random
from fasticl.tasks.training_set import TrainingSet
from fasticl_kernels.calls import Call
from fasticl_kernels.philox import Stream

FIRST_EVALUATION_STEP = 1 << 30  # past any training step
_PIECE_COST = 1 << 32  # multiply-adds: about a fifth of a second of a core


@dataclasses.dataclass(frozen=True)
class Engine:
    """A back end as it runs here."""

    backend: str
    device: str = "cpu"
    precision: str = "fp32"
    compiled: bool = False
    why: str = "as asked"
    fallback: bool = False  # slower than a user would expect, so `why` is announced

    @property
    def path(self) -> str:
        """What runs the model, in words."""
        if self.backend == "plain":
            return "the reference back end's plain loop, one model at a time"
        if self.backend == "reference":
            return "the compiled reference back end" if self.compiled else "the reference back end"
        general = self.backend == "triton" and self.fallback
        return "plain PyTorch for the model" if general else f"the {self.backend} back end"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32


class FusedSampler(NamedTuple):
    """A sampler that runs inside a GPU's step: `draw(seeds, step, *tensors)` gives inputs, targets and mask."""

    tensors: tuple[Tensor, ...]  # each with the model axis first
    draw: Callable[..., tuple[Tensor, Tensor, Tensor | None]]


class Samplers(Enum):
    """What draws a stack's tests, for the tasks that have a sampler among the kernels."""

    TASKS = "the task's own code"
    DEFINITIONS = "the kernels' definitions"
    KERNELS = "the kernels"


class Logger:
    """How a back end tells what it is doing, and hears that it should stop. This one tells nobody."""

    def __init__(self) -> None:
        self.stop = threading.Event()

    def log(self, message: str) -> None:
        """One line for the user."""

    def track(self, items: Iterable[Any], total: int, what: str) -> Iterable[Any]:
        """The same items, for each of which the user waits."""
        return items


@lru_cache(maxsize=4)
def initial_state(model: ModelSpec, seed: int) -> TrainingState:
    return TrainingState.of_weights(model.initial(seed))


def step_numbers(cell: Cell) -> int:
    """About how many floats one step's prompts take."""
    return cell["batch"] * cell.layout.tokens * (3 if cell.layout.symbols else cell.layout.features)


def block_steps(cell: Cell) -> int:
    """Each block costs about a millisecond under Python's lock, so smaller ones would keep many workers waiting."""
    return max(1, min((1 << 20) // step_numbers(cell), 256, cell["steps"]))


def optimiser_settings(cells: Sequence[Cell]) -> dict[str, Tensor]:
    """The optimiser's fields, each [M, 1]."""
    names = [field.name for field in dataclasses.fields(cells[0].optimiser) if field.name not in ("hidden", "no_decay")]
    return {name: torch.tensor([[cell[name]] for cell in cells], dtype=torch.float64) for name in names}


def previous_learning_rate(cell: Cell) -> float:
    """The last rate of the optimiser whose state the cell goes on with, if it does."""
    if not (cell.origin and cell.first_step and cell.origin.history):
        return math.inf
    stage: dict[str, Any] = {"decay": 1} | cell.origin.history[-1]
    last = range(cell.first_step - 1, cell.first_step)
    return float(learning_rates(stage, last, cell.first_step - stage["steps"]))


class Stack:
    """Models of one shape at one step. Data is drawn a block of steps at a time.

    Blocks start at multiples of their length, which depends on the shape alone. So a task's PyTorch code sees the
    same tensors, and rounds the same way, wherever a run was broken off.
    """

    source: ClassVar[type[Random]] = Random
    samplers: ClassVar[Samplers] = Samplers.TASKS
    joins_evaluations: ClassVar[bool] = True

    @staticmethod
    def why_unavailable() -> str | None:
        """Why this back end cannot run on this machine."""
        return None

    @staticmethod
    def why_no_fast_path(cell: Cell) -> str | None:
        """Why the cell's model would take the general path."""
        return None

    @classmethod
    def refusal(cls, cell: Cell) -> str | None:
        """Why not even the general path can take the cell's model. Finding out may take a build."""
        return None

    @classmethod
    def key(cls, cell: Cell) -> Hashable:
        """Cells of one shape share a stack only if this is equal too."""
        return cls.why_no_fast_path(cell)

    @classmethod
    def tune(cls, engine: Engine, cell: Cell, logger: Logger) -> None:
        """Fits the cell's kernels to this card."""

    @classmethod
    def calls(cls, engine: Engine, cell: Cell, trains: bool) -> list[Call]:
        """Those of the Triton kernels' ops that the cell's tests make, and its steps if it `trains`."""
        return []

    @classmethod
    def divide(cls, engine: Engine, cells: list[Cell]) -> list[list[Cell]]:
        """Cells with equal keys, in the groups that can share a stack on this engine. It may take a while."""
        return [cells]

    def __init__(self, engine: Engine, cell: Cell, size: int) -> None:
        """An empty stack for up to `size` models like this cell."""
        self.engine, self.model, self.layout, self.batch = engine, cell.model, cell.layout, cell["batch"]
        self.block = block_steps(cell)
        self.skipped = cell.steps_before - cell.first_step  # steps of data that the optimiser's count leaves out
        self.between_pieces: Callable[[], None] = lambda: None  # of a test; it may raise to end the test
        self.threads: Callable[[], int] = lambda: 1  # that `cpu` may use just now
        self.logger = Logger()
        self.cells: Sequence[Cell] = ()
        self.seconds: dict[str, float] = defaultdict(float)
        self._drawn: range | None = None
        self._training_sets: dict[TrainingSet, TrainingSet] = {}  # each holds its prompts, which cells may share

    def load(
        self, cells: Sequence[Cell], states: Sequence[TrainingState], extra_states: Sequence[ExtraState] = ()
    ) -> None:
        """Puts other models of the same shape in the stack. Only a plain loop has any use for their `rests`."""
        self.cells, self._drawn, self._training_sets = cells, None, {}

    def state(self, index: int) -> TrainingState:
        """On the CPU. It may change with the next step."""
        raise NotImplementedError

    def extra_state(self, index: int) -> ExtraState | None:
        """None if training cannot change it."""
        return None

    def piece_size(self) -> int:
        """How many prompts a test gives the model at a time."""
        if self.engine.device != "cpu":
            return sys.maxsize
        return 16 * max(_PIECE_COST // (16 * self.layout.tokens * self.model.size), 1)

    def predict(self, index: int, inputs: Tensor) -> Tensor:
        """One model's outputs [count, reads, outputs], as in a test."""
        drops = self.model.info.drops_in_evaluation
        pieces, outputs = inputs.split(self.batch if drops else min(self.piece_size(), len(inputs))), []
        for step, piece in enumerate(pieces, FIRST_EVALUATION_STEP):
            self.between_pieces()
            outputs.append(self._predict(index, piece, step if drops else None))
        return torch.cat(outputs)

    def predict_each(self, indices: Sequence[int], inputs: Tensor) -> Tensor:
        """The outputs of these models, each on its own inputs [M, count, ...]."""
        return torch.stack([self.predict(index, own) for index, own in zip(indices, inputs)])

    def _predict(self, index: int, inputs: Tensor, step: int | None) -> Tensor:
        """`step` counts the masks of any dropout that stays on in tests."""
        raise NotImplementedError

    def predictor(self, index: int, prompts: int) -> Predictor:
        """One model, for its task to test."""
        seed, device = self.cells[index]["seed"], torch.device(self.engine.device)
        return Predictor(partial(self.predict, index), seed, prompts, self.source, device, self.joins_evaluations)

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

    def data_steps(self, steps: range) -> range:
        """A model that goes on from another sees new prompts, even if its optimiser starts again."""
        return range(steps.start + self.skipped, steps.stop + self.skipped)

    def learning_rates(self, cell: Cell, steps: range) -> Tensor:
        return learning_rates(cell.settings, steps, cell.first_step, previous_learning_rate(cell))

    def draw(self, cell: Cell, steps: range) -> Prompts:
        """The batches of these steps, with their inputs packed."""
        if not cell.train_prompts:
            return self._draw_fresh(cell, steps)
        own = TrainingSet(cell.task, self.layout, cell["seed"], cell.train_prompts, self.source, self.engine.device)
        prompts = self._training_sets.setdefault(own, own).batches(steps, self.batch)
        return prompts._replace(inputs=prompts.packed)

    def _draw_fresh(self, cell: Cell, steps: range) -> Prompts:
        """The general path for data: the task's own PyTorch code."""
        rng = self.source(cell["seed"], Stream.TRAIN, steps, self.batch, device=self.engine.device)
        prompts = cell.task.draw(rng, self.layout)
        return prompts._replace(inputs=prompts.packed)

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - began
