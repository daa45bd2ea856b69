"""Removes the work that the loss does not depend on: whole statements, and the unused tokens or features of others.

The pass walks backwards from the output, and keeps a mask of the elements of each buffer that are needed. For example,
suppose that the loss reads only every second token of a transformer. The last block's MLP and attention queries are
then restricted to `range(0, tokens, 2)`, whereas its keys and values are still computed at every token.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from fasticl.backends.compiler.statements import AttentionStatement, DropoutStatement, Loop, Statement
from fasticl.backends.compiler.values import Buffer, Mask


class Masks(defaultdict[Buffer, Mask]):
    """Maps each buffer to a mask of its elements, which starts as all false."""

    def __missing__(self, buffer: Buffer) -> Mask:
        return self.setdefault(buffer, np.zeros(buffer.size, bool))


def covering_range(live: Mask, axis: int) -> range:
    """Return the shortest evenly spaced range along an axis that includes every true entry of `live`."""
    indices = np.flatnonzero(live.any(tuple(other for other in range(live.ndim) if other != axis)))
    return range(int(indices[0]), int(indices[-1]) + 1, int(np.gcd.reduce(indices - indices[0])) or 1)


def _within(whole: range, part: range) -> range:
    """Return the entries of `whole` at the indices in `part`."""
    return whole[part.start : part.stop : part.step]


def narrowed_loop(loop: Loop, live: Mask) -> Loop:
    """Return the loop restricted to ranges that cover `live`, the needed elements of its output."""
    for axis in (axis for axis, size in enumerate(live.shape) if size > 1):
        loop = loop.sliced(axis, covering_range(live, axis))
    return loop


def _narrowed(statement: Statement, live: Mask) -> Statement:
    """Return the statement restricted to ranges that cover `live`, the needed elements of its output."""
    if isinstance(statement, AttentionStatement) and not statement.sharing:
        queries = covering_range(live, 1)
        q, out = statement.q.sliced(1, queries), statement.out.sliced(1, queries)
        return replace(statement, q=q, out=out, queries=_within(statement.queries, queries))
    if isinstance(statement, DropoutStatement):
        rows = covering_range(live, 0)
        return replace(statement, out=statement.out.sliced(0, rows), rows=_within(statement.rows, rows))
    return narrowed_loop(statement, live) if isinstance(statement, Loop) else statement


def narrow(forward: list[Statement], output: Buffer) -> list[Statement]:
    """Return the forward pass without the statements, and the parts of statements, that `output` does not need."""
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


def prune(statements: list[Statement], *results: Buffer) -> list[Statement]:
    """Remove the statements that neither the results nor a parameter's gradient depends on.

    Unlike `narrow`, this considers whole buffers, and also works on the backward pass.
    """
    needed, kept = set(results), []
    for statement in reversed(statements):
        if any(view.buffer in needed or view.buffer.region == "grads" for view in statement.writes):
            kept.append(statement)
            needed.update(view.buffer for view in statement.reads)
    return kept[::-1]
