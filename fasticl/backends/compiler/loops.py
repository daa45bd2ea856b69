"""The C++ of one loop. Its operands are the pointers p0, p1, ... and its axes are i0, i1, ..."""

import math

from fasticl.backends.compiler.scalars import SCALARS
from fasticl.backends.compiler.statements import Loop
from fasticl.backends.compiler.values import BufferView, Expression, Op, views_in

_RUN = 48  # tokens between sums over the lanes: enough to spread their cost, and few enough to stay in the L1 cache


def literal(number: float) -> str:
    if not abs(number) < 3.4028235e38:
        return "NOT_A_NUMBER" if math.isnan(number) else "INFINITE" if number > 0 else "-INFINITE"
    return f"float({number!r})"


class LoopCode:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.operands = loop, [loop.out, *loop.reads]
        self.sizes, picked = loop.out.sizes, dict(loop.picks)
        axes = [axis for axis, size in enumerate(self.sizes) if size > 1 and axis not in picked]
        # The innermost loop goes along the smallest stride.
        self.axes = sorted(axes, key=lambda axis: (-loop.out.strides[axis], self.sizes[axis]))
        self.kept = [axis for axis in self.axes if loop.out.strides[axis]]
        self.summed = sorted((axis for axis in axes if axis not in self.kept), key=lambda axis: self.sizes[axis])

    def body(self) -> str:
        if self.loop.picks:
            return self._looked_up()
        if self.loop.elementwise:
            return self._over(self.axes, self._store(self.loop.value, {}))
        return self._tiled()

    def _over(self, axes: list[int], inner: str) -> str:
        heads = "".join(f"for (ptrdiff_t i{axis} = 0; i{axis} < {self.sizes[axis]}; i{axis}++) " for axis in axes)
        return f"{heads}{{ {inner} }}"

    def _element(self, view: BufferView, shifts: dict[int, str], pointer: int | None = None) -> str:
        moving = [(axis, stride) for axis, stride in enumerate(view.strides) if stride and self.sizes[axis] > 1]
        terms = [f"(i{axis}{shifts.get(axis, '')}) * {stride}" for axis, stride in moving]
        return f"p{self.operands.index(view, 1) if pointer is None else pointer}[{' + '.join(terms) or 0}]"

    def _compute(self, value: Expression, shifts: dict[int, str]) -> tuple[str, str]:
        """Lines that compute each distinct part of a value once, and the name of the result."""
        names: dict[Expression, str] = {}
        lines: list[str] = []

        def name(part: Expression) -> str:
            if part not in names:
                if isinstance(part, Op):
                    code = SCALARS[part.name].code.format(*map(name, part.arguments))
                elif isinstance(part, BufferView):
                    code = self._element(part, shifts) if part.buffer.lanes else f"splat({self._element(part, shifts)})"
                else:
                    code = f"splat({literal(part)})"
                names[part] = f"v{len(lines)}"
                lines.append(f"vec {names[part]} = {code};")
            return names[part]

        result = name(value)
        return " ".join(lines), result

    def _store(self, value: Expression, shifts: dict[int, str]) -> str:
        lines, result = self._compute(value, shifts)
        one = "" if self.loop.out.buffer.lanes else "[0]"
        return f"{lines} {self._element(self.loop.out, shifts, 0)} {'+=' if self.loop.adds else '='} {result}{one};"

    def _looked_up(self) -> str:
        """Lane by lane. An index that is out of range is a fault."""
        loop = self.loop
        assert isinstance(loop.value, BufferView)

        def scalar(view: BufferView, pointer: int | None = None) -> str:
            return self._element(view, {}, pointer) + ("[lane]" if view.buffer.lanes else "")

        outer = [axis for axis in self.axes if any(index.strides[axis] for _, index in loop.picks)]
        places = " ".join(
            f"ptrdiff_t i{a} = checked_index({scalar(index)}, {self.sizes[a]}, fault);" for a, index in loop.picks
        )
        move = f"{scalar(loop.out, 0)} {'+=' if loop.adds else '='} {scalar(loop.value)};"
        lanes = "LANES" if any(view.buffer.lanes for view in self.operands) else 1
        inner = self._over([axis for axis in self.axes if axis not in outer], move)
        return self._over(outer, f"for (int lane = 0; lane < {lanes}; lane++) {{ {places} {inner} }}")

    def _own_axis(self, factor: Expression, other: Expression) -> int | None:
        """The longest kept axis that only this factor depends on."""

        def depends(value: Expression, axis: int) -> bool:
            return any(view.strides[axis] for view in views_in(value))

        own = [axis for axis in self.kept if depends(factor, axis) and not depends(other, axis)]
        return max(own, key=lambda axis: self.sizes[axis], default=None)

    def _tiled(self) -> str:
        """A tile of sums stays in registers. A matrix product's has rows and columns; any other is one row."""
        loop, value = self.loop, self.loop.value
        left, right = value.arguments if isinstance(value, Op) and value.name == "multiply" else (value, value)
        rows, columns = self._own_axis(left, right), self._own_axis(right, left)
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
                    name, self._last, *self._compute(factor, {axis: f" + {name}"})
                )
                for name, factor, axis in (("r", left, rows), ("c", right, columns))
            )
            add = f"multiply(sum, begin, end, {', '.join(factors)});"
        else:
            choices = [axis for axis in (rows, columns, *self.kept[::-1]) if axis is not None]
            rows, columns, tile = None, next(iter(choices), None), ("1", "8")
            lines, term = self._compute(value, {} if columns is None else {columns: " + c"})
            update = f"s = larger(s, {term});" if loop.largest else f"s += {term};"
            each = f"for_each(sum, [&](int, int c, vec& s) ALWAYS {{ {lines} {update} }});"
            add = f"ONCE for (ptrdiff_t i{self._last} = begin; i{self._last} < end; i{self._last}++) {each}"
        return self._around(add, rows, columns, (tile[0], "4") if loop.sums_lanes else tile)

    @property
    def _last(self) -> int:
        """The innermost summed axis, or a spare name for it."""
        return self.summed[-1] if self.summed else len(self.sizes)

    def _around(self, add: str, rows: int | None, columns: int | None, tile: tuple[str, str]) -> str:
        loop, length = self.loop, self.sizes[self._last] if self.summed else 1
        shifts = {axis: shift for axis, shift in ((rows, " + r"), (columns, " + c")) if axis is not None}
        code = "vec sum[R()][C()] = {}; "
        if loop.largest:
            code += "for_each(sum, [](int, int, vec& s) ALWAYS { s = splat(-INFINITE); }); "
        code += self._over(self.summed[:-1], add)
        if loop.sums_lanes:
            first = self._element(loop.out, {} if rows is None else {rows: " + r"}, 0)
            stride = 1 if columns is None else loop.out.strides[columns]
            code += " constexpr int ROWS = R(); UNROLL for (int r = 0; r < ROWS; r++) "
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
            nest.reverse()  # the narrower operand is the one that is read again
        for name, axis, size in nest:
            extent, place = (1, "") if axis is None else (self.sizes[axis], f" i{axis}")
            code = f"for_tiles<{extent}, {size}>([&](auto {name}, ptrdiff_t{place}) ALWAYS {{ {code} }});"
        code = self._over([axis for axis in self.kept if axis not in (rows, columns)], code)
        if not loop.sums_lanes or length <= _RUN:
            return f"constexpr int begin = 0, end = {length}; {code}"
        run = math.ceil(length / math.ceil(length / _RUN))
        end = f"const int end = least(begin + {run}, {length});"
        return f"for (int begin = 0; begin < {length}; begin += {run}) {{ {end} {code} }}"


def _has_lanes(value: Expression) -> bool:
    return any(view.buffer.lanes for view in views_in(value))
