"""A grid of boxes over two columns. The diagram, heat maps, the terminal and the report are all laid out by it."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fasticl.figures import style
from fasticl.results.boundary import in_logs
from fasticl.results.cells import sort_key
from fasticl.results.table import Table
from fasticl.store.cellfile import MARKS

DISPUTED: dict[str, Any] = {"ls": "", "marker": "o", "ms": 3, "mfc": "white", "mec": "black", "mew": 0.5}


class Plane(NamedTuple):
    """With fewer than two axes, one is a column of blanks named ''."""

    x: str
    y: str
    xs: list[Any]
    ys: list[Any]

    @classmethod
    def over(cls, frame: pd.DataFrame, x: str, y: str) -> "Plane":
        xs, ys = (sorted(frame[axis].drop_duplicates().tolist(), key=sort_key) if axis else [""] for axis in (x, y))
        return cls(x, y, xs, ys)

    def places(self, frame: pd.DataFrame) -> list[Any]:
        """Each row's position among the xs, and among the ys."""
        return [
            pd.Index(ticks).get_indexer(frame[axis]) if axis else np.zeros(len(frame), int)
            for axis, ticks in ((self.x, self.xs), (self.y, self.ys))
        ]

    def matrix(self, frame: pd.DataFrame, values: Any) -> Any:
        """[ys, xs], NaN where there is no cell."""
        matrix = np.full((len(self.ys), len(self.xs)), np.nan)
        columns, rows = self.places(frame)
        matrix[rows, columns] = values
        return matrix

    def draw(self, ax: Axes, matrix: Any, **look: Any) -> Any:
        """Colours the boxes, and puts ticks at their middles."""
        mesh = ax.pcolormesh(matrix, rasterized=matrix.size > 2000, **look)
        for axis, values in ((ax.xaxis, self.xs), (ax.yaxis, self.ys)):
            shown = range(0, len(values), -(-len(values) // 12))
            axis.set_ticks([i + 0.5 for i in shown], [style.plain(style.tick(values[i])) for i in shown], fontsize=8)
        ax.tick_params(axis="x", labelrotation=90 if sum(len(style.tick(value)) for value in self.xs) > 20 else 0)
        ax.set(xlim=(0, len(self.xs)), ylim=(0, len(self.ys)))
        return mesh

    def mark_disputed(self, ax: Axes, frame: pd.DataFrame) -> None:
        """A dot in the box of each of these rows, whose seeds disagree."""
        x, y = self.places(frame)
        ax.plot(x + 0.2, y + 0.78, **DISPUTED)

    def draw_boundary(self, ax: Axes, boundary: Table, along: str) -> bool:
        """Draws each line's critical value and interval; False if none lies inside the grid."""
        boundary = boundary.rows(np.isfinite(boundary.own("critical").to_numpy(float)))
        upright = along == self.y
        finite = [value for value in (self.ys if upright else self.xs) if np.isfinite(value)]
        scale = (lambda values: np.log2(np.clip(values, 1e-300, None))) if in_logs(along, finite) else np.asarray
        critical, low, high = (
            np.interp(
                scale(boundary.own(name).to_numpy(float)), scale(finite), np.arange(len(finite)) + 0.5, 0, len(finite)
            )
            for name in ("critical", "low", "high")
        )
        across = self.places(boundary.frame)[0 if upright else 1] + 0.5
        errors: dict[str, Any] = {
            "yerr" if upright else "xerr": np.nan_to_num([critical - low, high - critical]).clip(0)
        }
        x, y = (across, critical) if upright else (critical, across)
        ax.errorbar(x, y, **errors, fmt="s", ms=3, color="black", mec="white", mew=0.5, elinewidth=1, capsize=0)
        return not boundary.frame.empty


def plane_of(places: Table) -> tuple[Plane, list[tuple[dict[str, Any], Table]]]:
    """For a table with a row for each place: its plane, and a panel for each value of any further axis.

    Pool size goes across and the cap's angle up, as in the paper.
    """
    axes = sorted(places.keys, key=lambda axis: (axis != "n", axis != "phi"))
    swept = places.open_keys()
    usable = [axis for axis in axes if places.frame[axis].notna().all()]
    best_first = sorted(usable, key=lambda axis: 2 if axis == "model" else 0 if axis in swept else 1)
    chosen = sorted(best_first[:2], key=axes.index)
    if len(chosen) == 2 and chosen[0] == "phi":
        chosen.reverse()
    x, y = chosen + [""] * (2 - len(chosen))
    return Plane.over(places.frame, x, y), list(places.groups([axis for axis in swept if axis not in chosen]))


def is_disputed(phases: Table) -> pd.Series:
    return phases.own("agreeing") < phases.own("seeds")


def is_unsettled(phases: Table) -> pd.Series:
    return sum(phases.own(mark) for mark in MARKS) > 0
