"""Phases and boundaries, from each cell's scores."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fasticl.analysis.crossing import Floats, Interval, critical_point
from fasticl.settings import catalog
from fasticl.store.cellfile import MARKS
from fasticl.store.manifest import StoredTask

DIVERGED, UNSETTLED = "diverged", "unsettled"
IN_LOGS = ("n", "train_classes")


def groups(frame: pd.DataFrame, columns: Sequence[str]) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Each combination of the columns' values with its rows, in the frame's order. No columns give one group."""
    if not columns:
        yield from [] if frame.empty else [({}, frame)]
        return
    for values, rows in frame.groupby(list(columns), dropna=False, sort=False):
        yield dict(zip(columns, values)), rows


def _classify(scores: pd.DataFrame, task: StoredTask, threshold: float) -> Any:
    below = [scores[score] < threshold for score in task.phases.values()]
    missing = scores[list(task.phases.values())].isna().any(axis=1)
    unsettled = scores.reindex(columns=MARKS, fill_value=False).any(axis=1)
    return np.select([missing, *below, unsettled], [DIVERGED, *task.phases, UNSETTLED], task.otherwise)


def phase_table(scores: pd.DataFrame, axes: Sequence[str], task: StoredTask, threshold: float) -> pd.DataFrame:
    """As in the paper, the rule is applied to the mean over seeds. `agreeing` seeds get that phase on their own.

    The phase for a place that meets no criterion is given only if all its models have settled.
    """
    names = list(reversed(dict.fromkeys(task.phases.values())))
    others = [axis for axis in axes if axis != "seed"]
    if scores.empty:
        return pd.DataFrame(columns=[*others, "phase", *names, "seeds", "agreeing", *MARKS])
    cell = scores.groupby(others, dropna=False, sort=False).ngroup() if others else pd.Series(0, scores.index)
    table = scores.loc[~cell.duplicated(), others].reset_index(drop=True)
    means = scores[names].groupby(cell).mean().reset_index(drop=True)
    marks = scores.reindex(columns=MARKS, fill_value=False).groupby(cell).sum().reset_index(drop=True)
    table["phase"] = _classify(pd.concat([means, marks], axis=1), task, threshold)
    own = pd.Series(_classify(scores, task, threshold), scores.index)
    agrees = (own == table["phase"].to_numpy()[cell]) & (own != DIVERGED)
    counts = pd.DataFrame({"seeds": own != DIVERGED, "agreeing": agrees}).groupby(cell).sum().reset_index(drop=True)
    return pd.concat([table, means, counts, marks], axis=1)


def score_matrix(rows: pd.DataFrame, along: str, score: str) -> tuple[Floats, Floats]:
    """The rising finite places along an axis, and the mean scores [seeds, places], with NaN for gaps."""
    rows = rows[np.isfinite(rows[along].to_numpy(float)) & np.isfinite(rows[score].to_numpy(float))]
    places, column = np.unique(rows[along].to_numpy(float), return_inverse=True)
    seeds, row = np.unique(rows["seed"], return_inverse=True)
    totals, counts = np.zeros((2, len(seeds), len(places)))
    np.add.at(totals, (row, column), rows[score].to_numpy(float))
    np.add.at(counts, (row, column), 1)
    return places, np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)


def critical_along(rows: pd.DataFrame, along: str, score: str, level: float) -> Interval | None:
    """Pool sizes are interpolated in their logarithm, and an endless pool is left out. None with under two points."""
    places, scores = score_matrix(rows, along, score)
    if len(places) < 2:
        return None
    if along not in IN_LOGS:
        return critical_point(places, scores, level)
    return Interval(*(2**end if np.isfinite(end) else end for end in critical_point(np.log2(places), scores, level)))


def boundary_table(scores: pd.DataFrame, axes: Sequence[str], criteria: dict[str, tuple[str, float]]) -> pd.DataFrame:
    """The critical phi for each n, and the critical n for each phi, by each criterion."""
    columns = [axis for axis in axes if axis != "seed"]
    found = []
    for along in (axis for axis in catalog.BOUNDARY_AXES if axis in axes):
        for place, rows in groups(scores, [axis for axis in columns if axis != along]):
            for criterion, (score, level) in criteria.items():
                if interval := critical_along(rows, along, score, level):
                    ends = dict(zip(("critical", "low", "high"), interval))
                    found.append({"along": along, **place, "criterion": criterion, **ends})
    return pd.DataFrame(found, columns=["along", *columns, "criterion", "critical", "low", "high"])
