"""Derives the backward pass from the fused forward pass.

The gradient of a loop is a loop over the same sizes, which adds to the gradient of one of the views that it read:

    forward     y[t, f]  = sum over d of   x[t, d] * w[f, d]
    backward   dx[t, d] += sum over f of  dy[t, f] * w[f, d]
               dw[f, d] += sum over t of  dy[t, f] * x[t, d]    (and over the lanes)

The strides of each loop's output decide what is summed, so no op needs a backward rule of its own. `differentiate`
writes every gradient with `+=`, and `initialise_gradients` then decides how each one starts.
"""

import math
from collections import Counter, defaultdict
from dataclasses import replace

from fasticl.backends.compiler.narrow import Masks
from fasticl.backends.compiler.scalars import costly, derivatives, needs_grad
from fasticl.backends.compiler.statements import AttentionGradient, AttentionStatement, Loop, Statement
from fasticl.backends.compiler.values import TOTAL, Buffer, BufferView, Expression, Op, parts, rewrite, views_in

_STORED_FUNCTIONS = ("tanh", "erf", "sigmoid")


class _Gradients(dict[Buffer, Buffer]):
    """Maps each buffer to the buffer of its gradient, which is created on first use."""

    def __missing__(self, buffer: Buffer) -> Buffer:
        region = "grads" if buffer.region == "params" else "work"
        return self.setdefault(buffer, Buffer(buffer.size, buffer.lanes, region=region, start=buffer.start))  # type: ignore[arg-type]

    def of(self, view: BufferView) -> BufferView:
        return view.on(self[view.buffer])


def _stored(value: Expression) -> Loop:
    """Return a loop that stores an expression in a new buffer, leaving out the axes that it does not depend on."""
    reads = views_in(value)
    sizes = tuple(size if any(view.strides[axis] for view in reads) else 1 for axis, size in enumerate(reads[0].sizes))
    out = BufferView.whole(Buffer(math.prod(sizes), any(view.buffer.lanes for view in reads)), *sizes).broadcast(sizes)
    return Loop(out, value).mapped(lambda view: replace(view, sizes=sizes))


def _loop_gradients(loop: Loop, gradients: _Gradients) -> list[Loop]:
    """Return the loops that add to the gradient of each view that a loop reads.

    An expression that several of them share is stored first, if it is costly or is the whole of several gradients.
    """
    grads = derivatives(loop.value, gradients.of(loop.out), loop.out if loop.elementwise else loop.value)
    as_whole = Counter(grads.values())
    uses = Counter(part for grad in grads.values() for part in set(parts(grad)))
    common: dict[Expression, Loop] = {}

    def store_shared(part: Expression) -> BufferView | None:
        if not (isinstance(part, Op) and views_in(part) and (as_whole[part] > 1 or (uses[part] > 1 and costly(part)))):
            return None
        if part not in common:
            common[part] = _stored(part)
        return replace(common[part].out, sizes=loop.out.sizes)

    loops = [Loop(gradients.of(v), rewrite(s, store_shared), adds=True, lookups=loop.lookups) for v, s in grads.items()]
    return [*common.values(), *loops]


def _attention_gradient(attention: AttentionStatement, gradients: _Gradients) -> AttentionGradient:
    grads = tuple(gradients.of(view) for view in (attention.v, attention.q, attention.k))
    return AttentionGradient(attention, gradients.of(attention.out), grads)


def _split_costly(loop: Loop) -> list[Loop]:
    """Split an elementwise loop into loops that store its `_STORED_FUNCTIONS`, and one that reads them."""
    stored: dict[Expression, Loop] = {}

    def store(part: Expression) -> BufferView | None:
        if not (isinstance(part, Op) and part.name in _STORED_FUNCTIONS and needs_grad(part)) or part == loop.value:
            return None
        out = stored.setdefault(part, _stored(part)).out
        out.buffer.needs_grad = out.buffer.materialised = True
        return replace(out, sizes=loop.out.sizes)

    value = rewrite(loop.value, store)
    return [*stored.values(), replace(loop, value=value)]


def store_costly(forward: list[Statement]) -> list[Statement]:
    """Store each tanh, erf or sigmoid inside a larger expression, so that the backward pass need not recompute it."""
    statements: list[Statement] = []
    for statement in forward:
        statements += _split_costly(statement) if isinstance(statement, Loop) and statement.elementwise else [statement]
    return statements


def differentiate(forward: list[Statement], output: Buffer) -> tuple[list[Statement], dict[Buffer, Buffer]]:
    """Return the backward pass, which starts from the output's gradient, and the gradient of each buffer."""
    gradients, backward = _Gradients(), list[Statement]()
    gradients[output].materialised = True
    for statement in reversed(forward):
        buffer = statement.writes[0].buffer
        if buffer in gradients and buffer.needs_grad and isinstance(statement, Loop):
            backward += _loop_gradients(statement, gradients)
        elif buffer in gradients and buffer.needs_grad and isinstance(statement, AttentionStatement):
            backward.append(_attention_gradient(statement, gradients))
    return backward, gradients


def remove_stops(statement: Statement) -> Statement:
    """Remove a statement's `stop` ops, which have no effect once the backward pass exists."""

    def unwrap(part: Expression) -> Expression | None:
        return rewrite(part.arguments[0], unwrap) if isinstance(part, Op) and part.name == "stop" else None

    return replace(statement, value=rewrite(statement.value, unwrap)) if isinstance(statement, Loop) else statement


def _added_to(statement: Statement) -> tuple[BufferView, ...]:
    """Return the gradients that a statement adds to."""
    if isinstance(statement, AttentionGradient):
        return statement.grads
    return (statement.out,) if isinstance(statement, Loop) and statement.adds else ()


def initialise_gradients(statements: list[Statement]) -> list[Statement]:
    """Give each gradient in the working memory its initial value, without zeroing it where possible.

    The first statement that reaches an element overwrites it, and later ones add to it. A gradient is zeroed first if
    it is summed over the batch, if it is read before it is fully written, or if a statement that reaches new elements
    cannot simply overwrite them. That is so if it also reaches written elements, may reach an element twice, or uses
    indices.
    """
    sums = {view.buffer for statement in statements for view in _added_to(statement) if view.buffer.region == "work"}
    zeroed = {buffer for buffer in sums if not buffer.lanes}
    written, is_first = Masks(), defaultdict(list)
    for number, statement in enumerate(statements):
        zeroed.update(v.buffer for v in statement.reads if v.buffer in sums and not v.of(written[v.buffer]).all())
        for view in _added_to(statement):
            seen = view.of(written[view.buffer])
            is_first[number].append(not seen.any())
            irregular = bool(statement.lookups) if isinstance(statement, Loop) else view.count < math.prod(view.sizes)
            if view.buffer in sums and not seen.all() and (seen.any() or view.overlaps or irregular):
                zeroed.add(view.buffer)
            seen[...] = True

    result, not_yet_zeroed, stored = list[Statement](), set(zeroed), sums - zeroed
    last_writer: dict[Buffer, int] = {}
    for number, statement in enumerate(statements):
        for buffer in (view.buffer for view in (*statement.reads, *statement.writes)):
            if buffer in not_yet_zeroed:
                not_yet_zeroed.remove(buffer)
                result.append(Loop(BufferView.whole(buffer), 0.0))
        adds = tuple(not (first and v.buffer in stored) for v, first in zip(_added_to(statement), is_first[number]))
        if isinstance(statement, AttentionGradient):
            statement = replace(statement, adds=adds)
        elif isinstance(statement, Loop) and adds:
            statement = replace(statement, adds=adds[0])
            if statement.adds and statement.out.buffer in stored:
                statement = _chain_sums(result, last_writer[statement.out.buffer], statement)
        last_writer.update({view.buffer: len(result) for view in statement.writes})
        result.append(statement)
    return result


def _chain_sums(statements: list[Statement], number: int, second: Loop) -> Loop:
    """Turn `x = a; x += b` into `y = a; x = y + b`, which `fuse` can make into one loop.

    This replaces the first loop, `statements[number]`, and returns the new second loop. If the two loops do not write
    the same elements, or cannot be fused, it changes nothing and returns `second`.
    """
    first = statements[number]
    if not isinstance(first, Loop) or first.adds or second.lookups or second.out.overlaps:
        return second
    dense = first.out.count == first.out.end - first.out.offset
    same = first.out.varying_axes == second.out.varying_axes or (dense and first.out.end == second.out.end)
    if not (same and (first.out.offset, first.out.count) == (second.out.offset, second.out.count)):
        return second
    if not (first.elementwise or second.elementwise):
        return second
    between = Buffer(first.out.buffer.size, lanes=True)
    statements[number] = replace(first, out=first.out.on(between))
    if second.elementwise:
        return replace(second, value=second.out.on(between) + second.value, adds=False)
    return replace(second, finish=second.out.on(between) + TOTAL, adds=False)
