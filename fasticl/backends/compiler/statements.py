"""The statements that make up a program. A program computes one sequence, and the batch is in the SIMD lanes.

Nearly every statement is a `Loop`. For example, `y = x @ w.T` with `x` [T, D] and `w` [F, D] is one loop over the sizes
(T, F, D), whose value is `x * w`, with these strides:

    y  (F, 1, 0)    the stride of 0 means that the value is summed along D
    x  (D, 0, 1)
    w  (0, D, 1)

Dropout and causal attention have their own statements, which call hand-written C++. Every statement lists the views
that it `reads` and `writes`, and `mapped(change)` returns a copy with `change` applied to its views.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from fasticl.backends.compiler.values import TOTAL, Buffer, BufferView, Expression, map_views, views_in

Change = Callable[[BufferView], BufferView]


@dataclass(frozen=True)
class Loop:
    """A nest of loops that computes `out = finish(sum(value))`, summing along the axes that `out` does not depend on.

    A matrix product, a convolution, a reduction and an elementwise op are each one `Loop`, and so are their gradients.
    """

    out: BufferView
    value: Expression
    finish: Expression = TOTAL  # applied to the completed sum, for example to add a bias
    largest: bool = False  # take the maximum instead of the sum
    adds: bool = False  # `out += ...` instead of `out = ...`
    # Pairs (axis, indices) for axes whose index is read from memory and not looped over. `value` is then a single view.
    lookups: tuple[tuple[int, BufferView], ...] = ()
    paired: bool = False  # the last axis has size 2, and its iterations run at once in the two halves of a vector

    @property
    def reads(self) -> list[BufferView]:
        return views_in(self.value, self.finish, *(index for _, index in self.lookups))

    @property
    def writes(self) -> list[BufferView]:
        return [self.out]

    @property
    def iterations(self) -> int:
        """The total number of iterations."""
        return math.prod(self.out.sizes)

    @property
    def sums_lanes(self) -> bool:
        """Whether the loop also sums over the lanes, and thus over the batch, as a weight's gradient does."""
        return not self.out.buffer.lanes and any(view.buffer.lanes for view in self.reads)

    @property
    def elementwise(self) -> bool:
        """Whether the loop only stores `value` at each element, with no sum and no lookup."""
        return self.iterations == self.out.count and self.finish == TOTAL and not self.lookups and not self.sums_lanes

    def mapped(self, change: Change) -> "Loop":
        lookups = tuple((axis, change(index)) for axis, index in self.lookups)
        value, finish = map_views(self.value, change), map_views(self.finish, change)
        return Loop(change(self.out), value, finish, self.largest, self.adds, lookups, self.paired)

    def sliced(self, axis: int, kept: range) -> "Loop":
        """Return the loop restricted to the indices `kept` along an axis."""
        return self.mapped(lambda view: view.sliced(axis, kept))


@dataclass(frozen=True)
class DropoutStatement:
    """Fills `out` [rows, columns] with a dropout mask, whose entries are 0 or 1 / (1 - rate)."""

    out: BufferView
    rate: float
    site: int  # numbers the module's calls of dropout and attention, so that each gets its own random numbers
    rows: range  # the rows of the full mask that `out` holds

    @property
    def reads(self) -> list[BufferView]:
        return []

    @property
    def writes(self) -> list[BufferView]:
        return [self.out]

    def mapped(self, change: Change) -> "DropoutStatement":
        return replace(self, out=change(self.out))


class Sharing(NamedTuple):
    """The layout of a joined sequence, as tokens.h takes it: one prefix, followed by its queries end to end."""

    prefix: int  # tokens in the prefix
    length: int  # tokens in each query
    queries: int  # queries that follow each prefix

    @property
    def tokens(self) -> int:
        return self.prefix + self.queries * self.length


def _private_memory() -> BufferView:
    """Return a buffer that only the attention kernel reads and writes. `attention.reserve` decides its size."""
    return BufferView.whole(Buffer(1, lanes=True, materialised=True))


@dataclass(frozen=True)
class AttentionStatement:
    """Causal attention, computed by hand-written C++.

    Its views are [heads, tokens, head size]. They have lanes, and a stride of 1 along the last axis.
    """

    q: BufferView
    k: BufferView
    v: BufferView
    out: BufferView
    queries: range  # the token positions that `q` and `out` hold
    slopes: tuple[float, ...]  # for each head, how much a score falls with each token of distance, as in ALiBi
    rate: float  # of dropout on the attention weights
    site: int
    sharing: Sharing | None = None  # set if the tokens are those of several prompts, with one copy of their prefix
    packed: bool = False  # whether the kernel copies `q`, `k` and `v` into `saved`, and works on the copies
    saved: BufferView = field(default_factory=_private_memory)  # for the backward pass
    scratch: BufferView = field(default_factory=_private_memory)

    @property
    def reads(self) -> list[BufferView]:
        return [self.q, self.k, self.v]

    @property
    def writes(self) -> list[BufferView]:
        return [self.out, self.saved, self.scratch]

    @property
    def iterations(self) -> int:
        """The number of multiply-adds in the scores and the output."""
        (heads, _, size), (prefix, length, count) = self.k.sizes, self.sharing or (0, 0, 0)
        positions = [*range(prefix), *list(range(prefix, prefix + length)) * count] if count else self.queries
        return 2 * heads * size * sum(position + 1 for position in positions)

    def mapped(self, change: Change) -> "AttentionStatement":
        return replace(self, q=change(self.q), k=change(self.k), v=change(self.v), out=change(self.out))


@dataclass(frozen=True)
class AttentionGradient:
    """The backward pass of an `AttentionStatement`."""

    forward: AttentionStatement
    d_out: BufferView
    grads: tuple[BufferView, ...]  # of v, q and k, which is the order in which the kernel writes them
    adds: tuple[bool, ...] = (True, True, True)  # for each gradient, whether to add to it or overwrite it
    scratch: BufferView = field(default_factory=_private_memory)

    @property
    def reads(self) -> list[BufferView]:
        forward = self.forward
        return [*([] if forward.packed else forward.reads), forward.out, forward.saved, self.d_out]

    @property
    def writes(self) -> list[BufferView]:
        return [*self.grads, self.scratch]

    def mapped(self, change: Change) -> "AttentionGradient":
        grads = tuple(map(change, self.grads))
        return replace(self, forward=self.forward.mapped(change), d_out=change(self.d_out), grads=grads)


Statement: TypeAlias = Loop | DropoutStatement | AttentionStatement | AttentionGradient


def views_of(statement: Statement) -> list[BufferView]:
    """Return the views that a statement reads or writes."""
    return [*statement.reads, *statement.writes]


def clears(statement: Statement) -> bool:
    """Return whether the statement fills a whole buffer with zeros."""
    return statement == Loop(BufferView.whole(statement.writes[0].buffer), 0.0)


class Traced(NamedTuple):
    """The forward pass of a module or of a user-defined loss, as `trace` or `trace_loss` records it."""

    statements: list[Statement]
    input: Buffer
    output: Buffer  # only the positions that the loss reads, followed by any penalty
    constants: list[tuple[Buffer, bytes]]
    predictions: Buffer | None = None  # for a loss, the model's outputs. They are a second input, with a gradient


class Program(NamedTuple):
    """A whole training step, apart from the loss and the optimiser.

    `prepare` and `finish` involve no lanes, and run once per step. Between them, `forward` and `backward` run for each
    vector of sequences. The loss reads `output`, and writes its gradient to `d_output`.
    """

    prepare: list[Statement]
    forward: list[Statement]
    backward: list[Statement]
    finish: list[Statement]
    input: Buffer
    output: Buffer
    d_output: Buffer
    predictions: tuple[Buffer, ...] = ()  # for a loss, the model's outputs and their gradient
