"""The base class of the regression tasks, whose prompts are examples (x, f(x) + noise).

As in the papers, the function f of one prompt is also called that prompt's task.
"""

import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.settings.setting import format_value
from fasticl.tasks import baselines, context
from fasticl.tasks.base import EvaluationResults, Task, weight_notes
from fasticl.tasks.eval_options import TaskEvalOptions
from fasticl.tasks.evaluation import Chunk, EvaluationBatch, stack_rows
from fasticl.tasks.prompts import Layout, Prompts
from fasticl.tasks.random import Random
from fasticl.tasks.regression_conditions import RegressionCondition, RegressionEvalOptions
from fasticl.tasks.scoring import Totals
from fasticl.tasks.spectrum import variances
from fasticl_kernels.philox import Stream

AT_EVERY_X = slice(0, None, 2)
MAX_LISTED_POOL = 1 << 22  # the largest pool for which the dMMSE baseline is computed
_SHARED_NUMBERS = 1 << 20  # many chunks of test prompts up to this size are cached, but only one larger chunk


class Problem(NamedTuple):
    """A batch of regression prompts, before they are laid out as tokens."""

    task: Tensor  # [count, parameters of the function]
    x: Tensor  # [count, examples, dim], as the model sees them
    y: Tensor  # [count, examples], with noise
    clean: Tensor  # y without noise


class Regression(Task):
    """A family of regression tasks. A subclass defines how a function is drawn, and how it labels an input."""

    n: float
    dim: int
    examples: int
    noise_var: float
    joint_tokens: bool = False
    spectrum: str = "flat"
    # Replaces `default_conditions`. Each task that `plan_conditions` returns has exactly one.
    evaluated_on: tuple[RegressionCondition, ...] = ()

    linear: ClassVar[bool] = True  # whether a task is the vector w of y = w . x
    learns_in_context = True

    def __post_init__(self) -> None:
        variances(self.spectrum, self.dim)

    def draw_task(self, rng: Random, condition: RegressionCondition) -> Tensor:
        """Draws the parameters of each prompt's function, as [count, parameters]."""
        raise NotImplementedError

    def draw_inputs(self, rng: Random, condition: RegressionCondition) -> Tensor:
        return rng.normal(self.examples, self.dim)

    def label(self, task: Tensor, x: Tensor) -> Tensor:
        """Applies each prompt's function to its inputs [count, examples, dim], without noise."""
        return (x * task[:, None]).sum(-1)

    def default_conditions(self) -> list[RegressionCondition]:
        """Returns the conditions that every cell is evaluated in. They differ in the field `table_form.key`."""
        raise NotImplementedError

    def baselines(self, problem: Problem, seen: int, seed: int) -> dict[str, Callable[[], Tensor]]:
        """Returns a function for each baseline, which estimates w [count, dim] from the first `seen` examples."""
        x, y = problem.x[:, :seen], problem.y[:, :seen]
        least_squares, penalty = cache(partial(baselines.least_squares, x, y)), self.noise_var / self.prior_var()
        estimators: dict[str, Callable[[], Tensor]] = {
            "least_squares": least_squares,
            "ridge": partial(baselines.ridge, x, y, penalty) if penalty else least_squares,
        }
        if self.linear and self.n <= MAX_LISTED_POOL:
            estimators["dmmse"] = lambda: baselines.dmmse(x, y, _LAST.pool(self, seed, x.device), self.noise_var)
        return estimators

    def has_all_baselines(self) -> bool:
        return not (self.linear and MAX_LISTED_POOL < self.n < math.inf)

    @property
    def trained(self) -> Any:
        """The task that the model was trained on. The baselines use its pool and noise, not the condition's."""
        return self._trained or self

    def as_in_training(self) -> RegressionCondition:
        """Returns the condition that gives the training distribution."""
        return RegressionCondition()

    def prior_var(self) -> float:
        """Returns the prior variance of one entry of w, for the ridge baseline."""
        return 1.0

    def for_prompts(self, condition: RegressionCondition) -> "Regression":
        """Resets the settings that a condition's prompts do not depend on, so that cells can share cached prompts."""
        return self.replace(n=self.n if condition.pooled else math.inf, evaluated_on=())

    def for_baseline(self, name: str) -> "Regression":
        """Resets the settings that a baseline does not depend on, so that cells can share its cached predictions."""
        return self if name == "dmmse" else self.replace(n=math.inf)

    def pool_tasks(self, seed: int, members: Tensor, source: type[Random] = Random) -> Tensor:
        """Returns the parameters of the given members of the training pool."""
        rng = source(seed, Stream.TRAIN, range(1), 1, device=members.device)
        return self.draw_task(rng.pool(self.n, members), RegressionCondition())

    def problem(self, rng: Random, condition: RegressionCondition) -> Problem:
        """Draws the functions, inputs and labels of a batch of prompts."""
        task = self.draw_task(rng.pool(self.n if condition.pooled else math.inf), condition)
        x = self.draw_inputs(rng, condition)
        if self.spectrum != "flat":
            x = x * torch.tensor(variances(self.spectrum, self.dim), device=x.device).sqrt()
        noise_std = math.sqrt(self.noise_var if condition.test_noise_var is None else condition.test_noise_var)
        noise = noise_std * rng.normal(self.examples)
        if condition.arc is not None:
            first = rng.integers(int(self.n))
            second = (first + 1 + rng.integers(int(self.n) - 1)) % int(self.n)
            start, end = (self.pool_tasks(rng.seed, member, type(rng)) for member in (first, second))
            task = great_circle(start, end, condition.arc)
        task = task * condition.radius
        clean = self.label(task, x)
        if condition.test_pole_only:
            x = x * (torch.arange(self.dim, device=x.device) == 0)
        return Problem(task, x, *self.observe(clean, noise))

    def observe(self, clean: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the labels with noise and without it."""
        return clean + noise, clean

    def tokens(self, problem: Problem) -> Tensor:
        """Lays out the examples as tokens: x and y alternately, or both in one token with `joint_tokens`.

        x fills a token's last coordinates, y fills its first, and the others are zero. The last label is left out.
        """
        if self.joint_tokens:
            return _as_query(torch.cat([problem.y[..., None], problem.x], dim=2), self.examples - 1)
        layout = self.layout()
        tokens = problem.x.new_zeros(len(problem.x), layout.tokens, layout.features)
        tokens[:, 0::2, -self.dim :], tokens[:, 1::2, 0] = problem.x, problem.y[:, :-1]
        return tokens

    def guesses(self, outputs: Tensor) -> Tensor:
        """Converts a model's outputs to predicted labels, [count, examples]."""
        return outputs[..., 0]

    def layout(self) -> Layout:
        if not self.joint_tokens:
            tokens = 2 * self.examples - 1
            return Layout(tokens, range(tokens)[AT_EVERY_X], self.dim, False, 1, False)
        reads_earlier = any(condition.context not in (None, self.examples - 1) for condition in self.evaluated_on)
        reads = range(0 if reads_earlier else self.examples - 1, self.examples)
        return Layout(self.examples, reads, self.dim + 1, False, 1, False)

    def _queried(self, values: Tensor) -> Tensor:
        """Selects from values [count, examples] those of the examples whose labels the model predicts."""
        return values[:, -1:] if self.joint_tokens else values

    def sample(self, rng: Random) -> Prompts:
        return self._prompts(self.problem(rng, self.as_in_training()))

    def _prompts(self, problem: Problem) -> Prompts:
        return Prompts(
            self.tokens(problem), self._queried(problem.y), self.layout().read, extras={"task": problem.task}
        )

    def named_conditions(self, seed: int) -> dict[str, Task]:
        return {
            format_value(getattr(condition, self.table_form.key)): self.replace(evaluated_on=(condition,))
            for condition in self.default_conditions()
        }

    def draw_test_prompts(self, rng: Random) -> Prompts:
        return self._prompts(self.problem(rng, self.evaluated_on[0])) if self.evaluated_on else self.draw(rng)

    def plan_conditions(self, seed: int) -> dict[Any, Task]:
        """Returns the conditions in `evaluated_on`, or else the default ones, measured at the last x.

        The defaults are followed by the training distribution, which gives the loss at every position.
        """
        defaults = [condition._replace(context=self.examples - 1) for condition in self.default_conditions()]
        return {
            condition: self.replace(evaluated_on=(condition,))
            for condition in self.evaluated_on or [*defaults, self.as_in_training()]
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
        return EvaluationBatch(tokens, None, partial(self._measure_condition, chunk, problem))

    def _measure_condition(self, chunk: Chunk, problem: Problem, outputs: Tensor) -> dict[str, Tensor]:
        """Measures the model and the baselines against the noiseless labels, so errors exclude the noise floor."""
        (condition,) = self.evaluated_on
        if condition.context is None:
            return self.metrics(outputs, self._queried(problem.clean))
        from_the_end = condition.context - self.examples  # the last example is always read
        outputs, clean = outputs[:, from_the_end], problem.clean[:, from_the_end]
        errors, distances = self.metrics(outputs, clean), {}
        for name, predicted in self._baseline_predictions(chunk, problem).items():
            errors[f"mse_{name}"] = (predicted - clean).square()
            if name == "bayes":
                errors["bayes_mc_error"] = torch.zeros_like(predicted)  # it is computed without sampling
            distances[f"distance_{name}"] = (predicted - self.guesses(outputs)).square()
        return errors | distances

    def _baseline_predictions(self, chunk: Chunk, problem: Problem) -> dict[str, Tensor]:
        """Returns the predictions [count] of each of the condition's baselines for the query."""
        (condition,) = self.evaluated_on
        if not condition.baselines:
            return {}
        seen, prompts, predictions = condition.context or 0, self.for_prompts(condition), {}
        for name, estimate in self.trained.baselines(problem, seen, chunk.seed).items():
            if name in condition.baselines:
                shared = _shared_prediction(prompts, condition, chunk, self.trained.for_baseline(name), name)
                if not shared:
                    shared.append((estimate() * problem.x[:, seen]).sum(-1))
                predictions[name] = shared[0]
        return predictions

    def tabulate_conditions(self, totals: dict[Any, Totals], seed: int) -> EvaluationResults:
        if self.evaluated_on:
            rows = [self.result_row(condition, total.means) for condition, total in totals.items()]
            return EvaluationResults({"results": stack_rows(rows)}, {})
        key, positions = self.table_form.key, totals.pop(self.as_in_training()).by_position()
        if self.joint_tokens:
            positions = [row | {"position": self.examples - 1} for row in positions]
        results = stack_rows([{key: getattr(condition, key), **total.means} for condition, total in totals.items()])
        scores = self.scores(dict(zip(results[key], results["mse"])))
        return EvaluationResults({"results": results, "positions": stack_rows(positions)}, scores)

    def result_row(self, condition: RegressionCondition, means: dict[str, float]) -> dict[str, Any]:
        """Returns one row of an evaluation's table: every field of the condition, and the measured means."""
        return condition._asdict() | means

    def metrics(self, outputs: Tensor, clean: Tensor) -> dict[str, Tensor]:
        """Returns the metrics of the outputs against the noiseless labels. Each has the shape of `clean`."""
        return {"mse": (self.guesses(outputs) - clean).square()}

    def measure_context(self, clean: Tensor, outputs: Tensor) -> dict[str, Tensor]:
        """Measures what the convergence flags need, against the noiseless labels."""
        errors = self.metrics(outputs, clean)["mse"]
        return context.quarters(errors) | context.against_constant(self.guesses(outputs)[..., None], clean)

    def draw_convergence_batch(self, chunk: Chunk) -> EvaluationBatch:
        problem = self.problem(chunk.random(), self.as_in_training())
        return EvaluationBatch(self.tokens(problem), None, partial(self.measure_context, self._queried(problem.clean)))

    def format_prompt(self, prompts: Prompts, row: int) -> str:
        tokens, labels, notes = prompts.inputs[row], prompts.targets[row].tolist(), weight_notes(prompts, row)
        if self.joint_tokens:
            labels, notes = tokens[:-1, 0].tolist() + labels, [""] * (self.examples - 1) + ["  (the query)"]
        inputs = (tokens if self.joint_tokens else tokens[AT_EVERY_X])[:, -self.dim :].tolist()
        return "\n".join(
            f"  x = ({', '.join(f'{value:+.3f}' for value in x)})   y = {y:+.3f}{note}"
            for x, y, note in zip(inputs, labels, notes)
        )


def _as_query(tokens: Tensor, example: int) -> Tensor:
    """Turns one example of joint tokens into a query, by setting its label to zero."""
    positions, coordinates = (torch.arange(size, device=tokens.device) for size in tokens.shape[1:])
    return tokens.masked_fill((positions == example)[:, None] & (coordinates == 0), 0)


def _draw_pool(task: Regression, seed: int, device: torch.device) -> Tensor:
    return torch.cat([task.pool_tasks(seed, part) for part in torch.arange(int(task.n), device=device).split(1 << 14)])


def _draw(task: Regression, condition: RegressionCondition, chunk: Chunk) -> tuple[Problem, Tensor]:
    problem = task.problem(chunk.random(), condition)
    return problem, task.tokens(problem)


class _LastDraws(threading.local):
    """Caches the last pool and the last large chunk of prompts for each thread, which has its own cell."""

    def __init__(self) -> None:
        self.pool, self.prompts = lru_cache(maxsize=1)(_draw_pool), lru_cache(maxsize=1)(_draw)


_LAST, _draw_small = _LastDraws(), lru_cache(maxsize=40)(_draw)


def _test_prompts(task: Regression, chunk: Chunk) -> tuple[Problem, Tensor]:
    """Returns a chunk of a condition's prompts, with their tokens.

    They are cached for cells with the same seed, and for conditions that differ only in what they measure.
    """
    condition = task.evaluated_on[0]._replace(context=None, baselines=())
    if isinstance(chunk.seed, Tensor):  # tensors made under vmap must not be cached
        return _draw(task, condition, chunk)
    draw = _draw_small if chunk.prompts * task.layout().numbers <= _SHARED_NUMBERS else _LAST.prompts
    return draw(task.for_prompts(condition), condition, chunk)


@lru_cache(maxsize=8192)
def _shared_prediction(*key: Hashable) -> list[Tensor]:
    """Returns the list that holds a baseline's prediction for all cells with this key, once one has added it."""
    return []


def great_circle(start: Tensor, end: Tensor, share: float) -> Tensor:
    """Returns the point `share` of the way along the shorter great circle between unit vectors [count, dim]."""
    start, end = start.double(), end.double()
    angle = 2 * torch.atan2((start - end).norm(dim=-1), (start + end).norm(dim=-1))[:, None].clamp(min=1e-12)
    return ((((1 - share) * angle).sin() * start + (share * angle).sin() * end) / angle.sin()).float()
