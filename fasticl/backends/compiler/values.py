"""The values that a program computes with: buffers, strided views of them, and expressions over views.

A `Buffer` is to a `BufferView` as a storage is to a tensor. An `Expression` is a tree of scalar ops whose leaves are
views and numbers. Python's arithmetic operators build such trees, so for two views `x` and `w`,

    x * w + 1   is   Op("add", (Op("multiply", (x, w)), 1.0))
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]  # one flag for each element of a buffer
Flag = TypeVar("Flag", np.bool_, np.int8)


@dataclass(eq=False)
class Buffer:
    """A flat array of `size` elements. Buffers are compared by identity.

    Every element is written before it is first read, and never afterwards. A computation can therefore always be
    delayed, which is what `fuse` and `merge` rely on.
    """

    size: int
    lanes: bool = False  # if so, it depends on the prompt and each element is a vector, otherwise one shared float
    needs_grad: bool = False  # a gradient flows through it
    depends_on_weights: bool = False  # true also if the gradient to the weight is stopped
    approximate: bool = False  # it depends on a function whose last bits differ from PyTorch's
    region: Literal["work", "constants", "params", "grads"] = "work"  # the memory in which it lives
    start: int = 0  # its offset in that region, in elements
    materialised: bool = False  # it is stored with this very layout: never fused away, and never padded


class _Arithmetic:
    """Makes Python's arithmetic operators build expressions."""

    def __add__(self, other: "Expression") -> "Expression":
        return apply("add", self, other)

    def __sub__(self, other: "Expression") -> "Expression":
        return apply("subtract", self, other)

    def __rsub__(self, other: "Expression") -> "Expression":
        return apply("subtract", other, self)

    def __mul__(self, other: "Expression") -> "Expression":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Expression") -> "Expression":
        has_exact_inverse = isinstance(other, int | float) and abs(math.frexp(other)[0]) == 0.5
        return self * (1 / other) if has_exact_inverse else apply("divide", self, other)  # type: ignore[operator]

    def __rtruediv__(self, other: "Expression") -> "Expression":
        return apply("divide", other, self)

    def __neg__(self) -> "Expression":
        return apply("negate", self)

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True)
class BufferView(_Arithmetic):
    """A strided view of a buffer, in elements.

    All the views in a loop have the loop's sizes. A view has stride 0 along each axis that it does not depend on.
    """

    buffer: Buffer
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def whole(cls, buffer: Buffer, *sizes: int) -> "BufferView":
        """Return a row-major view of the whole buffer, which is flat if no sizes are given."""
        sizes = sizes or (buffer.size,)
        return cls(buffer, 0, sizes, tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))))

    @property
    def varying_axes(self) -> list[tuple[int, int]]:
        """The stride and size of each axis that the view depends on, smallest stride first."""
        return sorted((stride, size) for size, stride in zip(self.sizes, self.strides) if stride and size > 1)

    @property
    def count(self) -> int:
        """The number of elements in the view, not counting repeats along broadcast axes."""
        return math.prod(size for _, size in self.varying_axes)

    @property
    def end(self) -> int:
        """The offset just past the view's last element."""
        return self.offset + 1 + sum(stride * (size - 1) for stride, size in self.varying_axes)

    @property
    def overlaps(self) -> bool:
        """Whether the view may reach an element twice other than by broadcasting, as a convolution's windows do."""
        reach = 0
        for stride, size in self.varying_axes:
            if stride <= reach:
                return True
            reach += stride * (size - 1)
        return False

    def of(self, mask: NDArray[Flag]) -> NDArray[Flag]:
        """Return the entries of a buffer's mask that this view covers, as a writable NumPy view."""
        sizes = [size if stride else 1 for size, stride in zip(self.sizes, self.strides)]
        return np.ndarray(sizes, mask.dtype, mask, self.offset, self.strides)

    def on(self, buffer: Buffer) -> "BufferView":
        """Return a view of another buffer with the same offset, sizes and strides."""
        return BufferView(buffer, self.offset, self.sizes, self.strides)

    def broadcast(self, sizes: tuple[int, ...]) -> "BufferView":
        strides = [stride if size > 1 else 0 for size, stride in zip(self.sizes, self.strides)]
        return BufferView(self.buffer, self.offset, sizes, (*[0] * (len(sizes) - len(strides)), *strides))

    def with_axis(self, size: int, stride: int) -> "BufferView":
        """Return the view with a new last axis."""
        return BufferView(self.buffer, self.offset, (*self.sizes, size), (*self.strides, stride))

    def sliced(self, axis: int, kept: range) -> "BufferView":
        """Return the view restricted to the indices `kept` along an axis."""
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[axis], strides[axis] = len(kept), strides[axis] * kept.step
        return BufferView(self.buffer, self.offset + kept.start * self.strides[axis], tuple(sizes), tuple(strides))

    def split(self, axis: int, inner: int) -> "BufferView":
        """Return the view with an axis split in two, the second of size `inner`, like `Tensor.unflatten`."""
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[axis : axis + 1] = sizes[axis] // inner, inner
        strides.insert(axis, strides[axis] * inner)
        return BufferView(self.buffer, self.offset, tuple(sizes), tuple(strides))


@dataclass(frozen=True)
class Op(_Arithmetic):
    """A scalar function, named by its key in `scalars.SCALARS`, applied to expressions."""

    name: str
    arguments: "tuple[Expression, ...]" = ()


Expression: TypeAlias = BufferView | Op | float
TOTAL = Op("total")  # stands for the completed sum in a loop's `finish`


def apply(name: str, *operands: object) -> Expression:
    """Return the expression that applies the named scalar function. `x + 0`, `x - 0` and `x * 1` are just `x`."""
    arguments = tuple(value if isinstance(value, BufferView | Op) else float(value) for value in operands)  # type: ignore[arg-type]
    neutral = {"add": 0.0, "subtract": 0.0, "multiply": 1.0}.get(name)
    if neutral is not None and arguments[1] == neutral:
        return arguments[0]
    return Op(name, arguments)


def parts(value: Expression) -> Iterator[Expression]:
    """Yield the expression and all of its subexpressions, outermost first."""
    yield value
    if isinstance(value, Op):
        for argument in value.arguments:
            yield from parts(argument)


def views_in(*values: Expression) -> list[BufferView]:
    """Return the distinct views that the expressions read, in order of first appearance."""
    return list(dict.fromkeys(part for value in values for part in parts(value) if isinstance(part, BufferView)))


def rewrite(value: Expression, change: Callable[[Expression], Expression | None]) -> Expression:
    """Return the expression with each outermost part replaced for which `change` does not return None."""
    changed = change(value)
    if changed is not None:
        return changed
    if isinstance(value, Op):
        return Op(value.name, tuple(rewrite(argument, change) for argument in value.arguments))
    return value


def map_views(value: Expression, change: Callable[[BufferView], Expression]) -> Expression:
    """Return the expression with each view replaced by `change(view)`."""
    return rewrite(value, lambda part: change(part) if isinstance(part, BufferView) else None)
