"""The `cpu` back end: one model at a time, whole blocks of steps in a call."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl.backends.compiler.build import compiled
from fasticl.backends.cpu.samplers import TASKS
from fasticl.backends.cpu.shared_prefix import Sharing, joined, sharing_of
from fasticl.backends.fast_path import FastPath, Settings, optimiser_path, task_path, why_no_model_path
from fasticl.backends.stack import Engine, Stack, optimiser_settings
from fasticl.errors import BackendError
from fasticl.grid.cell import Cell
from fasticl.optimisers.base import Matrix, TrainingState
from fasticl.stacking.extra_state import ExtraState
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.random import Random
from fasticl_kernels.cpu import build, samplers
from fasticl_kernels.cpu.model import Hyper, Kernel, Shape, fits_half_a_vector, hand_written


def _transformer(settings: Settings) -> tuple[Any, ...]:
    hidden = settings["width"] * settings["mlp_ratio"]
    switches = (
        settings["qkv_bias"],
        settings["dropout"] > 0,
        settings["embed_dropout"],
        settings["activation"] == "gelu",
    )
    local_layers = settings["local_layers"]
    return "Transformer", settings["width"], settings["layers"], settings["heads"], hidden, *switches, local_layers


def _mamba(settings: Settings) -> tuple[Any, ...]:
    mixer = (
        settings["expand"] * settings["width"],
        settings["state"],
        settings["conv"],
        math.ceil(settings["width"] / 16),
    )
    return "Mamba", settings["width"], settings["layers"], *mixer, settings["block"] == "residual"


_ENDS = {"read_in": ("plain", "torch"), "read_out": ("plain", "torch")}
# Each gives a C++ class template, and its arguments.
MODELS: dict[str, FastPath[Callable[[Settings], tuple[Any, ...]]]] = {
    "transformer": FastPath(
        _transformer,
        "layers width heads dropout embed_dropout test_dropout qkv_bias local_layers "
        "init_scale embed_std readout_std scale_residuals",
        mlp_ratio=range(1, 65),
        activation=("relu", "gelu"),
        init=("fixed", "fan-in"),
        first_head=("random", "previous"),
        **_ENDS,
    ),
    "mamba": FastPath(_mamba, "layers width state conv expand", block=("residual", "bare"), **_ENDS),
    "lstm": FastPath(lambda settings: ("Recurrent", settings["width"], settings["layers"], 4), "layers width", **_ENDS),
    "gru": FastPath(lambda settings: ("Recurrent", settings["width"], settings["layers"], 3), "layers width", **_ENDS),
}


class KernelOptimiser(NamedTuple):
    """The optimiser's settings as the C++ kernel takes them.

    optimiser.h implements AdamW, Muon and SGD. Any other update rule needs C++ code before it gets a row.
    """

    hyper: Hyper
    muon_matrices: Sequence[Matrix]  # the matrices that Muon updates in place of AdamW


def _adamw(cell: Cell) -> KernelOptimiser:
    hyper = Hyper(
        one_minus_beta1=1 - cell["beta1"],
        one_minus_beta2=1 - cell["beta2"],
        eps=cell["eps"],
        weight_decay=cell["weight_decay"],
        clip=cell["clip"],
        is_sgd=False,
    )
    return KernelOptimiser(hyper, muon_matrices=[])


def _muon(cell: Cell) -> KernelOptimiser:
    return _adamw(cell)._replace(muon_matrices=cell.model.hidden_matrices)


def _sgd(cell: Cell) -> KernelOptimiser:
    return KernelOptimiser(Hyper(weight_decay=cell["weight_decay"], clip=cell["clip"], is_sgd=True), muon_matrices=[])


OPTIMISERS: dict[str, FastPath[Callable[[Cell], KernelOptimiser]]] = {
    "adamw": FastPath(_adamw, "beta1 beta2 eps weight_decay clip"),
    "muon": FastPath(_muon, "beta1 beta2 eps weight_decay clip"),
    "sgd": FastPath(_sgd, "beta1 beta2 eps weight_decay clip"),
}


def shape_of(cell: Cell, sharing: Sharing | None = None) -> Shape:
    """A hand-written body where there is one, and otherwise the compiled module. Only the first can share a prefix."""
    if why_no_model_path(MODELS, cell):
        shape = compiled(cell.model)
        assert isinstance(shape, Shape), f"{shape}, so `choose` picks another back end"
        return shape
    body, *arguments = MODELS[cell["model"]].code(dict(cell.model.settings))
    table = "embed.bias" not in cell.model.shapes
    layout = cell.layout._replace(tokens=sharing.tokens, reads=range(sharing.tokens)) if sharing else cell.layout
    code = hand_written(body, arguments, table, sharing or [layout.tokens])
    sequences = cell["batch"] // sharing.queries if sharing else cell["batch"]
    return Shape(code, *layout.packed, half_vectors=fits_half_a_vector(sequences))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except build.BuildError as error:
        raise BackendError(f"{error}.") from error


@_explained()
def build_samplers() -> None:
    samplers.library()


def describe_builds() -> str:
    return f"built by {build.toolchain()[0][0]}, cached in {build.cache_folder()}"


class NativeRandom(Random):
    _words, _normals = staticmethod(samplers.words), staticmethod(samplers.normals)


class CpuStack(Stack):
    source = NativeRandom

    @staticmethod
    def why_unavailable() -> str | None:
        try:
            build.check()
        except build.BuildError as error:
            return str(error)
        return None

    @staticmethod
    def why_no_fast_path(cell: Cell) -> str | None:
        return why_no_model_path(MODELS, cell)

    @classmethod
    def refusal(cls, cell: Cell) -> str | None:
        found = cls.why_no_fast_path(cell) and compiled(cell.model)
        return found if isinstance(found, str) else None

    @classmethod
    def key(cls, cell: Cell) -> tuple[Any, ...]:
        return cls.why_no_fast_path(cell), optimiser_path(OPTIMISERS, cell)

    def __init__(self, engine: Engine, cell: Cell, size: int) -> None:
        super().__init__(engine, cell, size)
        self._fused_optimiser = optimiser_path(OPTIMISERS, cell)
        self._muon = self._fused_optimiser(cell).muon_matrices if self._fused_optimiser else []
        self._dropout = 0.0 if self.why_no_fast_path(cell) else dict(self.model.settings).get("dropout", 0.0)
        self._can_share = not (
            self.why_no_fast_path(cell) or self._dropout
        )  # each prompt drops its own parts of a prefix
        self._cell, self._kernels = cell, dict[Sharing | None, Kernel]()
        with self.timing("compiling"):
            build_samplers()
        self._kernel_for(None)
        self._kernel_for(self._sharing(self.draw(cell, range(1))))

    def _sharing(self, prompts: Prompts) -> Sharing | None:
        return sharing_of(prompts, self.batch) if self._can_share else None

    def _kernel_for(self, sharing: Sharing | None) -> Kernel:
        if sharing not in self._kernels:
            with self.timing("compiling"), _explained():
                shape = shape_of(self._cell, sharing)
                self._kernels[sharing] = Kernel(shape, self._dropout, self._muon, self.model.info.no_decay)
        return self._kernels[sharing]

    def load(
        self, cells: Sequence[Cell], states: Sequence[TrainingState], extra_states: Sequence[ExtraState] = ()
    ) -> None:
        super().load(cells, states)
        (self._cell,), (state,) = cells, states
        self._state = TrainingState(*(buffer.clone() for buffer in state))

    def state(self, index: int) -> TrainingState:
        return self._state

    def _predict(self, index: int, inputs: Tensor, step: int | None) -> Tensor:
        return self._kernel_for(None).predict(self._state.params, inputs.contiguous(), self._cell["seed"], step)

    def _draw_fresh(self, cell: Cell, steps: range) -> Prompts:
        return (task_path(TASKS, cell) or super()._draw_fresh)(cell, steps)

    def _prepare(self, block: range) -> None:
        prompts, self._rates = self.draw(self._cell, self.data_steps(block)), self.learning_rates(self._cell, block)
        sharing = self._sharing(prompts)
        self._prompts = joined(prompts, self.layout, sharing) if sharing else prompts
        self._kernel = self._kernel_for(sharing)

    def _batches(self, steps: range) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs, targets, _, mask = self._prompts[:4]
        first, sequences = steps.start % self.block, len(inputs) // self.block
        rows = slice(first * sequences, (first + len(steps)) * sequences)
        return inputs[rows], targets[rows], None if mask is None else mask[rows]

    def _run(self, steps: range) -> Tensor:
        cell, rates = self._cell, self._rates[steps.start % self.block :][: len(steps)]
        if not self._fused_optimiser:
            return torch.stack([self._plain_step(step, rate) for step, rate in zip(steps, rates)])[None]
        hyper, batches = self._fused_optimiser(cell).hyper, self._batches(steps)
        losses = self._kernel.train(*self._state, hyper, rates, cell["seed"], steps.start, *batches, self.threads())
        for part, seconds in zip(("forward", "backward", "optimiser"), self._kernel.seconds.tolist()):
            self.seconds[part] += seconds
        self._kernel.seconds.zero_()
        return losses[None]

    def _plain_step(self, step: int, rate: Tensor) -> Tensor:
        """The general path for an optimiser: its own PyTorch code, on the kernel's gradient."""
        batch = self._batches(range(step, step + 1))
        loss, grads = self._kernel.gradients(self._state.params, *batch, self._cell["seed"], step)
        optimiser = self._cell.optimiser(
            self.model.hidden_matrices, self.model.info.no_decay, **optimiser_settings(self.cells)
        )
        stacked = TrainingState(*(buffer[None] for buffer in self._state))
        norm = optimiser.update(stacked, grads[None], rate.view(1, 1), torch.tensor(step))
        return loss.where(norm[0, 0].isfinite(), torch.nan)
