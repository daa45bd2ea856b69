"""Leaves out what nothing reads: whole statements, and within one the tokens or features that are not needed."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from fasticl.backends.compiler.statements import AttentionStatement, DropoutStatement, Loop, Statement
from fasticl.backends.compiler.values import Buffer, BufferView, Mask


class Masks(defaultdict[Buffer, Mask]):
    def __missing__(self, buffer: Buffer) -> Mask:
        return self.setdefault(buffer, np.zeros(buffer.size, bool))


def _hull(live: Mask, axis: int) -> range:
    """The sparsest range along an axis that has all the live places."""
    places = np.flatnonzero(live.any(tuple(other for other in range(live.ndim) if other != axis)))
    return range(int(places[0]), int(places[-1]) + 1, int(np.gcd.reduce(places - places[0])) or 1)


def _within(whole: range, part: range) -> range:
    return whole[part.start : part.stop : part.step]


def _narrowed(statement: Statement, live: Mask) -> Statement:
    if isinstance(statement, AttentionStatement):
        queries, (heads, tokens, _) = _hull(live, 1), statement.k.sizes
        q, out = statement.q.sliced(1, queries), statement.out.sliced(1, queries)
        kept = AttentionStatement.room(heads, len(queries), tokens)
        return replace(statement, q=q, out=out, queries=_within(statement.queries, queries), kept=kept)
    if isinstance(statement, DropoutStatement):
        rows = _hull(live, 0)
        return replace(statement, out=statement.out.sliced(0, rows), rows=_within(statement.rows, rows))
    if isinstance(statement, Loop):
        for axis in (axis for axis, size in enumerate(live.shape) if size > 1):
            statement = statement.mapped(partial(BufferView.sliced, axis=axis, kept=_hull(live, axis)))
    return statement


def narrow(forward: list[Statement], output: Buffer) -> list[Statement]:
    """So a transformer's last block runs only where the loss reads."""
    needed, kept = Masks(), []
    needed[output][:] = True
    for statement in reversed(forward):
        out = statement.writes[0]
        live = out.of(needed[out.buffer])
        if live.any():
            kept.append(statement if live.all() else _narrowed(statement, live))
            for view in kept[-1].reads:
                view.of(needed[view.buffer])[...] = True
    return kept[::-1]


def prune(statements: list[Statement], output: Buffer) -> list[Statement]:
    """Without those whose buffers neither the output nor a parameter's gradient depends on."""
    needed, kept = {output}, []
    for statement in reversed(statements):
        if any(view.buffer in needed or view.buffer.home == "grads" for view in statement.writes):
            kept.append(statement)
            needed.update(view.buffer for view in statement.reads)
    return kept[::-1]
