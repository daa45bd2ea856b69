import shutil

import numpy as np
import pandas as pd
import pytest

import fasticl
from tests.helpers import cli, tiny, train


@pytest.fixture
def run(small_run, tmp_path):
    return fasticl.Run(shutil.copytree(small_run.path, tmp_path / "copy"))


def test_the_default_questions_repeat_the_stored_results_without_training(run):
    before = {path: path.read_bytes() for path in (run.path / "cells").iterdir()}
    table = run.evaluate(baselines=False)
    pd.testing.assert_frame_equal(table[list(run.results())], run.results(), rtol=1e-12)
    assert before == {path: path.read_bytes() for path in (run.path / "cells").iterdir()}


def test_baselines_are_on_the_same_prompts_and_each_cell_has_a_nearest(run):
    table = run.evaluate(tasks="pool", context="0,3", prompts=256)
    first, last = table.query("context == 0"), table.query("context == 3")
    assert last[["mse_least_squares", "mse_bayes", "mse_in_cap_bound"]].max().max() < 1e-8  # three examples fix w
    assert last.query("n == 4")["mse_dmmse"].max() < 1e-8
    assert last.query("n > 4")["mse_dmmse"].isna().all()
    # The bound predicts the true label here, so the model's distance from it is the model's own loss.
    np.testing.assert_allclose(table["distance_in_cap_bound"], table["mse"], rtol=1e-4)
    assert (first.query("phi == 30")["nearest"].isin(["bayes", "dmmse"])).all()
    assert len(run.table("nearest")) == 12
    assert (run.path / "eval.png").exists()


def test_radius_noise_and_zeroed_inputs(run):
    table = run.evaluate(
        delta=80, radius="1,2", noise_var="0,1", pole_only="off,on", context="0,3", prompts=32, name="more"
    )

    def loss(**where):
        where = dict(phi=180, n=4, seed=0, radius=1, test_noise_var=0, test_pole_only=False, context=3) | where
        (value,) = table.loc[(table[list(where)] == list(where.values())).all(axis=1), "mse_least_squares"]
        return value

    assert loss(radius=2, context=0) == pytest.approx(4 * loss(context=0))
    assert loss() < 1e-8 < 0.1 < min(loss(test_noise_var=1), loss(test_pole_only=True))
    assert len(run.table("eval-more")) == len(table)


def test_dmmse_is_exact_at_the_ends_of_an_arc_and_not_between(tmp_path):
    table = train(tiny(phi=90, n=4), tmp_path).evaluate(arc="0,0.5,1", baselines=["dmmse"])
    assert list(table.filter(like="distance_")) == ["distance_dmmse"]
    assert table["excess_over_dmmse"].tolist() == pytest.approx(((table["mse"] - table["mse_dmmse"]) / 4).tolist())
    assert (table["mse_dmmse"] > 1e-6).tolist() == [False, True, False]


def test_the_last_step_is_each_models_own(tmp_path):
    run = train(tiny(steps="20,30", evals=2), tmp_path)
    assert run.data.rows("training", {"step": "last", "delta": 0})["step"].tolist() == [20, 30]


def test_tests_during_training_get_their_own_table(tmp_path):
    run = train(tiny(evals=3), tmp_path, draw=True)
    curves = run.table("training")
    assert sorted(set(curves["step"])) == [10, 20, 30]
    assert curves.query("step == 30")["mse"].tolist() == run.results()["mse"].tolist()
    assert (tmp_path / "loss-in-training.png").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--context 4", "--context goes up to 3"),
        ("--arc 0.5", "finite pool"),
        ("--delta 0 --tasks pool", "Give one"),
        ("--delta 180", "below 180"),
        ("--name ../x", "letters, digits"),
        ("--prompts 1", "--prompts 1: it must be at least 2"),
    ],
)
def test_bad_questions_are_refused(words, message, small_run):
    result = cli(f"eval {words}", small_run.path)
    assert result.exit_code == 1
    assert message in result.output
