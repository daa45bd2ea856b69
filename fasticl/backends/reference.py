"""The `reference` back end: the whole stack in each PyTorch call. It is the general path, and runs any cell."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fasticl.backends import capture
from fasticl.backends.fused_calls import FusedDropout
from fasticl.backends.stack import Engine, FusedSampler, Stack, optimiser_settings
from fasticl.backends.traced_sampler import form_of, traced_sampler
from fasticl.grid.cell import Cell
from fasticl.models.base import Counters, Forward
from fasticl.models.intercept import Intercept
from fasticl.models.rest import Rest
from fasticl.optimisers.base import Optimiser, State
from fasticl.tasks.prompts import mean_loss


class ReferenceStack(Stack):
    """Its buffers never move, so one compiled step and one CUDA graph serve every stack of the shape.

    A short stack is filled up with copies of its last model.
    """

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
        with torch.device(engine.device):
            self.buffers = capture.Buffers(
                state=State(*(torch.zeros(size, self.model.size) for _ in State._fields)),
                settings=optimiser_settings([cell] * size),
                seeds=torch.zeros(size, dtype=torch.int64),
                step=torch.zeros((), dtype=torch.int64),
                rates=torch.zeros(self.block, size),
                losses=torch.zeros(self.block, size),
                data=[tensor.to(engine.device).clone(memory_format=torch.contiguous_format) for tensor in data],
            )
        self._take_step: Callable[[], object] | None = None  # a compiled or captured step

    def _pick_forward(self, cell: Cell) -> Forward:
        return self.model.stacked(self.engine.device, FusedDropout if self.engine.compiled else Intercept)

    def _pick_optimiser(self, cell: Cell) -> type[Optimiser]:
        return cell.optimiser

    def _pick_sampler(self, cells: Sequence[Cell]) -> FusedSampler | None:
        return self.fused_sampler(cells) or (traced_sampler(cells) if self.engine.compiled else None)

    @classmethod
    def fused_sampler(cls, cells: Sequence[Cell]) -> FusedSampler | None:
        return None

    @classmethod
    def divide(cls, engine: Engine, cells: list[Cell]) -> list[list[Cell]]:
        if not engine.compiled or cls.fused_sampler(cells[:1]):
            return [cells]
        groups = defaultdict(list)
        for cell in cells:
            groups[form_of(cell)].append(cell)
        return list(groups.values())

    def step(self, buffers: capture.Buffers) -> None:
        """One training step of every model, in place. Nothing in it reads a tensor's value on the host."""
        slot = (buffers.step % self.block)[None]
        if self._sample is not None:
            step = buffers.step + self.skipped if self.skipped else buffers.step
            inputs, targets, mask = self._sample(buffers.seeds, step, *buffers.data)
        else:
            inputs, targets, *masks = (tensor.index_select(0, slot)[0] for tensor in buffers.data)
            mask = masks[0] if masks else None
        with torch.enable_grad():
            flat = buffers.state.params.detach().requires_grad_()
            outputs = self._forward(self.model.views(flat), inputs, Counters(buffers.seeds, buffers.step))
            loss = mean_loss(outputs.float(), targets, mask)
            (grads,) = torch.autograd.grad(loss.sum(), flat)  # models share nothing, so each gets its own gradient

        optimiser = self._optimiser(self.model.hidden_matrices, self.model.spared, **buffers.settings)
        norm = optimiser.update(buffers.state, grads, buffers.rates.index_select(0, slot).T, buffers.step)
        buffers.losses.index_copy_(0, slot, loss.detach().where((norm.T + loss).isfinite(), torch.nan))
        buffers.step.add_(1)

    def _filled(self, items: Sequence) -> list:
        return [*items, *[items[-1]] * (self._size - len(items))]

    def load(self, cells: Sequence[Cell], states: Sequence[State], rests: Sequence[Rest] = ()) -> None:
        super().load(cells, states)
        if self.engine.compiled and self._take_step is None:  # first, because warming up overwrites the buffers
            with self.timing("compiling"):
                self._take_step = capture.prepare(self.step, self.buffers, self.engine, self.model)
        for index, state in enumerate(self._filled(states)):
            for buffer, values in zip(self.buffers.state, state):
                buffer[index].copy_(values)
        for name, values in optimiser_settings(self._filled(cells)).items():
            self.buffers.settings[name].copy_(values)
        self.buffers.seeds.copy_(torch.tensor([cell["seed"] for cell in self._filled(cells)]))
        if sampler := self._pick_sampler(self._filled(cells)):
            for buffer, values in zip(self.buffers.data, sampler.tensors):
                buffer.copy_(values)

    def state(self, index: int) -> State:
        return State(*(buffer[index].cpu() for buffer in self.buffers.state))

    @torch.no_grad()
    def _predict(self, index: int, inputs: Tensor, step: int | None) -> Tensor:
        weights = self.model.views(self.buffers.state.params[index : index + 1])
        seeds = self.buffers.seeds[index : index + 1]
        counters = None if step is None else Counters(seeds, seeds.new_tensor(step), training=False)
        # No more at once than a training step of this stack holds, unless that is very little.
        pieces = inputs.split(max(self.batch * self._size, (1 << 24) // self.model.activations))
        return torch.cat([self._forward(weights, x[None], counters)[0].float() for x in pieces])

    def _prepare(self, block: range) -> None:
        rates = [self.rates(cell, block) for cell in self.cells]
        self.buffers.rates.copy_(torch.stack(self._filled(rates), dim=1))
        for index, cell in enumerate(self.cells if self._sample is None else ()):
            prompts = self.draw(cell, self.data_steps(block))
            for buffer, values in zip(self.buffers.data, (*prompts[:2], prompts.mask)):
                buffer[:, index] = values.unflatten(0, (self.block, self.batch))  # type: ignore[union-attr]

    def _run(self, steps: range) -> Tensor:
        take_step = self._take_step or (lambda: self.step(self.buffers))
        with self.timing("steps"):
            self.buffers.step.fill_(steps.start)
            for _ in steps:
                take_step()
            first = steps.start % self.block
            return self.buffers.losses[first : first + len(steps), : len(self.cells)].T.to("cpu", copy=True)
