"""Chooses the hand-written kernel for each attention statement, reserves its memory, and writes the C++ that calls it.

attention.h stores the attention weights, and long_attention.h computes them again in the backward pass. The first can
work directly on the program's buffers. Otherwise each head is first packed into memory of its own (heads.h),
which is also how two heads come to share a vector.
"""

from dataclasses import replace

from fasticl.backends.compiler.loops import dropout_code, literal
from fasticl.backends.compiler.statements import AttentionGradient, AttentionStatement, Statement
from fasticl.backends.compiler.values import BufferView


def _is_long(attention: AttentionStatement) -> bool:
    """Return whether long_attention.h computes the statement. It needs a query at every token, and has no dropout."""
    _, tokens, size = attention.k.sizes
    is_faster = tokens > 128 and size <= 16 and len(attention.queries) == tokens and not attention.rate
    return bool(attention.sharing) or is_faster


def _vectors(attention: AttentionStatement) -> tuple[int, int]:
    """Return upper bounds on the vectors that a head saves, and on those of its scratch space. The C++ checks both."""
    (_, tokens, size), queries = attention.k.sizes, len(attention.queries)
    if _is_long(attention):
        rows = tokens + 3 * (1 + (attention.sharing.queries if attention.sharing else 0))
        saved, scratch = 2 * rows + 1, (3 * size + 2) * rows + 8
    else:
        saved = scratch = queries * (-(-tokens // 4) * 4 + 2)
    copies = (queries + 2 * (tokens + 3)) * size if attention.packed else 0
    return saved + copies, scratch + 2 * queries * size


def reserve(statement: Statement, half_filled: bool) -> Statement:
    """Return an attention statement or its gradient with memory for its kernel, and any other statement as it is."""
    if not isinstance(statement, AttentionStatement | AttentionGradient):
        return statement

    def sized(view: BufferView, vectors: int) -> BufferView:
        return replace(view, sizes=(vectors * (2 if half_filled else 1),))

    attention = statement if isinstance(statement, AttentionStatement) else statement.forward
    attention = replace(attention, packed=half_filled or _is_long(attention))
    (saved, scratch), heads = _vectors(attention), len(attention.slopes)
    groups = -(-heads // 2) if half_filled and not attention.rate else heads
    attention = replace(attention, saved=sized(attention.saved, groups * saved))
    if isinstance(statement, AttentionGradient):
        return replace(statement, forward=attention, scratch=sized(statement.scratch, scratch))
    return replace(attention, scratch=sized(attention.scratch, scratch if attention.packed else 1))


def _kernel(attention: AttentionStatement) -> str:
    """Return the C++ type that computes all the heads."""
    (heads, tokens, size), at, drops = attention.k.sizes, attention.queries, int(attention.rate > 0)
    if _is_long(attention):
        runs = ", ".join(map(str, attention.sharing or [tokens]))
        head = f"LongAttentionHead<Tokens<{runs}>, {size}, Slope>"
    else:
        head = f"AttentionHead<{tokens}, {size}, Positions<{len(at)}, {at.start}, {at.step}>, {drops}>"
    if attention.packed:
        return f"PackedHeads<{head}, {heads}, {len(at)}, {tokens}, {size}, {int(_is_long(attention))}, {drops}>"
    return f"DirectHeads<{head}, {heads}, {size}>"


def attention_code(statement: AttentionStatement | AttentionGradient) -> tuple[str, list[BufferView]]:
    """Return the body of the statement's C++ function, and its operands."""
    if isinstance(statement, AttentionStatement):
        attention, views, method = statement, [*statement.reads, statement.out], "forward"
        last = "site, slopes"
        start = f"static const float slopes[] = {{{', '.join(map(literal, statement.slopes))}}};"
    else:
        attention, adds = statement.forward, ", ".join(str(int(adds)) for adds in statement.adds)
        inputs = [] if attention.packed else attention.reads
        views, method, last, start = (
            [*inputs, attention.out, statement.d_out, *statement.grads],
            f"backward<{adds}>",
            "",
            "",
        )
    heads = [f"HeadViews<{view.strides[0]}, {view.strides[1]}>{{p{i}}}" for i, view in enumerate(views, 2)]
    arguments = ", ".join(filter(None, ["*(Heads::Scratch*)p1", *heads, dropout_code(attention.rate), last]))
    checks = f"static_assert(sizeof(Heads) <= {attention.saved.count} * sizeof(element));"
    if attention.packed or statement is not attention:
        checks += f" static_assert(sizeof(Heads::Scratch) <= {statement.scratch.count} * sizeof(element));"
    body = f"using Heads = {_kernel(attention)}; {checks} {start} ((Heads*)p0)->{method}({arguments});"
    return body, [attention.saved, statement.scratch, *views]
