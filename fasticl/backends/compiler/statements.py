"""What a program is made of. A program computes one sequence; the batch is in the lanes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from fasticl.backends.compiler.values import TOTAL, Buffer, BufferView, Expression, map_views, views_in

Change = Callable[[BufferView], BufferView]


@dataclass(frozen=True)
class Loop:
    """out = finish(the sum of `value` along the axes that `out` does not depend on).

    A product, a convolution, a reduction and an elementwise op are each one of these, and so are their gradients.
    If `out` is shared and a read has lanes, the lanes are summed too.
    """

    out: BufferView
    value: Expression
    finish: Expression = TOTAL
    largest: bool = False  # the largest value, in place of the sum
    adds: bool = False  # to what `out` holds
    picks: tuple[tuple[int, BufferView], ...] = ()  # axes that are looked up, not looped over. `value` is then a view

    @property
    def reads(self) -> list[BufferView]:
        return views_in(self.value, self.finish, *(index for _, index in self.picks))

    @property
    def writes(self) -> list[BufferView]:
        return [self.out]

    @property
    def turns(self) -> int:
        return math.prod(self.out.sizes)

    @property
    def sums_lanes(self) -> bool:
        return not self.out.buffer.lanes and any(view.buffer.lanes for view in self.reads)

    @property
    def elementwise(self) -> bool:
        return self.turns == self.out.count and self.finish == TOTAL and not self.picks and not self.sums_lanes

    def mapped(self, change: Change) -> "Loop":
        picks = tuple((axis, change(index)) for axis, index in self.picks)
        value, finish = map_views(self.value, change), map_views(self.finish, change)
        return Loop(change(self.out), value, finish, self.largest, self.adds, picks)


@dataclass(frozen=True)
class DropoutStatement:
    """Fills `out` [rows, columns] with 0 or 1 / (1 - rate)."""

    out: BufferView
    rate: float
    site: int
    rows: range  # those of the whole mask that `out` has

    @property
    def reads(self) -> list[BufferView]:
        return []

    @property
    def writes(self) -> list[BufferView]:
        return [self.out]

    def mapped(self, change: Change) -> "DropoutStatement":
        return replace(self, out=change(self.out))


@dataclass(frozen=True)
class AttentionStatement:
    """attention.h. Views are [heads, tokens, size], with lanes and with neighbouring features."""

    q: BufferView
    k: BufferView
    v: BufferView
    out: BufferView
    kept: BufferView  # its weights, for the backward pass
    queries: range  # the tokens that `q` and `out` are at
    rate: float
    site: int

    @staticmethod
    def room(heads: int, queries: int, tokens: int) -> BufferView:
        """For that many of AttentionHead."""
        return BufferView.whole(Buffer(heads * queries * (-(-tokens // 4) * 4 + 2), lanes=True, pinned=True))

    @property
    def reads(self) -> list[BufferView]:
        return [self.q, self.k, self.v]

    @property
    def writes(self) -> list[BufferView]:
        return [self.out, self.kept]

    def mapped(self, change: Change) -> "AttentionStatement":
        return replace(self, q=change(self.q), k=change(self.k), v=change(self.v), out=change(self.out))


@dataclass(frozen=True)
class AttentionGradient:
    forward: AttentionStatement
    d_out: BufferView
    grads: tuple[BufferView, ...]  # of v, q and k: the order in which they are written
    scratch: tuple[BufferView, BufferView]
    adds: tuple[bool, ...] = (True, True, True)

    @property
    def reads(self) -> list[BufferView]:
        return [*self.forward.reads, *self.forward.writes, self.d_out]

    @property
    def writes(self) -> list[BufferView]:
        return [*self.grads, *self.scratch]

    def mapped(self, change: Change) -> "AttentionGradient":
        grads = tuple(map(change, self.grads))
        return replace(self, forward=self.forward.mapped(change), d_out=change(self.d_out), grads=grads)


Statement: TypeAlias = Loop | DropoutStatement | AttentionStatement | AttentionGradient


class Traced(NamedTuple):
    """A module's forward pass."""

    statements: list[Statement]
    input: Buffer
    output: Buffer  # at the positions that are read
    constants: list[tuple[Buffer, bytes]]


class Program(NamedTuple):
    """A whole step. Its first and last parts run once, and those between for each vector of sequences."""

    prepare: list[Statement]
    forward: list[Statement]
    backward: list[Statement]
    finish: list[Statement]
    input: Buffer
    output: Buffer
    d_output: Buffer
