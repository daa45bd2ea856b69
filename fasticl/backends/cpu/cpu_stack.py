"""The `cpu` backend, which trains one model at a time and takes a whole block of steps in each call to C++."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl.backends.compiler.build import Shared, cached_shared, compiled, compiled_loss
from fasticl.backends.compiler.statements import Sharing
from fasticl.backends.cpu.samplers import TASKS
from fasticl.backends.cpu.shared_prefix import first_sharing, joined, sharing_of
from fasticl.backends.fast_path import FastPath, Settings, optimiser_path, task_path, why_no_model_path
from fasticl.backends.stack import Engine, Stack, optimiser_settings
from fasticl.errors import BackendError
from fasticl.grid.cell import Cell
from fasticl.optimisers.base import Matrix, TrainingState
from fasticl.process import global_state_released
from fasticl.stacking.extra_state import ExtraState
from fasticl.tasks.prompts import Prompts
from fasticl.tasks.random import Random
from fasticl_kernels.cpu import build, samplers
from fasticl_kernels.cpu.model import (
    Hyper,
    Kernel,
    LossCode,
    Rule,
    Shape,
    fits_half_a_vector,
    hand_written,
    why_no_bf16,
)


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


def _recurrent(settings: Settings, gates: int) -> tuple[Any, ...]:
    return "Recurrent", settings["width"], settings["layers"], gates


_READ_IN_AND_OUT = {"read_in": ("plain", "torch"), "read_out": ("plain", "torch")}
# Each row's function returns the name of a C++ class template, followed by the template's arguments.
MODELS: dict[str, FastPath[Callable[[Settings], tuple[Any, ...]]]] = {
    "transformer": FastPath(
        _transformer,
        "layers width heads dropout embed_dropout test_dropout qkv_bias local_layers "
        "init_scale embed_std readout_std scale_residuals",
        mlp_ratio=range(1, 65),
        activation=("relu", "gelu"),
        init=("fixed", "fan-in"),
        first_head=("random", "previous"),
        **_READ_IN_AND_OUT,
    ),
    "mamba": FastPath(_mamba, "layers width state conv expand", block=("residual", "bare"), **_READ_IN_AND_OUT),
    "lstm": FastPath(partial(_recurrent, gates=4), "layers width", **_READ_IN_AND_OUT),
    "gru": FastPath(partial(_recurrent, gates=3), "layers width", **_READ_IN_AND_OUT),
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
        rule=Rule.ADAMW,
    )
    return KernelOptimiser(hyper, muon_matrices=[])


def _muon(cell: Cell) -> KernelOptimiser:
    return _adamw(cell)._replace(muon_matrices=cell.model.hidden_matrices)


def _sgd(cell: Cell) -> KernelOptimiser:
    return KernelOptimiser(Hyper(weight_decay=cell["weight_decay"], clip=cell["clip"], rule=Rule.SGD), muon_matrices=[])


def _keep_gradient(cell: Cell) -> KernelOptimiser:
    return KernelOptimiser(Hyper(clip=cell["clip"], rule=Rule.KEEP_GRADIENT), muon_matrices=[])


OPTIMISERS: dict[str, FastPath[Callable[[Cell], KernelOptimiser]]] = {
    "adamw": FastPath(_adamw, "beta1 beta2 eps weight_decay clip"),
    "muon": FastPath(_muon, "beta1 beta2 eps weight_decay clip"),
    "sgd": FastPath(_sgd, "beta1 beta2 eps weight_decay clip"),
}


def _pairs_features(cell: Cell) -> bool:
    """Return whether the cell's hand-written kernel can keep two features in a vector, as pairs.h describes."""
    settings: Settings = dict(cell.model.settings)
    if cell["model"] == "transformer":
        return not (settings["dropout"] or settings["heads"] % 2 or settings["width"] // settings["heads"] % 2)
    return settings["width"] % 2 == 0


def _compiled(cell: Cell) -> Shape | str:
    """Return the cell's compiled module for separate prompts, or the reason why there is none."""
    return compiled(cell.model, fits_half_a_vector(cell["batch"]))


def _shared(cell: Cell, sharing: Sharing) -> Shared | None:
    """Return the cell's compiled module for joined prompts, or None if it should train on separate ones."""
    return cached_shared(cell.model, sharing, fits_half_a_vector(cell["batch"] // sharing.queries))


def compiled_variant(cell: Cell) -> tuple[Sharing | None, bool, bool]:
    """Return all that decides which C++ trains the cell's compiled module, apart from the module itself."""
    sharing, batch = first_sharing(cell), cell["batch"]
    if sharing is None or batch % sharing.queries:
        return None, fits_half_a_vector(batch), False
    return sharing, fits_half_a_vector(batch), fits_half_a_vector(batch // sharing.queries)


def shape_of(cell: Cell, sharing: Sharing | None = None, bf16: bool = False) -> Shape:
    """Return the C++ code and sizes for the cell's model: a hand-written kernel, or else the compiled module."""
    if why_no_model_path(MODELS, cell):
        shape = _compiled(cell) if sharing is None else (shared := _shared(cell, sharing)) and shared.shape
        assert isinstance(shape, Shape), f"{shape}, so `choose` picks another backend"
        return shape
    body, *arguments = MODELS[cell["model"]].code(dict(cell.model.settings))
    table = "embed.bias" not in cell.model.shapes
    layout = cell.layout._replace(tokens=sharing.tokens, reads=range(sharing.tokens)) if sharing else cell.layout
    code = hand_written(body, arguments, table, sharing or [layout.tokens])
    sequences = cell["batch"] // sharing.queries if sharing else cell["batch"]
    if bf16:  # its products take whole vectors of sequences
        return Shape(code, *layout.packed, bf16=True)
    is_small, pairs = fits_half_a_vector(sequences), _pairs_features(cell)
    return Shape(code, *layout.packed, half_filled=is_small and pairs, half_vectors=is_small and not pairs)


@contextmanager
def _as_backend_error() -> Iterator[None]:
    try:
        yield
    except build.BuildError as error:
        raise BackendError(f"{error}.") from error


@_as_backend_error()
def build_samplers() -> None:
    """Compile the C++ samplers, or load them from the cache."""
    samplers.library()


def describe_builds() -> str:
    """Return a phrase that names the C++ compiler and the cache folder."""
    return f"built by {build.toolchain()[0][0]}, cached in {build.cache_folder()}"


class NativeRandom(Random):
    """A `Random` that generates its numbers in C++."""

    _words, _normals = staticmethod(samplers.words), staticmethod(samplers.normals)


class CpuStack(Stack):
    """Trains a stack of exactly one model on the C++ kernels."""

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
    def why_unsupported(cls, cell: Cell) -> str | None:
        parts = cls.why_no_fast_path(cell) and _compiled(cell), cell.loss and compiled_loss(cell.loss)
        return next((reason for reason in parts if isinstance(reason, str)), None)

    @classmethod
    def why_no_bf16(cls, cell: Cell | None) -> str | None:
        """Return why the cell, or any cell if it is None, cannot train in bf16 on this backend."""
        if why := cell and cls.why_no_fast_path(cell):
            return f"on a CPU, only the hand-written kernels have bf16, and {why}"
        return why_no_bf16()

    @classmethod
    def key(cls, cell: Cell) -> tuple[Any, ...]:
        return cls.why_no_fast_path(cell), optimiser_path(OPTIMISERS, cell)

    def __init__(self, engine: Engine, cell: Cell, size: int) -> None:
        super().__init__(engine, cell, size)
        self._fused_optimiser = _keep_gradient if cell.pairing.optimiser else optimiser_path(OPTIMISERS, cell)
        self._muon_matrices = self._fused_optimiser(cell).muon_matrices if self._fused_optimiser else []
        self._dropout = 0.0 if self.why_no_fast_path(cell) else dict(self.model.settings).get("dropout", 0.0)
        self._is_compiled = bool(self.why_no_fast_path(cell))
        self._cell, self._kernels = cell, dict[tuple[Sharing | None, str], Kernel]()
        self._first_sharing = first_sharing(cell) if self._is_compiled else None
        with self.timing("compiling"):
            build_samplers()
        self._kernel_for(None)
        self._kernel_for(self._sharing(self.draw(cell, range(1))), engine.precision)

    def _sharing(self, prompts: Prompts) -> Sharing | None:
        """Return how to join these prompts, or None to train on them separately."""
        # With dropout, each prompt masks its copy of a prefix differently, so the prefix cannot be shared.
        # A user-defined loss or a penalty is defined on separate prompts.
        is_separate = self._dropout or self.loss or self.model.info.has_penalty
        sharing = None if is_separate else sharing_of(prompts, self.batch)
        if not (sharing and self._is_compiled):
            return sharing
        # The comparison with the plain loop has seen only the first step's way of sharing.
        with self.timing("compiling"):
            return sharing if sharing == self._first_sharing and _shared(self._cell, sharing) else None

    def _kernel_for(self, sharing: Sharing | None, precision: str = "fp32") -> Kernel:
        """Return the kernel for this way of sharing prefixes, and build it on first use. Evaluation is in fp32."""
        key = sharing, precision
        if key not in self._kernels:
            with self.timing("compiling"), _as_backend_error():
                shape = shape_of(self._cell, sharing, precision == "bf16")
                loss = self.loss and compiled_loss(self.loss)
                assert isinstance(loss, LossCode | None), f"{loss}, so `choose` picks another backend"
                self._kernels[key] = Kernel(shape, self._dropout, self._muon_matrices, self.model.info.no_decay, loss)
        return self._kernels[key]

    def load(
        self, cells: Sequence[Cell], states: Sequence[TrainingState], extra_states: Sequence[ExtraState] = ()
    ) -> None:
        super().load(cells, states, extra_states)
        (self._cell,), (state,) = cells, states
        self._first_sharing = first_sharing(self._cell) if self._is_compiled else None
        self._state = TrainingState(*(buffer.clone() for buffer in state))

    def state(self, index: int) -> TrainingState:
        return self._state

    def _buffers(self) -> TrainingState:
        return TrainingState(*(buffer[None] for buffer in self._state))

    def _predict(self, index: int, inputs: Tensor, step: int | None) -> Tensor:
        return self._kernel_for(None).predict(self._state.params, inputs.contiguous(), self._cell["seed"], step)

    def _draw_fresh(self, cell: Cell, steps: range) -> Prompts:
        return (task_path(TASKS, cell) or super()._draw_fresh)(cell, steps)

    def _prepare(self, block: range) -> None:
        prompts, self._learning_rates = (
            self.draw(self._cell, self.data_steps(block)),
            self.learning_rates(self._cell, block),
        )
        sharing = self._sharing(prompts)
        shared = _shared(self._cell, sharing) if sharing and self._is_compiled else None
        self._prompts = joined(prompts, self.layout, sharing, shared.reads if shared else None) if sharing else prompts
        self._kernel = self._kernel_for(sharing, self.engine.precision)

    def _batches(self, steps: range) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the inputs, targets and mask of these steps, from the prepared block."""
        inputs, targets, _, mask = self._prompts[:4]
        first, sequences = steps.start % self.block, len(inputs) // self.block
        rows = slice(first * sequences, (first + len(steps)) * sequences)
        return inputs[rows], targets[rows], None if mask is None else mask[rows]

    def _run(self, steps: range) -> Tensor:
        cell, learning_rates = self._cell, self._learning_rates[steps.start % self.block :][: len(steps)]
        if not self._fused_optimiser:
            return torch.stack([self._plain_step(step, lr) for step, lr in zip(steps, learning_rates)])[None]
        hyper, batches = self._fused_optimiser(cell).hyper, self._batches(steps)
        meanwhile = global_state_released if self._has_user_optimiser else nullcontext
        losses = self._kernel.train(
            *self._state, hyper, learning_rates, cell["seed"], steps.start, *batches, self.threads(), meanwhile
        )
        for part, seconds in zip(("forward", "backward", "optimiser"), self._kernel.seconds.tolist()):
            self.seconds[part] += seconds
        self._kernel.seconds.zero_()
        return losses[None]

    def _plain_step(self, step: int, lr: Tensor) -> Tensor:
        """Take one step on the general path for an optimiser: its PyTorch code, applied to the kernel's gradient."""
        batch = self._batches(range(step, step + 1))
        loss, grads = self._kernel.gradients(self._state.params, *batch, self._cell["seed"], step)
        optimiser = self._cell.optimiser(
            self.model.hidden_matrices, self.model.info.no_decay, **optimiser_settings(self.cells)
        )
        norm = optimiser.update(self._buffers(), grads[None], lr.view(1, 1), torch.tensor(step))
        return loss.where(norm[0, 0].isfinite(), torch.nan)
