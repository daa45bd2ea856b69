"""Turns a traced forward pass into a whole training step, and assigns memory to its buffers.

`plan` runs the compiler's passes in order, and then sorts the statements into the four parts of a `Program`. Work on
weights alone, such as Mamba's `-exp(A_log)`, runs once per step and not once per vector of sequences. `allocate` lets
buffers whose lifetimes do not overlap share memory.
"""

from collections import defaultdict
from dataclasses import replace

from fasticl.backends.compiler.fuse import fuse
from fasticl.backends.compiler.gradient import differentiate, initialise_gradients, remove_stops, store_costly
from fasticl.backends.compiler.merge import merge
from fasticl.backends.compiler.narrow import narrow, prune
from fasticl.backends.compiler.statements import AttentionStatement, Loop, Program, Statement, Traced
from fasticl.backends.compiler.values import Buffer, BufferView


def _views(statement: Statement) -> list[BufferView]:
    return [*statement.reads, *statement.writes]


def _clears(statement: Statement) -> bool:
    """Return whether the statement fills a whole buffer with zeros."""
    out = statement.writes[0]
    return statement == Loop(BufferView.whole(out.buffer), 0.0)


def _pad_rows(statements: list[Statement]) -> list[Statement]:
    """Pad each row of a working buffer by one element, where all of the buffer's views allow it.

    If the row stride is a power of two, a whole column falls into the same set of the cache, and evicts itself.
    """

    def fits(view: BufferView, row: int) -> bool:
        return view.offset % row + sum(stride % row * (size - 1) for stride, size in view.varying_axes) < row

    views = defaultdict(set)
    for view in (view for statement in statements if not _clears(statement) for view in _views(statement)):
        if view.buffer.lanes and not view.buffer.materialised:
            views[view.buffer].add(view)
    rows = {}
    for buffer, uses in views.items():
        strides = sorted(
            {stride for view in uses for stride, _ in view.varying_axes if stride >= 16 and stride % 8 == 0}
        )
        for row in strides:
            if all(fits(view, row) for view in uses):
                rows[buffer] = row
                break

    def padded(view: BufferView) -> BufferView:
        if not (row := rows.get(view.buffer)):
            return view
        strides = tuple(stride + stride // row for stride in view.strides)
        return replace(view, offset=view.offset + view.offset // row, strides=strides)

    def pad_statement(statement: Statement) -> Statement:
        """Apply the padding to a statement. One that zeroes a buffer has a flat view, which only gets longer."""
        out = statement.writes[0]
        if _clears(statement) and out.buffer in rows:
            return Loop(replace(out, sizes=(out.buffer.size + out.buffer.size // rows[out.buffer],)), 0.0)
        return statement.mapped(padded)

    return [pad_statement(statement) for statement in statements]


def plan(traced: Traced) -> Program:
    """Optimise a forward pass, add its backward pass, and divide the statements into the parts of a `Program`."""
    forward = narrow(fuse(narrow(traced.statements, traced.output), traced.output, sums=False), traced.output)
    forward = store_costly(forward)
    backward, d_output = differentiate(forward, traced.output)
    statements = prune([remove_stops(statement) for statement in (*forward, *backward)], traced.output)
    statements = fuse(initialise_gradients(statements), traced.output, sums=True)
    statements = _pad_rows(merge(statements, (traced.input, traced.output, d_output)))
    end = max(number for number, statement in enumerate(statements) if statement.writes[0].buffer is traced.output)
    program = Program([], [], [], [], traced.input, traced.output, d_output)
    for number, statement in enumerate(statements):
        if any(view.buffer.lanes for view in _views(statement)):
            (program.forward if number <= end else program.backward).append(statement)
        elif number <= end or _clears(statement):
            program.prepare.append(statement)
        else:
            program.finish.append(statement)
    return program


def allocate(program: Program) -> tuple[int, int]:
    """Set each working buffer's `start`, and return the number of vectors and of shared floats that they need.

    A buffer with lanes takes the lowest offset that is free from its first use to its last. Reusing memory in this way
    keeps a step in the cache. Buffers without lanes never share memory.
    """
    loss = [BufferView.whole(program.output), BufferView.whole(program.d_output)]
    steps = [[BufferView.whole(program.input)], *map(_views, program.forward), loss, *map(_views, program.backward)]
    steps += map(_views, (*program.prepare, *program.finish))
    spans: dict[Buffer, tuple[int, int]] = {}
    last_use = {}
    for number, views in enumerate(steps):
        for view in (view for view in views if view.buffer.region == "work"):
            low, high = spans.get(view.buffer, (view.offset, view.end))
            spans[view.buffer], last_use[view.buffer] = (min(low, view.offset), max(high, view.end)), number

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
            if last_use.get(view.buffer) == number:
                taken.pop(view.buffer, None)
    # Attention reads keys four at a time, so it may read three rows past the last.
    rows = [view.strides[1] for step in program.forward if isinstance(step, AttentionStatement) for view in step.reads]
    return vectors + 3 * max(rows, default=0), floats


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    """Return the lowest offset with `size` free elements, given the sorted intervals that are taken."""
    start = 0
    for low, high in taken:
        if low - start >= size:
            break
        start = high
    return start
