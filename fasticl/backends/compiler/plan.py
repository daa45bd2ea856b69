"""Turns a traced forward pass into a whole training step, and assigns memory to its buffers.

`plan` runs the compiler's passes in order, and then sorts the statements into the four parts of a `Program`. Work on
weights alone, such as Mamba's `-exp(A_log)`, runs once per step and not once per vector of sequences. `allocate` lets
buffers whose lifetimes do not overlap share memory.
"""

from fasticl.backends.compiler.attention import reserve
from fasticl.backends.compiler.fuse import fuse
from fasticl.backends.compiler.gradient import differentiate, initialise_gradients, remove_stops, store_costly
from fasticl.backends.compiler.layout import join_axes, pad_rows
from fasticl.backends.compiler.merge import merge
from fasticl.backends.compiler.narrow import narrow, prune
from fasticl.backends.compiler.pair import pair
from fasticl.backends.compiler.statements import AttentionStatement, Loop, Program, Traced, clears, views_of
from fasticl.backends.compiler.values import Buffer, BufferView


def plan(traced: Traced, half_filled: bool = False) -> Program:
    """Optimise a forward pass, add its backward pass, and divide the statements into the parts of a `Program`.

    With `half_filled`, each element of a buffer with lanes is half a vector.
    """
    per_vector = 2 if half_filled else 1
    forward = narrow(fuse(narrow(traced.statements, traced.output), traced.output, sums=False), traced.output)
    forward = store_costly(forward)
    backward, gradients = differentiate(forward, traced.output)
    d_output, predictions = gradients[traced.output], tuple[Buffer, ...]()
    if traced.predictions:
        predictions = traced.predictions, Buffer(traced.predictions.size, lanes=True, materialised=True)
        backward.append(Loop(BufferView.whole(predictions[1]), BufferView.whole(gradients[traced.predictions])))
    results = traced.output, *predictions[1:]
    statements = prune([remove_stops(statement) for statement in (*forward, *backward)], *results)
    statements = fuse(initialise_gradients(statements), *results, sums=True)
    ends = traced.input, traced.output, d_output, *predictions
    statements = pad_rows(merge(statements, ends, per_vector), per_vector)
    statements = [reserve(join_axes(statement), half_filled) for statement in statements]
    end = max(number for number, statement in enumerate(statements) if statement.writes[0].buffer is traced.output)
    program = Program([], [], [], [], traced.input, traced.output, d_output, predictions)
    for number, statement in enumerate(statements):
        if any(view.buffer.lanes for view in views_of(statement)):
            part = program.forward if number <= end else program.backward
            part += pair(statement) if half_filled else [statement]
        elif number <= end or clears(statement):
            program.prepare.append(statement)
        else:
            program.finish.append(statement)
    return program


def allocate(program: Program, per_vector: int) -> tuple[int, int]:
    """Set each working buffer's `start`, and return the number of elements with lanes and without.

    A buffer with lanes takes the lowest offset that is free from its first use to its last. Reusing memory in this way
    keeps a step in the cache. Buffers without lanes never share memory. A vector holds `per_vector` elements, and
    every buffer starts at a whole vector.
    """
    loss = [BufferView.whole(program.output), BufferView.whole(program.d_output)]
    inputs = [BufferView.whole(buffer) for buffer in (program.input, *program.predictions[:1])]
    steps = [inputs, *map(views_of, program.forward), loss, *map(views_of, program.backward)]
    steps += map(views_of, (*program.prepare, *program.finish))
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
                low, high = low - low % per_vector, high + -high % per_vector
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
