"""A boundary is the median of the seeds' crossings, with an interval."""

import math

import numpy as np
import pandas as pd
import pytest

from fasticl.recipes.claims import Claim
from fasticl.recipes.measures import Measure
from fasticl.results.crossing import Curve
from fasticl.results.median import median_interval
from tests.helpers import cli, tiny
from tests.made_up import Plain, made_up

pytestmark = pytest.mark.usefixtures("no_figures")
ANGLES = np.arange(15.0, 181, 15)


def critical_point(scores, level):
    """Returns the median crossing and its interval, from scores [seeds, angles]."""
    return median_interval([Curve(ANGLES, row, np.zeros(12, bool), level).value() for row in scores])


@pytest.mark.parametrize("seeds", [6, 10, 15])
@pytest.mark.parametrize(("shift", "scatter"), [(0.3, 0.15), (0.1, 0.3)])
def test_intervals_cover_a_known_boundary_at_least_95_times_in_100(seeds, shift, scatter):
    """The noise has one term for each seed, and one for each cell."""
    random, covered, trials = np.random.default_rng(seeds), 0, 500
    for truth in random.uniform(70, 130, trials):
        noise = shift * random.normal(size=(seeds, 1)) + scatter * random.normal(size=(seeds, 12))
        _, low, high = critical_point(0.01 * np.exp((truth - ANGLES) / 20 + noise), 0.01)
        covered += low <= truth <= high
        assert high - low < 60
    assert covered / trials >= 0.95 - 3 * math.sqrt(0.95 * 0.05 / trials)


def test_one_stray_point_does_not_move_the_boundary():
    scores = 0.01 * np.exp((100 - ANGLES) / 20)[None]
    scores[0, 10] = 0.02
    assert critical_point(scores, 0.01).value == pytest.approx(100)


def test_a_boundary_outside_the_grid_is_infinite_and_five_seeds_have_no_interval():
    assert critical_point(np.ones((6, 12)), 0.01) == (math.inf, 180, math.inf)
    assert critical_point(np.ones((6, 12)), 2) == (-math.inf, -math.inf, 15)
    assert math.isnan(critical_point(np.tile(1 / ANGLES, (5, 1)), 0.01).low)


@pytest.mark.parametrize(("positions", "rising"), [("1:7:1", False), ("1,2,4,8", False), ("1,2,4,8", True)])
def test_the_table_and_a_verdict_give_the_same_numbers_for_one_transition(positions, rising, tmp_path):
    def loss(cell):
        return (cell["k"] / (2.2 + cell["seed"] ** 2 / 9)) ** (3 if rising else -3)

    run = made_up(tmp_path, tiny(Plain, k=positions, seeds=6), loss)
    ((critical, low, high),) = boundary(run, along="k")[["critical", "low", "high"]].to_numpy()
    verdict = Claim("", Measure("loss", along="k", level=1, rising=rising), "below", 9).judge(run.data)
    assert verdict.ours == f"{critical:.3g} [{low:.3g}, {high:.3g}] (6 seeds)"
    assert (critical, low, high) == pytest.approx((2.2 + 6.5 / 9, 2.2, 2.2 + 25 / 9), rel=0.02)


def test_a_seed_has_no_crossing_if_a_cell_beside_it_diverged(tmp_path):
    run = made_up(tmp_path, tiny(Plain, k="1,2,3"), lambda cell: [9, math.nan, 0.1][int(cell["k"]) - 1])
    ((critical, met),) = boundary(run, along="k")[["critical", "met"]].to_numpy()
    assert math.isnan(critical) and met == "diverged"


def test_a_second_criterion_is_added_to_the_first(tmp_path):
    made_up(tmp_path, tiny(Plain, k="1:4:1"), lambda cell: {"loss": 2.0 ** -cell["k"], "loss_se": 0})

    def critical(*words):
        assert cli("plot", tmp_path, "--along=k", *words).exit_code == 0
        return pd.read_csv(tmp_path / "boundary.csv").set_index("criterion")["critical"].to_dict()

    both = critical("--criterion=train=0.25", "--criterion=train=0.125")
    assert both == {"train": 2, "train=0.125": 3, "threshold": -math.inf}
    assert critical("--criterion=train_loss=0.25") == {"train_loss": 2} | both
    assert critical("--criterion=none") == {"threshold": -math.inf}


def test_the_table_gives_critical_phi_and_critical_n(tmp_path):
    grid = tiny(phi="60:150:15", n="4,16,64,inf", seeds=2)
    table = made_up(
        tmp_path, grid, lambda cell: 0.04 * 2 ** ((130 - cell["phi"]) / 10) / min(cell["n"], 1e6)
    ).boundary()
    assert list(table) == ["along", "phi", "n", "criterion", "critical", "low", "high", "met"]
    assert table.query("along == 'phi' and n == 16")["critical"].tolist() == pytest.approx([90, -math.inf])
    assert table.query("along == 'n' and phi == 105")["critical"].tolist() == pytest.approx([2**2.5, -math.inf])


def boundary(run, **view):
    run.plot(**view)
    return run.boundary()


def test_a_geometric_axis_is_interpolated_in_logs(tmp_path):
    run = made_up(tmp_path, tiny(Plain, lr="1e-4,1e-3,1e-2", k="1,2,3"), lambda cell: cell["k"] * 5e-4 / cell["lr"])
    assert boundary(run, along="lr")["critical"].tolist() == pytest.approx([5e-4, 1e-3, 1.5e-3])


@pytest.mark.parametrize("noise", [0.01, -0.01])
@pytest.mark.parametrize(
    ("accuracy", "criterion", "expected"),
    [
        (0.02, None, [math.inf, "nowhere"]),
        (0.02, "train_accuracy=0.9", [math.inf, "nowhere"]),
        (0.97, None, [-math.inf, "everywhere"]),
        (0.97, "train_accuracy=0.9", [-math.inf, "everywhere"]),
    ],
)
def test_a_noisy_slope_does_not_change_whether_a_criterion_is_met(accuracy, criterion, expected, noise, tmp_path):
    grid = tiny("mqar", "gru", width="8,16")
    run = made_up(tmp_path, grid, lambda cell: {"accuracy": accuracy + noise * (cell["width"] == 16)})
    assert boundary(run, along="width", criterion=criterion)[["critical", "met"]].iloc[0].tolist() == expected


def test_each_line_has_its_own_direction(tmp_path):
    grid = tiny(Plain, kind="up,down", k="0.1,0.4,1.6")
    run = made_up(tmp_path, grid, lambda cell: 2 * cell["k"] if cell["kind"] == "up" else 0.25 / cell["k"])
    table = boundary(run, along="k")
    assert table[["kind", "met"]].to_numpy().tolist() == [["down", "above"], ["up", "below"]]
    assert table["critical"].tolist() == pytest.approx([0.25, 0.5])


class Margins(Plain):
    higher_is_better = ("margin",)

    def test_metrics(self, prompts, outputs):
        return {"margin": outputs[..., 0]}


def test_a_task_declares_the_metrics_for_which_higher_is_better(tmp_path):
    run = made_up(tmp_path, tiny(Margins, k="1,2"), lambda cell: {"loss": 1, "margin": 5})
    assert boundary(run, along="k", criterion="train_margin=1")["met"].iloc[0] == "everywhere"


def test_a_boundary_can_lie_along_the_training_steps(tmp_path):
    run = made_up(tmp_path, tiny(Plain, evals=3, k="1,2"), lambda cell: 2 ** ((10 * cell["k"] + 5 - cell["step"]) / 10))
    assert boundary(run, along="step")["critical"].tolist() == pytest.approx([15, 25])


def test_each_seed_has_an_onset_and_the_boundary_along_the_steps_is_their_median(tmp_path):
    onsets = {1: [10, 20, 10, 10, 20, 10], 2: [15, 20, 15, 15, 20, 15]}
    grid = tiny(Plain, evals=6, k="1,2", seeds=6)
    run = made_up(tmp_path, grid, lambda cell: 100 if cell["step"] <= onsets[cell["k"]][cell["seed"]] else 0.01)
    table = boundary(run, along="step")[["critical", "low", "high"]]
    assert table.to_numpy() == pytest.approx(np.array([[12.5, 12.5, 22.5], [17.5, 17.5, 22.5]]))
    each = pd.read_csv(tmp_path / "onsets.csv").groupby("k")["critical"].agg(list)
    assert each.to_dict() == {k: [step + 2.5 for step in steps] for k, steps in onsets.items()}


def test_a_derived_setting_does_not_split_the_boundary_along_its_axis(tmp_path):
    run = made_up(tmp_path, tiny(Plain, width="8,16,32", heads="width/8"), lambda cell: 12 / cell["width"])
    assert boundary(run, along="width")["critical"].tolist() == pytest.approx([12])
