"""Reads the values of the two papers' figures, which docs/results/published/ stores.

docs/results.md says where each comes from.
"""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

FOLDER = Path(__file__).parents[1] / "docs" / "results" / "published"


@cache
def guidance_figure(number: int) -> pd.DataFrame:
    """Return the points of a figure of Lin et al. `lowest` and `highest` are the ends of its band over four runs."""
    return pd.read_csv(FOLDER / f"guidance-figure-{number}.csv")


@cache
def cap_figure() -> pd.DataFrame:
    """Return the points of Figure 2A of Goddard et al. whose markers are not hidden by others."""
    return pd.read_csv(FOLDER / "task-diversity-figure-2a.csv")


@cache
def cap_loss(phi: float, delta: float) -> float:
    """Return the loss in Figure 2A at one of its angles φ. Between visible markers, its logarithm is interpolated."""
    points = cap_figure()[cap_figure()["phi"] == phi]
    return float(np.exp(np.interp(delta, points["delta"], np.log(points["mse"]))))
