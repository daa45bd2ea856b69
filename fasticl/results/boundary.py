"""Builds boundary.csv and onsets.csv, which say where a score crosses a level along one axis.

A line is a set of cells that differ only in that axis and in their seed. Each line has one boundary for each criterion.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fasticl.results.cells import Cells
from fasticl.results.crossing import Curve, curves_of, fits, heights
from fasticl.results.median import DIVERGED, MISSING, SeedValue, median_interval
from fasticl.results.table import Table


class Gaps(NamedTuple):
    """Whether other seeds of a line have cells below one seed's lowest cell, and above its highest."""

    below: bool
    above: bool


class Criterion(NamedTuple):
    """A score and a level. The criterion is met where the score is on the better side of the level."""

    score: str
    level: float
    higher_is_better: bool = False
    falls_along: tuple[str, ...] = ()  # the axes along which the score is known to fall

    def rises(self, axis: str, points: pd.DataFrame) -> bool:
        """Whether the score rises through the level along one line, rather than falling through it.

        If neither direction fits the points better, the score is assumed to improve along the axis.
        """
        if axis in self.falls_along:
            return False
        points = points[np.isfinite(points["score"].to_numpy(float) + points["position"].to_numpy(float))]
        by_position = points.assign(score=heights(points["score"].to_numpy(float), self.level)).groupby("position")
        above = by_position["score"].sum().to_numpy()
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
    """Returns one line's row: the median of its seeds' crossings, with an interval.

    The seeds' curves are not averaged first, because the mean curve may cross where no seed does.
    """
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
    """Returns two frames with a row for each line and criterion: the criterion's name, and the crossing.

    A line is the cells that differ only in the axes `over`. `scores` has a row for each cell, or for each cell and step
    if the axis is the step, and is NaN where a cell diverged. A line needs scores at two or more positions.
    """
    ranks = cells.frame.index.get_indexer(scores.index.get_level_values(0))
    scores = scores.iloc[np.argsort(ranks, kind="stable")[(ranks < 0).sum() :]]  # in the table's order
    cell_indices = scores.index.get_level_values(0)
    positions = scores.index.get_level_values(1) if axis == "step" else cells.frame[axis][cell_indices]
    all_points = pd.DataFrame(
        {"seed": cells.frame["seed"][cell_indices].to_numpy(), "position": positions.to_numpy(float)}
    )
    index, names, rows = [], [], []
    lines = cells.groups(over)
    partial_seeds = _partial_seeds(cells, finished, axis, lines)
    for line, members in all_points.groupby(lines[cell_indices].to_numpy()).indices.items():
        for name, criterion in criteria.items():
            values = scores[criterion.score].to_numpy()[members] if criterion.score in scores else math.nan
            points = all_points.iloc[members].assign(score=values, diverged=~np.isfinite(values))
            if points["position"][~points["diverged"] & np.isfinite(points["position"])].nunique() > 1:
                index.append(cell_indices[members[0]])
                names.append(name)
                rows.append(_boundary_row(axis, points, criterion, line, partial_seeds))
    return pd.DataFrame({"criterion": names}, index), pd.DataFrame(rows, index, ["critical", "low", "high", "met"])


def _first_step(history: pd.DataFrame, cell: int, criterion: Criterion) -> float:
    """Returns the first evaluated step at which a cell met the criterion, or NaN if there is none."""
    scores = history.loc[cell].reindex(columns=[criterion.score])[criterion.score]
    is_met = scores >= criterion.level if criterion.higher_is_better else scores <= criterion.level
    return float(scores.index[is_met].min()) if is_met.any() else math.nan


def onset_table(cells: Cells, history: pd.DataFrame, criteria: dict[str, Criterion], diverged: pd.Index) -> Table:
    """Returns the step at which each cell crosses each criterion, and the first step at which it met it.

    A cell that diverged, or that lacks the score, has a row without those steps.
    """
    names, crossings = _crossings(cells, "step", history, criteria, [], cells.frame.index)
    found = dict(zip(zip(names.index, names["criterion"]), crossings.to_dict("records")))
    evaluated, index, rows = history.index.unique(0).intersection(cells.frame.index), [], []
    for cell, (name, criterion) in itertools.product([*evaluated, *diverged], criteria.items()):
        missing = {"critical": math.nan, "met": DIVERGED if cell in diverged else MISSING}
        first = math.nan if cell in diverged else _first_step(history, cell, criterion)
        index.append(cell)
        rows.append({"criterion": name, "first": first} | found.get((cell, name), missing))
    frame = pd.DataFrame(rows, index, ["criterion", "critical", "met", "first"])
    return cells.table("onsets", frame[["criterion"]], ["criterion"], frame[["critical", "met", "first"]])


def boundary_table(
    cells: Cells,
    scores: pd.DataFrame,
    history: pd.DataFrame,
    criteria: dict[str, Criterion],
    along: Sequence[str],
    finished: pd.Index,
) -> Table:
    """Returns the critical value for each axis in `along`, each line along it, and each criterion.

    `finished` lists all the finished cells, including any that the caller has left out of `scores`.
    """
    parts = []
    for axis in along or ["step"]:  # without an axis, the table is empty but still needs its columns
        over, source = ["seed", axis], history if axis == "step" else scores
        names, crossings = _crossings(cells, axis, source, criteria if along else {}, over, finished)
        parts.append(cells.table("boundary", names, ["criterion"], crossings, over))
        parts[-1].frame.insert(0, "along", axis)
    parts = [part for part in parts if not part.frame.empty] or parts[:1]
    frame = pd.concat([part.frame for part in parts], ignore_index=True)
    blank = [column for column in cells.dependents if frame[column].isna().all()]
    cell_indices = pd.concat([part.cell_indices for part in parts], ignore_index=True)
    return replace(parts[0], frame=frame.drop(columns=blank), keys=["along", *parts[0].keys], cell_indices=cell_indices)
