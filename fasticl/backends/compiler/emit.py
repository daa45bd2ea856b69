"""The last stage: writes a program as C++.

Statements that differ only in where their operands are share one C++ function. The program itself is a table of
integers, which says which function to call on which offsets, and the generated function `run` steps through it. More
layers, or an unrolled loop over tokens, therefore lengthen the table but not the build. compiled.h has the code that
calls `run`.
"""

import numpy as np
import torch
from torch import Tensor

from fasticl.backends.compiler.attention import attention_code
from fasticl.backends.compiler.loops import LoopCode, dropout_code
from fasticl.backends.compiler.plan import allocate
from fasticl.backends.compiler.statements import AttentionStatement, DropoutStatement, Loop, Program, Statement
from fasticl.backends.compiler.values import Buffer, BufferView
from fasticl.tasks.prompts import Layout
from fasticl_kernels.cpu.model import LossCode, Shape

_REGIONS = {"work": "shared", "constants": "constants", "params": "params", "grads": "grads"}  # see compiled.h


def _function(statement: Statement, half_filled: bool) -> tuple[str, list[BufferView], int]:
    """Return the body of a statement's C++ function, its operands, and its dropout site."""
    if isinstance(statement, Loop):
        code = LoopCode(statement, half_filled)
        return code.body(), code.operands, 0
    if isinstance(statement, DropoutStatement):
        (rows, columns), (across, along) = statement.out.sizes, statement.out.strides
        kept = f"Positions<{rows}, {statement.rows.start}, {statement.rows.step}>"
        body = f"fill_mask<{kept}, {columns}, {across}, {along}>(p0, {dropout_code(statement.rate)}, site);"
        return body, [statement.out], statement.site
    site = statement.site if isinstance(statement, AttentionStatement) else 0
    return *attention_code(statement), site


class _Library:
    """Collects the distinct C++ functions that the statements need, and numbers them."""

    def __init__(self, half_filled: bool) -> None:
        self._half_filled = half_filled
        self._numbers: dict[tuple[str, tuple[str, ...], bool], int] = {}

    def table(self, statements: list[Statement]) -> str:
        """Return the table of calls for the statements, as a C++ initialiser that ends in -1.

        A call is the function's number, the dropout site, and the offset of each operand in its region of memory.
        """
        words = []
        for statement in statements:
            body, operands, site = _function(statement, self._half_filled)
            regions = tuple("lanes" if view.buffer.lanes else _REGIONS[view.buffer.region] for view in operands)
            number = self._numbers.setdefault((body, regions, isinstance(statement, Loop)), len(self._numbers))
            words += [number, site, *(view.buffer.start + view.offset for view in operands)]
        return f"{{{', '.join(map(str, [*words, -1]))}}}"

    def code(self) -> str:
        """Return the C++ of all the functions, and of `run`, which executes a table of calls."""
        functions, cases = [], []
        for (body, regions, no_alias), number in self._numbers.items():
            pointers = [
                f"{'element' if region == 'lanes' else 'float'}*{' __restrict' if no_alias else ''}"
                for region in regions
            ]
            parameters = ", ".join(f"{pointer} p{i}" for i, pointer in enumerate(pointers))
            parameters += ", const Dropout& dropout, int site, ivec& __restrict fault"
            functions.append(f"static NOINLINE void f{number}({parameters}) {{\n{body}\n}}")
            operands = ", ".join(f"at.{region} + call[{i}]" for i, region in enumerate(regions, 2))
            cases.append(
                f"case {number}: f{number}({operands}, dropout, call[1], *at.fault); call += {len(regions) + 2}; break;"
            )
        run = "static void run(const int64_t* call, const Buffers& at, const Dropout& dropout) {\n"
        run += "for (;;) switch (*call) {"
        return "\n".join([*functions, run, *cases, "default: return;\n}\n}"])


def _programs_code(
    programs: dict[str, Program], constants: list[tuple[Buffer, bytes]], half_filled: bool
) -> tuple[str, Tensor, tuple[int, int, int]]:
    """Return the C++ that defines `run` and each named program, the constants, and the sizes of their memory.

    The sizes are the numbers of elements with lanes, of floats without, and of constants.
    """
    statements = [
        statement for p in programs.values() for statement in (*p.prepare, *p.forward, *p.backward, *p.finish)
    ]
    used = {view.buffer for statement in statements for view in statement.reads}
    offset_of: dict[bytes, int] = {}
    count = 0
    for buffer, data in constants:
        if buffer in used:
            buffer.start = offset_of.setdefault(data, count)
            count = max(count, buffer.start + buffer.size)

    library, tables, memory = _Library(half_filled), [], []
    for name, program in programs.items():
        memory.append(allocate(program, 2 if half_filled else 1))
        steps = "prepare", "forward", "backward", "finish"
        tables += [f"static const int64_t {name}_{step}[] = {library.table(getattr(program, step))};" for step in steps]
        offsets = [buffer.start for buffer in (program.input, program.output, program.d_output)]
        fields = ", ".join([*(f"{name}_{step}" for step in steps), *map(str, offsets)])
        tables.append(f"static const Program {name} = {{{fields}}};")
    vectors, floats = map(max, zip(*memory))
    values = torch.from_numpy(np.frombuffer(b"".join(offset_of), np.float32).copy())
    return "\n".join(["#include <compiled.h>", library.code(), *tables]), values, (vectors, floats, count)


def emit(
    training: Program, evaluation: Program | None, constants: list[tuple[Buffer, bytes]], layout: Layout, size: int,
    half_filled: bool,
) -> Shape:  # fmt: skip
    """Return the C++ and the constants for a model's programs. `size` is the number of parameters.

    With no `evaluation`, the training program also makes the predictions.
    """
    programs = {"training": training}
    if evaluation:
        programs["testing"] = evaluation._replace(backward=[], finish=[])
    code, values, memory = _programs_code(programs, constants, half_filled)
    has_penalty = int(training.output.size > len(layout.reads) * layout.outputs)
    core = f"Compiled<Form, {', '.join(map(str, [has_penalty, size, *memory]))}, run, training, {[*programs][-1]}>"
    return Shape(f"{code}\nusing Core = {core};", *layout.packed, values, half_filled)


def emit_loss(program: Program, constants: list[tuple[Buffer, bytes]]) -> LossCode:
    """Return the C++ and the constants for the program of a user-defined loss."""
    code, values, memory = _programs_code({"training": program}, constants, half_filled=False)
    reads, (outputs, gradient) = program.output.size, program.predictions
    numbers = dict(READS=reads, OUTPUTS=outputs.size // reads, DATA=program.input.size)
    numbers |= dict(
        zip(("ELEMENTS", "FLOATS", "CONSTANTS"), memory), OUTPUTS_AT=outputs.start, GRADIENT_AT=gradient.start
    )
    definitions = ", ".join(f"{name} = {number}" for name, number in numbers.items())
    return LossCode(f"{code}\nconstexpr ptrdiff_t {definitions};", program.input.size, values)
