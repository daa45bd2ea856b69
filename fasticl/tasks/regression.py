"""What the tasks share whose prompts are pairs (x, f(x) + noise)."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.tasks import baselines, context
from fasticl.tasks.base import EvaluationResults, Task, weights
from fasticl.tasks.eval_options import TaskEvalOptions
from fasticl.tasks.evaluation import Chunk, EvaluationBatch, stack_rows
from fasticl.tasks.prompts import Layout, Prompts
from fasticl.tasks.random import Random
from fasticl.tasks.regression_conditions import RegressionCondition, RegressionEvalOptions
from fasticl.tasks.scoring import Totals
from fasticl.tasks.spectrum import variances
from fasticl_kernels.philox import Stream

AT_EVERY_X = slice(0, None, 2)
MAX_LISTED_POOL = 1 << 22  # for dMMSE
_SHARED_NUMBERS = 1 << 20  # the largest chunk of test prompts that is kept for other cells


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
    joint_tokens: bool = False
    spectrum: str = "flat"
    evaluated_on: tuple[RegressionCondition, ...] = ()  # in place of its own `questions`. As a test, it has exactly one

    linear: ClassVar[bool] = True  # whether a task is the vector w of y = w . x
    learns_in_context = True

    def __post_init__(self) -> None:
        variances(self.spectrum, self.dim)

    def draw_task(self, rng: Random, question: RegressionCondition) -> Tensor:
        raise NotImplementedError

    def draw_inputs(self, rng: Random, question: RegressionCondition) -> Tensor:
        return rng.normal(self.examples, self.dim)

    def label(self, task: Tensor, x: Tensor) -> Tensor:
        return (x * task[:, None]).sum(-1)

    def default_conditions(self) -> list[RegressionCondition]:
        """The tests that every cell takes. The field that `table_form` names tells them apart."""
        raise NotImplementedError

    def baselines(self, problem: Problem, seen: int, seed: int) -> dict[str, Callable[[], Tensor]]:
        """Estimators of w from the first `seen` examples, each [count, dim], or [runs, count, dim] if sampled."""
        x, y = problem.x[:, :seen], problem.y[:, :seen]
        found = {
            "least_squares": lambda: baselines.least_squares(x, y),
            "ridge": lambda: baselines.ridge(x, y, self.noise_var / self.prior_var()),
        }
        if self.linear and self.n <= MAX_LISTED_POOL:
            found["dmmse"] = lambda: baselines.dmmse(x, y, _whole_pool(self, seed, x.device), self.noise_var)
        return found

    def has_all_baselines(self) -> bool:
        return not (self.linear and MAX_LISTED_POOL < self.n < math.inf)

    @property
    def trained(self) -> Any:
        """The task that the model was trained on. The baselines know its pool and its noise, and not a test's."""
        return self._trained or self

    def as_in_training(self) -> RegressionCondition:
        return RegressionCondition()

    def prior_var(self) -> float:
        """Of one entry of w, for ridge."""
        return 1.0

    def for_prompts(self, question: RegressionCondition) -> "Regression":
        """This task without the settings that a question's prompts ignore, so that cells can share those prompts."""
        return self.replace(n=self.n if question.pooled else math.inf, evaluated_on=())

    def pool_tasks(self, seed: int, members: Tensor, source: type[Random] = Random) -> Tensor:
        """The given members of the training pool."""
        rng = source(seed, Stream.TRAIN, range(1), 1, device=members.device)
        return self.draw_task(rng.pool(self.n, members), RegressionCondition())

    def problem(self, rng: Random, question: RegressionCondition) -> Problem:
        task = self.draw_task(rng.pool(self.n if question.pooled else math.inf), question)
        x = self.draw_inputs(rng, question)
        if self.spectrum != "flat":
            x = x * torch.tensor(variances(self.spectrum, self.dim), device=x.device).sqrt()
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
        """x, then y padded with zeros, in turn; or both in one. x fills a token's last coordinates, and y its first.

        The last label is never in a token.
        """
        if self.joint_tokens:
            return _as_query(torch.cat([problem.y[..., None], problem.x], dim=2), self.examples - 1)
        layout = self.layout()
        tokens = problem.x.new_zeros(len(problem.x), layout.tokens, layout.features)
        tokens[:, 0::2, -self.dim :], tokens[:, 1::2, 0] = problem.x, problem.y[:, :-1]
        return tokens

    def guesses(self, outputs: Tensor) -> Tensor:
        """The labels [count, examples] that a model's outputs stand for."""
        return outputs[..., 0]

    def layout(self) -> Layout:
        if not self.joint_tokens:
            tokens = 2 * self.examples - 1
            return Layout(tokens, range(tokens)[AT_EVERY_X], self.dim, False, 1, False)
        asks_earlier = any(question.context not in (None, self.examples - 1) for question in self.evaluated_on)
        reads = range(0 if asks_earlier else self.examples - 1, self.examples)
        return Layout(self.examples, reads, self.dim + 1, False, 1, False)

    def _queried(self, values: Tensor) -> Tensor:
        """Of values [count, examples], those of the examples that are queries."""
        return values[:, -1:] if self.joint_tokens else values

    def sample(self, rng: Random) -> Prompts:
        problem = self.problem(rng, self.as_in_training())
        return Prompts(self.tokens(problem), self._queried(problem.y), self.layout().read)

    def plan_conditions(self, seed: int) -> dict[Any, Task]:
        """Its own questions are asked at the last x. One more, as in training, gives the loss at every position."""
        own = [question._replace(context=self.examples - 1) for question in self.default_conditions()]
        return {
            question: self.replace(evaluated_on=(question,))
            for question in self.evaluated_on or [*own, self.as_in_training()]
        }

    def parse_eval_options(
        self, given: Mapping[str, Any], baselines: tuple[str, ...], tasks: Sequence[Task], task_name: str
    ) -> TaskEvalOptions:
        options = RegressionEvalOptions.parse(given, baselines)
        self._check_eval_options(options, tasks)
        return options

    def _check_eval_options(self, options: RegressionEvalOptions, tasks: Sequence[Any]) -> None:
        """Refuses the options that only the cap tasks take."""
        if "delta" in options.values:
            raise SettingsError("--delta needs one of the cap tasks. For this task, use --tasks fresh,pool.")
        if "band_width" in options.values:
            raise SettingsError("--band-width needs --delta, which only the cap tasks take.")
        if "arc" in options.values:
            raise SettingsError("--arc needs linear cap tasks. For this task, use --tasks fresh,pool.")

    def draw_condition(self, chunk: Chunk) -> EvaluationBatch:
        (problem, tokens), seen = _test_prompts(self, chunk), self.evaluated_on[0].context
        if self.joint_tokens and seen not in (None, self.examples - 1):
            tokens = _as_query(tokens, seen)
        return EvaluationBatch(tokens, None, partial(self._measure_answer, chunk, problem))

    def _measure_answer(self, chunk: Chunk, problem: Problem, outputs: Tensor) -> dict[str, Tensor]:
        """Errors are against the label without noise, so they are the excess over the noise floor."""
        (question,) = self.evaluated_on
        if question.context is None:
            return self.metrics(outputs, self._queried(problem.clean))
        from_the_end = question.context - self.examples  # the last example is always read
        outputs, clean = outputs[:, from_the_end], problem.clean[:, from_the_end]
        errors, distances = self.metrics(outputs, clean), {}
        for name in self.trained.baselines(problem, question.context, chunk.seed) if question.baselines else ():
            if name in question.baselines:
                test = self if question.pooled else self.replace(n=math.inf)
                prior = self.trained if name == "dmmse" else self.trained.replace(n=math.inf)
                runs = _baseline_guesses(test, prior, chunk, name)
                errors[f"mse_{name}"] = (runs.mean(0) - clean).square()
                if len(runs) > 1:
                    errors[f"{name}_mc_error"] = runs.var(0) / len(runs)  # squared, until it is tabulated
                distances[f"distance_{name}"] = (runs.mean(0) - self.guesses(outputs)).square()
        return errors | distances

    def tabulate_conditions(self, totals: dict[Any, Totals], seed: int) -> EvaluationResults:
        if self.evaluated_on:
            rows = [self.result_row(question, own.means) for question, own in totals.items()]
            return EvaluationResults({"results": stack_rows(rows)}, {})
        key, positions = self.table_form.key, totals.pop(self.as_in_training()).by_position()
        if self.joint_tokens:
            positions = [row | {"position": self.examples - 1} for row in positions]
        results = stack_rows([{key: getattr(question, key), **own.means} for question, own in totals.items()])
        scores = self.scores(dict(zip(results[key], results["mse"])))
        return EvaluationResults({"results": results, "positions": stack_rows(positions)}, scores)

    def result_row(self, question: RegressionCondition, means: dict[str, float]) -> dict[str, Any]:
        """Every field of the question, and what was measured."""
        roots = {name: math.sqrt(value) for name, value in means.items() if name.endswith("_mc_error")}
        return question._asdict() | means | roots

    def metrics(self, outputs: Tensor, clean: Tensor) -> dict[str, Tensor]:
        """Each has the shape of `clean`."""
        return {"mse": (self.guesses(outputs) - clean).square()}

    def measure_context(self, clean: Tensor, outputs: Tensor) -> dict[str, Tensor]:
        errors = self.metrics(outputs, clean)["mse"]
        return context.quarters(errors) | context.against_constant(self.guesses(outputs)[..., None], clean)

    def draw_convergence_batch(self, chunk: Chunk) -> EvaluationBatch:
        problem = self.problem(chunk.random(), self.as_in_training())
        return EvaluationBatch(self.tokens(problem), None, partial(self.measure_context, self._queried(problem.clean)))

    def format_prompt(self, prompts: Prompts, row: int) -> str:
        tokens, labels, notes = prompts.inputs[row], prompts.targets[row].tolist(), weights(prompts, row)
        if self.joint_tokens:
            labels, notes = tokens[:-1, 0].tolist() + labels, [""] * (self.examples - 1) + ["  (the query)"]
        inputs = (tokens if self.joint_tokens else tokens[AT_EVERY_X])[:, -self.dim :].tolist()
        return "\n".join(
            f"  x = ({', '.join(f'{value:+.3f}' for value in x)})   y = {y:+.3f}{note}"
            for x, y, note in zip(inputs, labels, notes)
        )


def _as_query(tokens: Tensor, example: int) -> Tensor:
    """Joint tokens, with a zero in place of that example's label."""
    places, coordinates = (torch.arange(size, device=tokens.device) for size in tokens.shape[1:])
    return tokens.masked_fill((places == example)[:, None] & (coordinates == 0), 0)


@lru_cache(maxsize=1)
def _whole_pool(task: Regression, seed: int, device: torch.device) -> Tensor:
    return torch.cat([task.pool_tasks(seed, part) for part in torch.arange(int(task.n), device=device).split(1 << 14)])


def _drawn(task: Regression, question: RegressionCondition, chunk: Chunk) -> tuple[Problem, Tensor]:
    problem = task.problem(chunk.random(), question)
    return problem, task.tokens(problem)


_drawn_small, _drawn_large = lru_cache(maxsize=40)(_drawn), lru_cache(maxsize=1)(_drawn)


def _test_prompts(test: Regression, chunk: Chunk) -> tuple[Problem, Tensor]:
    """Cells of one seed share these, and so do questions that differ only in what they measure."""
    question = test.evaluated_on[0]._replace(context=None, baselines=())
    if isinstance(chunk.seed, Tensor):  # under vmap, nothing may be kept
        return _drawn(test, question, chunk)
    draw = _drawn_small if chunk.prompts * test.layout().numbers <= _SHARED_NUMBERS else _drawn_large
    return draw(test.for_prompts(question), question, chunk)


@lru_cache(maxsize=4096)
def _baseline_guesses(test: Regression, prior: Regression, chunk: Chunk, name: str) -> Tensor:
    """[runs, count]. They are kept, since Monte Carlo is slow and cells that differ in their model share them."""
    problem, seen = _test_prompts(test, chunk)[0], test.evaluated_on[0].context or 0
    estimate = prior.baselines(problem, seen, chunk.seed)[name]()
    return (estimate * problem.x[:, seen]).sum(-1).reshape(-1, chunk.prompts)


def great_circle(start: Tensor, end: Tensor, share: float) -> Tensor:
    """The point `share` of the way along the shorter great circle between unit vectors [count, dim]."""
    start, end = start.double(), end.double()
    angle = 2 * torch.atan2((start - end).norm(dim=-1), (start + end).norm(dim=-1))[:, None].clamp(min=1e-12)
    return ((((1 - share) * angle).sin() * start + (share * angle).sin() * end) / angle.sin()).float()
