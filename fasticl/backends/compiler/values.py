"""Buffers, strided views of them, and expressions over views."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]  # an entry for each element of a buffer


@dataclass(eq=False)
class Buffer:
    """Every element is written before it is first read, and never after. So a statement can always be put off."""

    size: int
    lanes: bool = False  # it depends on the prompt, so an element is a vector; otherwise it is one float
    learns: bool = False  # a gradient flows through it
    weighted: bool = False  # it depends on a weight, with a gradient or not
    rough: bool = False  # it has been through a function whose last bits are not PyTorch's
    home: Literal["work", "constants", "params", "grads"] = "work"
    start: int = 0  # in its home, in elements
    pinned: bool = False  # it is really stored, and never replaced by the expression that makes it


class _Arithmetic:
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
    """In a loop, every view has the loop's sizes, and a stride of 0 along an axis that it does not depend on."""

    buffer: Buffer
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def whole(cls, buffer: Buffer, *sizes: int) -> "BufferView":
        """A buffer in row-major order; by default, flat."""
        sizes = sizes or (buffer.size,)
        return cls(buffer, 0, sizes, tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))))

    @property
    def moves(self) -> list[tuple[int, int]]:
        """The stride and size of each axis that it depends on, smallest stride first."""
        return sorted((stride, size) for size, stride in zip(self.sizes, self.strides) if stride and size > 1)

    @property
    def count(self) -> int:
        return math.prod(size for _, size in self.moves)

    @property
    def end(self) -> int:
        return self.offset + 1 + sum(stride * (size - 1) for stride, size in self.moves)

    @property
    def overlaps(self) -> bool:
        """Whether it may meet an element twice, as a convolution's windows do."""
        reach = 0
        for stride, size in self.moves:
            if stride <= reach:
                return True
            reach += stride * (size - 1)
        return False

    def of(self, mask: Mask) -> Mask:
        """Its entries of a mask, to read or to set."""
        sizes = [size if stride else 1 for size, stride in zip(self.sizes, self.strides)]
        return np.ndarray(sizes, bool, mask, self.offset, self.strides)

    def on(self, buffer: Buffer) -> "BufferView":
        return BufferView(buffer, self.offset, self.sizes, self.strides)

    def broadcast(self, sizes: tuple[int, ...]) -> "BufferView":
        strides = [stride if size > 1 else 0 for size, stride in zip(self.sizes, self.strides)]
        return BufferView(self.buffer, self.offset, sizes, (*[0] * (len(sizes) - len(strides)), *strides))

    def sliced(self, axis: int, kept: range) -> "BufferView":
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[axis], strides[axis] = len(kept), strides[axis] * kept.step
        return BufferView(self.buffer, self.offset + kept.start * self.strides[axis], tuple(sizes), tuple(strides))

    def split(self, axis: int, inner: int) -> "BufferView":
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[axis : axis + 1] = sizes[axis] // inner, inner
        strides.insert(axis, strides[axis] * inner)
        return BufferView(self.buffer, self.offset, tuple(sizes), tuple(strides))


@dataclass(frozen=True)
class Op(_Arithmetic):
    """One of scalars.SCALARS, on values."""

    name: str
    arguments: "tuple[Expression, ...]" = ()


Expression: TypeAlias = BufferView | Op | float
TOTAL = Op("total")  # in a loop's `finish`: what it has summed


def apply(name: str, *given: object) -> Expression:
    """An op, unless it does nothing."""
    arguments = tuple(value if isinstance(value, BufferView | Op) else float(value) for value in given)  # type: ignore[arg-type]
    neutral = {"add": 0.0, "subtract": 0.0, "multiply": 1.0}.get(name)
    if neutral is not None and arguments[1] == neutral:
        return arguments[0]
    return Op(name, arguments)


def parts(value: Expression) -> Iterator[Expression]:
    """The value, and all that it is made of."""
    yield value
    if isinstance(value, Op):
        for argument in value.arguments:
            yield from parts(argument)


def views_in(*values: Expression) -> list[BufferView]:
    return list(dict.fromkeys(part for value in values for part in parts(value) if isinstance(part, BufferView)))


def rewrite(value: Expression, change: Callable[[Expression], Expression | None]) -> Expression:
    """Replaces each outermost part for which `change` has an answer."""
    changed = change(value)
    if changed is not None:
        return changed
    if isinstance(value, Op):
        return Op(value.name, tuple(rewrite(argument, change) for argument in value.arguments))
    return value


def map_views(value: Expression, change: Callable[[BufferView], Expression]) -> Expression:
    return rewrite(value, lambda part: change(part) if isinstance(part, BufferView) else None)
