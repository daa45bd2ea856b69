"""Collects statements while a module runs on one sequence.

The recorder identifies values by the real tensors that the module computes. A tensor's storage stands for a `Buffer`,
and its offset, shape and strides give a `BufferView`. For example, `x.T` shares the storage of `x`, so it is the same
buffer with other strides. That is why PyTorch's view ops need no rule.

A tensor whose storage has no buffer depends on neither the inputs nor the parameters, and is treated as a constant.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fasticl.backends.compiler.scalars import approximate, needs_grad, where
from fasticl.backends.compiler.statements import Loop, Statement
from fasticl.backends.compiler.values import Buffer, BufferView, Expression, Mask, map_views, views_in
from fasticl.inspection.data_flow import storage_of

_MAX_STATEMENTS = 50_000


class RefusedError(Exception):
    """The module cannot be compiled. The message ends the sentence 'The compiler does not cover ...'."""


def _elements(tensor: Tensor) -> int:
    """Return the number of elements in the tensor's whole storage."""
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _view(tensor: Tensor, buffer: Buffer) -> BufferView:
    return BufferView(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


class Recorder:
    """Holds the statements and constants recorded so far, and the buffer of each tensor's storage."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.constants: dict[bytes, Buffer] = {}
        self._buffers: dict[int, Buffer] = {}  # keyed by the storage's address
        self._alive: list[Tensor] = []  # kept alive so that no storage's address is reused
        # For each buffer that is being filled in place, the elements that must not be overwritten.
        self._protected: dict[Buffer, Mask] = {}

    def buffer_of(self, tensor: Any) -> Buffer | None:
        """Return the buffer of a tensor's storage, or None for a constant, an empty tensor or any other object."""
        return self._buffers.get(storage_of(tensor)) if isinstance(tensor, Tensor) and tensor.numel() else None

    def bind(self, tensor: Tensor, **flags: Any) -> BufferView:
        """Give the tensor's storage a new buffer with the fields in `flags`, and return the tensor's view of it."""
        if tensor.is_complex() or (tensor.is_floating_point() and tensor.dtype != torch.float32):
            raise RefusedError(str(tensor.dtype).removeprefix("torch."))
        self._buffers[storage_of(tensor)] = buffer = Buffer(_elements(tensor), **flags)
        self._alive.append(tensor)
        return _view(tensor, buffer)

    def view(self, tensor: Tensor) -> BufferView:
        """Return a view through which a statement can read the tensor.

        A constant gets a buffer of constants. The elements that are read become protected from later in-place ops.
        """
        if buffer := self.buffer_of(tensor):
            if buffer in self._protected:
                _view(tensor, buffer).of(self._protected[buffer])[...] = True
            return _view(tensor, buffer)
        distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].detach().float()
        data = distinct.contiguous().numpy().tobytes()
        buffer = self.constants.setdefault(data, Buffer(distinct.numel(), region="constants"))
        return BufferView.whole(buffer, *(distinct.shape or (1,))).broadcast(tuple(tensor.shape) or (1,))

    def value(self, argument: Any) -> Any:
        """Convert an op's argument: a uniform constant to a number, and any other tensor to a view.

        An argument that is not a tensor is returned unchanged.
        """
        if not isinstance(argument, Tensor):
            return argument
        is_constant = not self.buffer_of(argument)
        if is_constant and argument.numel() and bool((argument == (first := argument.flatten()[0])).all()):
            return float(first)
        return self.view(argument)

    def add(self, statement: Statement) -> None:
        if len(self.statements) == _MAX_STATEMENTS:
            raise RefusedError(f"more than {_MAX_STATEMENTS:,} ops")
        self.statements.append(statement)

    def write(self, out: Tensor, value: Expression, over: Sequence[int] = (), **options: Any) -> None:
        """Record the loop `out = value`. `options` are further fields of the `Loop`.

        The loop's sizes are those of `out`, `over` and the views in `value`, broadcast together. The value is summed
        along the axes that `out` lacks or has with size 1.
        """
        if not out.numel():
            return
        target = _view(out, buffer) if (buffer := self.buffer_of(out)) else self.bind(out)
        sizes = np.broadcast_shapes((1,), out.shape, over, *(view.sizes for view in views_in(value)))
        loop = Loop(target.broadcast(sizes), map_views(value, lambda view: view.broadcast(sizes)), **options)
        target.buffer.lanes |= any(view.buffer.lanes for view in loop.reads)
        target.buffer.depends_on_weights |= any(view.buffer.depends_on_weights for view in loop.reads)
        target.buffer.approximate |= approximate(value)
        target.buffer.needs_grad |= out.is_floating_point() and needs_grad(value)
        self.add(loop)

    def stored(self, shape: Sequence[int], value: Expression, over: Sequence[int] = (), **options: Any) -> Tensor:
        """Record `write` into a new tensor of the given shape, and return that tensor."""
        out = torch.zeros(tuple(shape))
        self.write(out, value, over, **options)
        return out

    def look_up(self, out: Tensor, source: Tensor, indices: dict[int, Tensor], out_axes: dict[int, int]) -> None:
        """Record an indexed read of `source` into `out`, as in `gather` or an embedding.

        `indices` maps each indexed axis of `source` to its tensor of indices, which broadcasts to `out`. `out_axes`
        maps each other axis of `source` to its axis in `out`.
        """
        read, extents = self.view(source), [source.shape[axis] for axis in indices]
        sizes, strides = (*out.shape, *extents), [0] * out.ndim + [read.strides[axis] for axis in indices]
        for axis, out_axis in out_axes.items():
            strides[out_axis] = read.strides[axis]
        widened = (..., *[None] * len(indices))
        lookups = tuple(enumerate((self.view(index[widened]).broadcast(sizes) for index in indices.values()), out.ndim))
        self.write(out[widened], replace(read, sizes=sizes, strides=tuple(strides)), lookups=lookups)

    def overwrite(self, target: Tensor, value: Expression) -> None:
        """Record an in-place write of `value` to `target`.

        An element must not change once it has been computed or read (see `Buffer`), so the storage usually moves to a
        new buffer. A constant that is filled piece by piece, as by `out[:, t] = ...`, moves only once.
        """
        old, whole = self.buffer_of(target), target.as_strided((_elements(target),), (1,), 0)
        if old and old.region == "params":
            raise RefusedError("changing a parameter in place")
        changed = _view(target, old or Buffer(0))
        if changed.count == len(whole):
            self.bind(target)
        elif old not in self._protected or changed.of(self._protected[old]).any():
            replaced = np.zeros(len(whole), bool)
            changed.of(replaced)[...] = True
            before = where(self.view(torch.from_numpy(replaced)), 0, self.view(whole)) if old else self.value(whole)
            new = self.bind(target, lanes=True).buffer
            self.write(whole, before)
            self._protected[new] = np.full(len(whole), bool(old))
        self.write(target, value)
        self.view(target)  # protects the elements that were just written
