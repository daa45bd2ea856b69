"""A seed says nothing about the part of an axis on which it has no cells, as happens after --refine."""

import math

import pandas as pd
import pytest

from fasticl.results.boundary import Criterion, boundary_table
from fasticl.results.cells import Cells

WHOLE, MIDDLE = [30, 80, 110, 130, 180], [90, 100, 120]


def boundary(angles_by_seed, crossing, left_out=()):
    """Returns the boundary of a score that falls through 1 at `crossing`. `left_out` lists (seed, angle) pairs."""
    pairs = [(seed, angle) for seed, angles in enumerate(angles_by_seed) for angle in angles]
    frame = pd.DataFrame(pairs, columns=["seed", "phi"])
    scores = pd.DataFrame({"loss": 2.0 ** ((crossing - frame["phi"]) / 50)}).drop(map(pairs.index, left_out))
    cells, criteria = Cells(frame, ["phi", "seed"], [], {}), {"loss": Criterion("loss", 1, falls_along=("phi",))}
    return boundary_table(cells, scores, pd.DataFrame(), criteria, ["phi"], frame.index).frame.iloc[0]


@pytest.mark.parametrize("crossing", [50, 105, 125])  # below, among and above the second seed's cells
def test_a_seed_with_few_cells_does_not_hide_the_crossing_of_another(crossing):
    row = boundary([WHOLE, MIDDLE], crossing)
    assert (row["critical"], row["met"]) == (pytest.approx(crossing), "above")


def test_an_unknown_crossing_widens_the_interval():
    row = boundary([WHOLE] * 5 + [MIDDLE], 125)
    assert (row["critical"], row["high"]) == (pytest.approx(125), math.inf)


@pytest.mark.parametrize(("crossing", "end", "met"), [(200, 180, "nowhere"), (10, 30, "everywhere")])
def test_a_seed_with_a_cell_at_the_end_of_the_line_counts(crossing, end, met):
    row = boundary([WHOLE] + [[end]] * 5, crossing)
    assert row["met"] == met
    assert boundary([[80, 110], [end]], crossing)["met"] == met


def test_a_trained_cell_whose_score_is_left_out_is_not_a_gap():
    assert boundary([WHOLE, WHOLE], 150, left_out=[(1, 180)])["met"] == "nowhere"
