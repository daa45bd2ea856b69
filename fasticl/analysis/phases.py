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

    A place where most seeds diverged has no phase.
    The phase for a place that meets no criterion is given only if all its models have settled.
    """
    names = list(reversed(dict.fromkeys(task.phases.values())))
    others = [axis for axis in axes if axis != "seed"]
    if scores.empty:
        return pd.DataFrame(columns=[*others, "phase", *names, "seeds", "agreeing", *MARKS, DIVERGED])
    cell = scores.groupby(others, dropna=False, sort=False).ngroup() if others else pd.Series(0, scores.index)
    table = scores.loc[~cell.duplicated(), others].reset_index(drop=True)
    means = scores[names].groupby(cell).mean().reset_index(drop=True)
    marks = scores.reindex(columns=MARKS, fill_value=False).groupby(cell).sum().reset_index(drop=True)
    table["phase"] = _classify(pd.concat([means, marks], axis=1), task, threshold)
    own = pd.Series(_classify(scores, task, threshold), scores.index)
    diverged, seeds = ((own == DIVERGED).groupby(cell).agg(how).to_numpy() for how in ("sum", "size"))
    table.loc[2 * diverged > seeds, "phase"] = DIVERGED
    agreeing = (own == table["phase"].to_numpy()[cell]).groupby(cell).sum().to_numpy()
    counts = pd.DataFrame({"seeds": seeds, "agreeing": agreeing})
    return pd.concat([table, means, counts, marks], axis=1).assign(**{DIVERGED: diverged})


def score_matrix(rows: pd.DataFrame, along: str, score: str) -> tuple[Floats, Floats]:
    """The rising finite places along an axis, and the mean scores [seeds, places], with NaN for gaps."""
    rows = rows[np.isfinite(rows[along].to_numpy(float)) & np.isfinite(rows[score].to_numpy(float))]
    places, column = np.unique(rows[along].to_numpy(float), return_inverse=True)
    seeds, row = np.unique(rows["seed"], return_inverse=True)
    totals, counts = np.zeros((2, len(seeds), len(places)))
    np.add.at(totals, (row, column), rows[score].to_numpy(float))
    np.add.at(counts, (row, column), 1)
    return places, np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)


def in_logs(along: str, places: Any) -> bool:
    """Pool sizes are, and so is any axis but the angle whose values are spread more like a geometric range."""
    low, middle, high = np.quantile(places, [0, 0.5, 1])
    geometric = along != "phi" and low > 0 and middle < (np.sqrt(low * high) + (low + high) / 2) / 2
    return bool(along in IN_LOGS or geometric)


def rises(along: str, scores: Any) -> bool:
    """From a line's scores, in the order of the axis."""
    return along not in catalog.BOUNDARY_AXES and bool(scores[-1] > scores[0])


def critical_along(rows: pd.DataFrame, along: str, score: str, level: float, rising: bool = False) -> Interval | None:
    """An endless pool is left out. None with under two points."""
    places, scores = score_matrix(rows, along, score)
    if len(places) < 2:
        return None
    logs = in_logs(along, places)
    places = np.log2(places) if logs else places
    if rising:  # the same as a fall, seen from the other end
        value, low, high = critical_point(-places[::-1], scores[:, ::-1], level)
        found = Interval(-value, -high, -low)
    else:
        found = critical_point(places, scores, level)
    return Interval(*(2**end if logs and np.isfinite(end) else end for end in found))


def boundary_table(
    scores: pd.DataFrame, axes: Sequence[str], criteria: dict[str, tuple[str, float]],
    along: Sequence[str] = catalog.BOUNDARY_AXES, history: pd.DataFrame | None = None,
) -> pd.DataFrame:  # fmt: skip
    """The critical value along each axis, for each place on the others, by each criterion."""
    columns = [axis for axis in axes if axis != "seed"]
    found = []
    for axis in along:
        source = history if axis == "step" and history is not None else scores
        usable = {name: pair for name, pair in criteria.items() if axis in source and pair[0] in source}
        trend = {score: source.groupby(axis)[score].mean().dropna().to_numpy() for score, _ in usable.values()}
        for place, rows in groups(source, [other for other in columns if other != axis]) if usable else ():
            for criterion, (score, level) in usable.items():
                rising = len(trend[score]) > 1 and rises(axis, trend[score])
                if interval := critical_along(rows, axis, score, level, rising):
                    ends = dict(zip(("critical", "low", "high"), interval))
                    found.append({"along": axis, **place, "criterion": criterion, **ends})
    return pd.DataFrame(found, columns=["along", *columns, "criterion", "critical", "low", "high"])
