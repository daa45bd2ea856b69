"""Python bindings of the fused model kernels. One call runs many training steps of one model."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from fasticl_kernels.cpu.build import call, load, toolchain
from fasticl_kernels.philox import drop_threshold

# A batch is split into parts that threads can share. Each part costs a few extra passes over the weights, which is
# negligible once a part has this many tokens.
_PART_TOKENS, _MAX_PARTS = 512, 16
_WIDEST_VECTOR = 64  # bytes
_WIDE_READ_OUT = 256  # with more outputs than this, most weights are in the read-out, which runs only at `reads`


@dataclass(frozen=True, eq=False)
class Shape:
    """Everything that a compiled model library depends on."""

    code: str  # C++ that defines the model as `Core`, given the data layout `Form` (see batch.h)
    tokens: int
    reads: range  # the token positions at which the model's output is read
    features: int  # the size of an input token, or of the vocabulary if `symbols`
    symbols: bool  # whether the inputs are token ids, not vectors
    outputs: int
    classes: bool  # whether the targets are class indices, not vectors
    constants: Tensor | None = None  # the compiled module's constants, copied to the start of each workspace
    half_filled: bool = False  # a vector takes half as many sequences, and two parts of the work on each
    half_vectors: bool = False  # use 8 lanes in place of AVX-512's 16, for a model that cannot divide its work so
    bf16: bool = False  # round the operands of a hand-written model's matrix products to bf16

    def source(self) -> str:
        reads = f"Positions<{len(self.reads)}, {self.reads.start}, {self.reads.step}>"
        ends = f"{self.features}, {int(self.symbols)}, {self.outputs}, {int(self.classes)}"
        form = f"using Form = Layout<{self.tokens}, {reads}, {ends}>;"
        switches = {"HALF_FILLED": self.half_filled, "HALF_VECTORS": self.half_vectors, "BF16_PRODUCTS": self.bf16}
        macros = "".join(f"#define {name}\n" for name, is_on in switches.items() if is_on)
        return f"{macros}#include <batch.h>\n{form}\n{self.code}\n#include <model.cpp>\n"


@dataclass(frozen=True, eq=False)
class LossCode:
    """A user-defined loss as C++. It is a library of its own, so that every model's kernels can call it."""

    code: str  # defines all that loss.cpp needs
    floats: int  # the numbers that it reads for each sequence, which a kernel takes in place of the targets
    constants: Tensor

    def library(self, half_vectors: bool = False) -> ctypes.CDLL:
        """Compiles or loads the loss, for a model with this value of `Shape.half_vectors`."""
        return load(f"{'#define HALF_VECTORS' * half_vectors}\n{self.code}\n#include <loss.cpp>\n")


def fits_half_a_vector(sequences: int) -> bool:
    """Returns whether a batch fills at most half of the lanes of this CPU's widest vector (`LANES` in vec.h)."""
    macros = toolchain()[1].split()
    return 2 * sequences <= (16 if "__AVX512F__" in macros else 8 if "__AVX__" in macros else 4)


def why_no_bf16() -> str | None:
    """Returns why the kernels do not use bf16 on this CPU, or None if they can.

    Intel's processors have the same instruction, but run it more slowly than fp32. Only AMD's have SSE4a.
    """
    if {"__AVX512BF16__", "__SSE4A__"} <= set(toolchain()[1].split()):
        return None
    return "bf16 is faster than fp32 only on processors with AMD's AVX-512, which are Zen 4 and later"


def hand_written(body: str, arguments: Sequence[int], table: bool, tokens: Sequence[int]) -> str:
    """Returns `Shape.code` for a model that has a hand-written C++ implementation.

    `body` names a class template in the header of the same name, and `arguments` are its integer template arguments.
    `table` says whether the embedding is a look-up table (see network.h). `tokens` are the template arguments of
    `Tokens` (see tokens.h).
    """
    numbers, runs = (", ".join(str(int(number)) for number in group) for group in (arguments, tokens))
    core = f"Network<Form, {body}<Tokens<{runs}>, Form::Reads, {numbers}>, {int(table)}>"
    return f"#include <network.h>\n#include <{body.lower()}.h>\nusing Core = {core};"


class Rule(IntEnum):
    """The update rules of optimiser.h."""

    ADAMW = 0  # with Muon for any matrices that the kernel was given
    SGD = 1
    KEEP_GRADIENT = 2  # changes no weight, and leaves the clipped gradient in `exp_avg`


class Hyper(ctypes.Structure):
    """The optimiser's hyperparameters, laid out as `Hyper` in optimiser.h.

    `one_minus_beta1` is 1 - beta1 and `one_minus_beta2` is 1 - beta2. A `clip` of 0 turns gradient clipping off.
    """

    _fields_ = (
        *((name, ctypes.c_float) for name in ("one_minus_beta1", "one_minus_beta2", "eps", "weight_decay", "clip")),
        ("rule", ctypes.c_int32),
    )


class _UserLoss(ctypes.Structure):
    """A user-defined loss, laid out as `UserLoss` in batch.h."""

    _fields_ = (("function", ctypes.c_void_p), ("floats", ctypes.c_int64))


class _Steps(ctypes.Structure):
    """The arguments of a call, laid out as `Steps` in model.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("params", "exp_avg", "exp_avg_sq", "inputs", "targets", "mask", "lr")),
        *((name, ctypes.c_void_p) for name in ("losses", "matrices", "muon_work", "seconds")),
        *((name, ctypes.c_int64) for name in ("first", "count", "batch", "parts", "matrix_count", "no_decay", "seed")),
        ("drop_threshold", ctypes.c_int64),
        ("user_loss", _UserLoss),
        ("hyper", Hyper),
        ("drop_scale", ctypes.c_float),
        ("team", ctypes.c_int64 * 4),
    )


def _address(name: str, tensor: Tensor, dtype: torch.dtype, elements: int) -> int:
    """Validates a buffer and returns its address. The C++ code does no checks of its own."""
    if tensor.dtype != dtype or tensor.numel() != elements or not tensor.is_contiguous() or not tensor.is_cpu:
        raise ValueError(
            f"{name} must be {elements} contiguous {dtype} on the CPU, not {tensor.dtype} {list(tensor.shape)}."
        )
    return tensor.data_ptr()


class Kernel:
    """The compiled kernels for one shape, with the working memory for one model."""

    def __init__(
        self, shape: Shape, dropout: float = 0.0, muon: Sequence[tuple[int, int, int]] = (), no_decay: int = 0,
        loss: LossCode | None = None,
    ) -> None:  # fmt: skip
        """Compiles or loads the kernels.

        `muon` lists the (offset, rows, columns) of the matrices that Muon updates in place of AdamW. The last
        `no_decay` parameters are exempt from weight decay. `loss` replaces the built-in loss.
        """
        self.shape, self._dropout, self._no_decay, self._loss = shape, dropout, no_decay, loss
        self._library, self._user_loss, self._loss_bytes = load(shape.source()), _UserLoss(), 0
        if loss:
            library = loss.library(shape.half_vectors)
            self._user_loss = _UserLoss(ctypes.cast(library.loss, ctypes.c_void_p), loss.floats)
            self._loss_bytes = call(library.workspace_bytes)
        self.parameters = call(self._library.parameter_count)
        self.seconds = torch.zeros(3, dtype=torch.float64)  # in the forward pass, backward pass and optimiser
        self._work = self._workspace()
        self._helpers_work: list[Tensor] = []
        self._matrices = torch.tensor(muon, dtype=torch.int64)
        floats = max((call(self._library.muon_floats, rows, columns) for _, rows, columns in muon), default=0)
        self._muon_work = torch.zeros(floats, dtype=torch.float32)

    def _workspace(self) -> Tensor:
        """Allocates aligned, zeroed working memory. NumPy is used because it asks Linux for huge pages."""
        model_bytes = call(self._library.workspace_bytes)
        size = model_bytes + self._loss_bytes
        buffer = torch.from_numpy(np.zeros(size + _WIDEST_VECTOR, np.uint8))
        work = buffer[-buffer.data_ptr() % _WIDEST_VECTOR :][:size]
        if self.shape.constants is not None:
            work.view(torch.float32)[: len(self.shape.constants)] = self.shape.constants
        if self._loss:
            work[model_bytes:].view(torch.float32)[: len(self._loss.constants)] = self._loss.constants
        return work

    def parts(self, batch: int) -> int:
        """Returns the number of parts into which a batch is split. It does not depend on the number of threads."""
        uses = len(self.shape.reads) if self.shape.outputs > _WIDE_READ_OUT else self.shape.tokens
        vectors = -(-batch // call(self._library.sequences_per_vector))
        max_parts = max(1, min(batch * uses // _PART_TOKENS, vectors, _MAX_PARTS))
        return 1 << (max_parts.bit_length() - 1)  # a power of two divides evenly among threads

    def _inputs(self, inputs: Tensor) -> int:
        if self.shape.symbols:
            return _address("inputs", inputs, torch.int64, len(inputs) * self.shape.tokens)
        return _address("inputs", inputs, torch.float32, len(inputs) * self.shape.tokens * self.shape.features)

    def _steps(
        self,
        params: Tensor,
        inputs: Tensor,
        targets: Tensor,
        mask: Tensor | None,
        seed: int,
        first: int,
        losses: Tensor,
    ) -> _Steps:
        read = len(inputs) * len(self.shape.reads)
        kind = (torch.int64, read) if self.shape.classes else (torch.float32, read * self.shape.outputs)
        if self._loss:
            kind = torch.float32, len(inputs) * self._loss.floats
        return _Steps(
            params=_address("params", params, torch.float32, self.parameters),
            inputs=self._inputs(inputs),
            targets=_address("targets", targets, *kind),
            mask=None if mask is None else _address("mask", mask, torch.float32, read),
            user_loss=self._user_loss,
            losses=losses.data_ptr(),
            first=first,
            count=len(losses),
            batch=len(inputs) // len(losses),
            parts=self.parts(len(inputs) // len(losses)),
            seed=seed,
            drop_threshold=drop_threshold(self._dropout),
            drop_scale=1 / (1 - self._dropout),
        )

    def predict(self, params: Tensor, inputs: Tensor, seed: int = 0, step: int | None = None) -> Tensor:
        """Returns the model's outputs, [sequences, reads, outputs].

        If `step` is given, attention uses that step's dropout mask. No other dropout is applied.
        """
        steps = _Steps(
            params=_address("params", params, torch.float32, self.parameters),
            inputs=self._inputs(inputs),
            batch=len(inputs),
        )
        if step is not None:
            steps.seed, steps.first = seed, step
            steps.drop_threshold, steps.drop_scale = drop_threshold(self._dropout), 1 / (1 - self._dropout)
        outputs = torch.empty(len(inputs), len(self.shape.reads), self.shape.outputs, dtype=torch.float32)
        call(self._library.predict, self._work, ctypes.byref(steps), outputs)
        return outputs

    def gradients(
        self, params: Tensor, inputs: Tensor, targets: Tensor, mask: Tensor | None, seed: int = 0, step: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Returns one batch's loss and its gradient [P]."""
        loss, grads = params.new_empty(1), torch.empty_like(params)
        steps = self._steps(params, inputs, targets, mask, seed, step, loss)
        call(self._library.gradients, self._work, ctypes.byref(steps), grads)
        return loss[0], grads

    def train(
        self, params: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, hyper: Hyper, lr: Tensor, seed: int, first: int,
        inputs: Tensor, targets: Tensor, mask: Tensor | None, threads: int = 1,
        meanwhile: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Tensor:  # fmt: skip
        """Takes len(lr) optimiser steps in place, from step `first`, and returns their losses.

        `inputs`, `targets` and `mask` hold the batches of all the steps, concatenated. If a step's gradient is not
        finite, training stops there, and the losses from that step on are NaN. The results do not depend on `threads`.
        The C++ code runs inside the context that `meanwhile` returns.
        """
        losses = params.new_empty(len(lr))
        steps = self._steps(params, inputs, targets, mask, seed, first, losses)
        steps.exp_avg = _address("exp_avg", exp_avg, torch.float32, self.parameters)
        steps.exp_avg_sq = _address("exp_avg_sq", exp_avg_sq, torch.float32, self.parameters)
        steps.lr = _address("lr", lr, torch.float32, len(lr))
        steps.hyper, steps.no_decay = hyper, self._no_decay
        steps.matrices, steps.matrix_count = self._matrices.data_ptr(), len(self._matrices)
        steps.muon_work, steps.seconds = self._muon_work.data_ptr(), self.seconds.data_ptr()
        count = min(threads, steps.parts) - 1
        self._helpers_work += [self._workspace() for _ in range(len(self._helpers_work), count)]
        helpers = [
            threading.Thread(target=call, args=(self._library.help, work, self._work, ctypes.byref(steps)))
            for work in self._helpers_work[:count]
        ]
        try:
            for helper in helpers:
                helper.start()
            with meanwhile():
                call(self._library.train, self._work, ctypes.byref(steps))
        finally:
            call(self._library.finish, ctypes.byref(steps))
        for helper in helpers:
            helper.join()
        return losses
