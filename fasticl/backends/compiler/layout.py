"""Changes where the elements of a buffer lie, and the axes over which a loop runs, without changing any result."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from fasticl.backends.compiler.statements import Loop, Statement, clears, views_of
from fasticl.backends.compiler.values import Buffer, BufferView


def _columns(view: BufferView, row: int) -> tuple[int, int]:
    """Return the first column that a view reaches in rows of length `row`, and the column after its last.

    The second is above `row` if the view runs on from one row into the next.
    """
    first = view.offset % row
    return first, first + 1 + sum(stride % row * (size - 1) for stride, size in view.varying_axes)


def _with_rows(view: BufferView, row: int, new_row: int, first: int = 0) -> BufferView:
    """Return the view after its buffer's rows change length from `row` to `new_row`, and start at column `first`."""
    offset, *strides = (number // row * new_row + number % row for number in (view.offset, *view.strides))
    return replace(view, offset=offset - first, strides=tuple(strides))


def compact(statements: list[Statement], buffers: Collection[Buffer]) -> list[Statement]:
    """Shrink each of the buffers, by removing from its rows the columns that no view reaches."""
    moved: dict[Buffer, dict[BufferView, BufferView]] = defaultdict(dict)
    for view in (view for statement in statements for view in views_of(statement) if view.buffer in buffers):
        moved[view.buffer][view] = view
    for buffer, views in moved.items():
        row = 0
        while row := min((step for view in views.values() for step, _ in view.varying_axes if step > row), default=0):
            firsts, ends = zip(*(_columns(view, row) for view in views.values()))
            if max(ends) <= row:
                first, width = min(firsts), max(ends) - min(firsts)
                views.update({old: _with_rows(view, row, width, first) for old, view in views.items()})
                row = width
        buffer.size = max(view.end for view in views.values())
    return [each.mapped(lambda view: moved[view.buffer][view] if view.buffer in moved else view) for each in statements]


def pad_rows(statements: list[Statement], padding: int) -> list[Statement]:
    """Add `padding` elements to each row of a working buffer, where all of the buffer's views allow it.

    If the row stride is a power of two, a whole column falls into the same set of the cache, and evicts itself.
    """
    views = defaultdict(set)
    for view in (view for statement in statements if not clears(statement) for view in views_of(statement)):
        if view.buffer.lanes and not view.buffer.materialised:
            views[view.buffer].add(view)
    rows = {}
    for buffer, uses in views.items():
        strides = sorted(
            {stride for view in uses for stride, _ in view.varying_axes if stride >= 16 and stride % 8 == 0}
        )
        for row in strides:
            if all(_columns(view, row)[1] <= row for view in uses):
                rows[buffer] = row
                break

    def padded(view: BufferView) -> BufferView:
        return _with_rows(view, row, row + padding) if (row := rows.get(view.buffer)) else view

    def pad_statement(statement: Statement) -> Statement:
        """Apply the padding to a statement. One that zeroes a buffer has a flat view, which only gets longer."""
        out = statement.writes[0]
        if clears(statement) and out.buffer in rows:
            return Loop(replace(out, sizes=(out.buffer.size + out.buffer.size // rows[out.buffer] * padding,)), 0.0)
        return statement.mapped(padded)

    return [pad_statement(statement) for statement in statements]


def _joined_axes(view: BufferView, outer: int, inner: int) -> BufferView:
    sizes = list(view.sizes)
    sizes[outer], sizes[inner] = 1, sizes[outer] * sizes[inner]
    return replace(view, sizes=tuple(sizes))


def join_axes(statement: Statement) -> Statement:
    """Make one axis of any two along which all of a loop's views run on evenly, such as queries and their tokens."""
    if not isinstance(statement, Loop) or statement.lookups:
        return statement
    views, sizes = views_of(statement), statement.out.sizes
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
    for outer, inner in ((outer, inner) for outer in axes for inner in axes if outer != inner):
        if all(view.strides[outer] == view.strides[inner] * sizes[inner] for view in views):
            return join_axes(statement.mapped(partial(_joined_axes, outer=outer, inner=inner)))
    return statement
