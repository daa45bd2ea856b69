"""Which axes of a run make the rows and columns of its diagram, and the diagram as text."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fasticl.analysis.phases import groups
from fasticl.analysis.run_data import RunData
from fasticl.figures import style


class Plane(NamedTuple):
    """With fewer than two axes, one is a column of blanks named ''."""

    x: str
    y: str
    facets: list[str]
    xs: list[Any]
    ys: list[Any]

    def matrix(self, rows: pd.DataFrame, values: Any) -> Any:
        """[ys, xs], NaN where there is no cell."""
        out = np.full((len(self.ys), len(self.xs)), np.nan)
        row, column = (
            pd.Index(ticks).get_indexer(rows[axis]) if axis else 0
            for axis, ticks in ((self.y, self.ys), (self.x, self.xs))
        )
        out[np.broadcast_to(row, len(rows)), column] = values
        return out


def plane_of(run: RunData, cells: pd.DataFrame) -> Plane:
    """Pool size goes across and the cap's angle up, as in the paper. Any third swept axis makes panels."""
    axes = sorted((axis for axis in run.drawn_axes if axis != "seed"), key=lambda axis: (axis != "n", axis != "phi"))
    swept = [axis for axis in axes if cells[axis].nunique(dropna=False) > 1]
    whole = [axis for axis in swept if cells[axis].notna().all()]
    usable = [axis for axis in whole if axis != "model"] + [axis for axis in axes if axis not in swept]
    x, y = [*sorted([*usable, *(axis for axis in whole if axis == "model")][:2], key=axes.index), "", ""][:2]
    x, y = (y, x) if x == "phi" and y else (x, y)

    def ticks(axis: str) -> list[Any]:
        values = list(dict.fromkeys(cells[axis].tolist())) if axis else [""]
        return values if any(isinstance(value, str) for value in values) else sorted(values)

    return Plane(x, y, [axis for axis in swept if axis not in (x, y)], ticks(x), ticks(y))


def text_diagram(run: RunData, threshold: float | None, colour: bool, width: int) -> str:
    """For a terminal. Letters carry the phase, so it reads without colour too."""
    table, colours = run.phases(threshold), style.phase_colours(run.task)
    plane, names = plane_of(run, table), list(colours)
    letters = [name.split("-")[-1][0].upper() if name == "in-weights" else name[0].upper() for name in names[:-2]]
    letters = [*(letters if len({*letters, *"UX"}) == len(names) else map(str, range(1, len(names) - 1))), *"UX"]
    size = max(len(style.tick(value)) for value in plane.xs) + 1
    size, margin = max(size, 4), max(len(style.tick(value)) for value in [*plane.ys, plane.y]) + 1
    columns = style.evenly(range(len(plane.xs)), max((width - margin - len(plane.x) - 3) // size, 2))
    shown_rows = style.evenly(range(len(plane.ys)), 40)[::-1]

    def box(code: float, sign: str = "") -> str:
        if np.isnan(code):
            return " " * size
        text = (letters[int(code)] + sign).ljust(2).rjust(size)
        red, green, blue = (int(colours[names[int(code)]][i : i + 2], 16) for i in (1, 3, 5))
        background = 16 + 36 * round(red / 51) + 6 * round(green / 51) + round(blue / 51)
        return f"\x1b[48;5;{background};38;5;{16 if green > 120 else 231}m{text}\x1b[0m" if colour else text

    facets = list(groups(table, plane.facets))
    lines = [f"Phases ({run.preset} preset, threshold {run.threshold(threshold):g})"]
    for place, rows in facets[:6]:
        codes = plane.matrix(rows, rows["phase"].map(names.index))
        disputed, marked = (
            plane.matrix(rows, own) == 1 for own in (rows["agreeing"] < rows["seeds"], style.marked(rows))
        )
        signs = np.select([marked, disputed], ["*", "?"], "")
        lines += [*filter(None, [style.label(place)]), plane.y.rjust(margin)]
        for i in shown_rows:
            lines.append(
                style.tick(plane.ys[i]).rjust(margin) + " " + "".join(box(codes[i, j], signs[i, j]) for j in columns)
            )
        lines.append(" " * margin + "".join(style.tick(plane.xs[j]).rjust(size) for j in columns) + "  " + plane.x)
    key = [f"{box(names.index(name)).strip()} {name}" for name in style.phases_shown(run.task, table)]
    notes = {"* a model has not settled": style.marked(table), "? seeds disagree": table["agreeing"] < table["seeds"]}
    lines.append("   ".join(key + [note for note, rows in notes.items() if rows.any()]))
    if len(facets) > 6 or len(columns) < len(plane.xs) or len(shown_rows) < len(plane.ys):
        lines.append("Only part of the grid fits here; phases.csv has all of it.")
    return "\n".join(line.rstrip() for line in lines)
