"""Stores less. A copy becomes strides, and a value with one reader becomes an expression in that reader's loop."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from fasticl.backends.compiler.narrow import prune
from fasticl.backends.compiler.scalars import costly
from fasticl.backends.compiler.statements import DropoutStatement, Loop, Statement
from fasticl.backends.compiler.values import Buffer, BufferView, Expression, map_views, parts, rewrite, views_in

_MAX_VALUE = 80  # in parts. Past it, a loop over tokens would grow into one endless expression
_MAX_FINISH = 24  # likewise. A costly expression past it would drive a product's sums out of the registers
Follow = Callable[[BufferView], BufferView]


def _digits(number: int, written: BufferView) -> list[int] | None:
    """A distance in a buffer, as steps along the axes of the loop that writes it."""
    digits = [0] * len(written.sizes)
    for stride, axis in sorted(((stride, axis) for axis, stride in enumerate(written.strides)), reverse=True):
        if stride and written.sizes[axis] > 1:
            digits[axis], number = divmod(number, stride)
    return None if number or min(digits, default=0) < 0 else digits


def _align(read: BufferView, written: BufferView) -> tuple[Follow, Follow] | None:
    """Finds the turn of the writing loop that makes each element that is read.

    Returns a change for the reader's views, which may split their axes, and one that takes the writer's to those axes.
    """
    strides = [stride if size > 1 else 0 for size, stride in zip(read.sizes, read.strides)]
    found = [_digits(number, written) for number in (read.offset - written.offset, *strides)]
    if None in found:
        return None
    start, *steps = (digits for digits in found if digits is not None)
    for axis, limit in enumerate(written.sizes):
        if start[axis] + sum(step[axis] * (size - 1) for step, size in zip(steps, read.sizes)) < limit:
            continue
        for own, (step, size) in enumerate(zip(steps, read.sizes)):  # one of the reader's axes may span several
            inner = limit // step[axis] if step[axis] else 0
            if 1 < inner < size and size % inner == 0 and (rest := _align(read.split(own, inner), written)):
                return (lambda view: rest[0](view.split(own, inner))), rest[1]  # noqa: B023
        return None

    def follow(view: BufferView) -> BufferView:
        def distance(digits: list[int]) -> int:
            return sum(digit * stride for digit, stride in zip(digits, view.strides))

        return BufferView(view.buffer, view.offset + distance(start), read.sizes, tuple(map(distance, steps)))

    return (lambda view: view), follow


def _inline(reader: Statement, read: BufferView, writer: Loop) -> Statement | None:
    """The reader, computing for itself what the writer stored."""
    if isinstance(reader, DropoutStatement) or not (aligned := _align(read, writer.out)):
        return None
    split, follow = aligned
    value = map_views(writer.value, follow)
    if isinstance(reader, Loop) and not reader.picks:
        reader, change = reader.mapped(split), {split(read): value}
        return replace(reader, value=rewrite(reader.value, change.get), finish=rewrite(reader.finish, change.get))  # type: ignore[arg-type]
    if not isinstance(value, BufferView) or value.sizes != read.sizes:
        return None
    if not isinstance(reader, Loop) and not (value.buffer.lanes and (value.strides[2] == 1 or value.sizes[2] == 1)):
        return None
    return reader.mapped(lambda view: value if view == read else view)


def _finish(reader: Loop, read: BufferView, writer: Loop) -> Loop | None:
    """The writer's sums, finished by the reader's expression while they are still in registers."""
    if not reader.turns == read.count == writer.out.count or not (aligned := _align(writer.out, read)):
        return None
    split, follow = aligned
    writer = writer.mapped(split)
    finish = map_views(reader.value, lambda view: writer.finish if view == read else follow(view))
    return replace(writer, out=follow(reader.out), finish=finish, adds=reader.adds)


def _size(*values: Expression) -> int:
    return sum(1 for value in values for _ in parts(value))


def _absorb(reader: Statement, read: BufferView, writer: Loop, alone: bool, sums: bool) -> Statement | None:
    if writer.elementwise and isinstance(writer.value, BufferView | float):
        return _inline(reader, read, writer)
    if not alone or not isinstance(reader, Loop) or reader.picks or writer.picks:
        return None
    if read.buffer.lanes != (reader.out.buffer.lanes or reader.sums_lanes):
        return None  # work on weights alone is done once a step
    uses = sum(part == read for value in (reader.value, reader.finish) for part in parts(value))
    if _size(reader.value, reader.finish) + uses * _size(writer.value, writer.finish) > _MAX_VALUE:
        return None
    if writer.elementwise:
        turns = reader.turns if read in views_in(reader.value) else reader.out.count
        return _inline(reader, read, writer) if turns <= read.count and not read.overlaps else None
    spills = costly(reader.value) and writer.out.count < writer.turns / 8 and _size(reader.value) > _MAX_FINISH
    return _finish(reader, read, writer) if sums and reader.elementwise and not spills else None


def _sweep(statements: list[Statement], values: bool, sums: bool) -> list[Statement]:
    writes = Counter(view.buffer for statement in statements for view in statement.writes)
    reads = Counter(view.buffer for statement in statements for view in statement.reads)
    writers: dict[Buffer, Loop] = {}
    done = []
    for statement in statements:
        tried: set[BufferView] = set()
        while waiting := [view for view in statement.reads if view.buffer in writers and view not in tried]:
            read = max(waiting, key=lambda view: writers[view.buffer].elementwise)  # a loop can take only one sum
            tried.add(read)
            alone = values and reads[read.buffer] == 1
            statement = _absorb(statement, read, writers[read.buffer], alone, sums) or statement
        done.append(statement)
        if isinstance(statement, Loop) and not statement.adds:
            buffer = statement.out.buffer
            if writes[buffer] == 1 and not buffer.pinned:
                writers[buffer] = statement
    return done


def fuse(statements: list[Statement], output: Buffer, sums: bool) -> list[Statement]:
    """With `sums`, elementwise loops are also joined to the sums before them. Those cannot be differentiated."""
    statements = prune(_sweep(statements, values=False, sums=False), output)
    return prune(_sweep(statements, values=True, sums=sums), output)
