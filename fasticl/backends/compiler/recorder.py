"""Collects statements while a module runs on one sequence.

A real tensor names a place: its storage stands for a buffer, and its strides are a view. So PyTorch's view ops need no
rule. A tensor whose storage has no buffer is a constant.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fasticl.backends.compiler.scalars import learns, rough, where
from fasticl.backends.compiler.statements import Loop, Statement
from fasticl.backends.compiler.values import Buffer, BufferView, Expression, Mask, map_views, views_in
from fasticl.inspection.data_flow import storage_of

_MAX_STATEMENTS = 50_000


class RefusedError(Exception):
    """The module cannot be compiled. The message ends the sentence 'The compiler does not cover ...'."""


def _elements(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _view(tensor: Tensor, buffer: Buffer) -> BufferView:
    return BufferView(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


class Recorder:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.constants: dict[bytes, Buffer] = {}
        self._buffers: dict[int, Buffer] = {}  # by storage
        self._alive: list[Tensor] = []  # so that no storage's address is used again
        self._settled: dict[Buffer, Mask] = {}  # of one that is being filled in place: the elements that must stay

    def buffer_of(self, tensor: Any) -> Buffer | None:
        return self._buffers.get(storage_of(tensor)) if isinstance(tensor, Tensor) and tensor.numel() else None

    def bind(self, tensor: Tensor, **kind: Any) -> BufferView:
        """Gives the tensor's storage a new buffer."""
        if tensor.is_complex() or (tensor.is_floating_point() and tensor.dtype != torch.float32):
            raise RefusedError(str(tensor.dtype).removeprefix("torch."))
        self._buffers[storage_of(tensor)] = buffer = Buffer(_elements(tensor), **kind)
        self._alive.append(tensor)
        return _view(tensor, buffer)

    def view(self, tensor: Tensor) -> BufferView:
        """To read."""
        if buffer := self.buffer_of(tensor):
            if buffer in self._settled:
                _view(tensor, buffer).of(self._settled[buffer])[...] = True
            return _view(tensor, buffer)
        distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].detach().float()
        data = distinct.contiguous().numpy().tobytes()
        buffer = self.constants.setdefault(data, Buffer(distinct.numel(), home="constants"))
        return BufferView.whole(buffer, *(distinct.shape or (1,))).broadcast(tuple(tensor.shape) or (1,))

    def value(self, given: Any) -> Any:
        """A tensor as a view, or as a number if it is constant and the same all over. Anything else as it is."""
        if not isinstance(given, Tensor):
            return given
        if not self.buffer_of(given) and given.numel() and bool((given == (first := given.flatten()[0])).all()):
            return float(first)
        return self.view(given)

    def add(self, statement: Statement) -> None:
        if len(self.statements) == _MAX_STATEMENTS:
            raise RefusedError(f"more than {_MAX_STATEMENTS:,} ops")
        self.statements.append(statement)

    def write(self, out: Tensor, value: Expression, over: Sequence[int] = (), **how: Any) -> None:
        """out = value. Where they broadcast to more than `out`, or `over` does, the value is summed."""
        if not out.numel():
            return
        target = _view(out, buffer) if (buffer := self.buffer_of(out)) else self.bind(out)
        sizes = np.broadcast_shapes((1,), out.shape, over, *(view.sizes for view in views_in(value)))
        loop = Loop(target.broadcast(sizes), map_views(value, lambda view: view.broadcast(sizes)), **how)
        target.buffer.lanes |= any(view.buffer.lanes for view in loop.reads)
        target.buffer.weighted |= any(view.buffer.weighted for view in loop.reads)
        target.buffer.rough |= rough(value)
        target.buffer.learns |= out.is_floating_point() and learns(value)
        self.add(loop)

    def stored(self, shape: Sequence[int], value: Expression, over: Sequence[int] = (), **how: Any) -> Tensor:
        """`write`, to a new tensor."""
        out = torch.zeros(tuple(shape))
        self.write(out, value, over, **how)
        return out

    def pick(self, out: Tensor, source: Tensor, indices: dict[int, Tensor], places: dict[int, int]) -> None:
        """Looks up the source's axes in `indices`, which broadcast to `out`. `places` has its other axes' in `out`."""
        read, extents = self.view(source), [source.shape[axis] for axis in indices]
        sizes, strides = (*out.shape, *extents), [0] * out.ndim + [read.strides[axis] for axis in indices]
        for axis, place in places.items():
            strides[place] = read.strides[axis]
        widened = (..., *[None] * len(indices))
        picks = tuple(enumerate((self.view(index[widened]).broadcast(sizes) for index in indices.values()), out.ndim))
        self.write(out[widened], replace(read, sizes=sizes, strides=tuple(strides)), picks=picks)

    def overwrite(self, target: Tensor, value: Expression) -> None:
        """An op in place. What has been read or computed must stay, so the storage may move to a new buffer."""
        old, whole = self.buffer_of(target), target.as_strided((_elements(target),), (1,), 0)
        if old and old.home == "params":
            raise RefusedError("changing a parameter in place")
        region = _view(target, old or Buffer(0))
        if region.count == len(whole):
            self.bind(target)
        elif old not in self._settled or region.of(self._settled[old]).any():
            replaced = np.zeros(len(whole), bool)
            region.of(replaced)[...] = True
            before = where(self.view(torch.from_numpy(replaced)), 0, self.view(whole)) if old else self.value(whole)
            new = self.bind(target, lanes=True).buffer
            self.write(whole, before)
            self._settled[new] = np.full(len(whole), bool(old))
        self.write(target, value)
        self.view(target)
