"""The backward pass. A loop's gradient is the same loop, adding to the gradient of one of its reads."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

from fasticl.backends.compiler.narrow import Masks
from fasticl.backends.compiler.scalars import costly, derivatives, learns
from fasticl.backends.compiler.statements import AttentionGradient, AttentionStatement, Loop, Statement
from fasticl.backends.compiler.values import TOTAL, Buffer, BufferView, Expression, Op, parts, rewrite, views_in

_KEPT = ("tanh", "erf", "sigmoid")


class _Gradients(dict[Buffer, Buffer]):
    def __missing__(self, buffer: Buffer) -> Buffer:
        home = "grads" if buffer.home == "params" else "work"
        return self.setdefault(buffer, Buffer(buffer.size, buffer.lanes, home=home, start=buffer.start))  # type: ignore[arg-type]

    def of(self, view: BufferView) -> BufferView:
        return view.on(self[view.buffer])


def _stored(value: Expression) -> Loop:
    """A loop that stores a value once for each place that it depends on."""
    reads = views_in(value)
    sizes = tuple(size if any(view.strides[axis] for view in reads) else 1 for axis, size in enumerate(reads[0].sizes))
    out = BufferView.whole(Buffer(math.prod(sizes), any(view.buffer.lanes for view in reads)), *sizes).broadcast(sizes)
    return Loop(out, value).mapped(lambda view: replace(view, sizes=sizes))


def _of_loop(loop: Loop, gradients: _Gradients) -> list[Loop]:
    """What several of the gradients have in common is computed once, if it is all of one or is costly."""
    shares = derivatives(loop.value, gradients.of(loop.out), loop.out if loop.elementwise else loop.value)
    whole = Counter(shares.values())
    uses = Counter(part for share in shares.values() for part in set(parts(share)))
    common: dict[Expression, Loop] = {}

    def share_out(part: Expression) -> BufferView | None:
        if not (isinstance(part, Op) and views_in(part) and (whole[part] > 1 or (uses[part] > 1 and costly(part)))):
            return None
        if part not in common:
            common[part] = _stored(part)
        return replace(common[part].out, sizes=loop.out.sizes)

    each = [Loop(gradients.of(v), rewrite(s, share_out), adds=True, picks=loop.picks) for v, s in shares.items()]
    return [*common.values(), *each]


def _of_attention(attention: AttentionStatement, gradients: _Gradients) -> AttentionGradient:
    (_, queries, size), tokens = attention.q.sizes, attention.k.sizes[1]
    scratch = (
        AttentionStatement.room(1, queries, tokens),
        BufferView.whole(Buffer(queries * size, lanes=True, pinned=True)),
    )
    grads = tuple(gradients.of(view) for view in (attention.v, attention.q, attention.k))
    return AttentionGradient(attention, gradients.of(attention.out), grads, scratch)


def _with_costly_kept(loop: Loop) -> list[Loop]:
    stored: dict[Expression, Loop] = {}

    def store(part: Expression) -> BufferView | None:
        if not (isinstance(part, Op) and part.name in _KEPT and learns(part)) or part == loop.value:
            return None
        out = stored.setdefault(part, _stored(part)).out
        out.buffer.learns = out.buffer.pinned = True
        return replace(out, sizes=loop.out.sizes)

    value = rewrite(loop.value, store)
    return [*stored.values(), replace(loop, value=value)]


def keep_costly(forward: list[Statement]) -> list[Statement]:
    """Stores each tanh, erf or sigmoid within a larger expression, which the backward pass would compute again."""
    kept: list[Statement] = []
    for statement in forward:
        kept += _with_costly_kept(statement) if isinstance(statement, Loop) and statement.elementwise else [statement]
    return kept


def differentiate(forward: list[Statement], output: Buffer) -> tuple[list[Statement], Buffer]:
    """The backward pass, in which every statement adds to a gradient; and the buffer that it starts from."""
    gradients, backward = _Gradients(), list[Statement]()
    gradients[output].pinned = True
    for statement in reversed(forward):
        buffer = statement.writes[0].buffer
        if buffer in gradients and buffer.learns and isinstance(statement, Loop):
            backward += _of_loop(statement, gradients)
        elif buffer in gradients and buffer.learns and isinstance(statement, AttentionStatement):
            backward.append(_of_attention(statement, gradients))
    return backward, gradients[output]


def without_stops(statement: Statement) -> Statement:
    def unwrap(part: Expression) -> Expression | None:
        return rewrite(part.arguments[0], unwrap) if isinstance(part, Op) and part.name == "stop" else None

    return replace(statement, value=rewrite(statement.value, unwrap)) if isinstance(statement, Loop) else statement


def _added_to(statement: Statement) -> tuple[BufferView, ...]:
    if isinstance(statement, AttentionGradient):
        return statement.grads
    return (statement.out,) if isinstance(statement, Loop) and statement.adds else ()


def begin_sums(backward: list[Statement]) -> list[Statement]:
    """Gives each gradient its start. The first statement to reach a place stores, and later ones add.

    A gradient whose statements do not fall so neatly is cleared first, as are all that are summed over the batch.
    """
    sums = {view.buffer for statement in backward for view in _added_to(statement) if view.buffer.home == "work"}
    cleared = {buffer for buffer in sums if not buffer.lanes}
    written, firsts = Masks(), defaultdict(list)
    for number, statement in enumerate(backward):
        cleared.update(v.buffer for v in statement.reads if v.buffer in sums and not v.of(written[v.buffer]).all())
        for view in _added_to(statement):
            seen = view.of(written[view.buffer])
            firsts[number].append(not seen.any())
            ragged = bool(statement.picks) if isinstance(statement, Loop) else view.count < math.prod(view.sizes)
            if view.buffer in sums and not seen.all() and (seen.any() or view.overlaps or ragged):
                cleared.add(view.buffer)
            seen[...] = True

    begun, waiting, stored = list[Statement](), set(cleared), sums - cleared
    last: dict[Buffer, int] = {}
    for number, statement in enumerate(backward):
        for buffer in (view.buffer for view in (*statement.reads, *statement.writes)):
            if buffer in waiting:
                waiting.remove(buffer)
                begun.append(Loop(BufferView.whole(buffer), 0.0))
        adds = tuple(not (first and v.buffer in stored) for v, first in zip(_added_to(statement), firsts[number]))
        if isinstance(statement, AttentionGradient):
            statement = replace(statement, adds=adds)
        elif isinstance(statement, Loop) and adds:
            statement = replace(statement, adds=adds[0])
            if statement.adds and statement.out.buffer in stored:
                statement = _joined(begun, last[statement.out.buffer], statement)
        last.update({view.buffer: len(begun) for view in statement.writes})
        begun.append(statement)
    return begun


def _joined(begun: list[Statement], number: int, second: Loop) -> Loop:
    """Turns `x = a; x += b` into `y = a; x = y + b`, which `fuse` can make one loop of."""
    first = begun[number]
    if not isinstance(first, Loop) or first.adds or second.picks or second.out.overlaps:
        return second
    dense = first.out.count == first.out.end - first.out.offset
    same = first.out.moves == second.out.moves or (dense and first.out.end == second.out.end)
    if not (same and (first.out.offset, first.out.count) == (second.out.offset, second.out.count)):
        return second
    if not (first.elementwise or second.elementwise):
        return second
    between = Buffer(first.out.buffer.size, lanes=True)
    begun[number] = replace(first, out=first.out.on(between))
    if second.elementwise:
        return replace(second, value=second.out.on(between) + second.value, adds=False)
    return replace(second, finish=second.out.on(between) + TOTAL, adds=False)
