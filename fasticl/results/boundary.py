"""Where a score crosses a level along one axis, for each line of cells."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fasticl.results.cells import Cells
from fasticl.results.crossing import curves_of, fits, heights
from fasticl.results.median import median_interval
from fasticl.results.table import Table


class Criterion(NamedTuple):
    """It is met where the score is on the better side of the level."""

    score: str
    level: float
    higher_is_better: bool = False
    falls_along: tuple[str, ...] = ()  # the axes on which the task knows the direction

    def rises(self, axis: str, points: pd.DataFrame) -> bool:
        """Along one line of points. With no crossing to go by, it is the direction in which the score gets better."""
        if axis in self.falls_along:
            return False
        points = points[np.isfinite(points["score"].to_numpy(float) + points["place"].to_numpy(float))]
        by_place = points.assign(score=heights(points["score"].to_numpy(float), self.level)).groupby("place")
        above = by_place["score"].sum().to_numpy()
        falling, rising = fits(above).max(), fits(above[::-1]).max()
        return self.higher_is_better if np.isclose(falling, rising) else bool(rising > falling)


def _boundary_row(axis: str, points: pd.DataFrame, criterion: Criterion) -> dict[str, Any]:
    """The median of the seeds' own crossings. That of their mean curve might be no seed's."""
    rising = criterion.rises(axis, points)
    values = [curve.value() for curve in curves_of(axis, points, criterion.level, rising).values()]
    (critical, low, high), improves = median_interval(values), rising == criterion.higher_is_better
    if math.isnan(critical):
        met = values[0].censored
    elif math.isfinite(critical):
        met = "above" if improves else "below"
    else:
        critical, low, high = (critical, low, high) if improves else (-critical, math.nan, math.nan)
        met = "nowhere" if critical > 0 else "everywhere"
    return {"critical": critical, "low": low, "high": high, "met": met}


def _crossings(
    cells: Cells, axis: str, scores: pd.DataFrame, criteria: dict[str, Criterion], over: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The criterion and the findings of each line: the cells that differ only in the axes `over`.

    `scores` has a row for each cell, or along the steps for each cell and step. It is blank where a cell diverged.
    """
    ranks = cells.frame.index.get_indexer(scores.index.get_level_values(0))
    scores = scores.iloc[np.argsort(ranks, kind="stable")[(ranks < 0).sum() :]]  # in the table's order
    cell_indices = scores.index.get_level_values(0)
    places = scores.index.get_level_values(1) if axis == "step" else cells.frame[axis][cell_indices]
    every = pd.DataFrame({"seed": cells.frame["seed"][cell_indices].to_numpy(), "place": places.to_numpy(float)})
    index, names, rows = [], [], []
    for members in every.groupby(cells.groups(over)[cell_indices].to_numpy()).indices.values():
        for name, criterion in criteria.items():
            own = scores[criterion.score].to_numpy()[members] if criterion.score in scores else math.nan
            points = every.iloc[members].assign(score=own, diverged=~np.isfinite(own))
            if points["place"][~points["diverged"] & np.isfinite(points["place"])].nunique() > 1:
                index.append(cell_indices[members[0]])
                names.append(name)
                rows.append(_boundary_row(axis, points, criterion))
    return pd.DataFrame({"criterion": names}, index), pd.DataFrame(rows, index, ["critical", "low", "high", "met"])


def onset_table(cells: Cells, history: pd.DataFrame, criteria: dict[str, Criterion]) -> Table:
    """The step at which each cell by itself crosses each criterion."""
    names, found = _crossings(cells, "step", history, criteria, [])
    return cells.table("onsets", names, ["criterion"], found[["critical", "met"]])


def boundary_table(
    cells: Cells, scores: pd.DataFrame, history: pd.DataFrame, criteria: dict[str, Criterion], along: Sequence[str]
) -> Table:
    """The critical value along each axis, for each place on the others, by each criterion."""
    parts = []
    for axis in along or ["step"]:  # with no axis, it still has its columns
        over, source = ["seed", axis], history if axis == "step" else scores
        names, found = _crossings(cells, axis, source, criteria if along else {}, over)
        parts.append(cells.table("boundary", names, ["criterion"], found, over))
        parts[-1].frame.insert(0, "along", axis)
    parts = [part for part in parts if not part.frame.empty] or parts[:1]
    frame = pd.concat([part.frame for part in parts], ignore_index=True)
    blank = [column for column in cells.dependents if frame[column].isna().all()]
    cell_indices = pd.concat([part.cell_indices for part in parts], ignore_index=True)
    return replace(parts[0], frame=frame.drop(columns=blank), keys=["along", *parts[0].keys], cell_indices=cell_indices)
