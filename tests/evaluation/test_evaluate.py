"""`fasticl eval` evaluates stored models in new conditions, and compares them with baselines."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fasticl
from fasticl.store.cellfile import write_cell
from fasticl.tasks.prompts import Layout
from tests.helpers import cli, ramp, tiny, train


@pytest.fixture
def run(small_run, tmp_path):
    return fasticl.Run(shutil.copytree(small_run.path, tmp_path / "copy"))


def test_the_default_conditions_reproduce_the_stored_results_without_training(run):
    before = {path: path.read_bytes() for path in (run.path / "cells").iterdir()}
    table = run.evaluate(baselines=False)
    pd.testing.assert_frame_equal(table[list(run.results())], run.results(), rtol=1e-12)
    assert before == {path: path.read_bytes() for path in (run.path / "cells").iterdir()}


def test_baselines_use_the_same_prompts_and_each_cell_has_a_nearest_baseline(run):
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


def test_radius_noise_and_zeroed_inputs_reach_the_test_prompts(run):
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


def test_evaluations_during_training_get_their_own_table(tmp_path):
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
def test_invalid_evaluation_options_are_refused(words, message, small_run):
    result = cli(f"eval {words}", small_run.path)
    assert result.exit_code == 1
    assert message in result.output


def test_longer_prompts_need_a_model_without_learned_positions(small_run, tmp_path):
    run = train(tiny(model="gru"), tmp_path)
    table = run.evaluate(tasks="fresh", context="3,9", baselines=["least_squares"])
    assert table["context"].tolist() == [3, 9]
    assert table["mse"].notna().all() and (table["mse_least_squares"] < 1e-8).all()
    assert "has positions for 7" in cli("eval --set examples=9", small_run.path).output
    assert "size of a token" in cli("eval --set dim=4", small_run.path).output


@pytest.mark.parametrize("task", ["cap-classify", "hcg", "markov"])
def test_evaluating_in_chunks_gives_the_same_results(task, tmp_path, monkeypatch, no_figures):
    grid = tiny(task, "gru", layers=1, steps=2, test_prompts=11)
    whole = train(grid, tmp_path / "whole", "reference")
    expected = whole.evaluate(backend="reference")
    monkeypatch.setattr(Layout, "test_chunk", 4)
    parts = train(grid, tmp_path / "parts", "reference")
    pd.testing.assert_frame_equal(parts.results(), whole.results(), rtol=1e-5)
    pd.testing.assert_frame_equal(parts.evaluate(backend="reference"), expected, rtol=1e-5)


def test_missing_cells_and_snapshots_are_reported(tmp_path, no_figures):
    run = train(tiny(seeds=3, snapshots="10"), tmp_path)
    first, second, third = run.data.cell_ids
    run.data.folder.cell(first).unlink()
    run.data.folder.snapshot(second, 10).unlink()
    for command in ("plot", "report", "eval --no-baselines"):
        assert "2 of 3 cells are not finished" in cli(command, tmp_path).output
    assert "1 of the snapshots" in cli("eval --no-baselines --step 10,20", tmp_path).output
    _, _, record, arrays, _ = run.data.folder.read(third)
    record.snapshots = []  # as in a file of 0.2.0, which stays done without them
    write_cell(run.data.folder.cell(third), record, arrays)
    train(tiny(seeds=2, snapshots="10"), tmp_path)
    run.data.folder.snapshot(third, 10).unlink()
    assert "1 of the snapshots" in cli("eval --no-baselines --step all", tmp_path).output


def test_best_of_filters_evaluation_results_whether_it_is_set_before_or_after_them(project):
    run = train(ramp(lr="1e-6,3e-2"), "run")
    every = run.evaluate(set={"slope": "1,2"}, name="steeper").query("test == 'train'")
    run.plot(best_of="lr")
    figure = run.chart("set_slope", "loss", table="eval-steeper", where={"test": "train"})
    assert figure.axes[0].lines[0].get_ydata().tolist() == every.query("lr == 3e-2")["loss"].tolist()
    assert set(pd.read_csv("run/eval-steeper.csv")["lr"]) == {3e-2}
    run.evaluate(set={"slope": "1,2"}, name="steeper")
    run.plot(best_of="none")
    assert len(pd.read_csv("run/eval-steeper.csv")) == 8


def test_each_step_has_its_own_nearest_baseline(tmp_path, no_figures):
    run = train(tiny("raventos", n=2, noise_var=0.25, snapshots="0"), tmp_path)
    table = run.evaluate(step="0,30", baselines=["ridge", "dmmse"])
    expected = table.groupby("step")[["distance_ridge", "distance_dmmse"]].mean().reset_index()
    pd.testing.assert_frame_equal(run.table("nearest")[list(expected)], expected)


def test_an_overridden_setting_reaches_the_evaluation_or_warns_that_it_has_no_effect(small_run, run, no_figures):
    table = run.evaluate(set={"pole_only": "on,off"}, delta=90, baselines=False)
    expected = run.evaluate(pole_only="on,off", delta=90, baselines=False)
    assert table["mse"].tolist() == expected["mse"].tolist()
    assert table["mse"].nunique() > len(table) / 2
    assert set(run.evaluate(set={"band_step": 90}, baselines=False)["delta"]) == {0, 90, 175}
    with pytest.warns(UserWarning, match="--set n changes nothing"):
        run.evaluate(set={"n": "2,8"}, baselines=False)


def test_widening_a_grid_evaluates_only_its_new_cells(tmp_path, capsys, no_figures):
    train(tiny(phi=60), tmp_path).evaluate(baselines=False, delta=0)
    fasticl.train(tiny(phi="60,90"), tmp_path, backend="cpu")
    assert "Evaluating 1 cell for eval.csv" in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "eval.csv")["phi"].tolist() == [60, 90]
