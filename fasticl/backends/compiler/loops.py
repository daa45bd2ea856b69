"""Writes the C++ of one `Loop`.

In that code, the operands are the pointers p0, p1, ..., of which p0 is the output, and the axes are i0, i1, ... A loop
takes one of three forms: plain nested loops if it is elementwise, a loop over the lanes if it has indexed reads, and
otherwise a tile of sums that stays in registers (tile.h). If the elements are half vectors, only the loads and stores
differ (halves.h).
"""

import math

from fasticl.backends.compiler.scalars import SCALARS
from fasticl.backends.compiler.statements import Loop
from fasticl.backends.compiler.values import BufferView, Expression, Op, views_in
from fasticl_kernels.philox import drop_threshold

# The most tokens between two sums over the lanes: enough to spread the cost of a sum, and few enough for the L1 cache.
_MAX_RUN = 48


def literal(number: float) -> str:
    """Return a number as a C++ expression of type float."""
    if not abs(number) < 3.4028235e38:
        return "NOT_A_NUMBER" if math.isnan(number) else "INFINITE" if number > 0 else "-INFINITE"
    return f"float({number!r})"


def dropout_code(rate: float) -> str:
    """Return the C++ for the step's dropout generator at the given dropout rate."""
    return f"dropout.at({drop_threshold(rate)}, {literal(1 / (1 - rate))})"


class LoopCode:
    """Generates the body of the C++ function for one loop.

    Several methods take `shifts`, which maps an axis to text that is added to its index, such as " + r" in a tile.
    """

    def __init__(self, loop: Loop, half_filled: bool) -> None:
        self.loop, self.operands = loop, [loop.out, *loop.reads]
        self.half_filled = half_filled and any(view.buffer.lanes for view in self.operands)
        self.sizes, picked = loop.out.sizes[: -1 if loop.paired else None], dict(loop.lookups)
        axes = [axis for axis, size in enumerate(self.sizes) if size > 1 and axis not in picked]
        # The innermost loop goes along the smallest stride.
        self.axes = sorted(axes, key=lambda axis: (-loop.out.strides[axis], self.sizes[axis]))
        self.output_axes = [axis for axis in self.axes if loop.out.strides[axis]]
        self.summed = sorted((axis for axis in axes if axis not in self.output_axes), key=lambda axis: self.sizes[axis])

    def body(self) -> str:
        if self.loop.lookups:
            return self._indexed()
        if self.loop.elementwise:
            return self._over(self.axes, self._store(self.loop.value, {}))
        return self._tiled()

    def _over(self, axes: list[int], inner: str) -> str:
        """Wrap the code `inner` in a `for` loop for each axis, outermost first."""
        heads = "".join(f"for (ptrdiff_t i{axis} = 0; i{axis} < {self.sizes[axis]}; i{axis}++) " for axis in axes)
        return f"{heads}{{ {inner} }}"

    def _element(self, view: BufferView, shifts: dict[int, str], pointer: int | None = None) -> str:
        """Return the C++ for a view's current element. `pointer` is its operand's number, if that is known."""
        moving = [(axis, stride) for axis, stride in enumerate(view.strides[: len(self.sizes)]) if stride]
        terms = [f"(i{axis}{shifts.get(axis, '')}) * {stride}" for axis, stride in moving if self.sizes[axis] > 1]
        return f"p{self.operands.index(view, 1) if pointer is None else pointer}[{' + '.join(terms) or 0}]"

    def _distance(self, view: BufferView) -> int:
        """Return the distance between the view's elements for the two halves of a vector."""
        return view.strides[-1] if self.loop.paired else 0

    def _load(self, view: BufferView, shifts: dict[int, str]) -> str:
        """Return the C++ for the vector of a view's current element."""
        element = self._element(view, shifts)
        if self.half_filled:
            return f"load_halves<{self._distance(view)}>(&{element})"
        return element if view.buffer.lanes else f"splat({element})"

    def _compute(self, value: Expression, shifts: dict[int, str]) -> tuple[str, str]:
        """Return C++ that computes each distinct part of an expression once, and the name of the result's variable."""
        names: dict[Expression, str] = {}
        lines: list[str] = []

        def name(part: Expression) -> str:
            if part not in names:
                if isinstance(part, Op):
                    code = SCALARS[part.name].code.format(*map(name, part.arguments))
                elif isinstance(part, BufferView):
                    code = self._load(part, shifts)
                else:
                    code = f"splat({literal(part)})"
                names[part] = f"v{len(lines)}"
                lines.append(f"vec {names[part]} = {code};")
            return names[part]

        result = name(value)
        return " ".join(lines), result

    def _store(self, value: Expression, shifts: dict[int, str]) -> str:
        """Return C++ that computes an expression and stores it in, or adds it to, the output's current element."""
        lines, result = self._compute(value, shifts)
        out, element = self.loop.out, self._element(self.loop.out, shifts, 0)
        if self.half_filled:
            return f"{lines} store_halves<{self._distance(out)}, {int(self.loop.adds)}>(&{element}, {result});"
        return f"{lines} {element} {'+=' if self.loop.adds else '='} {result}{'' if out.buffer.lanes else '[0]'};"

    def _indexed(self) -> str:
        """Return the body of a loop with indexed reads, which runs lane by lane. An index out of range is a fault."""
        loop = self.loop
        assert isinstance(loop.value, BufferView)

        def scalar(view: BufferView, pointer: int | None = None) -> str:
            return self._element(view, {}, pointer) + ("[lane]" if view.buffer.lanes else "")

        outer = [axis for axis in self.axes if any(index.strides[axis] for _, index in loop.lookups)]
        indices = " ".join(
            f"ptrdiff_t i{a} = checked_index({scalar(index)}, {self.sizes[a]}, fault);" for a, index in loop.lookups
        )
        move = f"{scalar(loop.out, 0)} {'+=' if loop.adds else '='} {scalar(loop.value)};"
        lanes = "ELEMENT_LANES" if any(view.buffer.lanes for view in self.operands) else 1
        inner = self._over([axis for axis in self.axes if axis not in outer], move)
        return self._over(outer, f"for (int lane = 0; lane < {lanes}; lane++) {{ {indices} {inner} }}")

    def _exclusive_axis(self, factor: Expression, other: Expression) -> int | None:
        """Return the longest output axis that `factor` depends on and `other` does not, or None."""

        def depends(value: Expression, axis: int) -> bool:
            return any(view.strides[axis] for view in views_in(value))

        exclusive = [axis for axis in self.output_axes if depends(factor, axis) and not depends(other, axis)]
        return max(exclusive, key=lambda axis: self.sizes[axis], default=None)

    def _tiled(self) -> str:
        """Return the body of a loop that sums, keeping a tile of sums in registers.

        A matrix product's tile has rows and columns. Any other sum's tile is a single row.
        """
        loop, value = self.loop, self.loop.value
        left, right = value.arguments if isinstance(value, Op) and value.name == "multiply" else (value, value)
        rows, columns = self._exclusive_axis(left, right), self._exclusive_axis(right, left)
        if rows is not None and columns is not None and not loop.largest:
            if _has_lanes(left) == _has_lanes(right):
                swap, tile = loop.out.strides[rows] < loop.out.strides[columns], ("SQUARE_ROWS", "4")
            else:
                inner = math.prod(self.sizes[axis] for axis in self.summed)
                swap, tile = _has_lanes(right), (f"weight_rows({inner})", f"weight_columns({inner})")
            if swap:
                left, right, rows, columns = right, left, columns, rows
            factors = (
                "[&](int {}, ptrdiff_t i{}) ALWAYS {{ {} return {}; }}".format(
                    name, self._inner_axis, *self._compute(factor, {axis: f" + {name}"})
                )
                for name, factor, axis in (("r", left, rows), ("c", right, columns))
            )
            add = f"multiply(sum, begin, end, {', '.join(factors)});"
        else:
            choices = [axis for axis in (rows, columns, *self.output_axes[::-1]) if axis is not None]
            rows, columns, tile = None, next(iter(choices), None), ("1", "8")
            lines, term = self._compute(value, {} if columns is None else {columns: " + c"})
            update = f"s = larger(s, {term});" if loop.largest else f"s += {term};"
            each = f"for_each(sum, [&](int, int c, vec& s) ALWAYS {{ {lines} {update} }});"
            index = f"i{self._inner_axis}"
            add = f"ONCE for (ptrdiff_t {index} = begin; {index} < end; {index}++) {each}"
        return self._over_tiles(add, rows, columns, (tile[0], "4") if loop.sums_lanes else tile)

    @property
    def _inner_axis(self) -> int:
        """The innermost summed axis, or an unused axis number if nothing is summed."""
        return self.summed[-1] if self.summed else len(self.sizes)

    def _over_tiles(self, add: str, rows: int | None, columns: int | None, tile: tuple[str, str]) -> str:
        """Wrap `add`, which accumulates one tile, in the code that initialises, stores and iterates over the tiles.

        `rows` and `columns` are the axes that a tile spans, and `tile` holds its two sizes as C++.
        """
        loop, length = self.loop, self.sizes[self._inner_axis] if self.summed else 1
        shifts = {axis: shift for axis, shift in ((rows, " + r"), (columns, " + c")) if axis is not None}
        code = "vec sum[R()][C()] = {}; "
        if loop.largest:
            code += "for_each(sum, [](int, int, vec& s) ALWAYS { s = splat(-INFINITE); }); "
        code += self._over(self.summed[:-1], add)
        if loop.paired and not self._distance(loop.out) and not loop.sums_lanes:  # each half has half of the terms
            both = "larger(s, swap_halves(s))" if loop.largest else "s + swap_halves(s)"
            code += f" for_each(sum, [](int, int, vec& s) ALWAYS {{ s = {both}; }});"
        if loop.sums_lanes:
            first = self._element(loop.out, {} if rows is None else {rows: " + r"}, 0)
            stride = 1 if columns is None else loop.out.strides[columns]
            code += " constexpr int ROWS = R(); UNROLL for (int r = 0; r < ROWS; r++) "
            if self.half_filled and not (loop.paired and not self._distance(loop.out)):
                code += f"add_half_sums<{stride}, {self._distance(loop.out)}>(&{first}, sum[r]);"
            else:
                code += f"add_lane_sums_apart<{stride}>(&{first}, sum[r]);"
        else:
            code += f" for_each(sum, [&](int r, int c, vec& total) ALWAYS {{ {self._store(loop.finish, shifts)} }});"

        nest = [("C", columns, tile[1]), ("R", rows, tile[0])]  # from the inside out
        if (
            loop.sums_lanes
            and rows is not None
            and columns is not None
            and self.sizes[columns] > max(self.sizes[rows], 64)
        ):
            nest.reverse()  # so that the narrower operand is the one that is read repeatedly
        for name, axis, size in nest:
            extent, index = (1, "") if axis is None else (self.sizes[axis], f" i{axis}")
            code = f"for_tiles<{extent}, {size}>([&](auto {name}, ptrdiff_t{index}) ALWAYS {{ {code} }});"
        code = self._over([axis for axis in self.output_axes if axis not in (rows, columns)], code)
        if not loop.sums_lanes or length <= _MAX_RUN:
            return f"constexpr int begin = 0, end = {length}; {code}"
        run = math.ceil(length / math.ceil(length / _MAX_RUN))
        end = f"const int end = least(begin + {run}, {length});"
        return f"for (int begin = 0; begin < {length}; begin += {run}) {{ {end} {code} }}"


def _has_lanes(value: Expression) -> bool:
    return any(view.buffer.lanes for view in views_in(value))
