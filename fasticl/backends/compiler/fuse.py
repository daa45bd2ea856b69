"""Fuses statements, so that fewer intermediate values are stored.

A loop that reads a buffer can absorb the loop that wrote it in three ways:

    a copy becomes strides             t = x.T.contiguous(); y = t @ w    the product reads x directly
    an elementwise value is inlined    t = a * b; y = t + c               y = a * b + c
    a sum is finished in registers     t = x @ w; y = relu(t + bias)      the product stores relu(total + bias)

The last two apply only if the value has a single reader. `prune` then removes the writers that are left unread.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from fasticl.backends.compiler.narrow import prune
from fasticl.backends.compiler.scalars import costly
from fasticl.backends.compiler.statements import DropoutStatement, Loop, Statement
from fasticl.backends.compiler.values import Buffer, BufferView, Expression, map_views, parts, rewrite, views_in

# Limits on the number of nodes in an expression.
_MAX_VALUE = 80  # without a limit, an unrolled loop over tokens would become one huge expression
_MAX_FINISH = 24  # a larger costly `finish` would push a matrix product's sums out of the registers
ViewChange = Callable[[BufferView], BufferView]


def _digits(number: int, written: BufferView) -> list[int] | None:
    """Express a distance in a buffer as a number of steps along each axis of `written`, or return None."""
    digits = [0] * len(written.sizes)
    for stride, axis in sorted(((stride, axis) for axis, stride in enumerate(written.strides)), reverse=True):
        if stride and written.sizes[axis] > 1:
            digits[axis], number = divmod(number, stride)
    return None if number or min(digits, default=0) < 0 else digits


def _align(read: BufferView, written: BufferView) -> tuple[ViewChange, ViewChange] | None:
    """Find the iteration of the writing loop that produces each element of `read`.

    Return two functions on views. The first is for the reader's views, and splits their axes where one spans several of
    the writer's. The second expresses a view of the writer along those axes. Return None if strides cannot express the
    correspondence.
    """
    strides = [stride if size > 1 else 0 for size, stride in zip(read.sizes, read.strides)]
    found = [_digits(number, written) for number in (read.offset - written.offset, *strides)]
    if None in found:
        return None
    start, *steps = (digits for digits in found if digits is not None)
    for axis, limit in enumerate(written.sizes):
        if start[axis] + sum(step[axis] * (size - 1) for step, size in zip(steps, read.sizes)) < limit:
            continue
        for read_axis, (step, size) in enumerate(zip(steps, read.sizes)):  # one may span several axes
            inner = limit // step[axis] if step[axis] else 0
            if 1 < inner < size and size % inner == 0 and (aligned := _align(read.split(read_axis, inner), written)):
                return (lambda view: aligned[0](view.split(read_axis, inner))), aligned[1]  # noqa: B023
        return None

    def follow(view: BufferView) -> BufferView:
        def distance(digits: list[int]) -> int:
            return sum(digit * stride for digit, stride in zip(digits, view.strides))

        return BufferView(view.buffer, view.offset + distance(start), read.sizes, tuple(map(distance, steps)))

    return (lambda view: view), follow


def _inline(reader: Statement, read: BufferView, writer: Loop) -> Statement | None:
    """Return the reader with the writer's expression in place of `read`, or None if that is not possible.

    Attention and indexed reads can absorb only a copy, and attention only if the copy's source has the layout it needs.
    """
    if isinstance(reader, DropoutStatement) or not (aligned := _align(read, writer.out)):
        return None
    split, follow = aligned
    value = map_views(writer.value, follow)
    if isinstance(reader, Loop) and not reader.lookups:
        reader, change = reader.mapped(split), {split(read): value}
        return replace(reader, value=rewrite(reader.value, change.get), finish=rewrite(reader.finish, change.get))  # type: ignore[arg-type]
    if not isinstance(value, BufferView) or value.sizes != read.sizes:
        return None
    if not isinstance(reader, Loop) and not (value.buffer.lanes and (value.strides[2] == 1 or value.sizes[2] == 1)):
        return None
    return reader.mapped(lambda view: value if view == read else view)


def _finish(reader: Loop, read: BufferView, writer: Loop) -> Loop | None:
    """Return the writer's sum with the reader's expression as its `finish`, or None if their elements differ."""
    if not reader.iterations == read.count == writer.out.count or not (aligned := _align(writer.out, read)):
        return None
    split, follow = aligned
    writer = writer.mapped(split)
    finish = map_views(reader.value, lambda view: writer.finish if view == read else follow(view))
    return replace(writer, out=follow(reader.out), finish=finish, adds=reader.adds)


def _size(*values: Expression) -> int:
    """Return the number of nodes in the expressions."""
    return sum(1 for value in values for _ in parts(value))


def _absorb(reader: Statement, read: BufferView, writer: Loop, only_reader: bool, sums: bool) -> Statement | None:
    """Return the reader fused with the writer of `read`, or None if that is impossible or would be slower."""
    if writer.elementwise and isinstance(writer.value, BufferView | float):
        return _inline(reader, read, writer)
    if not only_reader or not isinstance(reader, Loop) or reader.lookups or writer.lookups:
        return None
    if read.buffer.lanes != (reader.out.buffer.lanes or reader.sums_lanes):
        return None  # work on weights alone must stay separate, so that it runs only once per step
    uses = sum(part == read for value in (reader.value, reader.finish) for part in parts(value))
    if _size(reader.value, reader.finish) + uses * _size(writer.value, writer.finish) > _MAX_VALUE:
        return None
    if writer.elementwise:
        iterations = reader.iterations if read in views_in(reader.value) else reader.out.count
        return _inline(reader, read, writer) if iterations <= read.count and not read.overlaps else None
    spills = costly(reader.value) and writer.out.count < writer.iterations / 8 and _size(reader.value) > _MAX_FINISH
    return _finish(reader, read, writer) if sums and reader.elementwise and not spills else None


def _sweep(statements: list[Statement], values: bool, sums: bool) -> list[Statement]:
    """Let each statement absorb the writers of its reads. Unless `values` is true, only copies are absorbed."""
    writes = Counter(view.buffer for statement in statements for view in statement.writes)
    reads = Counter(view.buffer for statement in statements for view in statement.reads)
    writers: dict[Buffer, Loop] = {}
    done = []
    for statement in statements:
        tried: set[BufferView] = set()
        while waiting := [view for view in statement.reads if view.buffer in writers and view not in tried]:
            read = max(waiting, key=lambda view: writers[view.buffer].elementwise)  # a loop can absorb only one sum
            tried.add(read)
            only_reader = values and reads[read.buffer] == 1
            statement = _absorb(statement, read, writers[read.buffer], only_reader, sums) or statement
        done.append(statement)
        if isinstance(statement, Loop) and not statement.adds:
            buffer = statement.out.buffer
            if writes[buffer] == 1 and not buffer.materialised:
                writers[buffer] = statement
    return done


def fuse(statements: list[Statement], *results: Buffer, sums: bool) -> list[Statement]:
    """Fuse copies, and then values that have one reader.

    With `sums`, an elementwise loop may also become the `finish` of the sum before it. Such a loop cannot be
    differentiated, so `sums` must be false until the backward pass exists.
    """
    statements = prune(_sweep(statements, values=False, sums=False), *results)
    return prune(_sweep(statements, values=True, sums=sums), *results)
