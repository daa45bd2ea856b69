"""Convergence and divergence are judged against the task, and a model that has not learned has no phase."""

import numpy as np
import pytest
import torch
from matplotlib.collections import PatchCollection

import fasticl
from fasticl.tasks.context import against_constant, early_and_late, quarters
from fasticl.tasks.evaluation import placeholder_predictor
from fasticl.tasks.prompts import mean_loss, position_losses
from fasticl.training.convergence import PromptLosses
from tests.helpers import cli, options, tiny, train


def test_a_model_trained_for_ten_steps_has_no_phase_and_is_flagged_in_every_output(tmp_path):
    output = cli("train-grid --preset laptop --backend cpu --phi 30,120 --n 4 --steps 10 --out", tmp_path).output
    run = fasticl.Run(tmp_path)
    assert run.table("phases")[["phase", "no_context"]].to_numpy().tolist() == [["unsettled", 1]] * 2
    assert run.table("unsettled")["phi"].tolist() == [30, 120]
    (line,) = [line for line in output.splitlines() if "have not converged" in line]
    assert "Try more --steps" in line and line in cli("plot", tmp_path).output
    assert "U*" in output
    (ax,) = [ax for ax in run.figures()["phase-diagram"].axes if ax.get_title() == "phase"]
    (hatched,) = [artist for artist in ax.collections if isinstance(artist, PatchCollection)]
    assert hatched.get_hatch() and len(hatched.get_paths()) == 2


def test_a_plateau_is_flagged_but_a_model_that_learned_or_needs_no_context_is_not(tmp_path):
    def scores(name, **settings):
        return train(fasticl.Grid(preset="laptop", **settings), tmp_path / name).table("scores")

    assert scores("plateau", phi=15, steps=500, first_head="random")["no_context"].tolist() == [True]
    assert scores("learned", phi=90, n="1,inf", steps=2000)[["no_context", "still_falling"]].sum().sum() == 0


@pytest.mark.parametrize("settings", [{}, dict(prefix=False, examples=8)])
def test_a_guidance_model_at_chance_is_flagged(settings, tmp_path):
    assert train(tiny("hcg", "gru", steps=1, **settings), tmp_path).table("scores")["no_context"].all()


class LastInput(fasticl.Task):
    def sample(self, rng):
        x = rng.normal(3, 1)
        return fasticl.Prompts(x, x[:, -1], read=slice(-1, None))


@pytest.mark.parametrize(("task", "settings"), [("bursty", dict(n=4, labels=4)), (LastInput, {})])
def test_a_model_read_at_one_position_is_flagged_until_it_beats_chance(task, settings, tmp_path):
    scores = train(tiny(task, steps="1,200", lr=0.01, batch=16, **settings), tmp_path).table("scores")
    assert scores["no_context" if task == "bursty" else "at_chance"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("last_tenth", "noise", "expected"), [(0.7, 0.05, True), (0.95, 0.001, False), (0.8, 2, False), (1e-4, 0, False)]
)
def test_still_falling_needs_a_large_significant_drop_and_an_unsolved_task(last_tenth, noise, expected):
    losses = np.repeat([1, last_tenth], [900, 100]) + noise * np.resize([1, -1], 1000)
    flags = PromptLosses(np.full(9, 0.1), np.ones(9), np.zeros(9, bool)).convergence_flags(
        losses, np.ones(9), np.zeros(9)
    )
    assert flags == {"at_chance": False, "no_context": False, "still_falling": expected}


@pytest.mark.parametrize("classes", [False, True])
def test_the_constant_prediction_minimises_the_masked_loss(classes):
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(3, (40, 5), generator=generator) if classes else torch.randn(40, 5, 3, generator=generator)
    mask, constant = torch.rand(40, 5, generator=generator).round(decimals=0), torch.zeros(3, requires_grad=True)
    for _ in range(300):
        loss = mean_loss(position_losses(constant.expand(40, 5, 3), targets), mask)
        constant = constant - torch.autograd.grad(loss, constant)[0]
    outputs = torch.randn(40, 5, 3, generator=generator)
    found = against_constant(outputs, targets, mask)
    assert found["constant"].mean().item() == pytest.approx(loss.item(), rel=1e-5)
    assert found["model"].mean().item() == pytest.approx(
        mean_loss(position_losses(outputs, targets), mask).item(), rel=1e-5
    )


@pytest.mark.parametrize(("spread", "expected"), [(1.0, 1.0), (0.0, 1e6)])
def test_zero_replaces_the_constant_prediction_only_if_all_targets_are_equal(spread, expected):
    targets = 1000 + spread * torch.tensor([[1.0, -1.0, 7.0]]).expand(8, 3)
    found = against_constant(torch.zeros(8, 3, 1), targets, torch.tensor([1.0, 1, 0]).expand(8, 3))
    assert found["constant"].mean().item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("first", "middle", "end", "constant", "expected"),
    [(1e-6, 1, 1, 1, False), (1e-9, 1e-9, 5e-4, 1, False), (1, 1, 1, 1e-6, False), (1, 1e9, 1e5, 1, True)],
    ids=["a lucky first batch", "a warm start", "tiny targets", "blown up"],
)
def test_a_finite_loss_diverges_only_far_above_the_constant_baseline(first, middle, end, constant, expected):
    losses = np.array([first, *[middle] * 50, *[end] * 49], np.float32)
    assert PromptLosses(np.ones(9), np.full(9, constant), np.zeros(9, bool)).has_blown_up(losses) == expected


def test_a_warm_start_from_a_memorised_set_is_neither_diverged_nor_flagged_otherwise(tmp_path):
    settings = dict(train_prompts=8, batch=8, lr=0.01, layers=2, width=32, joint_tokens=True)
    first = train(tiny("raventos", "mlp", steps=300, **settings), tmp_path / "first", "reference")
    second = train(first.continued(steps=50, schedule="constant"), tmp_path / "second", "reference")
    losses = second.table("full-loss")["loss"]
    assert losses.tail(2).mean() > 1000 * losses[0]
    for run in (first, second):
        assert (run.status().done, len(run.table("unsettled"))) == (1, 0)


class Parity(fasticl.Task):
    """The target is whether a token differs from the previous one, which is no easier late in a prompt."""

    def sample(self, rng):
        bits = rng.integers(2, 9)
        return fasticl.Prompts(bits, bits[:, 1:] ^ bits[:, :-1], read=slice(1, None), vocabulary=2)


class Copy(fasticl.Task):
    """Each label is the token plus noise of equal variance, so the task is never solved and context does not help."""

    def sample(self, rng):
        x = rng.normal(8, 1)
        return fasticl.Prompts(x, x[..., 0] + rng.normal(8))


class CopyInContext(Copy):
    learns_in_context = True


@pytest.mark.parametrize(("task", "no_context"), [(Parity, False), (Copy, False), (CopyInContext, True)])
def test_no_context_is_flagged_only_if_the_task_declares_learns_in_context(task, no_context, tmp_path):
    run = train(tiny(task, "gru", steps=300, lr=0.02, batch=16), tmp_path)
    flags = run.table("scores")[["at_chance", "no_context", "still_falling"]].iloc[0].tolist()
    assert flags == [False, no_context, False]


class FlippedInEvaluation(fasticl.Task):
    phases = {"generalises": "train"}  # noqa: RUF012

    def sample(self, rng):
        x = rng.normal(4, 1)
        return fasticl.Prompts(x, x[..., 0] * (1 if rng.training else -1))


def test_a_model_that_learns_its_training_prompts_but_fails_evaluation_is_not_at_chance(tmp_path):
    assert not train(tiny(FlippedInEvaluation, "gru", steps=100, lr=0.02), tmp_path).table("scores")["at_chance"][0]


class HighThreshold(fasticl.Task):
    """Even an untrained model's loss is under the threshold."""

    phases = {"generalises": "train"}  # noqa: RUF012
    threshold = 100.0

    def sample(self, rng):
        return fasticl.Prompts(rng.normal(4, 2), rng.normal(4))


@pytest.mark.parametrize(
    ("task", "model", "settings"),
    [
        ("cap", "gru", dict(phi=30, spectrum="0.002/0.3/0.6")),
        ("cap", "linear-attention", dict(phi="30,180")),
        (HighThreshold, "gru", dict(width="4,5")),
    ],
)
def test_an_untrained_model_has_no_phase_and_meets_no_threshold(task, model, settings, tmp_path):
    run = train(tiny(task, model, steps=1, lr=1e-9, **settings), tmp_path, "reference")
    run.plot(along="width" if task is HighThreshold else None)
    assert set(run.phases()["phase"]) == {"unsettled"}
    assert "everywhere" not in set(run.boundary().query("criterion == 'threshold'")["met"])


@pytest.mark.parametrize("spectrum", ["flat", "0.002/0.3/0.6", "9/1/1"])
def test_predicting_zero_has_the_same_normalised_loss_whatever_the_spectrum(spectrum):
    (cell,) = tiny(spectrum=spectrum).cells
    predictor = placeholder_predictor(cell.layout, 4096)._replace(predict=lambda inputs: torch.zeros(len(inputs), 4, 1))
    scores = cell.task.evaluate(predictor, cell.layout).scores
    assert (scores["loss_id"], scores["loss_ood"]) == pytest.approx((0.25, 0.25), rel=0.1)


def test_a_model_has_no_nearest_algorithm_until_it_beats_the_constant(tmp_path, no_figures):
    grid = tiny("markov", "gru", n="2,inf,5000", steps=300, evals="log:2", snapshots="1", lr=0.02, batch=16)
    run = train(grid, tmp_path)
    for table in (run.table("training"), run.evaluate(step="all")):
        named = table[table["nearest"].notna()]
        assert set(zip(named["n"], named["step"])) == {(2, 300), (np.inf, 300)}  # 5,000 are too many to retrieve from


def test_early_and_late_losses_ignore_masked_positions():
    losses, mask = torch.arange(9.0).repeat(3, 1), torch.tensor([[1] * 9, [0, 0, 1, 1, 1, 0, 0, 0, 0], [0] * 8 + [1]])
    measured = {name: values.numpy() for name, values in quarters(losses, mask).items()}
    assert [part.tolist() for part in early_and_late(measured)] == [[0.5, 2], [7.5, 4]]


@pytest.mark.parametrize("task", ["cap", "hcg"])
def test_the_first_head_can_be_initialised_to_attend_to_the_previous_token(task):
    (cell,) = fasticl.Grid(task, preset="small", first_head="previous").cells
    module = cell.model.module()
    module.load_state_dict(cell.model.views(cell.model.initial(0)))
    attention = module.trace(cell.task.draw(fasticl.Random(0, 2, range(1), 8)).inputs).attention[0]
    first, *others = attention.diagonal(-1, 2, 3).mean((0, 2))
    assert first > 5 * max(others)


@pytest.mark.parametrize("first_head", ["previous", "random"])
def test_the_banner_and_the_captions_say_when_a_head_is_planted(first_head, tmp_path, no_figures):
    banner = cli("train-grid", *options(first_head=first_head, steps=1, out=tmp_path)).stderr
    captions = [figure.get_suptitle() for figure in fasticl.Run(tmp_path).figures().values()]
    assert {"planted previous-token head" in text for text in (banner, *captions)} == {first_head == "previous"}
