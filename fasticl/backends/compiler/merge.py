"""Makes one loop of a weight's gradients at each token of a recurrence, so that its lanes are summed only once."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from fasticl.backends.compiler.statements import Loop, Statement
from fasticl.backends.compiler.values import TOTAL, Buffer, BufferView

_FEWEST = 4  # loops that are worth merging. One with this many terms to each sum is left as it is
_ANY = Buffer(0)


def _is_short_sum(statement: Statement) -> bool:
    return (
        isinstance(statement, Loop)
        and statement.sums_lanes
        and statement.adds
        and statement.finish == TOTAL
        and not statement.picks
        and statement.turns < _FEWEST * statement.out.count
    )


def _alike(statements: Sequence[Statement]) -> list[dict[int, Loop]]:
    """Short sums that differ only in where they read, by their numbers. The first token's comes first."""
    groups: dict[object, dict[int, Loop]] = defaultdict(dict)
    for number, loop in reversed(list(enumerate(statements))):
        if isinstance(loop, Loop) and _is_short_sum(loop):
            blanks = {view: replace(view, buffer=_ANY, offset=place) for place, view in enumerate(loop.reads)}
            groups[loop.mapped(lambda view: blanks.get(view, view))][number] = loop  # noqa: B023
    return [group for group in groups.values() if len(group) >= _FEWEST]


def _side_by_side(statements: list[Statement], fixed: Collection[Buffer]) -> list[Statement]:
    """Where alike loops each read a buffer of their own, those become the rows of one."""
    places: dict[Buffer, tuple[Buffer, int]] = {}
    for group in _alike(statements):
        for views in zip(*(loop.reads for loop in group.values())):
            buffers = [view.buffer for view in views if view.buffer.lanes]
            free = [own for own in dict.fromkeys(buffers) if own not in places and own not in fixed]
            if len(free) >= max(_FEWEST, len(views) / 2):
                row = max(buffer.size for buffer in free) | 1  # an odd stride spreads a column over the cache
                joined = Buffer(row * len(free), lanes=True, pinned=True)
                places |= {buffer: (joined, row * number) for number, buffer in enumerate(free)}

    def moved(view: BufferView) -> BufferView:
        buffer, start = places.get(view.buffer, (view.buffer, 0))
        return replace(view, buffer=buffer, offset=start + view.offset)

    return [statement.mapped(moved) for statement in statements] if places else statements


def _strides(first: Loop, second: Loop) -> tuple[int, ...] | None:
    """How far on the second reads in each buffer, if it reads the same buffers and never further back."""
    pairs = list(zip(first.reads, second.reads))
    if any(before.buffer is not after.buffer or before.offset > after.offset for before, after in pairs):
        return None
    return tuple(after.offset - before.offset for before, after in pairs)


def _runs(group: dict[int, Loop]) -> Iterator[tuple[list[int], tuple[int, ...]]]:
    """The numbers of loops whose reads are evenly spaced, and the spaces. No loop is in two runs."""
    taken: set[int] = set()
    for strides, own in itertools.groupby(
        itertools.pairwise(group), lambda pair: _strides(*map(group.__getitem__, pair))
    ):
        numbers = [number for number in dict.fromkeys(itertools.chain(*own)) if number not in taken]
        if strides and len(numbers) >= _FEWEST:
            taken.update(numbers)
            yield numbers, strides


def _repeated(loop: Loop, count: int, strides: Sequence[int]) -> Loop:
    along = dict(zip(loop.reads, strides))
    return loop.mapped(
        lambda view: replace(view, sizes=(count, *view.sizes), strides=(along.get(view, 0), *view.strides))
    )


def merge(statements: list[Statement], fixed: Collection[Buffer]) -> list[Statement]:
    """A merged loop stands where the last of its parts did. The `fixed` buffers keep their places."""
    statements = _side_by_side(statements, fixed)
    changed: dict[int, Statement | None] = {}
    for group in _alike(statements):
        for numbers, strides in _runs(group):
            changed |= dict.fromkeys(numbers) | {numbers[0]: _repeated(group[numbers[0]], len(numbers), strides)}
    return [own for number, statement in enumerate(statements) if (own := changed.get(number, statement))]
