"""Tests a stack's models, all at once: the ops that it issues do not grow with their number."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fasticl.backends.stack import Stack
from fasticl.backends.stacked_evaluation import draw_together, for_each_seed, kind_of
from fasticl.settings.schema import NO_NEAREST, TRAIN_SET, TRAIN_SET_SCORES, distance_columns
from fasticl.tasks import context, training_set
from fasticl.tasks.base import EvaluationResults, Task
from fasticl.tasks.evaluation import Chunk, EvaluationBatch, Predictor, run_evaluations
from fasticl.training.convergence import MIN_PROMPTS, PromptLosses

_COMPARED_PROMPTS = 48  # of a test, spread over all its parts


class CellEvaluation(NamedTuple):
    test: dict[str, Any]  # one entry of a record's tests. The last step's also has the marks
    all_finite: bool
    has_blown_up: bool
    sample: Callable[[], tuple[Tensor, Tensor]]  # of a user's module: a few prompts, and its outputs on them


def _is_finite(outputs: Tensor, classes: bool) -> Tensor:
    """For each model and prompt. Logits may be enormous on prompts unlike the training ones, or rule a class out."""
    return (outputs.amax(-1).sum(2) if classes else outputs.square().sum((2, 3))).isfinite()


def _spread(count: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, _COMPARED_PROMPTS)).long()


class _CheckedPredictor:
    """Runs some models, and sees whether all their outputs are finite. Of a user's module it keeps a few."""

    def __init__(self, stack: Stack, indices: list[int]) -> None:
        self._stack, self._indices = stack, indices
        self._keeps = bool(stack.cells[indices[0]].pairing.model.code)
        self.all_finite = torch.ones(len(indices), dtype=torch.bool, device=stack.engine.device)
        self._kept: list[tuple[Tensor, ...]] = []

    def predict(self, inputs: Tensor) -> Tensor:
        outputs = self._stack.predict_each(self._indices, inputs)
        is_finite = _is_finite(outputs, self._stack.layout.classes)
        self.all_finite &= is_finite.all(1)
        if self._keeps:
            spread = _spread(inputs.shape[1]).to(inputs.device)
            interest = 2 * ~is_finite + torch.zeros_like(is_finite).index_fill_(1, spread, True)
            rows = interest.topk(len(spread)).indices.sort().values
            models = torch.arange(len(rows), device=rows.device)[:, None]
            self._kept.append(tuple(tensor[models, rows] for tensor in (inputs, outputs, is_finite)))
        return outputs

    def sample(self, place: int) -> tuple[Tensor, Tensor]:
        """Prompts on which a model's outputs are not finite, if there are any."""
        inputs, outputs, is_finite = (torch.cat([part[place] for part in parts]) for parts in zip(*self._kept))
        rows = _spread(len(inputs)) if is_finite.all() else (~is_finite).nonzero()[:_COMPARED_PROMPTS, 0]
        return inputs[rows], outputs[rows]


class _StackEvaluation:
    """Of models whose tests have the same keys and sizes."""

    def __init__(self, stack: Stack, plans: dict[int, dict[Any, Task]], step: int) -> None:
        self._stack, self._indices, self._plans, self._step = stack, list(plans), list(plans.values()), step
        self._cells = [stack.cells[index] for index in plans]
        self.witness = _CheckedPredictor(stack, self._indices)
        self._has_all_baselines = cache(lambda task: task.has_all_baselines())  # seeds share a task, and it may draw

    def _probe(self, prompts: int) -> Predictor:
        return self._stack.predictor(self._indices[0], prompts)._replace(predict=self.witness.predict)

    def _draw(self, tests: Sequence[Task] | None, chunk: Chunk) -> EvaluationBatch:
        return draw_together(self._cells, tests, chunk, self._stack.samplers)

    def evaluation_results(self) -> list[EvaluationResults]:
        first, layout = self._cells[0], self._stack.layout
        draws = {key: partial(self._draw, [plan[key] for plan in self._plans]) for key in self._plans[0]}
        totals = run_evaluations(draws, layout, self._probe(first["test_prompts"]), first.task.test_on, stacked=True)
        findings = [cell.task.evaluation_results(own, cell["seed"], layout) for cell, own in zip(self._cells, totals)]
        if first.train_prompts:
            self._add_training_set(findings, first.train_prompts)
        return findings

    def _training_loss(self, step: int, prompts: int) -> list[float]:
        """Each model's, on that many of a finite training set's prompts or of those held out from it."""
        draw = partial(
            for_each_seed, partial(training_set.draw_evaluation_batch, self._cells[0].task, step), self._cells
        )
        totals = run_evaluations({step: draw}, self._stack.layout, self._probe(prompts), "all", stacked=True)
        return [own[step].means["loss"] for own in totals]

    def _add_training_set(self, findings: list[EvaluationResults], size: int) -> None:
        prompts = self._cells[0]["test_prompts"]
        trained_on = self._training_loss(training_set.TRAINED_ON, min(size, prompts))
        for own, *losses in zip(findings, trained_on, self._training_loss(training_set.HELD_OUT, prompts)):
            scores = dict(zip(TRAIN_SET_SCORES, losses))
            own.tables[TRAIN_SET] = {name: [loss] for name, loss in scores.items()}
            own.scores.update(scores | own.scores)

    @cached_property
    def _flag_prompts(self) -> int:
        first = self._cells[0]
        prompts = max(first["test_prompts"], min(MIN_PROMPTS, 16 * first["batch"]))
        return min(prompts, max(first.layout.test_chunk, MIN_PROMPTS))

    def _measure(self, trial: EvaluationBatch) -> list[dict[str, NDArray[Any]]]:
        measured = trial.measure(self.witness.predict(trial.inputs))
        arrays = {name: values.numpy(force=True) for name, values in measured.items()}
        return [dict(zip(arrays, own)) for own in zip(*arrays.values())]

    @cached_property
    def _on_fresh_prompts(self) -> list[dict[str, NDArray[Any]]]:
        return self._measure(self._draw(None, self._probe(self._flag_prompts).whole()))

    @cached_property
    def prompt_losses(self) -> list[PromptLosses]:
        """On prompts like the training ones. A model that knows a finite set by heart has learned something.

        A user's task may draw other prompts in a test, so for it these follow the batch of the last step.
        """
        first, prompts = self._cells[0], self._flag_prompts
        if first.train_prompts:
            step, chunk = training_set.TRAINED_ON, self._probe(min(prompts, first.train_prompts)).whole()
        elif first.pairing.task.code:
            step = max(first.steps_before + self._step - 1, 0)
            chunk = replace(self._probe(prompts).whole(), first=first["batch"])
        else:
            return [PromptLosses(*(own[name] for name in PromptLosses._fields)) for own in self._on_fresh_prompts]
        trial = for_each_seed(partial(training_set.draw_against_constant, first.task, step), self._cells, chunk)
        return [PromptLosses(**own) for own in self._measure(trial)]

    def early_and_late(self, place: int) -> Iterable[NDArray[Any]]:
        """Both are empty for a task that has not asked for the flag `no_context`."""
        task = self._cells[place].task
        if type(task).early_and_late is not Task.early_and_late:
            probe = self._stack.predictor(self._indices[place], self._flag_prompts)
            return [losses.numpy(force=True) for losses in task.early_and_late(probe)]
        return context.early_and_late(self._on_fresh_prompts[place]) if task.learns_in_context else np.empty((2, 0))

    def has_no_nearest(self, place: int) -> bool:
        return not self._has_all_baselines(self._cells[place].task) or self.prompt_losses[place].at_chance


def has_no_nearest(stack: Stack, step: int) -> bool:
    """Whether no baseline is to be named the nearest to the stack's one model."""
    return _StackEvaluation(stack, {0: {}}, step).has_no_nearest(0)


def evaluate_stack(
    stack: Stack, losses: Mapping[int, NDArray[np.float32]], step: int, version: str
) -> Iterator[tuple[int, CellEvaluation]]:
    """`losses` has the training losses of each model that is to be tested, by its place in the stack."""
    groups: dict[Hashable, dict[int, dict[Any, Task]]] = defaultdict(dict)
    for index in losses:
        cell = stack.cells[index]
        plan = cell.task.plan_conditions(cell["seed"])
        kind = cell.task if cell.train_prompts else kind_of(cell.task)  # only a task's own code draws a training set
        groups[kind, cell["test_prompts"], *plan][index] = plan
    for plans in groups.values():
        examination = _StackEvaluation(stack, plans, step)
        tests = [
            {"step": step, "version": version, **findings._asdict()} for findings in examination.evaluation_results()
        ]
        blown_up = [False] * len(tests)
        for place, (index, test) in enumerate(zip(plans, tests)):
            if distance_columns(test["tables"]["results"]):
                test[NO_NEAREST] = examination.has_no_nearest(place)
            if step == stack.cells[0]["steps"]:
                own = examination.prompt_losses[place]
                test["marks"] = own.convergence_flags(losses[index], *examination.early_and_late(place))
                blown_up[place] = own.has_blown_up(losses[index])
        all_finite = examination.witness.all_finite.tolist()
        for place, index in enumerate(plans):
            sample = partial(examination.witness.sample, place)
            yield index, CellEvaluation(tests[place], all_finite[place], blown_up[place], sample)
