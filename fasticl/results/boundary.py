"""Where a score crosses a level along one axis, for each line of cells."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fasticl.results.cells import Cells
from fasticl.results.crossing import Curve, curves_of, fits, heights
from fasticl.results.median import SeedValue, median_interval
from fasticl.results.table import Table


class Gaps(NamedTuple):
    """Whether other seeds of a line have cells below one seed's lowest cell, and above its highest."""

    below: bool
    above: bool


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


def _partial_seeds(cells: Cells, finished: pd.Index, axis: str, lines: pd.Series) -> dict[tuple[int, int], Gaps]:
    """Finds the seeds whose finished cells stop short of an end of their line. The keys are (line, seed)."""
    if axis == "step":
        return {}
    frame = cells.frame.loc[finished]
    positions = frame[axis].astype(float).replace([-math.inf, math.inf], math.nan)
    by_line, by_seed = positions.groupby(lines[finished]), positions.groupby([lines[finished], frame["seed"]])
    below = by_seed.transform("min") > by_line.transform("min")
    above = by_seed.transform("max") < by_line.transform("max")
    return {(lines[cell], frame["seed"][cell]): Gaps(below[cell], above[cell]) for cell in finished[below | above]}


def _crossing_of(curve: Curve, gaps: Gaps | None) -> SeedValue:
    """Returns a seed's crossing, which is missing if it lies in a part of the line where the seed has no cells."""
    value = curve.value()
    if gaps and ((gaps.below and value.low == -math.inf) or (gaps.above and value.high == math.inf)):
        return SeedValue.missing()
    return value


def _boundary_row(
    axis: str, points: pd.DataFrame, criterion: Criterion, line: int, partial_seeds: dict[tuple[int, int], Gaps]
) -> dict[str, Any]:
    """The median of the seeds' own crossings. That of their mean curve might be no seed's."""
    rising = criterion.rises(axis, points)
    curves = curves_of(axis, points, criterion.level, rising)
    values = [_crossing_of(curve, partial_seeds.get((line, seed))) for seed, curve in curves.items()]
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
    cells: Cells, axis: str, scores: pd.DataFrame, criteria: dict[str, Criterion], over: list[str], finished: pd.Index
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
    lines = cells.groups(over)
    partial_seeds = _partial_seeds(cells, finished, axis, lines)
    for line, members in every.groupby(lines[cell_indices].to_numpy()).indices.items():
        for name, criterion in criteria.items():
            own = scores[criterion.score].to_numpy()[members] if criterion.score in scores else math.nan
            points = every.iloc[members].assign(score=own, diverged=~np.isfinite(own))
            if points["place"][~points["diverged"] & np.isfinite(points["place"])].nunique() > 1:
                index.append(cell_indices[members[0]])
                names.append(name)
                rows.append(_boundary_row(axis, points, criterion, line, partial_seeds))
    return pd.DataFrame({"criterion": names}, index), pd.DataFrame(rows, index, ["critical", "low", "high", "met"])


def onset_table(cells: Cells, history: pd.DataFrame, criteria: dict[str, Criterion]) -> Table:
    """The step at which each cell by itself crosses each criterion."""
    names, found = _crossings(cells, "step", history, criteria, [], cells.frame.index)
    return cells.table("onsets", names, ["criterion"], found[["critical", "met"]])


def boundary_table(
    cells: Cells,
    scores: pd.DataFrame,
    history: pd.DataFrame,
    criteria: dict[str, Criterion],
    along: Sequence[str],
    finished: pd.Index,
) -> Table:
    """The critical value along each axis, for each place on the others, by each criterion."""
    parts = []
    for axis in along or ["step"]:  # with no axis, it still has its columns
        over, source = ["seed", axis], history if axis == "step" else scores
        names, found = _crossings(cells, axis, source, criteria if along else {}, over, finished)
        parts.append(cells.table("boundary", names, ["criterion"], found, over))
        parts[-1].frame.insert(0, "along", axis)
    parts = [part for part in parts if not part.frame.empty] or parts[:1]
    frame = pd.concat([part.frame for part in parts], ignore_index=True)
    blank = [column for column in cells.dependents if frame[column].isna().all()]
    cell_indices = pd.concat([part.cell_indices for part in parts], ignore_index=True)
    return replace(parts[0], frame=frame.drop(columns=blank), keys=["along", *parts[0].keys], cell_indices=cell_indices)
