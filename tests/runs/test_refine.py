"""`--refine` trains only the cells that are needed to locate a boundary."""

import math

import pytest

import fasticl
from fasticl.results.boundary import Criterion
from fasticl.runs.refine import BoundarySearch
from tests.helpers import cli, options, tiny, train

pytestmark = pytest.mark.usefixtures("no_figures")


def searched(grid, axis, score, level, **limits):
    requested = []

    def judge(cells):
        requested[:] = cells
        return Criterion("", level), list(map(score, cells))

    return BoundarySearch(grid.cells, grid.follows, axis, **limits).run(judge), requested


def refined(truths, budget=None):
    def score(cell):
        return 0.01 * math.exp((truths[cell["n"]] + 8 * (cell["seed"] - 1.5) - cell["phi"]) / 30)

    return searched(tiny(phi="30:180:30", n=list(truths), seeds=4), "phi", score, 0.01, resolution=5, budget=budget)


def test_refining_brackets_the_boundary_of_each_seed_with_few_cells():
    finished, requested = refined({4: 400, 16: 131, 64: 87})
    assert finished
    assert len({cell.id for cell in requested}) == len(requested) <= 3 * 36 * 4 / 3
    trained = {(cell["n"], cell["seed"], cell["phi"]) for cell in requested}
    for seed in range(4):
        assert (4, seed, 180) in trained
        for n, truth in ((16, 131), (64, 87)):
            below = (truth + 8 * (seed - 1.5) - 1e-9) // 5 * 5
            assert {(n, seed, below), (n, seed, below + 5)} <= trained


def test_refining_stops_at_its_budget_and_a_larger_budget_continues_the_same_search():
    (finished, short), (_, whole) = refined({16: 131}, budget=15), refined({16: 131})
    assert not finished
    assert [cell.id for cell in short] == [cell.id for cell in whole[:15]]


def test_a_refined_run_resumes_to_the_same_results(tmp_path):
    def command(folder, **more):
        return cli("train-grid --refine", *options(phi="30:180:30", seeds=2, out=tmp_path / folder, **more)).output

    assert "budget of 6 cells ran out" in command("parts", budget=6)
    assert "already trained" in command("parts")
    command("whole")
    assert len(list((tmp_path / "whole/cells").iterdir())) > 6
    assert (tmp_path / "parts/results.csv").read_bytes() == (tmp_path / "whole/results.csv").read_bytes()


def test_refining_a_width_keeps_it_valid_for_the_heads():
    grid = tiny(width="8:128", heads="width/4")
    finished, requested = searched(grid, "width", lambda cell: 37 / cell["width"], 1, resolution=1.01)
    assert finished
    assert {(36, 9), (40, 10)} <= {(cell["width"], cell["heads"]) for cell in requested}


def test_raventos_refines_along_its_pool_size(tmp_path):
    assert cli("train-grid --refine --n 1,8,64", *options(task="raventos", out=tmp_path)).exit_code == 0
    assert fasticl.Run(tmp_path).boundary()[["along", "criterion"]].to_numpy().tolist() == [["n", "gap"]]


def test_with_best_of_each_refined_point_trains_every_learning_rate(project):
    grid = tiny("ramp.py:Ramp", "gru", slope="1,2,4,8", lr="1e-6,3e-2", seeds=2)
    run = train(grid, "run", refine=True, best_of="lr", along="slope", criterion="train=2")
    learning_rates = run.table("tried").groupby(["slope", "seed"])["lr"].agg(list)
    assert len(set(learning_rates.index.get_level_values("slope"))) > 4
    assert learning_rates.tolist() == [[1e-6, 3e-2]] * len(learning_rates)
    assert set(run.results()["lr"]) == {3e-2}
