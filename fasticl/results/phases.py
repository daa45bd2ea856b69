"""Assigns a phase to each configuration from its cells' scores."""

from typing import Any

import numpy as np
import pandas as pd

from fasticl.results.cells import Cells
from fasticl.results.table import Table
from fasticl.settings.schema import SKIPPED, Schema

DIVERGED, NOT_CONVERGED = "diverged", "unsettled"


def _classify(
    scores: pd.DataFrame, not_learned: pd.Series, flags: pd.DataFrame, schema: Schema, threshold: float
) -> Any:
    """Returns the phase of each row of scores. The first condition that holds decides."""
    below = [scores[score] < threshold for _, score in schema.phases]
    conditions = [scores.isna().any(axis=1), not_learned, *below, flags.any(axis=1)]
    names = [DIVERGED, NOT_CONVERGED, *(phase for phase, _ in schema.phases), NOT_CONVERGED]
    return np.select(conditions, names, schema.otherwise)


def phase_table(
    cells: Cells, scores: pd.DataFrame, not_learned: pd.Series, flags: pd.DataFrame, schema: Schema, threshold: float,
    skipped: Any = (),
) -> Table:  # fmt: skip
    """Returns each configuration's phase. As in the paper, the rule is applied to the mean scores over seeds.

    The column `agreeing` counts the seeds whose own scores give the same phase. A configuration counts as diverged if
    most of its seeds diverged, and as not converged if at least half of the others have not learned. It gets the task's
    `otherwise` phase only if all its models have converged. `skipped` has the indices of the cells that could not
    take an evaluation condition. If a phase's score is missing for that reason, their phase is "skipped".
    """
    scores = scores.reindex(columns=schema.phase_scores)
    configurations = cells.groups(over=["seed"])[scores.index]
    first_cells = scores.index.to_series().groupby(configurations).transform("first")
    means, flag_counts = scores.groupby(first_cells).mean(), flags.groupby(first_cells).sum()

    seed_phases = pd.Series(_classify(scores, not_learned, flags, schema, threshold), scores.index)
    seed_phases[(seed_phases == DIVERGED) & scores.index.isin(skipped)] = SKIPPED
    seeds, diverged = seed_phases.groupby(first_cells).size(), (seed_phases == DIVERGED).groupby(first_cells).sum()
    half_not_learned = 2 * not_learned.groupby(first_cells).sum() >= seeds - diverged
    phases = pd.Series(_classify(means, half_not_learned, flag_counts, schema, threshold), means.index)
    is_skipped = (seed_phases == SKIPPED).groupby(first_cells).any() & means.isna().any(axis=1)
    phases = phases.mask(is_skipped, SKIPPED).where(2 * diverged <= seeds, DIVERGED)
    agreeing = (seed_phases == phases[first_cells].to_numpy()).groupby(first_cells).sum()

    counts = pd.DataFrame({"seeds": seeds, "agreeing": agreeing}).join(flag_counts).assign(diverged=diverged)
    return cells.table("phases", phases.to_frame("phase").join(means), [], counts, over=["seed"])
