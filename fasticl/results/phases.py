"""Each place's phase, from its cells' scores."""

from typing import Any

import numpy as np
import pandas as pd

from fasticl.results.cells import Cells
from fasticl.results.table import Table
from fasticl.settings.schema import Schema

DIVERGED, NOT_CONVERGED = "diverged", "unsettled"


def _classify(scores: pd.DataFrame, unlearned: pd.Series, marks: pd.DataFrame, schema: Schema, threshold: float) -> Any:
    below = [scores[score] < threshold for _, score in schema.phases]
    conditions = [scores.isna().any(axis=1), unlearned, *below, marks.any(axis=1)]
    names = [DIVERGED, NOT_CONVERGED, *(phase for phase, _ in schema.phases), NOT_CONVERGED]
    return np.select(conditions, names, schema.otherwise)


def phase_table(
    cells: Cells, scores: pd.DataFrame, unlearned: pd.Series, marks: pd.DataFrame, schema: Schema, threshold: float
) -> Table:
    """As in the paper, the rule is applied to the mean over seeds. `agreeing` seeds get that phase on their own.

    A place has no phase if most of its seeds diverged, or if half of the others are `unlearned`.
    The phase for a place that meets no criterion is given only if all its models have settled.
    """
    scores = scores.reindex(columns=schema.phase_scores)
    places = cells.groups(over=["seed"])[scores.index]
    first_cells = scores.index.to_series().groupby(places).transform("first")
    means, marked = scores.groupby(first_cells).mean(), marks.groupby(first_cells).sum()

    own_phases = pd.Series(_classify(scores, unlearned, marks, schema, threshold), scores.index)
    seeds, diverged = own_phases.groupby(first_cells).size(), (own_phases == DIVERGED).groupby(first_cells).sum()
    half_unlearned = 2 * unlearned.groupby(first_cells).sum() >= seeds - diverged
    phases = pd.Series(_classify(means, half_unlearned, marked, schema, threshold), means.index)
    phases = phases.where(2 * diverged <= seeds, DIVERGED)
    agreeing = (own_phases == phases[first_cells].to_numpy()).groupby(first_cells).sum()

    counts = pd.DataFrame({"seeds": seeds, "agreeing": agreeing}).join(marked).assign(diverged=diverged)
    return cells.table("phases", phases.to_frame("phase").join(means), [], counts, over=["seed"])
