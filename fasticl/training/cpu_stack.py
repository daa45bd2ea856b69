"""The `cpu` back end: one model at a time on one thread, whole blocks of steps in a call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from fasticl.cell import Cell
from fasticl.errors import FasticlError
from fasticl.models.base import hidden_matrices, parameters_of
from fasticl.training.engines import Engine
from fasticl.training.schedule import hyper, learning_rates
from fasticl.training.stack import Stack, State
from fasticl_kernels.cpu import samplers
from fasticl_kernels.cpu.build import BuildError
from fasticl_kernels.cpu.model import Kernel


@contextmanager
def explained() -> Iterator[None]:
    """Gives a failed build its fix."""
    try:
        yield
    except BuildError as error:
        raise FasticlError(f"{error}. Set CXX to another compiler, or use --backend reference.") from error


class CpuStack(Stack):
    def __init__(self, engine: Engine, cell: Cell) -> None:
        super().__init__(engine, cell)
        shape = self.model.shape(self.layout)
        assert shape is not None, "`choose` gives this engine only to models with a body"
        muon = hidden_matrices(parameters_of(self.model, self.layout)) if cell["optimiser"] == "muon" else []
        with self.timing("compiling"), explained():
            self._kernel = Kernel(shape, getattr(self.model, "dropout", 0.0), muon)
            samplers.library()

    def load(self, cells: Sequence[Cell], states: Sequence[State]) -> None:
        super().load(cells, states)
        (self._cell,), (state,) = cells, states
        self._state = State(*(buffer.clone() for buffer in state))

    def state(self, index: int) -> State:
        return self._state

    def predict(self, index: int, inputs: Tensor) -> Tensor:
        return self._kernel.predict(self._state.params, inputs.contiguous())

    def _prepare(self, block: range) -> None:
        self._prompts, self._rates = self._draw(self._cell, block), learning_rates(self._cell, block)

    def _run(self, steps: range) -> Tensor:
        first = steps.start % self.block
        rows = slice(first * self.batch, (first + len(steps)) * self.batch)
        inputs, targets, _, mask = self._prompts[:4]
        batches = inputs[rows], targets[rows], None if mask is None else mask[rows]
        rates = self._rates[first : first + len(steps)]
        losses = self._kernel.train(*self._state, hyper(self._cell), rates, self._cell["seed"], steps.start, *batches)
        for part, seconds in zip(("forward", "backward", "optimiser"), self._kernel.seconds.tolist()):
            self.seconds[part] += seconds
        self._kernel.seconds.zero_()
        return losses[None]
