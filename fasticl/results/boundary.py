"""Where a score crosses a level along one axis, for each line of cells."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fasticl.results.cells import Cells
from fasticl.results.crossing import Floats, Interval, critical_point, fit
from fasticl.results.table import Table
from fasticl.results.typical import SeedValue, typical

IN_LOGS = ("n", "train_classes")


class Criterion(NamedTuple):
    """It is met where the score is on the better side of the level."""

    score: str
    level: float
    higher_is_better: bool = False
    falls_along: tuple[str, ...] = ()  # the axes on which the task knows the direction

    def rises(self, axis: str, means: Floats, weights: Floats) -> bool:
        """Along one line. With no crossing to go by, it is the direction in which the score would get better."""
        falling, rising = fit(means, weights, self.level), fit(means[::-1], weights[::-1], self.level)
        return axis not in self.falls_along and (
            self.higher_is_better if np.isclose(falling, rising) else rising > falling
        )


def in_logs(axis: str, places: Any) -> bool:
    """Pool sizes are, and so is any axis but the angle whose values are spread more like a geometric range."""
    low, middle, high = np.quantile(places, [0, 0.5, 1])
    geometric = axis != "phi" and low > 0 and middle < (np.sqrt(low * high) + (low + high) / 2) / 2
    return bool(axis in IN_LOGS or geometric)


class Line(NamedTuple):
    """One score of some cells, at rising finite places along an axis."""

    axis: str
    places: Floats
    scores: Floats  # [seeds, places], with NaN for gaps

    @classmethod
    def of(cls, axis: str, seeds: Any, places: Any, scores: Any) -> "Line":
        """From one entry for each seed and place. An endless pool is left out."""
        seeds, places, scores = (np.asarray(values, dtype=float) for values in (seeds, places, scores))
        finite = np.isfinite(places) & np.isfinite(scores)
        distinct_places, column = np.unique(places[finite], return_inverse=True)
        distinct_seeds, row = np.unique(seeds[finite], return_inverse=True)
        matrix = np.full((len(distinct_seeds), len(distinct_places)), np.nan)
        matrix[row, column] = scores[finite]
        return cls(axis, distinct_places, matrix)

    def rises(self, criterion: Criterion) -> bool:
        return criterion.rises(self.axis, np.nanmean(self.scores, axis=0), np.isfinite(self.scores).sum(axis=0))

    def crossing(self, level: float, rising: bool = False) -> Interval:
        """It needs two places or more."""
        logs = in_logs(self.axis, self.places)
        places = np.log2(self.places) if logs else self.places
        if rising:  # the same as a fall, seen from the other end
            value, low, high = critical_point(-places[::-1], self.scores[:, ::-1], level)
            found = Interval(-value, -high, -low)
        else:
            found = critical_point(places, self.scores, level)
        return Interval(*(2**end if logs and np.isfinite(end) else end for end in found))


def _typical_onset(line: Line, level: float, rising: bool) -> Interval:
    """Seeds leave a plateau at different steps, so the crossing of their mean curve would be that of none."""
    values = []
    for scores in line.scores:
        tested = np.isfinite(scores)
        step = Line(line.axis, line.places[tested], scores[None, tested]).crossing(level, rising).value
        values.append(SeedValue.exactly(step))
    return typical(values)


def _boundary_row(line: Line, criterion: Criterion) -> dict[str, Any]:
    rising = line.rises(criterion)
    find = _typical_onset if line.axis == "step" else Line.crossing
    critical, low, high = find(line, criterion.level, rising)
    if np.isfinite(critical):
        met = "above" if rising == criterion.higher_is_better else "below"
    else:
        met = "nowhere" if critical > 0 else "everywhere"
    return {"critical": critical, "low": low, "high": high, "met": met}


def _crossings(
    cells: Cells, axis: str, places: Any, scores: pd.DataFrame, criteria: dict[str, Criterion], over: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The criterion and the findings of each line: the cells that differ only in the axes `over`."""
    owners = scores.index.get_level_values(0)
    lines, seeds = cells.groups(over)[owners], cells.frame["seed"][owners].to_numpy()
    index, names, rows = [], [], []
    for members in lines.groupby(lines.to_numpy()).indices.values():
        for name, criterion in criteria.items():
            line = Line.of(axis, seeds[members], places[members], scores[criterion.score].to_numpy()[members])
            if len(line.places) > 1:
                index.append(owners[members[0]])
                names.append(name)
                rows.append(_boundary_row(line, criterion))
    return pd.DataFrame({"criterion": names}, index), pd.DataFrame(rows, index, ["critical", "low", "high", "met"])


def _in_order(history: pd.DataFrame, cells: pd.Index) -> pd.DataFrame:
    """The rows of these cells, in their order and not in the one in which they were trained."""
    ranks = cells.get_indexer(history.index.get_level_values(0))
    return history.iloc[np.argsort(ranks, kind="stable")[(ranks < 0).sum() :]]


def onset_table(cells: Cells, history: pd.DataFrame, criteria: dict[str, Criterion]) -> Table:
    """The step at which each cell by itself crosses each criterion."""
    history = _in_order(history, cells.frame.index)
    scores = history.reindex(columns=list(dict.fromkeys(criterion.score for criterion in criteria.values())))
    names, found = _crossings(cells, "step", history.index.get_level_values(1).to_numpy(), scores, criteria, [])
    return cells.table("onsets", names, ["criterion"], found[["critical", "met"]])


def _along(cells: Cells, axis: str, places: Any, scores: pd.DataFrame, criteria: dict[str, Criterion]) -> Table:
    names, found = _crossings(cells, axis, places, scores, criteria, ["seed", axis])
    table = cells.table("boundary", names, ["criterion"], found, ["seed", axis])
    table.frame.insert(0, "along", axis)
    return table


def boundary_table(
    cells: Cells, scores: pd.DataFrame, history: pd.DataFrame, criteria: dict[str, Criterion], along: Sequence[str]
) -> Table:
    """The critical value along each axis, for each place on the others, by each criterion."""
    names = list(dict.fromkeys(criterion.score for criterion in criteria.values()))
    history = _in_order(history, scores.index)
    parts = [_along(cells, "", np.empty(0), scores.iloc[:0], {})]  # it gives the columns, if nothing else does
    for axis in along:
        source = history if axis == "step" else scores
        places = history.index.get_level_values(1) if axis == "step" else cells.frame[axis][scores.index]
        parts.append(_along(cells, axis, places.to_numpy(), source.reindex(columns=names), criteria))
    parts = [part for part in parts if not part.frame.empty] or parts[:1]
    frame = pd.concat([part.frame for part in parts], ignore_index=True)
    blank = [column for column in cells.dependents if frame[column].isna().all()]
    owners = pd.concat([part.owners for part in parts], ignore_index=True)
    return replace(parts[0], frame=frame.drop(columns=blank), keys=["along", *parts[0].keys], owners=owners)
