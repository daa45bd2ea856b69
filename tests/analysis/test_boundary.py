import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from fasticl.analysis.crossing import critical_point
from fasticl.analysis.phases import boundary_table, phase_table
from fasticl.analysis.refine import refine
from tests.helpers import cli, options, tiny

RULE = SimpleNamespace(phases={"out-of-distribution": "loss_ood", "in-distribution": "loss_id"}, otherwise="in-weights")
ANGLES = np.arange(15.0, 181, 15)


def synthetic(random, seeds, places, critical, per_unit, shift, scatter):
    """Scores whose expectation crosses 0.01 at `critical`. Each seed has its own offset, and each cell its own."""
    logs = shift * random.normal(size=(seeds, 1)) + scatter * random.normal(size=(seeds, len(places)))
    return 0.01 * np.exp((critical - places) * per_unit + logs - (shift**2 + scatter**2) / 2)


@pytest.mark.parametrize("seeds", [2, 3, 4, 8, 16])
@pytest.mark.parametrize(("shift", "scatter"), [(0.3, 0.15), (0.1, 0.3)])
def test_intervals_cover_a_known_boundary_95_times_in_100(seeds, shift, scatter):
    random, trials = np.random.default_rng(seeds), 500
    truths = random.uniform(70, 130, trials)
    found = [
        critical_point(ANGLES, synthetic(random, seeds, ANGLES, truth, 0.05, shift, scatter), 0.01) for truth in truths
    ]
    covered = np.mean([interval.low <= truth <= interval.high for interval, truth in zip(found, truths)])
    assert covered == pytest.approx(0.95, abs=3 * math.sqrt(0.95 * 0.05 / trials))


def test_one_stray_point_does_not_move_the_boundary():
    scores = 0.01 * np.exp((100 - ANGLES) / 20)[None]
    scores[0, 10] = 0.02
    assert critical_point(ANGLES, scores, 0.01).value == pytest.approx(100)


def test_a_boundary_outside_the_grid_is_infinite_and_one_seed_has_no_interval():
    assert critical_point(ANGLES, np.ones((3, 12)), 0.01) == (math.inf, 180, math.inf)
    assert critical_point(ANGLES, np.ones((3, 12)), 2) == (-math.inf, -math.inf, 15)
    assert math.isnan(critical_point(ANGLES, 1 / ANGLES[None], 0.01).low)


def test_the_table_gives_critical_phi_and_critical_n_by_both_criteria():
    rows = [
        dict(
            phi=phi,
            n=n,
            seed=seed,
            loss_ood=0.01 * 2 ** ((130 - phi) / 10) / min(n, 1e6),
            spread=0.5 * 2 ** ((100 - phi) / 10),
        )
        for phi in ANGLES
        for n in (4, 16, 64, math.inf)
        for seed in (0, 1)
    ]
    table = boundary_table(
        pd.DataFrame(rows), ["phi", "n", "seed"], dict(threshold=("loss_ood", 0.01), spread=("spread", 0.5))
    )
    assert list(table) == ["along", "phi", "n", "criterion", "critical", "low", "high"]
    assert table.query("along == 'phi' and n == 16")["critical"].tolist() == pytest.approx([90, 100])
    assert table.query("along == 'n' and phi == 105")["critical"].tolist() == pytest.approx([2**2.5, -math.inf])


def test_phases_follow_the_papers_rule_on_the_mean_over_seeds():
    losses = {
        15: [(0.5, 0.009)] * 2,
        30: [(0.009, 0.01)] * 2,
        45: [(0.001, 1), (0.021, 1)],
        60: [(math.nan,) * 2, (0.001, 1)],
        75: [(math.nan,) * 2] * 2,
    }
    rows = [
        dict(phi=phi, seed=seed, loss_id=a, loss_ood=b)
        for phi, pairs in losses.items()
        for seed, (a, b) in enumerate(pairs)
    ]
    table = phase_table(pd.DataFrame(rows), ["phi", "seed"], RULE, 0.01)
    assert table["phase"].tolist() == [
        "out-of-distribution",
        "in-distribution",
        "in-weights",
        "in-distribution",
        "diverged",
    ]
    assert table[["seeds", "agreeing"]].to_numpy().tolist() == [[2, 2], [2, 2], [2, 1], [2, 1], [2, 2]]


def refined(truths, budget=None, resolution=5):
    asked = []

    def score(cells):
        asked.extend(cells)
        return [0.01 * math.exp((truths[cell["n"]] + 8 * (cell["seed"] - 1.5) - cell["phi"]) / 30) for cell in cells]

    return refine(tiny(phi="30:180:30", n=list(truths), seeds=4), "phi", 0.01, resolution, budget, score), asked


def test_refining_brackets_each_boundary_with_every_seed_and_spends_little():
    finished, asked = refined({4: 400, 16: 131, 64: 87})
    assert finished
    assert len({cell.id for cell in asked}) == len(asked) <= 3 * 36 * 4 / 3
    for n, bracket in ((4, [180]), (16, [130, 135]), (64, [85, 90])):
        for phi in bracket:
            assert sorted(cell["seed"] for cell in asked if (cell["n"], cell["phi"]) == (n, phi)) == [0, 1, 2, 3]


def test_refining_stops_at_its_budget_and_a_larger_budget_goes_on_from_there():
    (finished, short), (_, whole) = refined({16: 131}, budget=15), refined({16: 131})
    assert not finished
    assert [cell.id for cell in short] == [cell.id for cell in whole[:15]]


def test_a_refined_run_resumes_like_any_other(tmp_path):
    def command(folder, **more):
        return cli("train-grid --refine", *options(phi="30:180:30", seeds=2, out=tmp_path / folder, **more)).output

    assert "budget of 6 cells ran out" in command("parts", budget=6)
    assert "already trained" in command("parts")
    command("whole")
    assert len(list((tmp_path / "whole/cells").iterdir())) > 6
    assert (tmp_path / "parts/results.csv").read_bytes() == (tmp_path / "whole/results.csv").read_bytes()
