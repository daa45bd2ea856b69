"""From a forward pass to a whole step, with a place in memory for every buffer."""

from collections import defaultdict
from dataclasses import replace

from fasticl.backends.compiler.fuse import fuse
from fasticl.backends.compiler.gradient import begin_sums, differentiate, keep_costly, without_stops
from fasticl.backends.compiler.merge import merge
from fasticl.backends.compiler.narrow import narrow, prune
from fasticl.backends.compiler.statements import AttentionStatement, Loop, Program, Statement, Traced
from fasticl.backends.compiler.values import Buffer, BufferView


def _views(statement: Statement) -> list[BufferView]:
    return [*statement.reads, *statement.writes]


def _clears(statement: Statement) -> bool:
    out = statement.writes[0]
    return statement == Loop(BufferView.whole(out.buffer), 0.0)


def _spread(statements: list[Statement]) -> list[Statement]:
    """Leaves a gap after each row, since with a stride of a power of two a column lands in one set of the cache."""

    def fits(view: BufferView, row: int) -> bool:
        return view.offset % row + sum(stride % row * (size - 1) for stride, size in view.moves) < row

    views = defaultdict(set)
    for view in (view for statement in statements if not _clears(statement) for view in _views(statement)):
        if view.buffer.lanes and not view.buffer.pinned:
            views[view.buffer].add(view)
    rows = {}
    for buffer, own in views.items():
        strides = sorted({stride for view in own for stride, _ in view.moves if stride >= 16 and stride % 8 == 0})
        for row in strides:
            if all(fits(view, row) for view in own):
                rows[buffer] = row
                break

    def spread(view: BufferView) -> BufferView:
        if not (row := rows.get(view.buffer)):
            return view
        strides = tuple(stride + stride // row for stride in view.strides)
        return replace(view, offset=view.offset + view.offset // row, strides=strides)

    def in_rows(statement: Statement) -> Statement:
        """A statement that clears a buffer sees it flat."""
        out = statement.writes[0]
        if _clears(statement) and out.buffer in rows:
            return Loop(replace(out, sizes=(out.buffer.size + out.buffer.size // rows[out.buffer],)), 0.0)
        return statement.mapped(spread)

    return [in_rows(statement) for statement in statements]


def plan(traced: Traced) -> Program:
    forward = narrow(fuse(narrow(traced.statements, traced.output), traced.output, sums=False), traced.output)
    forward = keep_costly(forward)
    backward, d_output = differentiate(forward, traced.output)
    everything = prune([without_stops(statement) for statement in (*forward, *backward)], traced.output)
    everything = fuse(begin_sums(everything), traced.output, sums=True)
    everything = _spread(merge(everything, (traced.input, traced.output, d_output)))
    end = max(number for number, statement in enumerate(everything) if statement.writes[0].buffer is traced.output)
    program = Program([], [], [], [], traced.input, traced.output, d_output)
    for number, statement in enumerate(everything):
        if any(view.buffer.lanes for view in _views(statement)):
            (program.forward if number <= end else program.backward).append(statement)
        elif number <= end or _clears(statement):
            program.prepare.append(statement)
        else:
            program.finish.append(statement)
    return program


def allocate(program: Program) -> tuple[int, int]:
    """Sets each working buffer's start, and returns how many vectors and how many shared floats they take.

    A buffer with lanes takes the lowest room that is free from its first use to its last, which keeps a step in cache.
    """
    loss = [BufferView.whole(program.output), BufferView.whole(program.d_output)]
    steps = [[BufferView.whole(program.input)], *map(_views, program.forward), loss, *map(_views, program.backward)]
    steps += map(_views, (*program.prepare, *program.finish))
    spans: dict[Buffer, tuple[int, int]] = {}
    last = {}
    for number, views in enumerate(steps):
        for view in (view for view in views if view.buffer.home == "work"):
            low, high = spans.get(view.buffer, (view.offset, view.end))
            spans[view.buffer], last[view.buffer] = (min(low, view.offset), max(high, view.end)), number

    vectors, floats, placed = 0, 0, set()
    taken: dict[Buffer, tuple[int, int]] = {}
    for number, views in enumerate(steps):
        for buffer in dict.fromkeys(view.buffer for view in views if view.buffer in spans):
            if buffer in placed:
                continue
            placed.add(buffer)
            low, high = spans[buffer]
            if buffer.lanes:
                start = _first_gap(sorted(taken.values()), high - low)
                taken[buffer], buffer.start = (start, start + high - low), start - low
                vectors = max(vectors, start + high - low)
            else:
                buffer.start, floats = floats - low, floats + high - low
        for view in views:
            if last.get(view.buffer) == number:
                taken.pop(view.buffer, None)
    # Attention takes keys four at a time, so it may read three rows past the last.
    rows = [view.strides[1] for step in program.forward if isinstance(step, AttentionStatement) for view in step.reads]
    return vectors + 3 * max(rows, default=0), floats


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    start = 0
    for low, high in taken:
        if low - start >= size:
            break
        start = high
    return start
