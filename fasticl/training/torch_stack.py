"""The `reference` and `triton` back ends: the whole stack in each PyTorch call."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fasticl.cell import Cell
from fasticl.models.base import Pass, Weights, hidden_matrices, parameter_count, parameters_of, views
from fasticl.tasks.base import FusedSampler
from fasticl.tasks.prompts import position_losses
from fasticl.training import capture
from fasticl.training.engines import Engine
from fasticl.training.schedule import hyper, learning_rates
from fasticl.training.stack import Stack, State
from fasticl_kernels import adamw
from fasticl_kernels.muon import muon_update


class TorchStack(Stack):
    """Its buffers never move, so one compiled step and one CUDA graph serve every stack of the shape.

    A short stack is filled up with copies of its last model.
    """

    def __init__(self, engine: Engine, cell: Cell, size: int) -> None:
        super().__init__(engine, cell)
        self._size, self._fused = size, engine.backend == "triton"
        self._parameters = parameters_of(self.model, self.layout)
        self._muon = hidden_matrices(self._parameters) if cell["optimiser"] == "muon" else []
        sampler = self._sampler([cell] * size)
        self._sample = None if sampler is None else sampler.draw
        if sampler is not None:
            self.block = min(256, cell["steps"])
            data = list(sampler.tensors)
        else:  # [block, M, B, ...]
            one_step = self._draw(cell, range(1))
            data = [t.expand(self.block, size, *t.shape) for t in (*one_step[:2], one_step.mask) if t is not None]
        with torch.device(engine.device):
            self._state = State(*(torch.zeros(size, parameter_count(self.model, self.layout)) for _ in range(3)))
            self._hyper, self._seeds = torch.zeros(size, 5), torch.zeros(size, dtype=torch.int64)
            self._step = torch.zeros((), dtype=torch.int64)
            self._rates, self._losses = torch.zeros(self.block, size), torch.zeros(self.block, size)
            self._data = [tensor.to(engine.device).clone(memory_format=torch.contiguous_format) for tensor in data]
        self._take_step: Callable[[], object] | None = None

    def _sampler(self, cells: Sequence[Cell]) -> FusedSampler | None:
        if not self._fused:
            return None
        return cells[0].task.fused_sampler([cell.task for cell in cells], [cell["seed"] for cell in cells], self.batch)

    def buffers(self) -> list[Tensor]:
        """The arguments of `step`."""
        return [*self._state, self._hyper, self._seeds, self._step, self._rates, self._losses, *self._data]

    def _weights(self, flat: Tensor) -> Weights:
        hidden = {parameter.name for parameter in self._parameters if parameter.hidden}
        return {
            name: w.to(self.engine.dtype) if name in hidden else w for name, w in views(flat, self._parameters).items()
        }

    def step(
        self, params: Tensor, mean: Tensor, square: Tensor, hyper: Tensor, seeds: Tensor, step: Tensor,
        rates: Tensor, losses: Tensor, *data: Tensor,
    ) -> None:  # fmt: skip
        """One training step of every model, in place. Nothing in it reads a tensor's value on the host."""
        slot = (step % self.block)[None]
        if self._sample is not None:
            inputs, targets, mask = self._sample(seeds, step, *data)
        else:
            inputs, targets, *masks = (tensor.index_select(0, slot)[0] for tensor in data)
            mask = masks[0] if masks else None
        how = Pass(self._fused, seeds, step)
        with torch.enable_grad():
            flat = params.detach().requires_grad_()
            each = position_losses(self.model.forward(self._weights(flat), inputs, self.layout, how).float(), targets)
            loss = each.mean((1, 2)) if mask is None else (each * mask).sum((1, 2)) / mask.sum((1, 2)).clamp(min=1e-30)
            (grads,) = torch.autograd.grad(loss.sum(), flat)  # models share nothing, so each gets its own gradient

        lr = rates.index_select(0, slot)[0]
        spans = [slice(offset, offset + rows * columns) for offset, rows, columns in self._muon]
        before = [params[:, span].clone() for span in spans]
        norm = how.op(adamw, "adamw")(params, grads, mean, square, hyper, lr, step)
        scale = torch.where(hyper[:, 4] > 0, (hyper[:, 4] / (norm + 1e-6)).clamp(max=1), 1)[:, None]
        for span, old, (_, rows, columns) in zip(spans, before, self._muon):  # AdamW's mean is Muon's momentum
            params[:, span] = muon_update(old, mean[:, span], grads[:, span] * scale, hyper, lr, rows, columns)
        losses.index_copy_(0, slot, torch.where((norm + loss).isfinite(), loss.detach(), torch.nan)[None])
        step.add_(1)

    def _filled(self, items: Sequence) -> list:
        return [*items, *[items[-1]] * (self._size - len(items))]

    def load(self, cells: Sequence[Cell], states: Sequence[State]) -> None:
        super().load(cells, states)
        if self._take_step is None:  # first, because warming up overwrites the buffers
            with self.timing("compiling"):
                self._take_step = capture.prepare(self.step, self.buffers(), self.engine, self.model)
        for index, state in enumerate(self._filled(states)):
            for buffer, values in zip(self._state, state):
                buffer[index].copy_(values)
        self._hyper.copy_(torch.tensor([hyper(cell) for cell in self._filled(cells)]))
        self._seeds.copy_(torch.tensor([cell["seed"] for cell in self._filled(cells)]))
        if sampler := self._sampler(self._filled(cells)):
            for buffer, values in zip(self._data, sampler.tensors):
                buffer.copy_(values)

    def state(self, index: int) -> State:
        return State(*(buffer[index].cpu() for buffer in self._state))

    @torch.no_grad()
    def predict(self, index: int, inputs: Tensor) -> Tensor:
        weights = self._weights(self._state.params[index : index + 1])
        # No more at once than a training step of this stack holds, unless that is very little.
        pieces = inputs.split(max(self.batch * self._size, (1 << 24) // self.model.activations(self.layout)))
        return torch.cat(
            [self.model.forward(weights, x[None], self.layout, Pass(self._fused))[0].float() for x in pieces]
        )

    def _prepare(self, block: range) -> None:
        self._rates.copy_(torch.stack(self._filled([learning_rates(cell, block) for cell in self.cells]), dim=1))
        for index, cell in enumerate(self.cells if self._sample is None else ()):
            prompts = self._draw(cell, block)
            for buffer, values in zip(self._data, (*prompts[:2], prompts.mask)):
                buffer[:, index] = values.unflatten(0, (self.block, self.batch))  # type: ignore[union-attr]

    def _run(self, steps: range) -> Tensor:
        assert self._take_step is not None, "`load` comes first"
        with self.timing("steps"):
            self._step.fill_(steps.start)
            for _ in steps:
                self._take_step()
            first = steps.start % self.block
            return self._losses[first : first + len(steps), : len(self.cells)].T.to("cpu", copy=True)
