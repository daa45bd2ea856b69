"""A program as C++. Statements of the same form share a function, and the program is a table of calls.

So the build takes no longer for more layers, or for a loop over tokens.
"""

import numpy as np
import torch

from fasticl.backends.compiler.loops import LoopCode, literal
from fasticl.backends.compiler.plan import allocate
from fasticl.backends.compiler.statements import AttentionStatement, DropoutStatement, Loop, Program, Statement
from fasticl.backends.compiler.values import Buffer, BufferView
from fasticl.tasks.prompts import Layout
from fasticl_kernels.cpu.model import Shape
from fasticl_kernels.philox import drop_threshold

_HOMES = {"work": "shared", "constants": "constants", "params": "params", "grads": "grads"}  # as in compiled.h


def _dropping(rate: float) -> str:
    return f"dropout.at({drop_threshold(rate)}, {literal(1 / (1 - rate))})"


def _heads(attention: AttentionStatement, call: str, views: list[BufferView], last: str) -> str:
    """Calls each head on its part of p1, p2, ...; p0 holds the heads."""
    (heads, tokens, size), at = attention.k.sizes, attention.queries
    kind = f"AttentionHead<{tokens}, {size}, Positions<{len(at)}, {at.start}, {at.step}>, {int(attention.rate > 0)}>"
    parts = ", ".join(f"View<{v.strides[1]}>{{p{i} + h * {v.strides[0]}}}" for i, v in enumerate(views, 1))
    return (
        f"using Head = {kind}; static_assert({heads} * sizeof(Head) == {attention.kept.count} * sizeof(vec)); "
        f"for (ptrdiff_t h = 0; h < {heads}; h++) ((Head*)p0)[h].{call}({parts}, {last});"
    )


def _function(statement: Statement) -> tuple[str, list[BufferView], int]:
    """A function's body, its operands, and the statement's dropout site."""
    if isinstance(statement, Loop):
        code = LoopCode(statement)
        return code.body(), code.operands, 0
    if isinstance(statement, DropoutStatement):
        (rows, columns), (across, along) = statement.out.sizes, statement.out.strides
        kept = f"Positions<{rows}, {statement.rows.start}, {statement.rows.step}>"
        body = f"fill_mask<{kept}, {columns}, {across}, {along}>(p0, {_dropping(statement.rate)}, site);"
        return body, [statement.out], statement.site
    if isinstance(statement, AttentionStatement):
        views = [*statement.reads, statement.out]
        body = _heads(statement, "forward", views, f"{_dropping(statement.rate)}, site, h")
        return body, [statement.kept, *views], statement.site
    forward = statement.forward
    views = [*forward.reads, forward.out, statement.d_out, *statement.grads]
    call = f"backward<{', '.join(str(int(adds)) for adds in statement.adds)}>"
    scratch = f"View<{forward.q.sizes[2]}>{{p10}}, *(Head::Scores*)p9, {_dropping(forward.rate)}"
    return _heads(forward, call, views, scratch), [forward.kept, *views, *statement.scratch], 0


class _Library:
    def __init__(self) -> None:
        self._numbers: dict[tuple[str, tuple[str, ...], bool], int] = {}

    def table(self, statements: list[Statement]) -> str:
        """Each call is its function's number, its site, and where each operand starts in its home."""
        words = []
        for statement in statements:
            body, operands, site = _function(statement)
            homes = tuple("lanes" if view.buffer.lanes else _HOMES[view.buffer.home] for view in operands)
            number = self._numbers.setdefault((body, homes, isinstance(statement, Loop)), len(self._numbers))
            words += [number, site, *(view.buffer.start + view.offset for view in operands)]
        return f"{{{', '.join(map(str, [*words, -1]))}}}"

    def code(self) -> str:
        functions, cases = [], []
        for (body, homes, apart), number in self._numbers.items():
            pointers = [f"{'vec' if home == 'lanes' else 'float'}*{' __restrict' if apart else ''}" for home in homes]
            parameters = ", ".join(f"{pointer} p{i}" for i, pointer in enumerate(pointers))
            parameters += ", const Dropout& dropout, int site, ivec& __restrict fault"
            functions.append(f"static NOINLINE void f{number}({parameters}) {{\n{body}\n}}")
            places = ", ".join(f"at.{home} + call[{i}]" for i, home in enumerate(homes, 2))
            cases.append(
                f"case {number}: f{number}({places}, dropout, call[1], *at.fault); call += {len(homes) + 2}; break;"
            )
        run = "static void run(const int64_t* call, const Buffers& at, const Dropout& dropout) {\nfor (;;) switch (*call) {"
        return "\n".join([*functions, run, *cases, "default: return;\n}\n}"])


def emit(
    training: Program, testing: Program, constants: list[tuple[Buffer, bytes]], layout: Layout, size: int
) -> Shape:
    """`size` counts the parameters."""
    testing = testing._replace(backward=[], finish=[])
    parts = {"training": training, "testing": testing}
    statements = [
        own for part in parts.values() for own in (*part.prepare, *part.forward, *part.backward, *part.finish)
    ]
    used = {view.buffer for statement in statements for view in statement.reads}
    starts: dict[bytes, int] = {}
    count = 0
    for buffer, data in constants:
        if buffer in used:
            buffer.start = starts.setdefault(data, count)
            count = max(count, buffer.start + buffer.size)

    library, tables, rooms = _Library(), [], []
    for name, program in parts.items():
        rooms.append(allocate(program))
        steps = "prepare", "forward", "backward", "finish"
        tables += [f"static const int64_t {name}_{step}[] = {library.table(getattr(program, step))};" for step in steps]
        places = [buffer.start for buffer in (program.input, program.output, program.d_output)]
        fields = ", ".join([*(f"{name}_{step}" for step in steps), *map(str, places)])
        tables.append(f"static const Program {name} = {{{fields}}};")
    vectors, floats = map(max, zip(*rooms))
    core = f"Compiled<Form, {size}, {vectors}, {floats}, {count}, run, training, testing>"
    code = "\n".join(["#include <compiled.h>", library.code(), *tables, f"using Core = {core};"])
    values = torch.from_numpy(np.frombuffer(b"".join(starts), np.float32).copy())
    return Shape(code, *layout.packed, values)
