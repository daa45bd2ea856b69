"""Each evaluation has its own tables whatever its name, and baselines and probes get the right prompts."""

import pandas as pd
import pytest
import torch

import fasticl
from fasticl.errors import SettingsError
from tests.helpers import cli, options, tiny, train


@pytest.mark.parametrize("name", ["nearest", "my-nearest-eval", "results", "eval-nearest", "cells"])
def test_an_evaluation_of_any_name_has_its_own_tables_and_can_be_removed(name, tmp_path):
    cli("train-grid", *options(phi=60, out=tmp_path))
    before = {path.name for path in tmp_path.iterdir() if path.is_file()}
    expected = fasticl.Run(tmp_path).evaluate(name=name, delta=0, baselines=["ridge"])
    for command in (["train-grid", *options(phi="60,90"), "--out"], ["plot"]):
        assert cli(*command, tmp_path).exit_code == 0
    stem = name.removeprefix("eval-")
    table = pd.read_csv(tmp_path / f"eval-{stem}.csv")
    assert table["phi"].tolist() == fasticl.Run(tmp_path).table(f"nearest-{stem}")["phi"].tolist() == [60, 90]
    assert table["mse"][0] == pytest.approx(expected["mse"][0])

    assert cli("eval", tmp_path, "--remove", "--name", name).exit_code == 0
    assert {path.name for path in tmp_path.iterdir() if path.is_file()} == before
    assert "has no evaluation" in cli("eval", tmp_path, "--remove", "--name", name).output


def test_names_that_would_share_a_file_are_refused(tmp_path, no_figures):
    run = train(tiny(model="gru"), tmp_path)
    run.evaluate(name="far", baselines=False)
    assert "eval-Far differs from eval-far only in case" in cli("eval", tmp_path, "--name=Far", "--no-baselines").output
    assert "do not end with" in cli("eval", tmp_path, "--name=far-fasticl").output


def test_a_restored_cell_that_cannot_be_evaluated_leaves_the_other_rows_in_the_table(tmp_path, no_figures):
    run = train(tiny(model="gru", n="4,inf"), tmp_path)
    run.remove(n="inf")
    expected = run.evaluate(arc=0.5, baselines=False)
    with pytest.warns(UserWarning, match="no rows for some cells. --arc needs"):
        run.restore()
    assert pd.read_csv(tmp_path / "eval.csv")["mse"].tolist() == pytest.approx(expected["mse"].tolist())


def test_a_cells_csv_written_by_the_user_is_kept_and_so_are_the_figures(tmp_path):
    (tmp_path / "cells.csv").write_text("mine")
    cli("train-grid", *options(out=tmp_path))
    figures = sorted(tmp_path.glob("*.png"))
    assert cli("report", tmp_path).exit_code == 0
    assert figures and sorted(tmp_path.glob("*.png")) == figures
    assert (tmp_path / "cells.csv").read_text() == "mine"


def test_the_baselines_assume_the_training_task_whatever_an_evaluation_overrides(tmp_path, no_figures):
    run = train(tiny("raventos", "gru", n=2, noise_var=0.25), tmp_path)
    pools = run.evaluate(set={"n": [2, 64]}, tasks="fresh")
    assert pools["mse_dmmse"].nunique() == 1
    changed = run.evaluate(set={"noise_var": 4}, tasks="fresh")
    expected = run.evaluate(test_noise_var=4, tasks="fresh")
    for column in ("mse", "mse_ridge", "mse_dmmse"):
        assert changed[column].tolist() == pytest.approx(expected[column].tolist())


def r_squared(features, target):
    """Returns the R² on the second half of the data of a linear fit to the first half."""
    half = len(target) // 2
    weights = torch.linalg.lstsq(features[:half].double(), target[:half, None].double()).solution
    return 1 - ((features[half:].double() @ weights)[:, 0] - target[half:]).square().mean() / target[half:].var()


class Fitted(fasticl.Task):
    def sample(self, rng):
        x = rng.normal(4, 2)
        return fasticl.Prompts(x, x.sum(-1))

    def probe_fit(self, prompts, trace):
        count = len(prompts.inputs)
        score = r_squared(trace.hidden[-1][:, -1], prompts.inputs[:, -2, 0])
        return {"r2": score.expand(count), "seen": torch.full([count], count)}

    def probe_file(self, prompts, trace):
        with open("level.txt") as file:
            return {"level": torch.full([len(prompts.inputs)], float(file.read()))}


def test_a_probe_sees_all_its_prompts_at_once_or_is_refused_for_lack_of_memory(tmp_path, monkeypatch, no_figures):
    run = train(tiny(Fitted, "gru"), tmp_path)
    found, prompts = run.evaluate(probe="fit", prompts=3000), run.prompts(3000)
    by_hand = r_squared(run.trace(prompts.inputs).hidden[-1][:, -1], prompts.inputs[:, -2, 0])
    assert found[["seen", "r2"]].iloc[0].tolist() == pytest.approx([3000, by_hand.item()])

    monkeypatch.setattr("fasticl.evaluation.request.free_bytes", lambda engine: 10**8)
    with pytest.raises(SettingsError, match=r"about 1.0 GB to see 1000000 prompts at once.*--prompts 97656 "):
        run.evaluate(probe="fit", prompts=10**6)


def test_the_heads_probe_splits_its_prompts_into_chunks_that_fit_in_memory(tmp_path, monkeypatch, no_figures):
    run = train(tiny(), tmp_path)
    whole = run.evaluate(probe="heads", prompts=64)
    monkeypatch.setattr("fasticl.evaluation.request._CHUNK_BYTES", 20_000)
    monkeypatch.setattr("fasticl.evaluation.request.free_bytes", lambda engine: 20_000)
    pd.testing.assert_frame_equal(run.evaluate(probe="heads", prompts=64), whole, rtol=1e-5)
    monkeypatch.setattr("fasticl.evaluation.request.free_bytes", lambda engine: 100)
    assert "Use shorter prompts" in cli("eval", tmp_path, "--probe=heads").output


def test_a_user_defined_probe_is_run_again_on_every_cell_when_a_cell_is_added(tmp_path, monkeypatch, no_figures):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "level.txt").write_text("1")
    train(tiny(Fitted, "gru"), "run").evaluate(probe="file")
    (tmp_path / "level.txt").write_text("2")
    assert train(tiny(Fitted, "gru", seeds=2), "run").table("eval-file")["level"].tolist() == [2, 2]
