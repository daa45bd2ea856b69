"""A researcher's next questions: their own metrics, other settings, more training, other axes, a tidier folder."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

import fasticl
from fasticl.analysis.phases import boundary_table
from fasticl.analysis.refine import refine
from fasticl.errors import FasticlError, FolderError, SettingsError, UserCodeError
from tests.helpers import ROOT, assert_same_cells, cli, options, stored, tiny, train

TASK = """
import torch
import fasticl


class Signs(fasticl.Task):
    length: int = 7
    flip: float = 0.0

    def sample(self, rng):
        x = rng.normal(self.length, 3)
        mask = (torch.arange(self.length) > 0).expand(rng.count, -1)
        labels = (x[..., 0] > 0) ^ (rng.uniform(self.length) < self.flip)
        return fasticl.Prompts(x, labels.long(), mask=mask, classes=2)
"""
MORE = """
    def tests(self):
        return {"train": self, "flipped": self.replace(flip=1.0)}

    def test_baselines(self, prompts):
        return {"sign": either_way(prompts.inputs[..., 0])}

    def test_metrics(self, prompts, outputs):
        return {"margin": outputs[..., 1] - outputs[..., 0]}


def either_way(x):
    return torch.stack([-x, x], -1)
"""


def signs(tmp_path, text=TASK, model="gru", **settings):
    (tmp_path / "signs.py").write_text(text)
    return tiny(f"{tmp_path / 'signs.py'}:Signs", model, **dict(lr=0.05, layers=1) | settings)


def test_accuracy_and_positions_come_free_and_a_new_metric_needs_no_retraining(tmp_path):
    run = train(signs(tmp_path, seeds=2), tmp_path / "run", "reference")
    prompts = run.prompts(16, seed=1)
    right = (run.model(seed=1)(prompts.inputs).argmax(-1) == prompts.targets).float().mean(0)
    assert run.results()["accuracy"].iloc[1] == pytest.approx(right[-1].item())
    curve = run.table("positions").query("seed == 1")
    assert (curve["position"].tolist(), curve["accuracy"].tolist()) == ([1, 2, 3, 4, 5, 6], right[1:].tolist())

    before = stored(run)
    run = train(signs(tmp_path, TASK + MORE, seed=0), tmp_path / "run", "reference", draw=True)
    np.testing.assert_equal({i: own[1] for i, own in stored(run).items()}, {i: own[1] for i, own in before.items()})
    results = run.results()
    assert results["accuracy_sign"].tolist() == [1, 0, 1, 0]
    assert results["margin"].notna().all()
    assert run.table("scores")["flipped_error"].tolist() == (1 - results["accuracy"][1::2]).tolist()
    assert {"margin.png", "accuracy.png", "positions.png"} <= {path.name for path in run.path.iterdir()}
    fresh = train(signs(tmp_path, TASK + MORE, seeds=2), tmp_path / "fresh", "reference")
    pd.testing.assert_frame_equal(fresh.results(), results, rtol=1e-4)
    with pytest.raises(FolderError, match="other code"):  # too late in training for any sketch to show
        train(signs(tmp_path, TASK.replace("x = rng", "x = (rng.step[0] != 17) * rng")), tmp_path / "run")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"margin"', '"loss"', "already a column"),
        ("outputs[..., 1] - outputs[..., 0]", "outputs", "as a tensor"),
        ("[-x, x]", "[x]", "'sign' as a tensor"),
    ],
)
def test_a_faulty_metric_or_baseline_is_found_before_training(old, new, message, tmp_path):
    with pytest.raises(UserCodeError, match=message):
        signs(tmp_path, TASK + MORE.replace(old, new))


def test_stored_models_are_asked_under_other_settings_and_at_earlier_steps(tmp_path):
    run = train(signs(tmp_path, snapshots="0,10"), tmp_path / "run", "reference")
    table = run.evaluate(set={"length": "7,20", "flip": [0, 1]}, step="0,30", backend="reference")
    assert len(table) == 8
    last = table.query("step == 30").set_index(["set_length", "set_flip"])
    assert last["loss"][7, 0] == pytest.approx(run.results()["loss"].item())
    assert last["accuracy"][20, 0] == 1 - last["accuracy"][20, 1] > 0.7
    assert table.query("step == 0")["loss"].min() > last["loss"][7, 0]
    for asked, message in (
        (dict(delta=3), "with --set"),
        (dict(set={"lenght": 3}), "Did you mean 'length'"),
        (dict(step=5), "kept steps 0, 10"),
    ):
        with pytest.raises(FasticlError, match=message):
            run.evaluate(**asked, backend="reference")


def test_longer_prompts_need_a_model_without_learned_positions(small_run, tmp_path):
    run = train(tiny(model="gru"), tmp_path)
    table = run.evaluate(tasks="fresh", context="3,9", baselines=["least_squares"])
    assert table["context"].tolist() == [3, 9]
    assert table["mse"].notna().all() and (table["mse_least_squares"] < 1e-8).all()
    assert "has positions for 7" in cli("eval --set examples=9", small_run.path).output
    assert "size of a token" in cli("eval --set dim=4", small_run.path).output


@pytest.mark.parametrize("settings", [dict(dropout=0.2, optimiser="muon"), dict(task="garg", curriculum=20)], ids=str)
def test_k_steps_and_k_more_are_2k_steps_bit_for_bit(settings, tmp_path):
    settings |= dict(schedule="constant", decay=None, seeds=2)
    settings = {name: value for name, value in settings.items() if value is not None}
    whole = train(tiny(steps=90, **settings), tmp_path / "whole")
    run = train(tiny(steps=30, **settings), tmp_path / "0", keep_optimiser=True)
    for part in ("1", "2"):
        run = train(run.continued(keep_optimiser=True), tmp_path / part, keep_optimiser=True)
    for (_, ours), (_, theirs) in zip(stored(run).values(), stored(whole).values(), strict=True):
        np.testing.assert_array_equal(ours["params"], theirs["params"])
        np.testing.assert_array_equal(ours["losses"], theirs["losses"][60:])
    assert run.results().equals(whole.results())


def test_fine_tuning_starts_from_the_stored_weights_on_new_prompts(small_run, tmp_path):
    words = ["--from", small_run.path, "--from-where", "phi=30", "--n", "4", "--seed", "1", "--steps", "3"]
    assert cli("train-grid --phi 60,120", *words, "--out", tmp_path).exit_code == 0
    run, source = fasticl.Run(tmp_path), small_run.model(phi=30, n=4, seed=1)
    assert run.results()[["phi", "n", "seed"]].drop_duplicates().to_numpy().tolist() == [[60, 4, 1], [120, 4, 1]]
    prompts = tiny(phi=60, n=4).cells[0].task.draw(fasticl.Random(1, 2, range(200, 201), 5))
    expected = (source(prompts.inputs)[:, ::2, 0] - prompts.targets).square().mean().item()
    assert run.table("loss")["loss"].iloc[0] == pytest.approx(expected, rel=1e-5)
    assert run.data.manifest.commands[0].startswith("fasticl train-grid --from")

    words[3] = "phi=90"
    for more, message in (
        ("--phi 60", "started from other weights"),
        ("--width 4", "changes the model's parameters"),
        ("--keep-optimiser", "kept no optimiser state"),
    ):
        assert message in cli(f"train-grid {more}", *words, "--out", tmp_path).output


def test_a_boundary_is_found_on_a_geometric_axis_and_on_one_where_the_loss_rises():
    rows = [
        dict(seed=0, lr=lr, noise=noise, loss=noise * 1e-3 / lr) for lr in (1e-4, 1e-3, 1e-2) for noise in (1, 2, 3)
    ]
    table = boundary_table(pd.DataFrame(rows), ["seed", "lr", "noise"], {"own": ("loss", 2.0)}, ["lr", "noise"])
    assert table.query("along == 'lr'")["critical"].tolist() == pytest.approx([5e-4, 1e-3, 1.5e-3])
    assert table.query("along == 'noise'")["critical"].tolist() == [-math.inf, 2, math.inf]


def test_refining_a_width_keeps_it_valid_for_the_heads():
    asked = []

    def score(cells):
        asked.extend(cells)
        return [37 / cell["width"] for cell in cells]

    assert refine(tiny(width="8:128", heads="width/4"), "width", 1, 1.01, None, score)
    assert [(cell["width"], cell["heads"]) for cell in asked[5:]][-1] in [(36, 9), (40, 10)]
    assert {36, 40} <= {cell["width"] for cell in asked}


def test_raventos_refines_and_a_transition_has_a_step(tmp_path):
    assert cli("train-grid --refine --n 1,8,64", *options(task="raventos", out=tmp_path / "pool")).exit_code == 0
    assert fasticl.Run(tmp_path / "pool").boundary()[["along", "criterion"]].to_numpy().tolist() == [["n", "gap"]]

    run = train(
        signs(tmp_path, evals=6, test_prompts=256), tmp_path / "run", "reference", along="step", criterion="train=0.3"
    )
    curve = run.table("training")
    assert (
        curve.query("loss > 0.3")["step"].max()
        < run.boundary()["critical"].item()
        < curve.query("loss < 0.3")["step"].min()
    )
    with pytest.raises(SettingsError, match="--criterion"):
        train(signs(tmp_path, flip="0,0.5"), tmp_path / "other", along="flip")


def test_the_best_rate_is_chosen_on_training_prompts_and_the_tables_follow_it(tmp_path):
    run = train(tiny(phi="30,180", lr="1e-7:1e-1:x100", seeds=2), tmp_path, best_of="lr")
    assert sorted(run.table("tried")["lr"].unique()) == [1e-7, 1e-5, 1e-3, 0.1]
    losses = run.table("tried").groupby(["phi", "lr"])["loss"].mean()
    assert run.results().groupby("phi")["lr"].agg(set).tolist() == [{losses[phi].idxmin()} for phi in (30, 180)]
    assert len(run.phases()) == 2
    assert run.model(phi=30, seed=0) and run.report().exists()
    run.plot(best_of="none")
    assert len(fasticl.Run(tmp_path).phases()) == 8


def test_cells_are_removed_and_folders_merged(tmp_path):
    whole = train(tiny(phi="30,90", lr="1e-3,2e-3", snapshots="10"), tmp_path / "whole")
    train(tiny(phi="30,90", lr="1e-3,0.5", snapshots="10"), tmp_path / "here")
    train(tiny(phi="90,30", lr="2e-3", snapshots="10"), tmp_path / "there")
    assert cli("remove", tmp_path / "here", "--lr", "0.5").output == "Removed 2 cells.\n"
    assert "Copied 2 cells" in cli("merge", tmp_path / "here", tmp_path / "there").output
    assert (tmp_path / "here/results.csv").read_bytes() == (tmp_path / "whole/results.csv").read_bytes()
    assert len(list((tmp_path / "here/snapshots").iterdir())) == 4
    assert_same_cells(fasticl.Run(tmp_path / "here"), whole)
    assert "all 4 cells" in cli("remove", tmp_path / "here").output
    assert (
        "differ in their tasks"
        in cli("merge", tmp_path / "here", train(tiny("raventos"), tmp_path / "other").path).output
    )


def test_a_users_module_shows_its_attention_and_hidden_states(tmp_path):
    run = train(tiny(model=f"{ROOT}/docs/examples/my_models.py:Transformer", layers=2, steps=1), tmp_path, "reference")
    inputs = run.prompts(3).inputs
    trace = run.trace(inputs)
    torch.testing.assert_close(trace.output, run.model()(inputs))
    assert [tuple(state.shape) for state in trace.hidden] == [(3, 7, 16)] * 4
    torch.testing.assert_close(torch.stack(trace.attention).tril().sum(-1), torch.ones(2, 3, 2, 7))


def test_a_losss_heat_map_is_sequential_and_in_logs(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr("fasticl.figures.save", lambda *_: None)
    (mesh,) = small_run.chart("phi", "delta", colour="mse", where={"n": 4}).axes[0].collections
    assert (type(mesh.norm).__name__, mesh.cmap.name) == ("LogNorm", "magma_r")
    assert "Did you mean 'mse'" in cli("plot --x phi --y mes", small_run.path).output


def test_sample_shows_the_mask_and_train_takes_one_grid(tmp_path):
    assert fasticl.sample_prompts(signs(tmp_path), 1).count("not in the loss") == 1
    assert "not in the loss" in fasticl.sample_prompts(tiny("garg", curriculum=5), 1)
    with pytest.raises(SettingsError, match=r"one fasticl.Grid, not a list"):
        fasticl.train([tiny(), tiny()], tmp_path)


def test_the_help_opens_with_a_few_options():
    first = cli("train-grid --help").output.split("Options:")[1].split("\n\n")[0]
    assert [word for word in first.split() if word.startswith("--")] == [
        "--config",
        "--out",
        "--dry-run",
        "--task",
        "--model",
        "--preset",
        "--seeds",
        "--help",
    ]
