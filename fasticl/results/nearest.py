"""Names the baseline that lies nearest to a model."""

from collections.abc import Mapping

import pandas as pd


def nearest(rows: pd.DataFrame, columns: Mapping[str, str]) -> pd.DataFrame | None:
    """`columns` hold the baselines' distances. Of those equally near, to a part in 10,000, it names the first."""
    if not columns:
        return None
    distances = rows[list(columns.values())].set_axis(list(columns), axis=1).clip(lower=0)
    is_nearest = distances.le(distances.min(axis=1) * (1 + 1e-4), axis=0)
    return pd.DataFrame({"nearest": is_nearest.idxmax(axis=1).where(is_nearest.any(axis=1))})
