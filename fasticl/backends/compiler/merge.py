"""Joins the gradients that a recurrence adds to a weight at each token into one loop.

An unrolled recurrence has one statement per token for each weight's gradient, and each must sum over the SIMD lanes,
which is slow. After merging, the tokens are one more axis of a single matrix product, and the lanes are summed far less
often:

    dw += dy_0 * h_0;  dw += dy_1 * h_1;  ...    becomes    dw += sum over t of dy[t] * h[t]

For that, the separate buffers `h_0`, `h_1`, ... first have to become the rows of one buffer.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from fasticl.backends.compiler.statements import Loop, Statement
from fasticl.backends.compiler.values import TOTAL, Buffer, BufferView

_MIN_MERGED = 4  # the fewest loops that are worth merging. A loop with this many terms per sum is left alone
_ANY = Buffer(0)  # replaces the buffers that loops read, so that loops of the same form compare equal


def _is_short_sum(statement: Statement) -> bool:
    """Return whether a statement adds to a gradient over the lanes, with only a few terms in each sum."""
    return (
        isinstance(statement, Loop)
        and statement.sums_lanes
        and statement.adds
        and statement.finish == TOTAL
        and not statement.lookups
        and statement.iterations < _MIN_MERGED * statement.out.count
    )


def _similar_groups(statements: Sequence[Statement]) -> list[dict[int, Loop]]:
    """Group the short sums that differ only in where they read.

    A group maps statement numbers to loops, last statement first. In the backward pass, that is the first token's.
    """
    groups: dict[object, dict[int, Loop]] = defaultdict(dict)
    for number, loop in reversed(list(enumerate(statements))):
        if isinstance(loop, Loop) and _is_short_sum(loop):
            blanks = {view: replace(view, buffer=_ANY, offset=position) for position, view in enumerate(loop.reads)}
            groups[loop.mapped(lambda view: blanks.get(view, view))][number] = loop  # noqa: B023
    return [group for group in groups.values() if len(group) >= _MIN_MERGED]


def _join_buffers(statements: list[Statement], fixed: Collection[Buffer], per_vector: int) -> list[Statement]:
    """Where the loops of a group each read a different buffer, make those buffers the rows of a single one."""
    locations: dict[Buffer, tuple[Buffer, int]] = {}
    for group in _similar_groups(statements):
        for views in zip(*(loop.reads for loop in group.values())):
            buffers = [view.buffer for view in views if view.buffer.lanes]
            free = [buffer for buffer in dict.fromkeys(buffers) if buffer not in locations and buffer not in fixed]
            if len(free) >= max(_MIN_MERGED, len(views) / 2):
                vectors = math.ceil(max(buffer.size for buffer in free) / per_vector)
                row = (vectors | 1) * per_vector  # an odd stride spreads a column over the cache
                joined = Buffer(row * len(free), lanes=True, materialised=True)
                locations |= {buffer: (joined, row * number) for number, buffer in enumerate(free)}

    def moved(view: BufferView) -> BufferView:
        buffer, start = locations.get(view.buffer, (view.buffer, 0))
        return replace(view, buffer=buffer, offset=start + view.offset)

    return [statement.mapped(moved) for statement in statements] if locations else statements


def _strides(first: Loop, second: Loop) -> tuple[int, ...] | None:
    """Return how much further `second` reads than `first` in each buffer.

    The result is None if the loops read different buffers, or if `second` reads at a lower offset.
    """
    pairs = list(zip(first.reads, second.reads))
    if any(before.buffer is not after.buffer or before.offset > after.offset for before, after in pairs):
        return None
    return tuple(after.offset - before.offset for before, after in pairs)


def _runs(group: dict[int, Loop]) -> Iterator[tuple[list[int], tuple[int, ...]]]:
    """Yield the statement numbers of each run of loops whose reads are evenly spaced, and the strides between them.

    No loop is in two runs.
    """
    taken: set[int] = set()
    for strides, pairs in itertools.groupby(
        itertools.pairwise(group), lambda pair: _strides(*map(group.__getitem__, pair))
    ):
        numbers = [number for number in dict.fromkeys(itertools.chain(*pairs)) if number not in taken]
        if strides and len(numbers) >= _MIN_MERGED:
            taken.update(numbers)
            yield numbers, strides


def _repeated(loop: Loop, count: int, strides: Sequence[int]) -> Loop:
    """Return the loop with a new summed axis of size `count`, along which its reads advance by `strides`."""
    along = dict(zip(loop.reads, strides))
    return loop.mapped(
        lambda view: replace(view, sizes=(count, *view.sizes), strides=(along.get(view, 0), *view.strides))
    )


def merge(statements: list[Statement], fixed: Collection[Buffer], per_vector: int) -> list[Statement]:
    """Replace each run of similar short sums by one loop, at the position of the run's last statement.

    The `fixed` buffers are never moved into another buffer. A vector holds `per_vector` elements.
    """
    statements = _join_buffers(statements, fixed, per_vector)
    changed: dict[int, Statement | None] = {}
    for group in _similar_groups(statements):
        for numbers, strides in _runs(group):
            changed |= dict.fromkeys(numbers) | {numbers[0]: _repeated(group[numbers[0]], len(numbers), strides)}
    return [kept for number, statement in enumerate(statements) if (kept := changed.get(number, statement))]
