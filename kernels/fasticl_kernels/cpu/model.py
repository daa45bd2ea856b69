"""Bindings of the fused model kernels: one model's forward pass, backward pass and optimiser, many steps a call."""

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fasticl_kernels.cpu.build import call, load, toolchain
from fasticl_kernels.philox import drop_threshold

# A part costs a few more passes over the weights, which this many uses of each weight make negligible.
_PART_TOKENS, _MOST_PARTS = 512, 16
_WIDEST_VECTOR = 64  # bytes
_WIDE_READ_OUT = 256  # outputs, past which most weights are used only at the reads


@dataclass(frozen=True, eq=False)
class Shape:
    """All that a build depends on."""

    code: str  # C++ that defines `Core`, for the layout `Form`
    tokens: int
    reads: range
    features: int  # of an input token, or the size of the vocabulary
    symbols: bool
    outputs: int
    classes: bool
    constants: Tensor | None = None  # that the core starts with
    half_vectors: bool = False  # of AVX-512

    def source(self) -> str:
        reads = f"Positions<{len(self.reads)}, {self.reads.start}, {self.reads.step}>"
        ends = f"{self.features}, {int(self.symbols)}, {self.outputs}, {int(self.classes)}"
        form = f"using Form = Layout<{self.tokens}, {reads}, {ends}>;"
        lanes = "#define HALF_VECTORS\n" if self.half_vectors else ""
        return f"{lanes}#include <batch.h>\n{form}\n{self.code}\n#include <model.cpp>\n"


def fits_half_a_vector(sequences: int) -> bool:
    return sequences <= 8 and "__AVX512VL__" in toolchain()[1]


def hand_written(body: str, arguments: Sequence[int], table: bool, tokens: Sequence[int]) -> str:
    """A shape's code. `body` is a class template, in the header of that name.

    `table` is as in network.h, and `tokens` are the numbers of tokens.h.
    """
    numbers, runs = (", ".join(str(int(number)) for number in group) for group in (arguments, tokens))
    core = f"Network<Form, {body}<Tokens<{runs}>, Form::Reads, {numbers}>, {int(table)}>"
    return f"#include <network.h>\n#include <{body.lower()}.h>\nusing Core = {core};"


class Hyper(ctypes.Structure):
    """The optimiser's settings, as in optimiser.h. The rates are 1 - beta; a clip of 0 is none."""

    _fields_ = (
        *((name, ctypes.c_float) for name in ("mean_rate", "square_rate", "eps", "weight_decay", "clip")),
        ("is_sgd", ctypes.c_int32),
    )


class _Steps(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("params", "mean", "square", "inputs", "targets", "mask", "lr")),
        *((name, ctypes.c_void_p) for name in ("losses", "matrices", "muon_work", "seconds")),
        *((name, ctypes.c_int64) for name in ("first", "count", "batch", "parts", "matrix_count", "spared", "seed")),
        ("drop_threshold", ctypes.c_int64),
        ("hyper", Hyper),
        ("drop_scale", ctypes.c_float),
        ("team", ctypes.c_int64 * 4),
    )


def _address(name: str, tensor: Tensor, dtype: torch.dtype, elements: int) -> int:
    """C++ trusts what it is given, so every buffer is checked here."""
    if tensor.dtype != dtype or tensor.numel() != elements or not tensor.is_contiguous() or not tensor.is_cpu:
        raise ValueError(
            f"{name} must be {elements} contiguous {dtype} on the CPU, not {tensor.dtype} {list(tensor.shape)}."
        )
    return tensor.data_ptr()


class Kernel:
    """The kernels of one shape, with the working memory of one model."""

    def __init__(
        self, shape: Shape, dropout: float = 0.0, muon: Sequence[tuple[int, int, int]] = (), spared: int = 0
    ) -> None:
        """`muon` lists the (offset, rows, columns) of the matrices that Muon updates in place of AdamW.

        The last `spared` weights do not decay.
        """
        self.shape, self._dropout, self._spared = shape, dropout, spared
        self._library = load(shape.source())
        self.parameters = call(self._library.parameter_count)
        self.seconds = torch.zeros(3, dtype=torch.float64)  # spent going forward, going backward, and in the optimiser
        self._work = self._workspace()
        self._helpers_work: list[Tensor] = []
        self._matrices = torch.tensor(muon, dtype=torch.int64)
        floats = max((call(self._library.muon_floats, rows, columns) for _, rows, columns in muon), default=0)
        self._muon_work = torch.zeros(floats, dtype=torch.float32)

    def _workspace(self) -> Tensor:
        """From numpy, which asks Linux for huge pages. It starts at a multiple of the widest vector's size."""
        size = call(self._library.workspace_bytes)
        room = torch.from_numpy(np.zeros(size + _WIDEST_VECTOR, np.uint8))
        work = room[-room.data_ptr() % _WIDEST_VECTOR :][:size]
        if self.shape.constants is not None:
            work.view(torch.float32)[: len(self.shape.constants)] = self.shape.constants
        return work

    def parts(self, batch: int) -> int:
        """A batch's gradient is the sum of this many, however many threads share them."""
        uses = len(self.shape.reads) if self.shape.outputs > _WIDE_READ_OUT else self.shape.tokens
        vectors = -(-batch // call(self._library.lanes))
        most = max(1, min(batch * uses // _PART_TOKENS, vectors, _MOST_PARTS))
        return 1 << (most.bit_length() - 1)  # a power of two shares out evenly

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
        return _Steps(
            params=_address("params", params, torch.float32, self.parameters),
            inputs=self._inputs(inputs),
            targets=_address("targets", targets, *kind),
            mask=None if mask is None else _address("mask", mask, torch.float32, read),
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
        """[sequences, reads, outputs]. With a step, attention has that step's dropout; nothing else has any."""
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
        """One batch's loss, and its gradient [P]."""
        loss, grads = params.new_empty(1), torch.empty_like(params)
        steps = self._steps(params, inputs, targets, mask, seed, step, loss)
        call(self._library.gradients, self._work, ctypes.byref(steps), grads)
        return loss[0], grads

    def train(
        self, params: Tensor, mean: Tensor, square: Tensor, hyper: Hyper, lr: Tensor, seed: int, first: int,
        inputs: Tensor, targets: Tensor, mask: Tensor | None, threads: int = 1,
    ) -> Tensor:  # fmt: skip
        """Takes len(lr) steps in place, on that many batches laid end to end, and returns their losses.

        From a step whose gradient is not finite onwards, the losses are NaN. `threads` changes no number.
        """
        losses = params.new_empty(len(lr))
        steps = self._steps(params, inputs, targets, mask, seed, first, losses)
        steps.mean = _address("mean", mean, torch.float32, self.parameters)
        steps.square = _address("square", square, torch.float32, self.parameters)
        steps.lr = _address("lr", lr, torch.float32, len(lr))
        steps.hyper, steps.spared = hyper, self._spared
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
            call(self._library.train, self._work, ctypes.byref(steps))
        finally:
            call(self._library.finish, ctypes.byref(steps))
        for helper in helpers:
            helper.join()
        return losses
