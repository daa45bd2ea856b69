"""The `reference` backend, which runs the whole stack in each PyTorch call. It is the general path for any device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from fasticl.backends import cuda_graph
from fasticl.backends.buffers import Buffers
from fasticl.backends.fused_calls import FusedDropout
from fasticl.backends.memory import evaluation_piece_size
from fasticl.backends.stack import (
    FIRST_EVALUATION_STEP,
    Engine,
    FusedSampler,
    Samplers,
    Stack,
    initial_state,
    optimiser_settings,
)
from fasticl.backends.step_check import StepCheck
from fasticl.backends.traced_sampler import form_of, traced_sampler
from fasticl.grid.cell import Cell
from fasticl.interception.calls import Intercept
from fasticl.optimisers.base import Optimiser, TrainingState
from fasticl.optimisers.schedule import SCHEDULE_SETTINGS
from fasticl.stacking.extra_state import ExtraState
from fasticl.stacking.model_spec import DropoutCounters, Forward, ModelSpec, StackOutputs
from fasticl.tasks.prompts import mean_loss, position_losses
from fasticl_kernels import internals
from fasticl_kernels.calls import Call, record_calls

# Like `Forward`, but it takes the flat buffer [M, P] in place of named weights.
FlatForward = Callable[[Tensor, Tensor, DropoutCounters | None], StackOutputs]


def _on_views(
    model: ModelSpec, forward: Forward, flat: Tensor, inputs: Tensor, counters: DropoutCounters | None
) -> StackOutputs:
    return forward(model.views(flat), inputs, counters)


def _fake_tensors() -> AbstractContextManager[object]:
    """Return a context in which ops compute nothing, or one in which they run as usual if PyTorch offers none."""
    with internals.optional("a dry run on fake tensors"):
        from torch._subclasses import FakeTensorMode

        return FakeTensorMode(allow_non_fake_inputs=True)
    return nullcontext()


class ReferenceStack(Stack):
    """Trains a stack on tensors that have the model axis first.

    The buffers are never reallocated, so one compiled step and one CUDA graph serve every set of cells of this shape. A
    stack with fewer than `size` cells is padded with copies of its last model.
    """

    samplers = Samplers.DEFINITIONS

    def __init__(self, engine: Engine, cell: Cell, size: int) -> None:
        super().__init__(engine, cell, size)
        self._size, self._forward, self._optimiser = size, self._pick_forward(cell), self._pick_optimiser(cell)
        sampler = self._pick_sampler([cell] * size)
        self._sample = None if sampler is None else sampler.draw
        if sampler is not None:
            self.block = min(256, cell["steps"])
            data = list(sampler.tensors)
        else:  # [block, M, B, ...]
            one_step = self.draw(cell, range(1))
            data = [t.expand(self.block, size, *t.shape) for t in (*one_step[:2], one_step.mask) if t is not None]
        tables = self._optimiser.tables(self.model.hidden_matrices, self.model.size)
        tables = {name: table.to(engine.device).repeat(size, *[1] * table.ndim) for name, table in tables.items()}
        with torch.device(engine.device):
            self.buffers = Buffers(
                state=TrainingState(*(torch.zeros(size, self.model.size) for _ in TrainingState._fields)),
                settings=optimiser_settings([cell] * size) | tables,
                seeds=torch.zeros(size, dtype=torch.int64),
                step=torch.zeros((), dtype=torch.int64),
                learning_rates=torch.zeros(self.block, size),
                losses=torch.zeros(self.block, size),
                data=[tensor.to(engine.device).clone(memory_format=torch.contiguous_format) for tensor in data],
            )
        self._take_step: Callable[[], object] | None = None  # a compiled or captured step
        self._is_prepared = not engine.compiled
        self._on_host: TrainingState | None = None

    def _pick_forward(self, cell: Cell) -> FlatForward:
        return partial(_on_views, self.model, self._general_forward())

    def _general_forward(self) -> Forward:
        return self.model.stacked(self.engine.device, FusedDropout if self.engine.compiled else Intercept)

    @classmethod
    def compiles(cls, cell: Cell) -> bool:
        """Return whether the cell's step has few enough ops for torch.compile."""
        return cell.model.compiles

    @classmethod
    def calls(cls, engine: Engine, cell: Cell, trains: bool) -> list[Call]:
        """Record the calls in a dry run. A step that can be compiled runs on fake tensors, so nothing is built yet."""
        if engine.backend == "reference" and not engine.compiled:
            return []
        stack = cls(engine, cell, 1)
        inputs = cell.model.examples(2)[None].to(engine.device)
        stack.buffers.state.params.copy_(initial_state(cell.model, cell["seed"]).params)
        fake = _fake_tensors() if cls.compiles(cell) else nullcontext()
        with record_calls() as calls, fake:
            stack.predict_each([0], inputs)
            if trains:
                stack.step(stack.buffers)
        return calls

    def _pick_optimiser(self, cell: Cell) -> type[Optimiser]:
        return cell.optimiser

    def _pick_sampler(self, cells: Sequence[Cell]) -> FusedSampler | None:
        """Return a sampler that runs inside the step, or None if each block's prompts must be drawn beforehand."""
        if cells[0].train_prompts:
            return None
        return self.fused_sampler(cells) or (
            traced_sampler(cells, self.engine.device) if self.engine.compiled else None
        )

    @classmethod
    def fused_sampler(cls, cells: Sequence[Cell]) -> FusedSampler | None:
        """Return the hand-written sampler for these cells, or None if this backend has none."""
        return None

    @classmethod
    def divide(cls, engine: Engine, cells: list[Cell]) -> list[list[Cell]]:
        if not engine.compiled or cells[0].train_prompts or cls.fused_sampler(cells[:1]):
            return [cells]
        groups = defaultdict(list)
        for cell in cells:
            groups[form_of(cell, engine.device)].append(cell)
        return list(groups.values())

    def step(self, buffers: Buffers) -> None:
        """Take one training step of every model, in place. Nothing here reads a tensor's value on the host."""
        slot = (buffers.step % self.block)[None]
        if self._sample is not None:
            step = buffers.step + self.skipped_steps if self.skipped_steps else buffers.step
            inputs, targets, mask = self._sample(buffers.seeds, step, *buffers.data)
        else:
            inputs, targets, *masks = (tensor.index_select(0, slot)[0] for tensor in buffers.data)
            mask = masks[0] if masks else None
        with torch.enable_grad():
            flat = buffers.state.params.detach().requires_grad_()
            outputs, penalty = self._forward(flat, inputs, DropoutCounters(buffers.seeds, buffers.step))
            loss = mean_loss((self.loss.for_stack if self.loss else position_losses)(outputs.float(), targets), mask)
            loss = loss if penalty is None else loss + penalty
            (grads,) = torch.autograd.grad(loss.sum(), flat)  # models share nothing, so each gets its own gradient
        buffers.losses.index_copy_(0, slot, loss.detach()[None])  # before the update: see cuda_graph.INDUCTOR_OPTIONS

        optimiser = self._optimiser(self.model.hidden_matrices, self.model.info.no_decay, **buffers.settings)
        norm = optimiser.update(buffers.state, grads, buffers.learning_rates.index_select(0, slot).T, buffers.step)
        # A gradient that is not finite turns the recorded loss into NaN.
        buffers.losses.index_add_(0, slot, torch.where(norm.T.isfinite(), 0.0, torch.nan))
        buffers.step.add_(1)

    def _padded(self, items: Sequence) -> list:
        return [*items, *[items[-1]] * (self._size - len(items))]

    def load(
        self, cells: Sequence[Cell], states: Sequence[TrainingState], extra_states: Sequence[ExtraState] = ()
    ) -> None:
        super().load(cells, states, extra_states)
        self._fill(cells, states)
        if not self._is_prepared:
            with self.timing("compiling"):
                self._take_step = self._faster_step()
            self._is_prepared = True
            self._fill(cells, states)  # the warm-up and the check have overwritten the buffers

    def _faster_step(self) -> Callable[[], object] | None:
        """Return a compiled or captured step that matches the eager one, or None if there is none."""
        compiles = self.compiles(self.cells[0])
        if not compiles and self.engine.device != "cuda":
            return None
        self._prepare(range(self.block))  # so that each model and each step of the check has its own prompts
        check = StepCheck(
            partial(self.step, self.buffers), self.buffers, self.model, self.engine.precision, self.logger
        )
        return cuda_graph.prepare(self.step, self.buffers, self.engine, compiles, self.logger, check)

    def _fill(self, cells: Sequence[Cell], states: Sequence[TrainingState]) -> None:
        """Copy the cells' states, optimiser settings, seeds and sampler tensors into the buffers."""
        self._on_host = None
        for buffer, rows in zip(self.buffers.state, zip(*self._padded(states))):
            buffer.copy_(torch.stack(rows))
        for name, values in optimiser_settings(self._padded(cells)).items():
            self.buffers.settings[name].copy_(values)
        self.buffers.seeds.copy_(torch.tensor([cell["seed"] for cell in self._padded(cells)]))
        if sampler := self._pick_sampler(self._padded(cells)):
            for buffer, values in zip(self.buffers.data, sampler.tensors):
                buffer.copy_(values)

    def state(self, index: int) -> TrainingState:
        """Return one model's state from a CPU copy of the whole stack, which later steps do not change."""
        self._on_host = self._on_host or TrainingState(*(buffer.to("cpu", copy=True) for buffer in self.buffers.state))
        return TrainingState(*(buffer[index] for buffer in self._on_host))

    def _buffers(self) -> TrainingState:
        return self.buffers.state

    def predict(self, index: int, inputs: Tensor) -> Tensor:
        return self.predict_each([index], inputs[None])[0]

    @torch.no_grad()
    def predict_each(self, indices: Sequence[int], inputs: Tensor) -> Tensor:
        """Run the chosen models together. The fewer they are, the more prompts each takes at a time.

        If dropout stays on in evaluation, each piece is one batch, because the masks are numbered by batch.
        """
        prompts = evaluation_piece_size(self.model, self.batch) * (self._size // len(indices))
        chosen, drops, outputs = torch.tensor(indices, device=inputs.device), self.model.info.drops_in_evaluation, []
        flat, seeds = self.buffers.state.params[chosen], self.buffers.seeds[chosen]
        for step, piece in enumerate(inputs.split(self.batch if drops else prompts, 1), FIRST_EVALUATION_STEP):
            self.between_pieces()
            counters = DropoutCounters(seeds, seeds.new_full((), step), training=False) if drops else None
            outputs.append(self._forward(flat, piece, counters).outputs.float())
        return torch.cat(outputs, 1)

    def _prepare(self, block: range) -> None:
        schedules = [(*(cell[name] for name in SCHEDULE_SETTINGS), cell.origin and cell.id) for cell in self.cells]
        learning_rates = {
            schedule: self.learning_rates(cell, block) for schedule, cell in dict(zip(schedules, self.cells)).items()
        }
        self.buffers.learning_rates.copy_(
            torch.stack(self._padded([learning_rates[schedule] for schedule in schedules]), dim=1)
        )
        for index, cell in enumerate(self.cells if self._sample is None else ()):
            prompts = self.draw(cell, self.data_steps(block))
            for buffer, values in zip(self.buffers.data, (*prompts[:2], prompts.mask)):
                buffer[:, index] = values.unflatten(0, (self.block, self.batch))  # type: ignore[union-attr]

    def _run(self, steps: range) -> Tensor:
        take_step = self._take_step or (lambda: self.step(self.buffers))
        self._on_host = None
        with self.timing("steps"):
            self.buffers.step.fill_(steps.start)
            for _ in steps:
                take_step()
            first = steps.start % self.block
            return self.buffers.losses[first : first + len(steps), : len(self.cells)].T.to("cpu", copy=True)
