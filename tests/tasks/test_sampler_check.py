"""The checks on a user-defined task: its sampler must be valid, and none of its attributes is silently ignored."""

import random
from typing import Optional

import numpy as np
import pytest
import torch

import fasticl
from fasticl.errors import SettingsError, UserCodeError
from tests.helpers import ROOT, tiny, train


def from_library(count, seed):
    return torch.tensor(np.random.default_rng(seed).normal(size=(count, 4)))


def rows(rng):
    return torch.arange(rng.count)


def is_late(rng):
    return rng.step[:, None] > 900


# Each sampler returns inputs of shape [count, 4]. An invalid one is paired with a part of its error message.
VALID = {
    "two prompts": lambda rng: rng.integers(2, 1).expand(-1, 4),
    "one memorised prompt": lambda rng: rng.pool(1).normal(4),
    "shared prefix": lambda rng: rng.per_prefix(rng.normal(4), 3),
    "curriculum": lambda rng: rng.normal(4) * (1 + rng.step[:, None] // 100),
    "constant table": lambda rng: from_library(9, 0)[rng.integers(9)],
    "table from the global generator": lambda rng: torch.randn(4, generator=torch.manual_seed(3)) * rng.normal(4),
    "unused global numbers": lambda rng: rng.normal(4) + 0 * torch.randn(rng.count, 4),
    "pool in turns": lambda rng: rng.pool(5, rows(rng) % 5).normal(4) * rng.normal(4),
    "large pool in turns": lambda rng: rng.pool(4096, rows(rng) % 4096).normal(4) * rng.normal(4),
    "kinds in turns": lambda rng: rng.normal(4) + (rows(rng) // 3 % 7)[:, None],
    "tiny noise": lambda rng: 1 + 1e-6 * rng.normal(4),
    "library seeded for each prompt": lambda rng: torch.cat([from_library(1, seed) for seed in rng.words().tolist()]),
    "fixed test prompts": lambda rng: rng.normal(4) if rng.training else torch.eye(4)[rows(rng) % 4],
}
INVALID = {
    "torch": (lambda rng: rng.normal(4) + 1e-6 * torch.randn(rng.count, 4), "different prompts for the same rng"),
    "numpy late in training": (lambda rng: rng.normal(4) + is_late(rng) * np.random.rand(), "different prompts"),
    "python in an evaluation": (
        lambda rng: rng.normal(4) + (not rng.training) * random.random(),
        "different prompts for",
    ),
    "fixed seed": (lambda rng: from_library(rng.count, 0), "same prompts for every seed"),
    "seeded by the step": (lambda rng: from_library(rng.count, int(rng.step[0])), "same prompts for every seed"),
    "seeded by both": (
        lambda rng: from_library(rng.count, [rng.seed, int(rng.step[0])]),
        "depend on the other prompts",
    ),
    "partly a fixed seed": (
        lambda rng: rng.normal(4) * from_library(rng.count, 0),
        "in rows that had the same numbers",
    ),
    "spread of the batch": (lambda rng: (x := rng.normal(4)) / x.std(), "depend on the other prompts"),
    "mean in an evaluation": (
        lambda rng: (x := rng.normal(4)) - (not rng.training) * x.mean(0),
        "depend on the other prompts",
    ),
    "earlier rows": (lambda rng: rng.normal(4).cumsum(0), "depend on the other prompts"),
    "halves": (lambda rng: rng.normal(4) + (rows(rng) < rng.count // 2)[:, None], "depend on the other prompts"),
    "one step for all": (lambda rng: rng.normal(4) * (1 + int(rng.step[0]) // 300), "depend on the other prompts"),
    "no stream": (
        lambda rng: torch.cat([from_library(1, [rng.seed, step]) for step in rng.step.tolist()]),
        "training prompts again in an evaluation",
    ),
}


class Sampled(fasticl.Task):
    how: str = "curriculum"
    unseeded: str = ""  # the part that comes from the global generator

    def sample(self, rng):
        x = (VALID.get(self.how) or INVALID[self.how][0])(rng).float()
        mask = torch.rand(rng.count, 4) if self.unseeded == "mask" else None
        read = torch.randint(4, (rng.count, 4)) if self.unseeded == "read" else slice(None)
        return fasticl.Prompts(x[..., None], x + (self.unseeded == "targets") * torch.randn(()), read, mask)


@pytest.mark.parametrize("how", VALID)
def test_a_valid_sampler_is_accepted_and_the_global_generator_is_unchanged(how):
    (cell,) = tiny(Sampled, how=how, steps=1000).cells
    before = torch.get_rng_state()
    fasticl.tasks.sampler_check.check_sampler(cell.task, 7)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("how", INVALID)
def test_an_invalid_sampler_is_refused_with_its_cause(how):
    with pytest.raises(UserCodeError, match=rf"test_sampler_check.py:\d+ \(Sampled.sample\) gave .*{INVALID[how][1]}"):
        tiny(Sampled, how=how, steps=1000)


@pytest.mark.parametrize("part", ["mask", "read", "targets"])
def test_every_part_of_a_prompt_is_checked_in_every_evaluation_condition(part):
    class TwoConditions(Sampled):
        def tests(self):
            return {"first": self, "second": self.replace(unseeded=part)}

    with pytest.raises(UserCodeError, match="different prompts for the same rng"):
        tiny(Sampled, unseeded=part) if part == "read" else tiny(TwoConditions)


def test_the_manuals_tasks_are_accepted_with_a_pool_of_one():
    for task in ("markov.py:Markov", "my_cap.py:MyCap"):
        assert len(tiny(f"{ROOT}/docs/examples/{task}", n="1,inf")) == 2


def absolute_error(self, outputs, targets):
    return (outputs[..., 0] - targets).abs()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("loss", absolute_error, "rename it to _loss"),
        ("compute_loss", absolute_error, "call it from a method loss"),
        ("criterion", torch.nn.L1Loss(), "call it from a method loss"),
        ("test", absolute_error, "Rename it to tests"),
        ("metrics", absolute_error, "Rename it to test_metrics"),
        ("test_baseline", absolute_error, "Rename it to test_baselines"),
        ("treshold", 0.1, "Rename it to threshold"),
        ("test_on", "mean", "Set it to 'last' or 'all'"),
    ],
)
def test_an_attribute_that_would_be_ignored_is_refused(name, value, message):
    with pytest.raises(UserCodeError, match=message):
        tiny(type("Mine", (Sampled,), {name: value}))


def error_of(task, prompts, outputs):
    return task.criterion(outputs, prompts.targets)


class WithHelpers(Sampled):
    criterion = absolute_error

    def test_metrics(self, prompts, outputs):
        return {"absolute": error_of(self, prompts, outputs)}

    def bayes_loss(self):
        return 0.0


def test_a_helper_method_is_accepted_if_the_task_calls_it_or_its_name_resembles_no_hook():
    assert len(tiny(WithHelpers)) == 1


class WithLoss(Sampled):
    loss = absolute_error


def test_a_stored_task_with_a_loss_is_evaluated_but_not_trained_further(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("fasticl.tasks.hook_check.check_hooks", lambda cls: None)
        losses = train(tiny(WithLoss, "gru", steps=2), tmp_path, "reference").results()["loss"].tolist()
    for run in (fasticl.Run(tmp_path), fasticl.Run(tmp_path, task=WithLoss)):
        assert run.evaluate(backend="reference")["loss"].tolist() == pytest.approx(losses)
        with pytest.raises(UserCodeError, match="rename it to _loss"):
            run.continued(steps=2)


@pytest.mark.parametrize(
    "annotation",
    [float | None, int | float, Optional[float], "float | None", "typing.Union[int, float]"],  # noqa: UP045
)
def test_a_union_with_float_takes_a_fraction(annotation):
    task = type("Mine", (Sampled,), {"__annotations__": {"scale": annotation}, "scale": 1})
    assert tiny(task, scale=0.5).cells[0].task.scale == 0.5


def test_a_union_without_float_still_takes_only_integers():
    task = type("Mine", (Sampled,), {"__annotations__": {"size": int | None}, "size": 1})
    with pytest.raises(SettingsError, match=r"--size 0\.5"):
        tiny(task, size=0.5)
