"""Implements --best-of, which keeps only the value of one setting that gives the lowest loss."""

from dataclasses import replace

import pandas as pd

from fasticl.results.cells import Cells


def _in_each_possible_precision(cells: Cells) -> Cells:
    """Repeats each cell whose precision is not yet known, once for each precision that the other cells have.

    A cell that requests no precision gets one only when it starts, from the machine that trains it.
    """
    if "precision" not in cells.axes:
        return cells
    known = cells.frame["precision"].dropna().unique().tolist()
    possible = [known if pd.isna(precision) else [precision] for precision in cells.frame["precision"]]
    return replace(cells, frame=cells.frame.assign(precision=possible).explode("precision"))


def choose_best(cells: Cells, losses: pd.Series, setting: str) -> pd.Series:
    """Returns whether each cell has the best value of `setting`, among the cells that share its other settings.

    `losses` has a row for each finished cell, and is inf where the cell diverged. Values are compared on the seeds that
    all of them have finished, so that none wins by finishing first or by having luckier seeds.
    """
    rivals = _in_each_possible_precision(cells)
    rows = pd.DataFrame(
        {
            "group": rivals.groups(over=["seed", setting]),
            "candidate": rivals.groups(over=["seed"]),
            "seed": rivals.frame["seed"],
            "loss": losses.reindex(rivals.frame.index),
        }
    )
    groups = rows.groupby("group")
    shared = rows.groupby(["group", "seed"])["loss"].transform("count") == groups["candidate"].transform("nunique")
    none_shared = ~shared.groupby(rows["group"]).transform("any")
    all_finished = rows["loss"].notna().groupby(rows["group"]).transform("all")
    means = rows[shared | (none_shared & all_finished)].groupby(["group", "candidate"], as_index=False)["loss"].mean()
    best = means.sort_values("loss", kind="stable").drop_duplicates("group")
    return rows["candidate"].isin(best["candidate"]).groupby(level=0, sort=False).any()
