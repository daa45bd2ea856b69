"""Baselines that use the training pool, each baseline's distance from the model, and the nearest baseline."""

import itertools

import numpy as np
import pytest
import torch

import fasticl
from fasticl.tasks.evaluation import placeholder_predictor
from fasticl.training.convergence import PromptLosses
from tests.helpers import tiny, train

TASK = """
import math

import fasticl


class Constant(fasticl.Task):
    n: float = 3

    def sample(self, rng):
        noise = rng.normal(4, 1)
        return fasticl.Prompts(noise, rng.pool(self.n).normal(1).expand(-1, 4))

    def tests(self):
        return {"pool": self, "fresh": Constant(n=math.inf)}

    def test_baselines(self, prompts, pool):
        return {"zero": 0 * prompts.targets, "pool_mean": 0 * prompts.targets + pool.normal(1).mean()}
"""


def markov(**settings):
    return fasticl.Grid("markov", preset="laptop", length=6, **settings).cells[0].task


def pool_of(task, seed=0):
    rng = fasticl.Random(seed, 2, range(1), 1)
    task.draw(rng)
    return rng.first_pool(4096)


def test_retrieval_weights_the_pools_chains_by_their_likelihood():
    task = markov(n=3)
    rows = -pool_of(task).uniform(3, 3).double().log().numpy()
    chains = rows / rows.sum(-1, keepdims=True)
    stationary = np.linalg.matrix_power(chains, 500)[:, 0]
    prompts = task.draw(fasticl.Random(0, 3, range(1), 5))
    found = task.test_baselines(prompts, pool_of(task))
    for row, end in itertools.product(range(5), range(1, 7)):
        walk = prompts.inputs[row, :end].numpy()
        likelihoods = stationary[:, walk].prod(1), chains[:, walk[:-1], walk[1:]].prod(1)
        for name, weights in zip(("unigram_retrieval", "bigram_retrieval"), likelihoods):
            expected = weights @ chains[:, walk[-1]] / weights.sum()
            np.testing.assert_allclose(found[name][row, end - 1].softmax(-1), expected, rtol=1e-4)


def test_retrieval_is_the_best_baseline_on_the_training_pool_but_not_on_fresh_chains():
    task = markov(n=2)
    results = task.evaluate(placeholder_predictor(task.layout(), 2000)._replace(seed=5), task.layout()).tables[
        "results"
    ]
    names = "unigram", "bigram", "unigram_retrieval", "bigram_retrieval"
    best = [min(names, key=lambda name, row=row: results[f"loss_{name}"][row]) for row in (0, 1)]
    assert dict(zip(results["test"], best)) == {"pool": "bigram_retrieval", "fresh": "bigram"}


@pytest.mark.parametrize("n", ["inf", 4097])
def test_a_pool_too_large_to_enumerate_has_no_retrieval_baseline(n):
    task = markov(n=n)
    results = task.evaluate(placeholder_predictor(task.layout(), 2), task.layout()).tables["results"]
    assert [name for name in results if name.startswith("distance")] == ["distance_unigram", "distance_bigram"]


@pytest.fixture
def above_chance(monkeypatch):
    """Treats every model as better than chance, so that one trained for a few steps has a nearest baseline."""
    monkeypatch.setattr(PromptLosses, "at_chance", False)


def test_every_evaluated_step_has_the_distances_and_the_nearest_baseline(tmp_path, no_figures, above_chance):
    run = train(tiny("markov", "gru", n="2,inf", length=6, steps=16, evals="log:3"), tmp_path, "reference")
    table = run.table("training")
    assert sorted(set(table["step"])) == [1, 4, 16]
    distances = table.filter(like="distance_")
    assert table["nearest"].tolist() == distances.idxmin(axis=1).str.removeprefix("distance_").tolist()
    assert distances["distance_bigram_retrieval"].isna().tolist() == (table["n"] > 2).tolist()
    prompts = run.prompts(16, n=2)
    ours = run.model(n=2)(prompts.inputs).log_softmax(-1)
    theirs = markov(n=2).test_baselines(prompts)["unigram"].softmax(-1)
    expected = torch.nn.functional.kl_div(ours, theirs, reduction="none").sum(-1).mean().item()
    assert run.results()["distance_unigram"][0] == pytest.approx(expected, rel=1e-4)
    assert run.evaluate(backend="reference")["nearest"].tolist() == run.results()["nearest"].tolist()


@pytest.mark.parametrize("name", ["", "distance", "distance_zero"])
def test_a_custom_baseline_gets_the_training_pool_in_every_condition(name, tmp_path, no_figures, above_chance):
    metric = f"\n    def test_metrics(self, prompts, outputs):\n        return dict({name}=99 + 0 * prompts.targets)\n"
    (tmp_path / "constant.py").write_text(TASK + metric * bool(name))
    run = train(tiny(f"{tmp_path}/constant.py:Constant", "gru", steps=1, seeds=3), tmp_path / "run", "reference")
    evaluated = run.evaluate(set={"n": 1})
    for seed in range(3):
        mean = run.prompts(200, seed=seed).targets.unique().mean()
        outputs = run.model(seed=seed)(run.prompts(16, seed=seed).inputs)[:, -1]
        expected = {"zero": outputs.square().mean().item(), "pool_mean": (outputs - mean).square().mean().item()}
        for table in (run.results(), evaluated):
            rows = table[table["seed"] == seed]
            column = "distance_pool_mean_" if name == "distance" else "distance_pool_mean"
            assert rows[column].tolist() == pytest.approx([expected["pool_mean"]] * 2, rel=1e-4)
            assert set(rows["nearest"]) == {min(expected, key=expected.get)}
