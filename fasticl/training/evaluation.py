"""Evaluates the models of a stack together, so that the number of PyTorch ops does not grow with their number.

In this module, `index` is a model's index in the stack, and `position` is its index among the models that are being
evaluated together.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fasticl.backends.plain_copies import with_copies
from fasticl.backends.stack import Stack
from fasticl.backends.stacked_evaluation import draw_together, evaluation_key, for_each_seed
from fasticl.settings.schema import NO_NEAREST, TRAIN_SET, TRAIN_SET_SCORES, distance_columns
from fasticl.tasks import context, training_set
from fasticl.tasks.base import EvaluationResults, Task
from fasticl.tasks.conditions import measure_conditions
from fasticl.tasks.evaluation import Chunk, EvaluationBatch, Predictor, run_evaluations
from fasticl.tasks.hooks import takes, task_context
from fasticl.training.convergence import MIN_PROMPTS, PromptLosses

_COMPARED_PROMPTS = 48  # the number of test prompts on which a user-defined model is compared with PyTorch
_TRIAL_MODELS, _TRIAL_PROMPTS = 3, 4  # three models are the fewest that are evaluated under vmap


class CellEvaluation(NamedTuple):
    """The result of evaluating one cell at one step."""

    test: dict[str, Any]  # an entry for `Record.tests`. At the last step, its "marks" are the convergence flags
    all_finite: bool  # whether all the model's outputs were finite
    has_blown_up: bool  # see `PromptLosses.has_blown_up`. It is checked only at the last step
    sample: Callable[[], tuple[Tensor, Tensor]]  # returns a few prompts and their outputs; user-defined models only


def _is_finite(outputs: Tensor, classes: bool) -> Tensor:
    """Returns whether the outputs are finite for each model and prompt, [M, B].

    For classes, only the largest logit must be finite. Logits may be enormous on out-of-distribution prompts, or -inf
    to rule a class out.
    """
    return (outputs.amax(-1).sum(2) if classes else outputs.square().sum((2, 3))).isfinite()


def _spread(count: int) -> Tensor:
    """Returns up to `_COMPARED_PROMPTS` indices that are evenly spaced over `range(count)`."""
    return torch.linspace(0, count - 1, min(count, _COMPARED_PROMPTS)).long()


class _CheckedPredictor:
    """Runs some of a stack's models, and tracks whether all their outputs are finite.

    For a user-defined model it also keeps a few inputs and outputs, which are later compared with PyTorch.
    """

    def __init__(self, stack: Stack, indices: list[int]) -> None:
        self._stack, self._indices = stack, indices
        self._keeps_samples = bool(stack.cells[indices[0]].pairing.model.code)
        self.all_finite = torch.ones(len(indices), dtype=torch.bool, device=stack.engine.device)
        self._kept: list[tuple[Tensor, ...]] = []

    def predict(self, inputs: Tensor) -> Tensor:
        """Returns the outputs on the device of `inputs`, which is the one on which the task runs."""
        return self._predict(inputs.to(self._stack.engine.device)).to(inputs.device)

    def _predict(self, inputs: Tensor) -> Tensor:
        outputs = self._stack.predict_each(self._indices, inputs)
        is_finite = _is_finite(outputs, self._stack.layout.classes)
        self.all_finite &= is_finite.all(1)
        if self._keeps_samples:
            spread = _spread(inputs.shape[1]).to(inputs.device)
            # Prefer prompts with non-finite outputs, and then evenly spaced ones.
            priority = 2 * ~is_finite + torch.zeros_like(is_finite).index_fill_(1, spread, True)
            rows = priority.topk(len(spread)).indices.sort().values
            models = torch.arange(len(rows), device=rows.device)[:, None]
            self._kept.append(tuple(tensor[models, rows] for tensor in (inputs, outputs, is_finite)))
        return outputs

    def sample(self, position: int) -> tuple[Tensor, Tensor]:
        """Returns a few inputs and outputs of one model: the non-finite ones if any, or else evenly spaced ones."""
        inputs, outputs, is_finite = (torch.cat([part[position] for part in parts]) for parts in zip(*self._kept))
        rows = _spread(len(inputs)) if is_finite.all() else (~is_finite).nonzero()[:_COMPARED_PROMPTS, 0]
        return inputs[rows], outputs[rows]


class _StackEvaluation:
    """One evaluation of a group of models that have the same evaluation conditions and numbers of prompts.

    `plans` maps each model's index to its conditions, as `Task.plan_conditions` returns them. `max_prompts`, if
    given, limits the number of prompts in each condition.
    """

    def __init__(self, stack: Stack, plans: dict[int, dict[Any, Task]], step: int, max_prompts: int = 0) -> None:
        self._max_prompts = max_prompts
        self._stack, self._indices, self._plans, self._step = stack, list(plans), list(plans.values()), step
        self._cells = [stack.cells[index] for index in plans]
        self.checked = _CheckedPredictor(stack, self._indices)
        # Cached because it may draw prompts, and the cells of one configuration share a task.
        self._has_all_baselines = cache(lambda task: task.has_all_baselines())

    def _predictor(self, prompts: int) -> Predictor:
        prompts = min(prompts, self._max_prompts or prompts)
        return self._stack.predictor(self._indices[0], prompts)._replace(predict=self.checked.predict)

    def _draw(self, conditions: Sequence[Task] | None, chunk: Chunk) -> EvaluationBatch:
        """Draws a batch for each model from its evaluation condition, or the prompts for the flags if given None."""
        return draw_together(self._cells, conditions, chunk, self._stack.samplers)

    def evaluation_results(self) -> list[EvaluationResults]:
        """Evaluates the models on all their conditions, and returns each model's tables and scores."""
        first, layout = self._cells[0], self._stack.layout
        draws = {key: partial(self._draw, [plan[key] for plan in self._plans]) for key in self._plans[0]}
        predictor = self._predictor(first["test_prompts"])._replace(takes_whole_sets=not self._max_prompts)
        predictor = with_copies(predictor, self._stack, self._indices, stacked=True)
        totals = measure_conditions(self._plans[0], draws, layout, predictor, first.task.test_on, stacked=True)
        results = [cell.task.evaluation_results(total, cell["seed"]) for cell, total in zip(self._cells, totals)]
        if first.train_prompts and first.data_seed is None:
            self._add_training_set(results, first.train_prompts)
        return results

    def _training_loss(self, step: int, prompts: int) -> list[float]:
        """Returns each model's loss on prompts of a finite training set, or on prompts that are held out from it.

        `step` chooses between the two: it is `training_set.TRAINED_ON` or `training_set.HELD_OUT`.
        """
        draw = partial(
            for_each_seed, partial(training_set.draw_evaluation_batch, self._cells[0].task, step), self._cells
        )
        totals = run_evaluations({step: draw}, self._stack.layout, self._predictor(prompts), "all", stacked=True)
        return [total[step].means["loss"] for total in totals]

    def _add_training_set(self, results: list[EvaluationResults], size: int) -> None:
        """Adds each model's losses on its finite training set and on held-out prompts to its results."""
        prompts = self._cells[0]["test_prompts"]
        trained_on = self._training_loss(training_set.TRAINED_ON, min(size, prompts))
        for result, *losses in zip(results, trained_on, self._training_loss(training_set.HELD_OUT, prompts)):
            scores = dict(zip(TRAIN_SET_SCORES, losses))
            result.tables[TRAIN_SET] = {name: [loss] for name, loss in scores.items()}
            result.scores.update(scores | result.scores)

    @cached_property
    def _flag_prompts(self) -> int:
        """The number of prompts from which the convergence flags are computed."""
        first = self._cells[0]
        prompts = max(first["test_prompts"], min(MIN_PROMPTS, 16 * first["batch"]))
        return min(prompts, max(first.layout.test_chunk, MIN_PROMPTS))

    def _measure(self, batch: EvaluationBatch) -> list[dict[str, NDArray[Any]]]:
        """Runs the models on the batch, and returns each model's per-prompt measurements."""
        measured = batch.measure(self.checked.predict(batch.inputs))
        arrays = {name: values.numpy(force=True) for name, values in measured.items()}
        return [dict(zip(arrays, row)) for row in zip(*arrays.values())]

    @cached_property
    def _on_fresh_prompts(self) -> list[dict[str, NDArray[Any]]]:
        return self._measure(self._draw(None, self._predictor(self._flag_prompts).whole()))

    @cached_property
    def prompt_losses(self) -> list[PromptLosses]:
        """Each model's losses on prompts from its training distribution.

        With a finite training set, they are prompts of that set, because a model that memorises it has learned
        something. A user-defined task may draw different prompts in evaluation than in training, so it supplies the
        training prompts that follow the batch of the last step.
        """
        first, prompts = self._cells[0], self._flag_prompts
        if first.train_prompts:
            step, chunk = training_set.TRAINED_ON, self._predictor(min(prompts, first.train_prompts)).whole()
        elif first.pairing.task.code:
            step = max(first.steps_before + self._step - 1, 0)
            chunk = replace(self._predictor(prompts).whole(), first=first["batch"])
        else:
            return [
                PromptLosses(*(measured[name] for name in PromptLosses._fields)) for measured in self._on_fresh_prompts
            ]
        batch = for_each_seed(partial(training_set.draw_against_constant, first.task, step), self._cells, chunk)
        return [PromptLosses(**measured) for measured in self._measure(batch)]

    def early_and_late(self, position: int) -> Iterable[NDArray[Any]]:
        """Returns one model's per-prompt losses with little context and with much.

        Both are empty if the task does not use the flag `no_context`.
        """
        task = self._cells[position].task
        if type(task).early_and_late is not Task.early_and_late:
            predictor = self._stack.predictor(self._indices[position], self._flag_prompts)
            with task_context(task) as exempt:  # the model may be on the GPU
                predictor = predictor._replace(predict=exempt(predictor.predict))
                return [losses.numpy(force=True) for losses in task.early_and_late(predictor)]
        return context.early_and_late(self._on_fresh_prompts[position]) if task.learns_in_context else np.empty((2, 0))

    def has_no_nearest(self, position: int) -> bool:
        """Whether the model gets no nearest baseline, because it is at chance or its task lacks some baselines."""
        return not self._has_all_baselines(self._cells[position].task) or self.prompt_losses[position].at_chance


def has_no_nearest(stack: Stack, step: int) -> bool:
    """Whether the stack's only model gets no nearest baseline. See `_StackEvaluation.has_no_nearest`."""
    return _StackEvaluation(stack, {0: {}}, step).has_no_nearest(0)


def _group_plans(stack: Stack, indices: Iterable[int]) -> list[dict[int, dict[Any, Task]]]:
    """Groups the models that can be evaluated together. A group maps each model's index to its conditions."""
    groups: dict[Hashable, dict[int, dict[Any, Task]]] = defaultdict(dict)
    for index in indices:
        cell = stack.cells[index]
        plan = cell.task.plan_conditions(cell["seed"])
        # Only a task's own code draws a training set.
        kind = cell.task if cell.train_prompts else evaluation_key(cell.task)
        alone = index if takes(cell.task, "test_metrics", "model") else None
        groups[kind, cell.data_seed, alone, cell["test_prompts"], *plan][index] = plan
    return list(groups.values())


def try_evaluation(stack: Stack) -> None:
    """Runs every part of the last evaluation on a few models and prompts, so that a fault shows before training."""
    for plans in _group_plans(stack, range(min(len(stack.cells), _TRIAL_MODELS))):
        evaluation = _StackEvaluation(stack, plans, stack.cells[0]["steps"], _TRIAL_PROMPTS)
        evaluation.evaluation_results()
        evaluation.has_no_nearest(0)
        evaluation.early_and_late(0)


def evaluate_stack(
    stack: Stack, losses: Mapping[int, NDArray[np.float32]], step: int, version: str
) -> Iterator[tuple[int, CellEvaluation]]:
    """Evaluates some of a stack's models at `step`, and yields each one's index and result.

    `losses` maps the index of each model to evaluate to its training losses. `version` is that of the task's evaluation
    code, and is stored with the results.
    """
    for plans in _group_plans(stack, losses):
        evaluation = _StackEvaluation(stack, plans, step)
        entries = [{"step": step, "version": version, **result._asdict()} for result in evaluation.evaluation_results()]
        blown_up = [False] * len(entries)
        for position, (index, entry) in enumerate(zip(plans, entries)):
            if distance_columns(entry["tables"]["results"]):
                entry[NO_NEAREST] = evaluation.has_no_nearest(position)
            if step == stack.cells[0]["steps"]:
                prompt_losses = evaluation.prompt_losses[position]
                entry["marks"] = prompt_losses.convergence_flags(losses[index], *evaluation.early_and_late(position))
                blown_up[position] = prompt_losses.has_blown_up(losses[index])
        all_finite = evaluation.checked.all_finite.tolist()
        for position, index in enumerate(plans):
            sample = partial(evaluation.checked.sample, position)
            yield index, CellEvaluation(entries[position], all_finite[position], blown_up[position], sample)
