"""Finds the baseline whose predictions are nearest to a model's."""

from collections.abc import Mapping

import pandas as pd

from fasticl.settings.schema import NO_NEAREST


def split_nearest(rows: pd.DataFrame, columns: Mapping[str, str]) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """Returns the rows without their internal flag, and a frame with the column `nearest` (None without baselines).

    `columns` maps each baseline to its column of distances. If baselines tie to within one part in 10,000, the first is
    named.
    """
    shown = rows.drop(columns=NO_NEAREST, errors="ignore")
    if not columns:
        return shown, None
    distances = rows[list(columns.values())].set_axis(list(columns), axis=1).clip(lower=0)
    is_nearest = distances.le(distances.min(axis=1) * (1 + 1e-4), axis=0)
    has_one = is_nearest.any(axis=1) & (rows.get(NO_NEAREST, 0) != 1)
    return shown, pd.DataFrame({"nearest": is_nearest.idxmax(axis=1).where(has_one)})
