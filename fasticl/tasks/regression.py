"""What the tasks share whose prompts are pairs (x, f(x) + noise)."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fasticl.tasks import baselines
from fasticl.tasks.base import Findings, Probe, Table, Task, first_and_last_quarter, weights
from fasticl.tasks.prompts import Layout, Prompts
from fasticl.tasks.random import Random
from fasticl.tasks.scoring import Tally, mean_and_error
from fasticl_kernels.philox import Stream

AT_EVERY_X = slice(0, None, 2)
LARGEST_LISTED_POOL = 1 << 22  # for dMMSE


class Question(NamedTuple):
    """Where a test's prompts come from. catalog.QUESTIONS describes the fields; the defaults ask as in training."""

    delta: float | None = None
    band_width: float = 5.0
    tasks: str = "pool"
    arc: float | None = None
    radius: float = 1.0
    test_noise_var: float | None = None
    test_pole_only: bool = False


class Problem(NamedTuple):
    """Prompts before they are tokens."""

    task: Tensor  # [count, numbers that define a task]
    x: Tensor  # [count, examples, dim], as the model sees them
    y: Tensor  # [count, examples], with noise
    clean: Tensor  # y without noise


class Regression(Task):
    """A family says how a task is drawn and how it labels an input."""

    n: float
    dim: int
    examples: int
    noise_var: float

    linear: ClassVar[bool] = True  # whether a task is the vector w of y = w . x

    def draw_task(self, rng: Random, question: Question) -> Tensor:
        raise NotImplementedError

    def draw_inputs(self, rng: Random, question: Question) -> Tensor:
        return rng.normal(self.examples, self.dim)

    def label(self, task: Tensor, x: Tensor) -> Tensor:
        return (x * task[:, None]).sum(-1)

    def questions(self) -> list[Question]:
        """The tests that every cell takes. The field that `table_form` names tells them apart."""
        raise NotImplementedError

    def baselines(self, problem: Problem, seen: int, seed: int) -> dict[str, Callable[[], Tensor]]:
        """Estimators of w from the first `seen` examples, each [count, dim], or [runs, count, dim] if sampled."""
        x, y = problem.x[:, :seen], problem.y[:, :seen]
        found = {
            "least_squares": lambda: baselines.least_squares(x, y),
            "ridge": lambda: baselines.ridge(x, y, self.noise_var / self.prior_var()),
        }
        if self.linear and self.n <= LARGEST_LISTED_POOL:
            found["dmmse"] = lambda: baselines.dmmse(x, y, _whole_pool(self, seed, x.device), self.noise_var)
        return found

    def as_in_training(self) -> Question:
        return Question()

    def prior_var(self) -> float:
        """Of one entry of w, for ridge."""
        return 1.0

    def for_tests(self) -> "Regression":
        """This task without the settings that its own tests ignore, so that cells can share their prompts."""
        return self

    def pool_tasks(self, seed: int, members: Tensor, source: type[Random] = Random) -> Tensor:
        """The given members of the training pool."""
        rng = source(seed, Stream.TRAIN, range(1), 1, device=members.device)
        return self.draw_task(rng.pool(self.n, members), Question())

    def problem(self, rng: Random, question: Question) -> Problem:
        pooled = question.tasks == "pool" and question.delta is None
        task = self.draw_task(rng.pool(self.n if pooled else math.inf), question)
        x = self.draw_inputs(rng, question)
        noise_std = math.sqrt(self.noise_var if question.test_noise_var is None else question.test_noise_var)
        noise = noise_std * rng.normal(self.examples)
        if question.arc is not None:
            first = rng.integers(int(self.n))
            second = (first + 1 + rng.integers(int(self.n) - 1)) % int(self.n)
            start, end = (self.pool_tasks(rng.seed, member, type(rng)) for member in (first, second))
            task = great_circle(start, end, question.arc)
        task = task * question.radius
        clean = self.label(task, x)
        if question.test_pole_only:
            x = x * (torch.arange(self.dim, device=x.device) == 0)
        return Problem(task, x, *self.observe(clean, noise))

    def observe(self, clean: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The labels with and without noise."""
        return clean + noise, clean

    def tokens(self, problem: Problem) -> Tensor:
        """x, then y padded with zeros, in turn. x fills a token's last coordinates. The last label is never a token."""
        layout = self.layout()
        tokens = problem.x.new_zeros(len(problem.x), layout.tokens, layout.features)
        tokens[:, 0::2, -self.dim :], tokens[:, 1::2, 0] = problem.x, problem.y[:, :-1]
        return tokens

    def guesses(self, outputs: Tensor) -> Tensor:
        """The labels [count, examples] that a model's outputs stand for."""
        return outputs[..., 0]

    def layout(self) -> Layout:
        tokens = 2 * self.examples - 1
        return Layout(tokens, range(tokens)[AT_EVERY_X], self.dim, False, 1, False)

    def sample(self, rng: Random) -> Prompts:
        problem = self.problem(rng, self.as_in_training())
        return Prompts(self.tokens(problem), problem.y, AT_EVERY_X)

    def evaluate(self, probe: Probe) -> Findings:
        """Squared error at the last x, against the label without noise: the excess over the noise floor."""
        questions, layout = self.questions(), self.layout()
        if probe.prompts * len(questions) <= 8 * layout.test_chunk:  # small enough for cells to share
            tokens, clean = _test_prompts(self.for_tests(), probe._replace(predict=None))  # type: ignore[arg-type]
            last = self.metrics(probe.predict(tokens)[:, -1:], clean[:, None])
            found = {name: mean_and_error(values.view(-1, probe.prompts)) for name, values in last.items()}
            results: Table = {"mse": found["mse"][0], "mse_se": found.pop("mse")[1]}
            results |= {name: means for name, (means, _) in found.items()}
        else:
            rows = [self.answer(probe, question).result() for question in questions]
            results = {column: [row[column] for row in rows] for column in rows[0]}
        names = [getattr(question, self.table_form.key) for question in questions]
        some = probe._replace(prompts=min(probe.prompts, layout.test_chunk))
        tables = {"results": {self.table_form.key: names, **results}}
        tables["positions"] = self.answer(some, self.as_in_training()).by_position()
        return Findings(tables, self.scores(dict(zip(names, results["mse"]))))

    def metrics(self, outputs: Tensor, clean: Tensor) -> dict[str, Tensor]:
        """Each [count, examples]."""
        return {"mse": (self.guesses(outputs) - clean).square()}

    def answer(self, probe: Probe, question: Question) -> Tally:
        tally = Tally("last")
        for rng in probe.chunks(self.layout()):
            problem = self.problem(rng, question)
            tally.add(self.metrics(probe.predict(self.tokens(problem)), problem.clean), None)
        return tally

    def early_and_late(self, probe: Probe) -> tuple[Tensor, Tensor]:
        problem = self.problem(probe.random(), self.as_in_training())
        return first_and_last_quarter((self.guesses(probe.predict(self.tokens(problem))) - problem.clean).square())

    def scores(self, losses: dict[Any, float]) -> dict[str, float]:
        return {}

    def spell(self, prompts: Prompts, row: int) -> str:
        pairs = zip(
            prompts.inputs[row, AT_EVERY_X, -self.dim :].tolist(), prompts.targets[row].tolist(), weights(prompts, row)
        )
        return "\n".join(
            f"  x = ({', '.join(f'{value:+.3f}' for value in x)})   y = {y:+.3f}{note}" for x, y, note in pairs
        )


@lru_cache(maxsize=1)
def _whole_pool(task: Regression, seed: int, device: torch.device) -> Tensor:
    return torch.cat([task.pool_tasks(seed, part) for part in torch.arange(int(task.n), device=device).split(1 << 14)])


@lru_cache(maxsize=2)
def _test_prompts(task: Regression, probe: Probe) -> tuple[Tensor, Tensor]:
    problems = [task.problem(probe.random(), question) for question in task.questions()]
    return torch.cat([task.tokens(problem) for problem in problems]), torch.cat([p.clean[:, -1] for p in problems])


def great_circle(start: Tensor, end: Tensor, share: float) -> Tensor:
    """The point `share` of the way along the shorter great circle between unit vectors [count, dim]."""
    start, end = start.double(), end.double()
    angle = 2 * torch.atan2((start - end).norm(dim=-1), (start + end).norm(dim=-1))[:, None].clamp(min=1e-12)
    return ((((1 - share) * angle).sin() * start + (share * angle).sin() * end) / angle.sin()).float()
