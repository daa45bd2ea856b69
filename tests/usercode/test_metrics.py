"""User-defined metrics and baselines."""

import numpy as np
import pandas as pd
import pytest

import fasticl
from fasticl.errors import SettingsError, UserCodeError
from tests.helpers import stored, tiny, train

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
EVALUATION_METHODS = """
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


def test_accuracy_and_positions_are_reported_by_default_and_a_new_metric_needs_no_retraining(tmp_path):
    run = train(signs(tmp_path, seeds=2), tmp_path / "run", "reference")
    prompts = run.prompts(16, seed=1)
    accuracy = (run.model(seed=1)(prompts.inputs).argmax(-1) == prompts.targets).float().mean(0)
    assert run.results()["accuracy"].iloc[1] == pytest.approx(accuracy[-1].item())
    curve = run.table("positions").query("seed == 1")
    assert (curve["position"].tolist(), curve["accuracy"].tolist()) == ([1, 2, 3, 4, 5, 6], accuracy[1:].tolist())

    before = stored(run)
    run = train(signs(tmp_path, TASK + EVALUATION_METHODS, seed=0), tmp_path / "run", "reference", draw=True)
    np.testing.assert_equal(
        {i: stored_cell[1] for i, stored_cell in stored(run).items()},
        {i: stored_cell[1] for i, stored_cell in before.items()},
    )
    results = run.results()
    assert results["accuracy_sign"].tolist() == [1, 0, 1, 0]
    assert results["margin"].notna().all()
    assert run.table("scores")["flipped_error"].tolist() == (1 - results["accuracy"][1::2]).tolist()
    assert {"margin.png", "accuracy.png", "positions.png"} <= {path.name for path in run.path.iterdir()}
    fresh = train(signs(tmp_path, TASK + EVALUATION_METHODS, seeds=2), tmp_path / "fresh", "reference")
    pd.testing.assert_frame_equal(fresh.results(), results, rtol=1e-4)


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
        signs(tmp_path, TASK + EVALUATION_METHODS.replace(old, new))


def test_stored_models_are_evaluated_under_other_settings_and_at_earlier_steps(tmp_path):
    run = train(signs(tmp_path, snapshots="0,10"), tmp_path / "run", "reference")
    table = run.evaluate(set={"length": "7,20", "flip": [0, 1]}, step="0,30", backend="reference")
    assert len(table) == 8
    last = table.query("step == 30").set_index(["set_length", "set_flip"])
    assert last["loss"][7, 0] == pytest.approx(run.results()["loss"].item())
    assert last["accuracy"][20, 0] == 1 - last["accuracy"][20, 1] > 0.7
    assert table.query("step == 0")["loss"].min() > last["loss"][7, 0]
    for arguments, message in (
        (dict(delta=3), "with --set"),
        (dict(set={"lenght": 3}), "Did you mean 'length'"),
        (dict(step=5), "kept steps 0, 10"),
    ):
        with pytest.raises(SettingsError, match=message):
            run.evaluate(**arguments, backend="reference")


def test_sample_shows_the_mask(tmp_path):
    assert fasticl.sample_prompts(signs(tmp_path), 1).count("not in the loss") == 1
    assert "not in the loss" in fasticl.sample_prompts(tiny("garg", curriculum=5), 1)
