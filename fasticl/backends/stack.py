"""Defines `Stack`, the interface that every backend implements, and the types and helpers that the backends share."""

import dataclasses
import math
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fasticl.grid.cell import Cell
from fasticl.optimisers.base import TrainingState
from fasticl.optimisers.schedule import learning_rates
from fasticl.process import GLOBAL_STATE
from fasticl.stacking.extra_state import ExtraState
from fasticl.stacking.model_spec import ModelSpec
from fasticl.stacking.user_optimiser import FlatOptimiser
from fasticl.tasks.evaluation import Predictor
from fasticl.tasks.hooks import is_built_in
from fasticl.tasks.prompts import Prompts, map_tensors
from fasticl.tasks.random import Random
from fasticl.tasks.training_set import TrainingSet
from fasticl_kernels.calls import Call
from fasticl_kernels.philox import Stream

FIRST_EVALUATION_STEP = 1 << 30  # an evaluation's dropout counter starts here, past any training step
_PIECE_COST = 1 << 32  # multiply-adds in one piece of an evaluation: about a fifth of a second on one core


@dataclasses.dataclass(frozen=True)
class Engine:
    """A backend together with the device and precision that it uses on this machine."""

    backend: str
    device: str = "cpu"
    precision: str = "fp32"
    compiled: bool = False  # whether the step goes through torch.compile and a CUDA graph, where it can
    why: str = "as requested"  # the reason for this choice, for messages
    fallback: bool = False  # true if this is slower than a user would expect, in which case `why` is printed

    @property
    def path(self) -> str:
        """A phrase for messages that names what runs the model, such as "the cpu backend"."""
        if self.backend == "plain":
            return "the reference backend's plain loop, one model at a time"
        if self.backend == "reference":
            return "the compiled reference backend" if self.compiled else "the reference backend"
        general = self.backend == "triton" and self.fallback
        return "plain PyTorch for the model" if general else f"the {self.backend} backend"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32


class FusedSampler(NamedTuple):
    """A sampler that runs inside a GPU's step: `draw(seeds, step, *tensors)` returns inputs, targets and mask."""

    tensors: tuple[Tensor, ...]  # each with the model axis first
    draw: Callable[..., tuple[Tensor, Tensor, Tensor | None]]


class Samplers(Enum):
    """Selects the code that draws a stack's evaluation prompts, for the tasks that have a sampler kernel."""

    TASKS = "the task's own code"
    DEFINITIONS = "the kernels' reference implementations"
    KERNELS = "the kernels"


class Logger:
    """Receives a backend's messages and progress, and holds the event that stops it. This base class prints nothing."""

    def __init__(self) -> None:
        self.stop = threading.Event()

    def log(self, message: str) -> None:
        """Show one line to the user."""

    def track(self, items: Iterable[Any], total: int, what: str) -> Iterable[Any]:
        """Return the same items, and show progress, labelled `what`, as they are consumed."""
        return items


@lru_cache(maxsize=4)
def initial_state(model: ModelSpec, seed: int) -> TrainingState:
    """Return a model's state before training. The result is cached, so do not change it in place."""
    return TrainingState.of_weights(model.initial(seed))


def floats_per_step(cell: Cell) -> int:
    """Return roughly how many floats the prompts of one step occupy."""
    return cell["batch"] * cell.layout.tokens * (3 if cell.layout.symbols else cell.layout.features)


def block_steps(cell: Cell) -> int:
    """Return the number of steps in a block, whose prompts are drawn together.

    Each block holds Python's global lock for about a millisecond, so smaller blocks would keep many workers waiting.
    """
    return max(1, min((1 << 20) // floats_per_step(cell), 256, cell["steps"]))


def optimiser_settings(cells: Sequence[Cell]) -> dict[str, Tensor]:
    """Return the settings that the cells' optimiser takes as fields, each as a tensor [M, 1]."""
    names = [field.name for field in dataclasses.fields(cells[0].optimiser) if field.name not in ("hidden", "no_decay")]
    return {name: torch.tensor([[cell[name]] for cell in cells], dtype=torch.float64) for name in names}


def previous_learning_rate(cell: Cell) -> float:
    """Return the last learning rate of the optimiser whose state the cell inherits, or infinity if it inherits none."""
    if not (cell.origin and cell.first_step and cell.origin.history):
        return math.inf
    stage: dict[str, Any] = {"decay": 1} | cell.origin.history[-1]
    last = range(cell.first_step - 1, cell.first_step)
    return float(learning_rates(stage, last, cell.first_step - stage["steps"]))


class Stack:
    """Trains and evaluates models of one shape, which are all at the same step.

    Prompts are drawn for a block of steps at a time. A block starts at a multiple of its length, which depends only on
    the shape. A task's PyTorch code therefore sees the same tensors, and rounds in the same way, wherever a run was
    interrupted.
    """

    source: ClassVar[type[Random]] = Random  # generates the tasks' random numbers
    samplers: ClassVar[Samplers] = Samplers.TASKS
    joins_evaluations: ClassVar[bool] = True  # whether several evaluation conditions may share a batch

    @staticmethod
    def why_unavailable() -> str | None:
        """Return why this backend cannot run on this machine, or None if it can."""
        return None

    @staticmethod
    def why_no_fast_path(cell: Cell) -> str | None:
        """Return why the cell's model takes the general path, or None if it does not or the backend has one path."""
        return None

    @classmethod
    def why_unsupported(cls, cell: Cell) -> str | None:
        """Return why even the general path cannot run the cell's model, or None. This may compile the model."""
        return None

    @classmethod
    def key(cls, cell: Cell) -> Hashable:
        """Return a value that must be equal, as well as their shapes, for two cells to share a stack."""
        return cls.why_no_fast_path(cell)

    @classmethod
    def tune(cls, engine: Engine, cell: Cell, logger: Logger) -> None:
        """Tune the cell's kernels for this GPU."""

    @classmethod
    def calls(cls, engine: Engine, cell: Cell, trains: bool) -> list[Call]:
        """Return the calls to Triton ops that the cell makes in evaluation, and also in training if `trains`."""
        return []

    @classmethod
    def divide(cls, engine: Engine, cells: list[Cell]) -> list[list[Cell]]:
        """Split cells with equal keys into groups that can share a stack on this engine. This may be slow."""
        return [cells]

    def __init__(self, engine: Engine, cell: Cell, size: int) -> None:
        """Create an empty stack for up to `size` models with the shape of `cell`."""
        self.engine, self.model, self.layout, self.batch = engine, cell.model, cell.layout, cell["batch"]
        self.block = block_steps(cell)
        self.skipped_steps = cell.steps_before - cell.first_step  # earlier steps that the optimiser does not count
        self.between_pieces: Callable[[], None] = lambda: None  # called during an evaluation; may raise to stop it
        self.threads: Callable[[], int] = lambda: 1  # returns how many threads `cpu` may use at the moment
        self.logger = Logger()
        self.cells: Sequence[Cell] = ()
        self.seconds: dict[str, float] = defaultdict(float)
        self._drawn: range | None = None
        self._training_sets: dict[TrainingSet, TrainingSet] = {}  # cells with equal sets share the cached prompts
        self.loss, self._has_user_optimiser = cell.loss, cell.pairing.optimiser is not None

    def load(
        self, cells: Sequence[Cell], states: Sequence[TrainingState], extra_states: Sequence[ExtraState] = ()
    ) -> None:
        """Replace the stack's models with others of the same shape. `extra_states` defaults to the initial ones."""
        self.cells, self._drawn, self._training_sets = cells, None, {}
        self._extra_states = extra_states
        self._user_optimisers: list[FlatOptimiser] = []  # made at the first step

    def state(self, index: int) -> TrainingState:
        """Return one model's weights and optimiser state, on the CPU. The next step may change them in place."""
        raise NotImplementedError

    def extra_state(self, index: int) -> ExtraState:
        """Return one model's state outside the flat buffer. Only the plain loop and a user's optimiser change it."""
        loaded = self._extra_states[index] if self._extra_states else self.model.extra_state(self.cells[index]["seed"])
        if not self._user_optimisers:
            return loaded
        return dataclasses.replace(loaded, optimiser=self._user_optimisers[index].state())

    def piece_size(self) -> int:
        """Return how many prompts an evaluation passes to the model at a time."""
        if self.engine.device != "cpu":
            return sys.maxsize
        return 16 * max(_PIECE_COST // (16 * self.layout.tokens * self.model.size), 1)

    def predict(self, index: int, inputs: Tensor) -> Tensor:
        """Return one model's outputs [count, reads, outputs] in evaluation mode."""
        drops = self.model.info.drops_in_evaluation
        pieces, outputs = inputs.split(self.batch if drops else min(self.piece_size(), len(inputs))), []
        for step, piece in enumerate(pieces, FIRST_EVALUATION_STEP):
            self.between_pieces()
            outputs.append(self._predict(index, piece, step if drops else None))
        return torch.cat(outputs)

    def predict_each(self, indices: Sequence[int], inputs: Tensor) -> Tensor:
        """Return the outputs of the models at `indices`, each on its own row of `inputs` [M, count, ...]."""
        return torch.stack([self.predict(index, prompts) for index, prompts in zip(indices, inputs)])

    def _predict(self, index: int, inputs: Tensor, step: int | None) -> Tensor:
        """Run one piece. `step` is the counter of any dropout that stays on in evaluation, and otherwise None."""
        raise NotImplementedError

    def predictor(self, index: int, prompts: int) -> Predictor:
        """Wrap one model in the `Predictor` through which its task evaluates it."""

        def predict(inputs: Tensor) -> Tensor:
            return self.predict(index, inputs.to(self.engine.device)).to(inputs.device)

        seed, (source, device) = self.cells[index]["seed"], self._sampling(self.cells[index])
        return Predictor(predict, self.layout, seed, prompts, source, torch.device(device), self.joins_evaluations)

    def _sampling(self, cell: Cell) -> tuple[type[Random], str]:
        """Return the source of random numbers and the device with which the cell's task runs its own code.

        A user-defined task always runs on the CPU, where it was checked, and where its globals and caches are.
        """
        if self.engine.device == "cpu" or is_built_in(cell.task):
            return self.source, self.engine.device
        return Random, "cpu"

    def _prepare(self, block: range) -> None:
        """Draw the prompts and compute the learning rates for a block of steps."""
        raise NotImplementedError

    def _run(self, steps: range) -> Tensor:
        """Take these steps, which lie in the prepared block, and return the losses [M, steps]."""
        raise NotImplementedError

    def _run_with_user_optimisers(self, steps: range) -> Tensor:
        """Take steps whose update rule only keeps the gradients, and apply each cell's optimiser to them on the CPU."""
        state = self._buffers()
        weights = state.params.cpu()  # on the CPU, this is no copy
        if not self._user_optimisers:
            self._user_optimisers = [
                FlatOptimiser(spec, self.model, cell["seed"], weights[index], self.extra_state(index).optimiser)
                for index, cell in enumerate(self.cells)
                if (spec := cell.user_optimiser)
            ]
            for optimiser, row in zip(self._user_optimisers, weights):  # a constructor may change the weights
                optimiser.write_weights(row)
            state.params.copy_(weights)
        factors, losses = [(self.learning_rates(cell, steps).double() / cell["lr"]).tolist() for cell in self.cells], []
        for taken, step in enumerate(steps):
            losses.append(self._run(range(step, step + 1)))
            with self.timing("optimiser"):
                gradients = state.exp_avg.cpu()
                for index, (loss,) in enumerate(losses[-1].tolist()):
                    if math.isfinite(loss):
                        self._user_optimisers[index].step(gradients[index], step, factors[index][taken])
                        self._user_optimisers[index].write_weights(weights[index])
                state.params.copy_(weights)
        return torch.cat(losses, 1)

    def _buffers(self) -> TrainingState:
        """Return the weights and optimiser state [M, P] on which the stack's steps work."""
        raise NotImplementedError

    def advance(self, start: int, stop: int) -> Tensor:
        """Train from `start` to `stop` or to the end of the block, and return the losses [M, steps taken]."""
        first = start - start % self.block
        block = range(first, first + self.block)
        if block != self._drawn:
            with self.timing("data"):
                self._prepare(block)
            self._drawn = block
        steps = range(start, min(stop, block.stop))
        if not self._has_user_optimiser:
            return self._run(steps)
        # Threads that interleave small PyTorch ops slow each other, so they take turns, except in the C++ kernels.
        with GLOBAL_STATE:
            return self._run_with_user_optimisers(steps)

    def data_steps(self, steps: range) -> range:
        """Map the optimiser's steps to those of the data, so that a warm-started model always sees new prompts."""
        return range(steps.start + self.skipped_steps, steps.stop + self.skipped_steps)

    def learning_rates(self, cell: Cell, steps: range) -> Tensor:
        return learning_rates(cell.settings, steps, cell.first_step, previous_learning_rate(cell))

    def draw(self, cell: Cell, steps: range) -> Prompts:
        """Return the training batches of these steps, with their inputs packed."""
        if not cell.train_prompts:
            return self._draw_fresh(cell, steps)
        training_set = TrainingSet(cell.task, self.layout, cell["seed"], cell.train_prompts, *self._sampling(cell))
        return self._for_model(self._training_sets.setdefault(training_set, training_set).batches(steps, self.batch))

    def _draw_fresh(self, cell: Cell, steps: range) -> Prompts:
        """Draw new prompts with the task's own PyTorch code, which is the general path for data."""
        source, device = self._sampling(cell)
        rng = source(cell["seed"], Stream.TRAIN, steps, self.batch, device=device)
        return self._for_model(cell.task.draw(rng, self.layout))

    def _for_model(self, prompts: Prompts) -> Prompts:
        """Pack the inputs, put what a user-defined loss reads in place of the targets, and move all to the device."""
        targets = self.loss.pack(prompts) if self.loss else prompts.targets
        packed = prompts._replace(inputs=prompts.packed, targets=targets, extras={})
        return map_tensors(lambda tensor: tensor.to(self.engine.device), packed)

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Add the time spent inside the `with` block to `self.seconds[part]`."""
        began = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - began
