"""Results for the papers' recipes that need no training: the published ones, and made-up ones without their effects.

A scenario is a function of one row of a table, with its cell's settings, the `table`'s name and the `task`. It returns
the row's loss or accuracy.
"""

import math
from functools import cache

import numpy as np

from bench.published import cap_loss, guidance_figure

POLE_ONLY_LOSS = 0.42  # of the best prediction from the pole's component of x, at φ = 45°
CHANCE = 1 / 8


def in_cap_bound(row):
    return 2 - 2 * math.cos(math.radians(max(row["delta"] + 2.5 - row["phi"], 0)))


def least_squares(row):
    return max(1 - row["context"] / row["dim"], 0)


def dmmse(row):
    """A rough loss of the nearest task of the pool, which falls slowly with the pool's size."""
    return math.sin(math.radians(min(row["phi"], 90))) ** 2 * row["n"] ** -0.2 * (2 * row["arc"] * (1 - row["arc"]))


BASELINES = {"mse_in_cap_bound": in_cap_bound, "mse_least_squares": least_squares, "mse_dmmse": dmmse}


def stated_angle(row):
    """The angle of the transition that Goddard et al. state for a cell. With few tasks, theirs is only wider."""
    if row["task"] == "cap-mlp":
        return 60 if row["spheres"] == 1 else 135
    if row["task"] == "cap-inputs":
        return 105
    return 135 if row["task"] == "cap-classify" or row["noise_var"] else 150 if row["n"] < 256 else 120


def cap_as_published(row, angle=stated_angle):
    """Figure 2A where it applies. The paper's other figures give no numbers, so these follow what it says of them."""
    table, phi = row["table"], row["phi"]
    if table == "loss":
        return POLE_ONLY_LOSS if row["pole_only"] or row["step"] <= 1000 else 0.05
    if table == "eval-inside":
        return min(phi / 120, 1) * least_squares(row) + 0.002
    if "arc" in row:
        return dmmse(row) * (1 if row["n"] < 64 else 0.1)
    if "radius" in row:
        return 0.002 if phi > angle(row) - 90 else 0.2
    if table == "eval-pool":
        return 0.002
    if row["n"] < 32:
        return 0.5
    if row.get("spheres") == 1 or table == "eval-sphere":
        return 0.001 + (0.05 if phi < angle(row) else 0.001) * (1 if table == "eval-sphere" else row["delta"] / 90)
    floor = 0.07 if row["noise_var"] or row["task"] == "cap-classify" or row["layers"] == 2 else 0
    return floor + cap_loss(min(max(phi - angle(row) + 120, 15), 180), row["delta"])


@cache
def _point(figure, **where):
    rows = guidance_figure(figure)
    for column, value in where.items():
        rows = rows[rows[column] == value]
    return rows


def _at_step(points, row):
    """The accuracy after the same fraction of training."""
    return np.interp(row["step"] / row["steps"], points["step"] / points["step"].max(), points["accuracy"])


def guidance_as_published(row, recipe):
    """The mean of the authors' four runs, or for Figure 5 each run in turn. Two of their results have no numbers."""
    if row["table"] == "loss":
        return 0.26
    if recipe == "hcg-generalisation":
        return _at_step(_point(5, run=row["seed"] % 4 + 1, test=row["test"]), row)
    if recipe == "hcg-architectures":
        return _at_step(_point(7, model=row["model"], test=row["test"]), row)
    if recipe == "hcg-imbalance":
        return _at_step(_point(10, disparity=row["disparity"], test=row["test"]), row)
    if recipe == "hcg-loss":
        return 1 if row["loss_on"] == "all" else 0.5
    if recipe == "hcg-search":
        return 1 if row["layers"] == 8 else 0.5
    if recipe == "hcg-class-count":
        points = _point(9, model=row["model"], test=row["test"], train_classes=row["train_classes"])
    elif recipe == "hcg-prefix":
        points = _point(11, prefix=row["prefix"], position=row["position"])
    elif recipe == "hcg-diversity":
        points = _point(12, prefix=row["prefix"], id_pool=row["id_pool"], position=row["position"])
    else:
        points = _point(8, model=row["model"], pool=row["test"].split("-")[0], size=row["size"])
    return points["accuracy"].iloc[0] if len(points) else math.nan


def untrained(row):
    """A regression model predicts 0, a classifier predicts one half, and a guidance model guesses."""
    if row["task"] == "hcg":
        return math.log(19) if row["table"] == "loss" else 0.5 if "position" in row else CHANCE
    variance = {"cap": 1, "cap-classify": 0.25, "cap-inputs": 0.1, "cap-mlp": 0.002}[row["task"]]
    return variance * row.get("radius", 1) ** 2


def always_generalises(row):
    """Every model is equally good everywhere, from the start. A regression model does least squares."""
    if row["task"] == "hcg":
        return 0.25 if row["table"] == "loss" else 1
    if row["table"] == "loss":
        return POLE_ONLY_LOSS if row["pole_only"] else 0.1
    return least_squares(row) if row["table"] == "eval-inside" else 1e-4


def never_generalises(row):
    """Every regression model has learned only to predict from the pole, whatever its cap."""
    if row["table"] == "loss":
        return POLE_ONLY_LOSS
    angle = row["delta"] + row.get("band_width", 5) / 2 if "delta" in row else row["phi"]
    return 2 - 2 * math.cos(math.radians(angle))
