"""--best-of: at each place in the grid, the value of one setting with the least training loss."""

import pandas as pd

from fasticl.results.cells import Cells


def choose_best(cells: Cells, losses: pd.Series, setting: str) -> pd.Series:
    """Whether each cell has its place's best value. `losses` has the finished cells, with inf where one diverged.

    Values are compared on the seeds that all of them have finished, so none wins by being the first or the luckiest.
    """
    rows = pd.DataFrame(
        {
            "place": cells.groups(over=["seed", setting]),
            "candidate": cells.groups(over=["seed"]),
            "seed": cells.frame["seed"],
            "loss": losses.reindex(cells.frame.index),
        }
    )
    places = rows.groupby("place")
    shared = rows.groupby(["place", "seed"])["loss"].transform("count") == places["candidate"].transform("nunique")
    none_shared = ~shared.groupby(rows["place"]).transform("any")
    all_finished = rows["loss"].notna().groupby(rows["place"]).transform("all")
    means = rows[shared | (none_shared & all_finished)].groupby(["place", "candidate"], as_index=False)["loss"].mean()
    best = means.sort_values("loss", kind="stable").drop_duplicates("place")
    return rows["candidate"].isin(best["candidate"])
