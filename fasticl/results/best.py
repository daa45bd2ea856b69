"""Implements --best-of, which keeps only the value of one setting that gives the lowest loss."""

import pandas as pd

from fasticl.results.cells import Cells


def choose_best(cells: Cells, losses: pd.Series, setting: str) -> pd.Series:
    """Returns whether each cell has the best value of `setting`, among the cells that share its other settings.

    `losses` has a row for each finished cell, and is inf where the cell diverged. Values are compared on the seeds that
    all of them have finished, so that none wins by finishing first or by having luckier seeds.
    """
    rows = pd.DataFrame(
        {
            "group": cells.groups(over=["seed", setting]),
            "candidate": cells.groups(over=["seed"]),
            "seed": cells.frame["seed"],
            "loss": losses.reindex(cells.frame.index),
        }
    )
    groups = rows.groupby("group")
    shared = rows.groupby(["group", "seed"])["loss"].transform("count") == groups["candidate"].transform("nunique")
    none_shared = ~shared.groupby(rows["group"]).transform("any")
    all_finished = rows["loss"].notna().groupby(rows["group"]).transform("all")
    means = rows[shared | (none_shared & all_finished)].groupby(["group", "candidate"], as_index=False)["loss"].mean()
    best = means.sort_values("loss", kind="stable").drop_duplicates("group")
    return rows["candidate"].isin(best["candidate"])
