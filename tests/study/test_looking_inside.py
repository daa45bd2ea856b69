"""Extras, the parameter `model`, the linear probe and a test's prompts agree with doing the same by hand."""

import numpy as np
import pytest
import torch

import fasticl
from fasticl.evaluation.linear_probe import run_linear_probe
from fasticl.tasks.evaluation import Trace, placeholder_predictor
from tests.helpers import cli, tiny, train
from tests.plain_loop import Sums
from tests.study.loop import grid_of
from tests.study.parts import Huber, Parity

pytestmark = pytest.mark.usefixtures("no_figures")


def patched_effect(model, prompts):
    """How far the last output moves if the embedding of the first token is zeroed. The hook is never removed."""
    clean = model(prompts.inputs)
    model.embed.register_forward_hook(lambda _, inputs, output: output * (torch.arange(6) > 0)[:, None])
    return (model(prompts.inputs) - clean)[:, -1, 0].abs()


class Patched(Huber):
    phases = {"forgets": "train_effect"}  # noqa: RUF012

    def test_metrics(self, prompts, outputs, model):
        return {"effect": patched_effect(model, prompts), "weight": prompts.extras["weight"]}

    def test_baselines(self, prompts):
        return {"first": prompts.extras["first"][:, None, :1].expand(-1, 6, 1)}

    def scores(self, losses):
        return {"doubled": 2 * losses["train_effect"]}

    def probe_patch(self, prompts, trace, model):
        return {"effect": patched_effect(model, prompts)}


@pytest.mark.parametrize("backend", ["cpu", "reference", "plain"])
def test_metrics_and_probes_get_each_cells_model_at_each_step(backend, tmp_path):
    run = train(grid_of(Patched, lr=[0.01, 0.02, 0.05], evals=2), tmp_path, backend)
    probed = run.evaluate(probe="patch", step="all", backend=backend)
    for row, probe in zip(run.table("training").itertuples(), probed.itertuples(), strict=True):
        prompts = run.prompts(16, lr=row.lr)
        with torch.no_grad():
            expected = patched_effect(run.model(row.step, lr=row.lr), prompts).mean().item()
        assert row.effect == pytest.approx(expected, rel=1e-4) and probe.effect == pytest.approx(expected, rel=1e-4)
        assert row.weight == pytest.approx(prompts.extras["weight"].mean().item())
    assert "loss_first" in run.results() and "effect_first" not in run.results()
    assert run.table("scores")["doubled"].tolist() == (2 * run.results()["effect"]).tolist()


def test_faults_in_metrics_that_take_the_model_show_before_training(tmp_path):
    class Misspelt(Patched):
        phases = {"forgets": "train_efect"}  # noqa: RUF012

    class Failing(Huber):
        def test_metrics(self, prompts, outputs, model):
            return {"x": model.absent}

    for task, message in ((Misspelt, "names 'train_efect'"), (Failing, "AttributeError")):
        with pytest.raises(fasticl.UserCodeError, match=message):
            grid_of(task)
    run = train(grid_of(Patched, model="transformer", width=8, heads=2, layers=1), tmp_path, "plain")
    with pytest.raises(fasticl.SettingsError, match="with hooks"):
        run.evaluate(ablate="each")


@pytest.mark.parametrize("extras", [{"w": 3}, {"w": torch.ones(99)}, [torch.ones(5)]])
def test_extras_without_a_row_for_each_prompt_are_refused(extras):
    class Wrong(Sums):
        def sample(self, rng):
            return super().sample(rng)._replace(extras=extras)

    with pytest.raises(fasticl.UserCodeError, match="extra"):
        grid_of(Wrong)


def probe(task, hidden, prompts=2000):
    chunks = placeholder_predictor(task.layout(), prompts).chunks(700)
    return run_linear_probe(task, chunks, lambda inputs: Trace(None, hidden(inputs), []))


def test_the_linear_probe_finds_what_is_linear_and_nothing_else():
    def hidden(x):
        noise = torch.randn(len(x), 6, 300, generator=generator)
        first = x[:, :1].expand(-1, 6, -1)
        return [noise, torch.cat([1e-3 * first + 7, x], 2), first + noise[..., :3], first.square()]

    generator = torch.Generator().manual_seed(0)
    found = probe(Huber(), hidden)
    assert found["layer"] == [0, 1, 2, 3]
    assert found["first_r2"] == pytest.approx([0, 1, 0.5, 0], abs=0.06)
    assert found["weight_r2"] == pytest.approx([0] * 4, abs=0.03)
    assert found["is_up_accuracy"] == pytest.approx([0.5, 1, 0.5, 0.5], abs=0.07)
    assert found["is_up_chance"] == pytest.approx([0.5] * 4, abs=0.07)


class Labels(fasticl.Task):
    """Few distinct prompts, each with an arbitrary label, and with padding after the position that counts."""

    def sample(self, rng):
        symbol = rng.integers(200)
        extras = {"label": symbol * 7919 % 13 % 2, "count": symbol // 40}
        tokens, mask = torch.stack([symbol, 0 * symbol], 1), torch.tensor([1.0, 0.0]).expand(rng.count, -1)
        return fasticl.Prompts(tokens, tokens, mask=mask, vocabulary=200, extras=extras)


def test_the_linear_probe_is_not_scored_on_prompts_that_it_has_seen_and_separates_ordered_classes():
    found = probe(Labels(), lambda x: [torch.nn.functional.one_hot(x, 200).float(), (x // 40).float()[..., None]])
    assert found["label_accuracy"][0] < 0.7 and found["count_accuracy"][1] == 1


def test_the_probe_of_a_trained_model_matches_least_squares_on_its_trace(tmp_path):
    run = train(grid_of(Huber, steps=50, evals=2), tmp_path)
    assert cli("eval --probe linear --step all", tmp_path).exit_code == 0
    table = fasticl.Run(tmp_path).table("eval-linear")
    assert table[["step", "layer"]].values.tolist() == [[25, 0], [25, 1], [50, 0], [50, 1]]
    for row in table.itertuples():
        prompts = run.prompts(20_000)
        x = np.c_[run.trace(prompts.inputs, row.step).hidden[row.layer][:, -1], np.ones(20_000)]
        y = prompts.extras["first"].numpy()
        residual = y - x @ np.linalg.lstsq(x, y, rcond=None)[0]
        assert row.first_r2 == pytest.approx(1 - residual.var(0).sum() / y.var(0).sum(), abs=0.05)


def test_the_linear_probe_takes_the_task_vector_of_a_built_in_task_and_needs_extras(small_run, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fasticl.api.run.publish_evaluation", lambda *_: (small_run.data, []))
        assert "task_r2" in small_run.evaluate(probe="linear", prompts=64, where={"phi": 90, "seed": 0})
    with pytest.raises(fasticl.SettingsError, match="Parity has none"):
        train(grid_of(Parity), tmp_path).evaluate(probe="linear")


def test_prompts_of_a_built_in_test_give_its_row_of_the_results(small_run, tmp_path):
    where = dict(phi=30, n=4, seed=0)
    prompts = small_run.prompts(16, test=175, **where)
    error = small_run.model(**where)(prompts.inputs)[:, -1, 0] - prompts.targets[:, -1]
    expected = small_run.results().query("phi == 30 and n == 4 and seed == 0 and delta == 175")["mse"].item()
    assert error.square().mean().item() == pytest.approx(expected, rel=1e-4)
    with pytest.raises(fasticl.SettingsError, match="no test 'far'"):
        small_run.prompts(test="far", **where)

    run = train(tiny("hcg"), tmp_path)
    prompts = run.prompts(16, test="ood-class/2")
    is_right = run.model()(prompts.inputs)[:, -1].argmax(-1) == prompts.targets[:, -1]
    assert is_right.float().mean() == run.table("sizes").query("test == 'ood-class'")["accuracy"].item()
