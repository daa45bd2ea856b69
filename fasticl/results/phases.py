"""Each place's phase, from its cells' scores."""

from typing import Any

import numpy as np
import pandas as pd

from fasticl.results.cells import Cells
from fasticl.results.table import Table
from fasticl.settings.schema import Schema

DIVERGED, UNSETTLED = "diverged", "unsettled"


def _classify(scores: pd.DataFrame, marks: pd.DataFrame, schema: Schema, threshold: float) -> Any:
    below = [scores[score] < threshold for _, score in schema.phases]
    conditions = [scores.isna().any(axis=1), *below, marks.any(axis=1)]
    return np.select(conditions, [DIVERGED, *(phase for phase, _ in schema.phases), UNSETTLED], schema.otherwise)


def phase_table(cells: Cells, scores: pd.DataFrame, marks: pd.DataFrame, schema: Schema, threshold: float) -> Table:
    """As in the paper, the rule is applied to the mean over seeds. `agreeing` seeds get that phase on their own.

    A place where most seeds diverged has no phase.
    The phase for a place that meets no criterion is given only if all its models have settled.
    """
    scores = scores.reindex(columns=schema.phase_scores)
    places = cells.groups(over=["seed"])[scores.index]
    first_cells = scores.index.to_series().groupby(places).transform("first")
    means, marked = scores.groupby(first_cells).mean(), marks.groupby(first_cells).sum()

    own_phases = pd.Series(_classify(scores, marks, schema, threshold), scores.index)
    seeds, diverged = own_phases.groupby(first_cells).size(), (own_phases == DIVERGED).groupby(first_cells).sum()
    phases = pd.Series(_classify(means, marked, schema, threshold), means.index).where(2 * diverged <= seeds, DIVERGED)
    agreeing = (own_phases == phases[first_cells].to_numpy()).groupby(first_cells).sum()

    counts = pd.DataFrame({"seeds": seeds, "agreeing": agreeing}).join(marked).assign(diverged=diverged)
    return cells.table("phases", phases.to_frame("phase").join(means), [], counts, over=["seed"])
