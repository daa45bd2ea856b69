"""A run can be followed as it trains, and `Run.onsets` says when each cell met a criterion."""

import math
import re
import threading

import pandas as pd
import pytest

import fasticl
from fasticl.results.boundary import Criterion, onset_table
from fasticl.training import progress
from tests.helpers import assert_same_cells, checkpoints, cli, stored, train
from tests.plain_loop import Sums
from tests.study.loop import grid_of, own_loop, total_loss

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.mark.parametrize("backend", ["cpu", "reference", "plain"])
def test_the_callback_gets_every_evaluation_once_in_order_on_the_callers_thread(backend, tmp_path):
    seen, grid = [], grid_of(Sums, seeds=3, steps=24, evals=3)
    run = train(grid, tmp_path, backend, callback=lambda found: seen.append((found, threading.current_thread())))
    assert {thread for _, thread in seen} == {threading.current_thread()}
    for cell in grid.cells:
        found = [each for each, _ in seen if each.name == f"seed={cell['seed']}"]
        assert [each.step for each in found] == [8, 16, 24] and found[0].settings == cell.effective
        module, _, losses = own_loop(cell)
        assert found[-1].training_loss == pytest.approx(sum(losses[-20:]) / 20, rel=1e-3)
        expected = total_loss(module, run.prompts(16, seed=cell["seed"])).item()
        assert found[-1].scores["train"] == found[-1].results[0]["loss"] == pytest.approx(expected, rel=1e-3)
    train(grid, tmp_path, backend, callback=pytest.fail)


@pytest.fixture
def stopped(tmp_path):
    """A folder whose training a callback's exception has stopped, with the steps that the callback had seen."""
    steps = []

    def fail(evaluation):
        steps.append(evaluation.step)
        raise ConnectionError("the tracker is down")

    with pytest.raises(ConnectionError, match="tracker"):
        train(grid_of(Sums, steps=24, evals=3), tmp_path / "run", "reference", callback=fail)
    return tmp_path / "run", steps


def test_an_error_in_the_callback_loses_nothing_and_a_resumed_run_repeats_no_evaluation(stopped, tmp_path):
    (folder, steps), grid = stopped, grid_of(Sums, steps=24, evals=3)
    assert steps in ([8], [8, 16]) and 8 <= checkpoints(folder)[0] < 24
    resumed = train(grid, folder, "reference", callback=lambda evaluation: steps.append(evaluation.step))
    assert steps[0] == 8 and steps[-1] == 24 and len(set(steps)) == len(steps)
    assert_same_cells(resumed, train(grid, tmp_path / "whole", "reference"))


def test_a_callback_that_fails_once_misses_no_evaluation(tmp_path):
    grid, steps = grid_of(Sums, steps=24, evals=6), []

    def log(evaluation):
        steps.append(evaluation.step)
        if evaluation.step == 8:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        train(grid, tmp_path, callback=log)
    train(grid, tmp_path, callback=log)
    assert steps == [4, 8, 12, 16, 20, 24]


def test_status_and_a_table_show_the_losses_of_a_cell_that_is_under_way(stopped):
    run = fasticl.Run(stopped[0])
    ((record, arrays),) = stored(run).values()
    table, last = run.table("under-way"), record.tests[-1]
    assert table[["step", "test", "loss"]].values.tolist() == [
        [t["step"], "train", t["scores"]["train"]] for t in record.tests
    ]
    assert (
        f"Under way: seed=0 at step {record.step}, training loss {arrays['losses'][-20:].mean():.3g}; "
        f"at step {last['step']}, loss {last['scores']['train']:.3g} (test train)"
    ) in cli("status", run.path).output
    assert run.results().empty
    train(grid_of(Sums, steps=24, evals=3), run.path, "reference")
    assert run.table("under-way").empty and not run.status().training


def test_another_process_can_read_an_evaluation_and_the_losses_while_the_cell_trains(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fasticl.training.loop._EVALUATION_SECONDS", 0)
    monkeypatch.setattr(progress, "_FILE_SECONDS", 0)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    seen = []

    def look(evaluation):
        run = fasticl.Run(tmp_path)
        seen.append((run.table("under-way")["step"].tolist(), str(run.status()), evaluation))

    fasticl.train(grid_of(Sums, steps=24, evals=3), tmp_path, backend="plain", draw=False, callback=look)
    assert [steps for steps, _, _ in seen] == [[8], [8, 16], []]
    _, status, evaluation = seen[1]
    assert "Running" in status and f"at step 16, training loss {evaluation.training_loss:.3g}" in status
    assert re.search(rf"0/1 cells.*training loss {evaluation.training_loss:.3g}", capsys.readouterr().err)


def test_onsets_match_the_table_of_evaluations_and_change_no_file(tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    run = train(grid_of(Sums, seeds=2, steps=120, evals=12, lr=[1e-9, 0.03, 1e30]), tmp_path)
    before, table = files(), run.onsets({"train": 1.0, "train_loss": 1e-9})
    assert files() == before and len(table) == 12 and not run.data.view.criteria
    pd.testing.assert_frame_equal(table, run.onsets("train=1,train_loss=1e-9"))
    first = run.table("training").query("loss <= 1").groupby(["lr", "seed"])["step"].min()
    met = table.dropna(subset="first").set_index(["lr", "seed"])
    assert len(met) == 2 and met["first"].to_dict() == first.to_dict() and set(met["criterion"]) == {"train"}
    assert ((met["first"] - 10 <= met["critical"]) & (met["met"] == "above")).all()
    assert set(table.query("lr < 0.01")["met"]) == {"nowhere"} and set(table.query("lr > 1")["met"]) == {"diverged"}


def test_a_criterion_that_was_met_only_briefly_has_a_first_step(tmp_path):
    cells = train(grid_of(Sums), tmp_path).data.cells
    history = pd.DataFrame({"score": [9, 9, 0.9, 9, 9]}, pd.MultiIndex.from_product([[0], range(1, 6)]))
    row = onset_table(cells, history, {"low": Criterion("score", 1)}, pd.Index([])).frame.iloc[0]
    assert (row["first"], row["met"], row["critical"]) == (3, "nowhere", math.inf)


def test_onsets_name_what_is_missing(tmp_path):
    run = train(grid_of(Sums), tmp_path)
    for criteria, message in ((None, "no criterion"), ("train=1", "--evals"), ("train", "score and its level")):
        with pytest.raises(fasticl.SettingsError, match=message):
            run.onsets(criteria)
    with pytest.raises(fasticl.SettingsError, match="no score 'trian'"):
        train(grid_of(Sums, evals=2), tmp_path / "twice").onsets("trian=1")
    with pytest.raises(fasticl.SettingsError, match="must be a function"):
        train(grid_of(Sums), tmp_path, callback="wandb")
