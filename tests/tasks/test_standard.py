"""The tasks mqar, bursty and markov, and two features that they use: per-prompt read positions and shared pools."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats

import fasticl
from fasticl.backends.choose import choose, fresh_stack
from fasticl.errors import SettingsError
from fasticl.tasks.evaluation import placeholder_predictor
from fasticl.training.convergence import PromptLosses
from tests.helpers import tiny


def drawn(task, count=2000, **settings):
    (cell,) = fasticl.Grid(task, preset="laptop", **settings).cells
    return cell.task, cell.task.draw(fasticl.Random(0, 2, range(1), count))


def test_every_mqar_key_is_queried_once_and_its_value_is_the_target():
    _, (inputs, targets, read, *_) = drawn("mqar", vocab=20, pairs=3, length=21)
    for tokens, answers, positions in zip(inputs.tolist(), targets.tolist(), read.tolist()):
        listed = dict(zip(tokens[0:6:2], tokens[1:6:2]))
        assert len(listed) == len(set(listed.values())) == 3
        assert [t for t in range(6, 21) if tokens[t]] == positions
        assert [listed.pop(tokens[t]) for t in positions] == answers
    for column, values in ((0, range(1, 10)), (4, range(1, 10)), (5, range(10, 20))):
        counts = torch.bincount(inputs[:, column], minlength=20)
        assert counts[list(values)].sum() == 2000
        assert stats.chisquare(counts[list(values)]).pvalue > 1e-3


def test_mqar_query_positions_follow_a_power_law():
    read = drawn("mqar", 20_000, pairs=1, length=10)[1].read
    weights = torch.arange(1, 5.0) ** -0.99
    torch.testing.assert_close(torch.bincount(read[:, 0])[2::2] / 20_000, weights / weights.sum(), atol=0.01, rtol=0)


@pytest.mark.parametrize("burst", [1, 2, 4])
def test_the_querys_class_comes_in_a_burst_with_its_label(burst):
    _, (inputs, targets, *_) = drawn("bursty", n="inf", burst=burst, scatter=0, examples=4)
    same = (inputs[:, 0:-1:2] == inputs[:, -1:]).all(-1)
    assert (same.sum(1) == burst).all()
    assert same.float().mean(0).tolist() == pytest.approx([burst / 4] * 4, abs=0.04)
    labels = inputs[:, 1::2][torch.arange(2000), same.float().argmax(1)]
    assert [len(labels[targets[:, 0] == label].unique(dim=0)) for label in range(8)] == [1] * 8


def test_classes_follow_zipfs_law_and_the_novel_condition_has_no_training_class():
    task, (inputs, *_) = drawn("bursty", 8000, n=4, zipf=1, burst=0, scatter=0)
    known, counts = inputs[:, -1].unique(dim=0, return_counts=True)
    assert (counts.sort().values / 8000).tolist() == pytest.approx([3 / 25, 4 / 25, 6 / 25, 12 / 25], abs=0.02)
    novel = task.tests()["novel"].draw(fasticl.Random(0, 3, range(1), 500)).inputs[:, -1]
    assert not (novel[:, None] == known).all(-1).any()


@pytest.mark.parametrize(("n", "zipf"), [(1, 0), (2, 0), (4, 0), (4, 1), (16, 3), ("inf", 0)])
def test_in_the_absent_condition_the_querys_class_is_not_in_the_context(n, zipf):
    task, _ = drawn("bursty", 1, n=n, zipf=zipf, scatter=0)
    inputs = task.tests()["absent"].draw(fasticl.Random(0, 3, range(1), 4000)).inputs
    assert not (inputs[:, 0:-1:2] == inputs[:, -1:]).all(-1).any()
    if n == 4:  # given the commonest query class, the other classes keep their relative frequencies
        known, counts = inputs[:, -1].unique(dim=0, return_counts=True)
        beside = inputs[(inputs[:, -1] == known[counts.argmax()]).all(-1), 0:-1:2].flatten(0, 1)
        odds = beside.unique(dim=0, return_counts=True)[1].sort().values / len(beside)
        assert odds.tolist() == pytest.approx([3 / 13, 4 / 13, 6 / 13] if zipf else [1 / 3] * 3, abs=0.03)


@pytest.mark.parametrize("preset", ["laptop", "small", "paper"])
@pytest.mark.parametrize("task", ["mqar", "bursty", "markov", "hcg"])
def test_tasks_that_study_induction_heads_start_with_a_random_first_head(task, preset):
    assert fasticl.Grid(task, preset=preset).cells[0]["first_head"] == "random"


@pytest.mark.parametrize(("length", "uses_context"), [(32, True), (100, True), (32, False)])
def test_a_bayes_optimal_model_gets_no_convergence_flag_though_its_loss_hardly_falls(length, uses_context):
    task, _ = drawn("markov", 1, length=length)

    def predict(inputs):
        return task.test_baselines(fasticl.Prompts(inputs, inputs))["bigram"] * uses_context

    predictor = placeholder_predictor(task.layout(), 256)._replace(predict=predict)
    batch = task.draw_convergence_batch(predictor.whole())
    measured = batch.measure(predict(batch.inputs))
    losses = PromptLosses(*(measured[name].numpy() for name in PromptLosses._fields))
    flags = losses.convergence_flags(np.ones(1), *map(torch.Tensor.numpy, task.early_and_late(predictor)))
    assert flags["no_context"] == flags["at_chance"] != uses_context


def test_the_bigram_is_counted_from_the_past_and_is_calibrated_on_fresh_chains():
    task, prompts = drawn("markov", 4000, length=12)
    predicted = task.test_baselines(prompts)["bigram"].softmax(-1)
    for t, walk in enumerate(prompts.inputs[:12].tolist()):
        followers = [after for before, after in itertools.pairwise(walk[: t + 1]) if before == walk[t]]
        assert predicted[t, t].tolist() == pytest.approx(
            [(1 + followers.count(s)) / (3 + len(followers)) for s in range(3)]
        )
    confident = predicted > 0.6
    frequency = torch.nn.functional.one_hot(prompts.targets, 3)[confident].float().mean()
    assert frequency.item() == pytest.approx(predicted[confident].mean().item(), abs=0.015)


def test_a_shared_pool_is_the_same_at_every_call_and_step_but_each_pool_call_is_independent():
    rng, later = fasticl.Random(1, 2, range(1), 4), fasticl.Random(1, 3, range(9, 10), 2)
    members = torch.tensor([[0, 5, 0]] * 4)
    first = rng.shared(members).normal(2)
    assert first.shape == (4, 3, 2)
    assert torch.equal(first[0, 0], first[3, 2])
    assert not torch.equal(first[0, 0], first[0, 1])
    rng.uniform(3)
    assert torch.equal(rng.shared(members).normal(2), first)
    assert torch.equal(later.shared(torch.tensor([5, 5])).normal(2)[0], first[0, 1])
    assert not torch.equal(rng.shared(members, pool=1).normal(2), first)
    assert not torch.equal(rng.pool(1).normal(2), rng.pool(1).normal(2))


@pytest.mark.parametrize("vocab", [12, 300])
def test_per_prompt_read_positions_give_pytorchs_loss_on_every_backend(vocab):
    (cell,) = tiny("mqar", vocab=vocab, pairs=2, length=10, layers=1).cells
    prompts, module = cell.task.draw(fasticl.Random(0, 2, range(1), 5)), cell.model.module()
    module.load_state_dict(cell.model.views(cell.model.initial(0)))
    logits = module(prompts.inputs)[torch.arange(5)[:, None], prompts.read]
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), prompts.targets.flatten()).item()
    curves = []
    for backend in ("cpu", "reference"):
        engine = choose(backend, None, cell)
        assert engine.backend == backend, engine.why
        curves.append(fresh_stack(engine, [cell]).advance(0, 4)[0].tolist())
    assert curves[0][0] == pytest.approx(expected, rel=1e-5)
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)
    assert expected == pytest.approx(math.log(vocab), rel=0.1)


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("mqar", dict(pairs=5), "--length of 20"),
        ("mqar", dict(vocab=8), "--vocab of 10"),
        ("bursty", dict(burst=3), "bursts of 3"),
        ("bursty", dict(zipf=1), "needs an --n"),
    ],
)
def test_incompatible_settings_are_refused(task, settings, message):
    with pytest.raises(SettingsError, match=message):
        fasticl.Grid(task, preset="laptop", **settings)
