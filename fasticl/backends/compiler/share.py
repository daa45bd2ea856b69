"""Rewrites the forward pass of one prompt as that of several prompts that share a prefix.

The new input is the prefix, followed by each prompt's remaining tokens, which are called its query. The input thus
starts with the first prompt, and the original statements still compute that prompt. Beside each of them, this pass puts
a statement with one more axis, which computes for all queries the elements that `dependence` finds to differ:

    y[t, f]     = sum over d of x[t, d] * w[f, d]        for all t
    y'[q, t, f] = sum over d of x'[q, t, d] * w[f, d]    for the t after the prefix

A view of shared elements stays on the original buffer, with a stride of 0 along the new axis. If a view covers elements
of both kinds, as a convolution's window does, the shared ones are first copied to each query. `narrow` then removes
what the first prompt computes for nothing, and the backward pass needs no change.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from fasticl.backends.compiler.dependence import dependent_elements
from fasticl.backends.compiler.layout import compact
from fasticl.backends.compiler.narrow import Masks, covering_range, narrow, narrowed_loop
from fasticl.backends.compiler.statements import AttentionStatement, DropoutStatement, Loop, Sharing, Statement, Traced
from fasticl.backends.compiler.values import Buffer, BufferView, Mask
from fasticl.tasks.prompts import Layout

_MAX_WORK = 0.8  # as a share of the separate prompts' work. Above it, the saving is not worth the larger memory


def _covered(live: Mask) -> int:
    """Return the number of elements in the smallest ranges that cover the true entries of `live`."""
    return math.prod(len(covering_range(live, axis)) for axis in range(live.ndim) if live.shape[axis] > 1)


def _with_tokens_apart(loop: Loop, live: Mask) -> Loop:
    """Split an axis of the loop in two if ranges then cover `live` more closely, as for an axis of heads and tokens."""
    best, fewest = loop, _covered(live)
    if loop.lookups or fewest == live.sum():
        return loop
    for axis, size in enumerate(live.shape):
        for inner in (inner for inner in range(2, size // 2 + 1) if size % inner == 0):
            covered = _covered(live.reshape(*live.shape[:axis], -1, inner, *live.shape[axis + 1 :]))
            if covered < fewest:
                best, fewest = loop.mapped(partial(BufferView.split, axis=axis, inner=inner)), covered
    return best


class _Queries:
    """Makes the statements that compute all queries. It must be given the original statements from last to first."""

    def __init__(self, dependent: Masks, count: int) -> None:
        self.dependent, self.count = dependent, count
        self.buffers: dict[Buffer, Buffer] = {}  # each holds a copy of the original's layout for every query
        self.needed = Masks()  # the elements of those copies that are read
        self._written_later = Masks()

    def own(self, view: BufferView) -> BufferView:
        """Return the view on each query's copy of its buffer. The queries are a new last axis."""
        buffer = view.buffer
        if buffer not in self.buffers:
            self.buffers[buffer] = replace(buffer, size=self.count * buffer.size)
        return view.on(self.buffers[buffer]).with_axis(self.count, buffer.size)

    def read(self, view: BufferView) -> BufferView:
        """Return the view through which all queries read these elements."""
        if view.buffer not in self.dependent or not view.of(self.dependent[view.buffer]).any():
            return view.with_axis(self.count, 0)
        view.of(self.needed[view.buffer])[...] = True
        return self.own(view)

    def copied(self, view: BufferView) -> Loop:
        """Return a loop that copies shared elements to each query."""
        view = replace(view, sizes=tuple(size if stride else 1 for size, stride in zip(view.sizes, view.strides)))
        return Loop(self.own(view), view.with_axis(self.count, 0))

    def _computed(self, loop: Loop) -> Loop:
        """Return the loop for all queries."""
        views = {view: self.read(view) for view in loop.reads} | {loop.out: self.own(loop.out)}
        return loop.mapped(views.__getitem__)

    def of_loop(self, loop: Loop) -> list[Statement]:
        """Return the loop, followed by those that give each query the elements of its output that the query reads."""
        out = loop.out
        is_needed = out.buffer in self.needed and out.of(self.needed[out.buffer]).any()
        statements: list[Statement] = [loop, *(self._for_each_query(loop) if is_needed else ())]
        out.of(self._written_later[out.buffer])[...] = True
        return statements

    def _for_each_query(self, loop: Loop) -> Iterator[Loop]:
        """Yield one loop that computes the needed elements that differ between queries, and copies of the others."""
        buffer = loop.out.buffer
        loop = _with_tokens_apart(loop, loop.out.of(self.needed[buffer]))
        loop = narrowed_loop(loop, loop.out.of(self.needed[buffer]))
        # An in-place op may write an element twice. The first write must not be a copy, or the gradient would double.
        differs = loop.out.of(self.dependent[buffer]) | loop.out.of(self._written_later[buffer])
        live = loop.out.of(self.needed[buffer]) & differs
        if not live.any():
            yield self.copied(loop.out)
            return
        for axis, size in enumerate(live.shape):
            if size > 1:
                kept = covering_range(live, axis)
                for shared in filter(None, (range(kept.start), range(kept.stop, size))):
                    yield self.copied(loop.out.sliced(axis, shared))
                loop = loop.sliced(axis, range(kept.start, kept.stop))
        yield self._computed(loop)

    def of_attention(self, attention: AttentionStatement) -> list[Statement]:
        """Return the statements that replace attention: it runs once, on the prefix followed by all queries."""
        out, (heads, tokens, size) = attention.out, attention.out.sizes
        if out.buffer not in self.needed:
            return [attention]
        prefix = covering_range(out.of(self.dependent[out.buffer]), 1).start
        sharing, before, after = Sharing(prefix, tokens - prefix, self.count), range(prefix), range(prefix, tokens)

        def joined(view: BufferView) -> BufferView:
            buffer = replace(view.buffer, size=sharing.tokens * heads * size)
            return BufferView(buffer, 0, (heads, sharing.tokens, size), (size, heads * size, 1))

        def queries_of(view: BufferView) -> BufferView:
            return view.sliced(1, after).with_axis(self.count, len(after) * view.strides[1])

        whole = replace(attention.mapped(joined), queries=range(sharing.tokens), sharing=sharing)
        statements: list[Statement] = []
        for source, target in zip(attention.reads, whole.reads):
            statements += [Loop(target.sliced(1, before), source.sliced(1, before))] if prefix else []
            statements.append(Loop(queries_of(target), self.read(source.sliced(1, after))))
        statements += [whole, Loop(out, whole.out.sliced(1, range(tokens)))]
        statements += [self.copied(out.sliced(1, before))] if prefix else []
        return [*statements, Loop(self.own(out.sliced(1, after)), queries_of(whole.out))]


def _work(statements: list[Statement]) -> int:
    """Return roughly how many operations the statements take for each sequence."""
    computing = (each for each in statements if isinstance(each, Loop | AttentionStatement))
    return sum(each.iterations for each in computing if each.out.buffer.lanes)


def _shared_reads(traced: Traced, layout: Layout, prefix: int, dependent: Masks) -> int:
    """Return the number of leading reads at which the prompts have the same outputs and the same targets."""
    differs = dependent[traced.output].reshape(len(layout.reads), -1).any(1) | (np.array(layout.reads) >= prefix)
    return 0 if layout.picks else int(np.append(differs, True).argmax())


def _join_outputs(outputs: BufferView, shared: int, queries: _Queries) -> list[Statement]:
    """Return loops that copy `outputs` [reads, size] to a new buffer: `shared` reads, and then each query's others."""
    reads, size = outputs.sizes
    joined = replace(outputs.buffer, size=(shared + queries.count * (reads - shared)) * size, materialised=True)
    first, others = (outputs.sliced(0, part) for part in (range(shared), range(shared, reads)))
    loops: list[Statement] = [Loop(first.on(joined), first)] if shared else []
    if shared < reads:
        loops.append(Loop(others.on(joined).with_axis(queries.count, (reads - shared) * size), queries.read(others)))
    return loops


def _split_input(joined: Buffer, prompt: Buffer, first: int, queries: _Queries) -> list[Statement]:
    """Return loops that fill the first prompt's input and each query's. A query starts at the element `first`."""
    whole = BufferView.whole(prompt)
    prefix, query = (whole.sliced(0, part) for part in (range(first), range(first, prompt.size)))
    each_query = Loop(queries.own(query), query.on(joined).with_axis(queries.count, query.count))
    return [Loop(whole, whole.on(joined)), queries.copied(prefix), each_query]


def share_prefix(traced: Traced, layout: Layout, sharing: Sharing) -> tuple[Traced, int] | None:
    """Return the forward pass of a joined sequence, and the number of leading reads that its prompts share.

    Its output has those reads once, and then each query's other reads. The result is None if the module has dropout,
    whose masks differ between prompts, or if too little of its work depends on the prefix alone.
    """
    if any(isinstance(each, DropoutStatement | AttentionStatement) and each.rate for each in traced.statements):
        return None
    token_size = traced.input.size // (sharing.prefix + sharing.length)
    dependent, forward = dependent_elements(traced, sharing.prefix * token_size)
    queries, shared = _Queries(dependent, sharing.queries), _shared_reads(traced, layout, sharing.prefix, dependent)
    traced.input.materialised = traced.output.materialised = False
    joined_input = replace(traced.input, size=sharing.tokens * token_size, materialised=True)

    groups = [_join_outputs(BufferView.whole(traced.output, len(layout.reads), layout.outputs), shared, queries)]
    groups += [
        queries.of_loop(each) if isinstance(each, Loop) else queries.of_attention(each) for each in forward[::-1]
    ]
    groups.append(_split_input(joined_input, traced.input, sharing.prefix * token_size, queries))
    output = groups[0][0].writes[0].buffer
    statements = narrow([statement for group in reversed(groups) for statement in group], output)
    if _work(statements) > _MAX_WORK * sharing.queries * _work(narrow(traced.statements, traced.output)):
        return None
    return Traced(compact(statements, set(queries.buffers.values())), joined_input, output, traced.constants), shared
