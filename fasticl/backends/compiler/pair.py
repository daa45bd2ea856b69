"""Fills both halves of a vector when a batch has only enough sequences for one.

Each element of a buffer is then half a vector, and a loop runs two neighbouring iterations of one of its axes at once.
What that costs depends on each view's stride along the axis:

    1       both halves come from one load
    0       one half is loaded into both
    other   two loads

The pass chooses the axis with the fewest extra loads. halves.h has the loads and stores.
"""

from dataclasses import replace

from fasticl.backends.compiler.statements import Loop, Statement
from fasticl.backends.compiler.values import TOTAL, BufferView, views_in


def _can_pair(loop: Loop, axis: int) -> bool:
    """Return whether an axis can be paired. If its size is odd, its last iteration must be able to run on its own."""
    size = loop.out.sizes[axis]
    return size > 1 and (size % 2 == 0 or bool(loop.out.strides[axis]) or (loop.adds and loop.finish == TOTAL))


def _cost(loop: Loop, axis: int) -> float:
    """Return roughly how many extra loads, stores and shuffles each iteration takes if this axis is paired."""

    def is_apart(view: BufferView) -> bool:
        return view.strides[axis] > (1 if view.buffer.lanes else 0)

    out, size = loop.out, loop.out.sizes[axis]
    for_each_sum = sum(map(is_apart, views_in(loop.finish))) + 2 * (out.strides[axis] != 1)
    for_each_term = sum(map(is_apart, views_in(loop.value)))
    return for_each_term + for_each_sum * out.count / loop.iterations + size % 2 * (0.5 + 2 / size)


def pair(statement: Statement) -> list[Statement]:
    """Return a loop with one of its axes paired, followed by loops for the last iteration if the axis has an odd size.

    Any other statement, and a loop that has no such axis, is returned as it is.
    """
    if not isinstance(statement, Loop) or statement.lookups:
        return [statement]
    loop = statement
    axes = [axis for axis in range(len(loop.out.sizes)) if _can_pair(loop, axis)]
    if not axes:
        return [loop]
    axis = min(axes, key=lambda axis: _cost(loop, axis))
    size = loop.out.sizes[axis]
    paired = loop.mapped(lambda view: view.sliced(axis, range(0, size - 1, 2)).with_axis(2, view.strides[axis]))
    return [replace(paired, paired=True), *(pair(loop.sliced(axis, range(size - 1, size))) if size % 2 else ())]
