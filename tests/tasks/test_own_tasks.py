"""User-defined tasks: independent random numbers, masks that weight evaluations, and useful error messages."""

import itertools
import math

import numpy as np
import pytest
import torch

import fasticl
from fasticl.errors import UserCodeError
from fasticl.tasks.evaluation import placeholder_predictor
from tests.helpers import tiny, train


def rng(stream=2, step=0):
    return fasticl.Random(0, stream, range(step, step + 1), 64)


def test_no_two_draws_share_random_numbers_however_pools_are_nested():
    def draws(source, depth):
        yield source.words(2)
        children = [source.pool(n) for n in (3, math.inf, 3)] if depth else []
        for child in children:
            yield from draws(child, depth - 1)
        yield source.words(2)

    root = rng()
    tables = [root.shared(torch.arange(3), number) for number in (0, 1)]
    every = [*draws(root, 4), *(words for table in tables for words in draws(table, 2))]
    rows = [set(map(tuple, words.tolist())) for words in every]
    assert len(rows) > 250 and not any(ours & theirs for ours, theirs in itertools.combinations(rows, 2))


def test_an_inner_pool_depends_on_neither_the_stream_nor_the_outer_pool():
    def members(source, size, n=4):
        return set(source.pool(size).pool(n).words().tolist())

    assert len(members(rng(), 1000)) == 4
    assert members(rng(), 1000) == members(rng(3, 7), 1000) == members(rng(3), math.inf)
    assert not members(rng(), 1000) & members(rng(), 1000, math.inf)


def test_a_pools_members_can_be_listed():
    source = rng()
    pool = source.pool(4)
    drawn = pool.normal(2)
    assert set(map(tuple, source.shared(torch.arange(4), pool).normal(2).tolist())) == set(map(tuple, drawn.tolist()))
    with pytest.raises(ValueError, match="with a finite n"):
        source.shared(torch.arange(4), source.pool(math.inf))


def test_a_long_sequence_of_draws_does_not_reuse_a_pools_random_numbers():
    source = fasticl.Random(0, 2, range(1), 1)
    first = source.pool(math.inf).words(2)
    source._draws = 1 << 16
    assert not torch.equal(source.words(2), first)


class Masked(fasticl.Task):
    """A task with a weighted mask, which is zero at every position of some prompts."""

    fault: str = ""
    test_on = "all"

    def sample(self, rng):
        tokens, weights = rng.integers(8, 8), rng.uniform(3)
        mask = weights * (tokens[:, 3::2] < 3) * torch.tensor([0.01, 1, 5])
        targets = tokens[:, 3::2].where(mask > 0, -100)
        mask = {"normalised": mask / mask.sum(1, keepdim=True), "negative": -mask, "none": None}.get(self.fault, mask)
        return fasticl.Prompts(
            tokens, targets.clamp(min=0) if self.fault == "normalised" else targets, slice(3, None, 2), mask, 8
        )

    def test_metrics(self, prompts, outputs):
        return {"has_query": prompts.mask.any(1)}


class LastMasked(Masked):
    test_on = "last"


@pytest.mark.parametrize("task", [Masked, LastMasked])
def test_a_mask_weights_the_evaluation_as_it_weights_the_training_loss(task, tmp_path):
    run = train(tiny(task, "gru", test_prompts=200, steps=2), tmp_path, "reference")
    prompts, (result,) = run.prompts(200), run.results().itertuples()
    outputs = run.model()(prompts.inputs)[:, 3::2].detach()
    losses, mask = torch.nn.functional.cross_entropy(outputs.mT, prompts.targets, reduction="none"), prompts.mask
    positions = run.table("positions")
    assert positions["token"].tolist() == [3, 5, 7]
    assert positions["loss"].tolist() == pytest.approx(((losses * mask).sum(0) / mask.sum(0)).tolist())
    if task is LastMasked:
        mask = mask * ((mask > 0).flip(1).cumsum(1).flip(1) == 1)
    assert result.loss == pytest.approx(((losses * mask).sum() / mask.sum()).item())
    assert result.accuracy == pytest.approx(
        (((outputs.argmax(-1) == prompts.targets) * mask).sum() / mask.sum()).item()
    )
    assert result.has_query == 1


class Weighted(fasticl.Task):
    test_on = "all"

    def sample(self, rng):
        return fasticl.Prompts(rng.normal(3, 2), rng.normal(3), mask=rng.uniform(3) ** 4)


def test_the_standard_error_of_a_weighted_loss_is_its_spread_over_seeds():
    task = Weighted()
    layout = task.layout()
    predictors = (placeholder_predictor(layout, 128)._replace(seed=seed) for seed in range(200))
    results = [task.evaluate(predictor, layout).tables["results"] for predictor in predictors]
    spread, error = np.std([row["loss"] for row in results]), np.mean([row["loss_se"] for row in results])
    assert error == pytest.approx(spread, rel=0.2)  # 200 seeds give the spread to 5%


@pytest.mark.parametrize(
    ("fault", "advice"),
    [("normalised", "a mask that holds NaN"), ("negative", "negative weights"), ("none", "give them a weight of 0")],
)
def test_the_error_for_an_invalid_mask_names_the_cause_or_the_fix(fault, advice):
    with pytest.raises(UserCodeError, match=advice):
        tiny(Masked, fault=fault)


class Clipped(fasticl.Task):
    limit: float | None = None

    def sample(self, rng):
        x = rng.normal(4, 2)
        return fasticl.Prompts(x, x[..., 0].clamp(max=9 if self.limit is None else self.limit))


def test_a_setting_may_be_none_by_default_in_a_sweep_and_in_an_evaluation(tmp_path):
    assert tiny(Clipped).cells[0].task.limit is None
    run = train(tiny(Clipped, "gru", limit=[None, -0.5], steps=2), tmp_path, draw=True)
    assert run.results()["limit"].tolist() == [-0.5, "none"]
    assert run.prompts(64, limit=-0.5).targets.max() == -0.5 < run.prompts(64, limit="none").targets.max()
    evaluated = run.evaluate(set={"limit": "none,-0.5"})
    assert evaluated.query("limit == set_limit")["loss"].tolist() == pytest.approx(run.results()["loss"].tolist())
