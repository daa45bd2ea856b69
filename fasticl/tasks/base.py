"""The `Task` base class, which both the built-in tasks and user-defined tasks subclass."""

import copy
import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import torch
from torch import Tensor

from fasticl.errors import SettingsError, UserCodeError
from fasticl.settings.schema import SKIPPED, TableForm, Tables, free_name, named_scores
from fasticl.settings.setting import option_name
from fasticl.tasks import context, metrics
from fasticl.tasks.conditions import measure_conditions
from fasticl.tasks.datasets import TRAIN, Datasets, datasets_of, draw_from
from fasticl.tasks.eval_options import TaskEvalOptions
from fasticl.tasks.evaluation import Chunk, EvaluationBatch, Predictor, Trace, stack_rows
from fasticl.tasks.generation import fault_in_generation
from fasticl.tasks.heads import head_scores
from fasticl.tasks.hooks import generates, has_datasets, hook_error, is_built_in, task_context, user_loss
from fasticl.tasks.prompts import (
    Layout,
    Prompts,
    fault_in_shapes,
    fault_in_sharing,
    fault_in_values,
    layout_of,
    position_losses,
    standardised,
    zero_masked_targets,
)
from fasticl.tasks.random import Random
from fasticl.tasks.scoring import Totals
from fasticl.tasks.task_check import checked_layout
from fasticl.usercode.tracebacks import explain_user_errors
from fasticl_kernels.philox import Stream

# The documented class attributes that are never settings, even if a subclass annotates them.
CLASS_ATTRIBUTES = ("phases", "otherwise", "threshold", "higher_is_better", "may_look_ahead", "learns_in_context")
_NOT_SETTINGS = ("axes", *CLASS_ATTRIBUTES)  # `usercode.reachable` needs the same names, and cannot import this layer


class EvaluationResults(NamedTuple):
    """One model's evaluation: its tables, which include 'results', and the scores for phases and boundaries."""

    tables: Tables
    scores: dict[str, float]


class _LossesByCondition(dict[Any, float]):
    """The argument of `Task.scores`. It lists each condition's loss, and also looks up CONDITION_COLUMN."""

    named: dict[str, float]
    is_partial = False  # whether some columns could not be measured

    def __missing__(self, name: str) -> float:
        return self.named.get(name, math.nan) if self.is_partial else self.named[name]


def weight_notes(prompts: Prompts, row: int) -> list[str]:
    """Returns a note for each read position of one prompt, which is empty if its weight in the loss is 1."""
    mask = [1] * prompts.targets.shape[1] if prompts.mask is None else prompts.mask[row].tolist()
    return ["" if weight == 1 else f"  (weight {weight:g})" if weight else "  (not in the loss)" for weight in mask]


@dataclass_transform(kw_only_default=True)
class Task:
    """The base class of a task, which generates the prompts that a model is trained and evaluated on.

    Subclass it and write `sample`, which draws prompts, or `datasets`, which returns data from any code or file. Each
    annotated field with a default is a setting, which you can sweep in a `Grid` or on the command line. A subclass is a
    keyword-only dataclass, so it needs no `__init__`.

    Override `tests` to evaluate on other prompts than the training ones. To get a phase diagram, set the class
    attributes `phases`, `threshold` and `otherwise`.

    Example:
        The model must output the mean of the numbers that it has seen so far:

        >>> class RunningMean(fasticl.Task):
        ...     length: int = 8
        ...     scale: float = 1.0
        ...     phases = {"extrapolates": "larger"}
        ...
        ...     def sample(self, rng):
        ...         x = self.scale * rng.normal(self.length, 1)  # [count, length, 1]
        ...         return fasticl.Prompts(x, x.cumsum(1) / x.new_ones(x.shape).cumsum(1))
        ...
        ...     def tests(self):
        ...         return {"train": self, "larger": self.replace(scale=2 * self.scale)}
        >>> RunningMean(length=4).tests()["larger"]
        RunningMean(length=4, scale=2.0)
    """

    axes: ClassVar[tuple[str, ...]] = ()  # settings that are columns of every table, even if they are not swept
    phases: ClassVar[dict[str, str]] = {}  # phase -> score
    otherwise: ClassVar[str] = "neither"
    threshold: ClassVar[float] = 0.01
    test_on: ClassVar[str] = "last"  # results use the "last" position with a non-zero weight, or "all" of them
    generate: ClassVar[bool] = False  # whether tests feed the model its own greedy outputs, and report `exact_match`
    higher_is_better: ClassVar[tuple[str, ...]] = ()  # names of custom metrics and scores; accuracy is implied
    may_look_ahead: ClassVar[bool] = False  # True if later tokens reveal no target, so a model need not be causal
    learns_in_context: ClassVar[bool] = False  # whether the loss should fall along a prompt, for the flag `no_context`
    table_form: ClassVar[TableForm] = TableForm()  # only built-in tasks change this

    _trained: "Task | None" = None  # in an evaluation condition, the task that the model was trained on
    _cell_datasets: Datasets | None = None  # for a task with `datasets`, those of its cell's seed
    _dataset_name: str = TRAIN  # the one of them that it draws from

    def __init_subclass__(cls) -> None:
        annotations = inspect.get_annotations(cls)
        cls.__annotations__ = {name: kind for name, kind in annotations.items() if name not in _NOT_SETTINGS}
        dataclass(cls, unsafe_hash=True, kw_only=True)

    def sample(self, rng: Random) -> Prompts:
        """Generates a batch of prompts. Every task must override this method, or else `datasets`.

        A prompt may depend only on the task's settings and on its own row of each call to `rng`. Do not use PyTorch's
        global generator, or a statistic of the batch.

        Args:
            rng: The source of all randomness. Each call on it returns one row for each prompt.

        Returns:
            `rng.count` prompts. Their shape must be the same in every call.

        Raises:
            UserCodeError: If the subclass does not override this method.
        """
        raise UserCodeError(
            f"{type(self).__name__} needs a method sample(self, rng) that returns fasticl.Prompts, or a method "
            "datasets(self) that returns its data."
        )

    def datasets(self) -> Mapping[str, Any]:
        """Returns a training set and any test sets. Override it in place of `sample`.

        fasticl calls it for each seed and each combination of the task's settings, after seeding the global generators
        of PyTorch, NumPy and Python. It pads the samples, and shuffles the training set anew for each pass.

        A sample is `(inputs, targets)`, `(inputs, targets, mask)`, or a dictionary with those keys and any extras. Its
        inputs are integers of shape [tokens], or floats of shape [tokens, features]. It has a target for each token, or
        a single target for its last token. An integer target of -100 is left out of the loss.

        Returns:
            A dictionary of sets by name, which must include `"train"`. Each name becomes an evaluation condition. A set
            is a list of samples, a map-style `torch.utils.data.Dataset`, or a tuple or dictionary of arrays that have
            one row for each sample.

        Example:
            >>> class Parity(fasticl.Task):
            ...     def datasets(self):
            ...         strings = [[int(bit) for bit in f"{number:b}"] for number in range(64)]
            ...         samples = [(bits, sum(bits) % 2) for bits in strings]
            ...         return {"train": samples[:32], "longer": samples[32:]}
            >>> list(Parity().tests())
            ['train', 'longer']
        """
        return {}

    def loss(self, outputs: Tensor, prompts: Prompts) -> Tensor:
        """Computes the loss at each read position, for training and for the `loss` column of the results.

        The training loss is the mean of these values, weighted by the prompts' mask.

        Args:
            outputs: The model's values or logits at the read positions, of shape [count, reads, outputs].
            prompts: The batch of prompts, with their targets and extras.

        Returns:
            A tensor of shape [count, reads]. The default is the cross-entropy for integer targets, and otherwise the
            mean squared error.
        """
        return position_losses(outputs, prompts.targets)

    def tests(self) -> "dict[str, Task]":
        """Defines the evaluation conditions.

        Returns:
            A dictionary from each condition's name to the task that generates its prompts, which is usually `self` or
            the result of `replace`. The name goes in the `test` column of the results. Its prompts may be longer
            than the training ones. The default is `{"train": self}`, or a condition for each of `datasets`.
        """
        if not has_datasets(type(self)):
            return {"train": self}
        datasets = datasets_of(self)
        return {name: draw_from(copy.copy(self), datasets, name) for name in datasets.summaries}

    def test_metrics(self, prompts: Prompts, outputs: Tensor) -> dict[str, Tensor]:
        """Computes further columns of the results. They are also computed for each baseline.

        To run the model yourself, for example with hooks that patch its activations, give your method a further
        parameter named `model`. It receives a copy of the `nn.Module`, on the CPU and in eval mode. The method is then
        not called for the baselines.

        Args:
            prompts: A batch of test prompts.
            outputs: The model's values or logits at the read positions, of shape [count, reads, outputs].

        Returns:
            A dictionary from each column's name to a tensor of shape [count, reads] or [count], which fasticl averages.
            The default is empty.
        """
        return {}

    def test_baselines(self, prompts: Prompts) -> dict[str, Tensor]:
        """Computes the predictions of other methods, to compare the model with.

        Each baseline adds its own version of every column, such as `loss_bigram`, and its distance from the model.

        To see the training pool, give your method a further parameter named `pool`. In every evaluation condition, it
        receives a `Random` with one row for each member of the first finite pool that the training task draws from.
        Make the same calls on it that `sample` makes on `rng.pool(n)`. It is `None` if there is no finite pool, or if
        that pool has more than 4,096 members.

        Args:
            prompts: A batch of test prompts.

        Returns:
            A dictionary from each baseline's name to its values or logits, of shape [count, reads, outputs] like the
            model's. The default is empty.
        """
        return {}

    def probe_heads(self, prompts: Prompts, trace: Trace) -> dict[str, Any]:
        """Scores each attention head, for `fasticl eval --probe heads`.

        To add a probe, define a method `probe_NAME` with the same parameters. Each value that it returns is a tensor of
        shape [count], or a list with a tensor of shape [count] or [count, heads] for each layer. fasticl averages the
        values over the prompts, and ignores NaN. A probe may have a further parameter `model`, as `test_metrics` may.

        Args:
            prompts: A batch of prompts like the training ones.
            trace: The model's forward pass on those prompts, with the attributes `output`, `hidden` and `attention`.

        Returns:
            The scores `induction`, `previous_token` and `entropy`, each a list with a tensor of shape [count, heads]
            for each attention layer.
        """
        return head_scores(prompts, trace.attention)

    def scores(self, losses: dict[str, float]) -> dict[str, float]:
        """Computes further scores, which `phases` and criteria can name.

        Args:
            losses: The loss in each evaluation condition, by name. You can also index it with `CONDITION_COLUMN` for
                any other column of the results, and with `CONDITION_error` for 1 minus the accuracy.

        Returns:
            A dictionary from each score's name to its value. The default is `losses` itself.
        """
        return losses

    def replace(self, **settings: Any) -> Any:
        """Copies the task with some settings changed, for use as an evaluation condition.

        Args:
            **settings: The new value of each setting to change.

        Returns:
            A task of the same class. Its baselines still receive the pool of the task that the model was trained on.
        """
        changed = dataclasses.replace(self, **settings)  # type: ignore[type-var]
        if has_datasets(type(self)):
            draw_from(changed, datasets_of(self).with_settings_of(changed), self._dataset_name)
        return self._as_condition(changed)

    def _as_condition(self, condition: "Task") -> "Task":
        """Records in `condition` which task the model was trained on, and returns it."""
        condition._trained = self._trained or self  # noqa: SLF001
        return condition

    def layout(self) -> Layout:
        """Finds the shape of the prompts by sampling some.

        It also dry-runs every evaluation condition, which finds most faults of a user-defined task before training.
        """
        return checked_layout(self)

    def draw(self, rng: Random, layout: Layout | None = None) -> Prompts:
        """Calls `sample`, validates the prompts, and converts them to the dtypes and device that the backends take."""
        if has_datasets(type(self)):  # they were validated as they were loaded
            return datasets_of(self).rows(self._dataset_name, rng._index)  # noqa: SLF001
        with (
            explain_user_errors(type(self), "sample"),
            task_context(self),
            torch.device(rng.device) if rng.device.type != "cpu" else torch.no_grad(),
        ):
            prompts = self.sample(rng)
        # The test suite checks the values of built-in tasks, so they are not checked again at every step.
        built_in = is_built_in(self)
        if fault := fault_in_shapes(prompts, rng.count):
            raise hook_error(self, "sample", fault)
        if not built_in and (fault := fault_in_values(prompts := zero_masked_targets(prompts))):
            raise hook_error(self, "sample", fault)
        if not built_in and (fault := fault_in_sharing(prompts, rng)):
            raise hook_error(self, "sample", fault)
        if layout is not None and layout_of(prompts) != layout:
            raise hook_error(
                self,
                "sample",
                f"changed shape, from {layout.describe()} to {layout_of(prompts).describe()}. "
                "Pad the prompts to one shape, and use mask to leave the padding out of the loss",
            )
        return standardised(prompts, rng.device)

    def _largest_pool(self) -> int:
        """Returns the size of the largest pool that `test_baselines` receives. A baseline's cost grows with it."""
        return 4096

    def has_all_baselines(self) -> bool:
        """Returns False if the pool is too large for the baselines that use it. No baseline is then called nearest."""
        if "pool" not in inspect.signature(self.test_baselines).parameters:
            return True
        self.draw(rng := Random(0, Stream.TRAIN, range(1), 1))
        return rng.first_pool(self._largest_pool()) is not None or not rng._pools  # noqa: SLF001

    def _baselines(self, prompts: Prompts, chunk: Chunk) -> dict[str, Tensor]:
        """Calls `test_baselines`, and passes it the training pool if it has a parameter `pool`."""
        arguments = {}
        if "pool" in inspect.signature(self.test_baselines).parameters:
            rng = chunk.source(chunk.seed, Stream.TRAIN, range(1), 1, device=chunk.device)
            (self._trained or self).draw(rng)
            arguments["pool"] = rng.first_pool(self._largest_pool())
        with explain_user_errors(type(self), "test_baselines"), task_context(self), torch.device(chunk.device):
            return dict(self.test_baselines(prompts, **arguments))

    def evaluate(self, predictor: Predictor, layout: Layout) -> EvaluationResults:
        """Evaluates one model in every condition.

        A built-in task customises this by overriding `plan_conditions`, `draw_condition` and `tabulate_conditions`.
        """
        conditions = self.plan_conditions(predictor.seed)
        draws = {key: condition.draw_condition for key, condition in conditions.items()}
        (totals,) = measure_conditions(conditions, draws, layout, predictor, self.test_on)
        return self.evaluation_results(totals, predictor.seed)

    def evaluation_results(self, totals: dict[Any, Totals], seed: int) -> EvaluationResults:
        """Tabulates one model's totals, and adds the columns `token` and `skipped` where they are needed."""
        layouts = {str(key): each.layout for key, each in totals.items() if each.layout and not each.layout.picks}
        reasons = [each.skipped or None for each in totals.values()]
        evaluated = self.tabulate_conditions(totals, seed)
        results, positions = evaluated.tables["results"], evaluated.tables.get("positions", {})
        is_shifted = any(layout.reads != range(len(layout.reads)) for layout in layouts.values())
        if is_shifted and layouts.keys() >= set(positions.get("test", [None])):
            tokens = [layouts[test].reads[read] for test, read in zip(positions["test"], positions["position"])]
            positions.setdefault("token", tokens)
        if any(reasons):  # a built-in task has other rows than conditions, but skips them all or none
            rows = len(next(iter(results.values())))
            results[free_name(SKIPPED, results)] = reasons if len(reasons) == rows else reasons[:1] * rows
        return evaluated

    def plan_conditions(self, seed: int) -> "dict[Any, Task]":
        """Returns a task for each evaluation condition, under the key that `tabulate_conditions` will receive."""
        with explain_user_errors(type(self), "tests"), task_context(self):
            conditions = self.tests()
        if (
            not isinstance(conditions, dict)
            or not conditions
            or not all(isinstance(condition, Task) for condition in conditions.values())
        ):
            raise hook_error(self, "tests", "must return a dict of names and tasks, like {'train': self}")
        return {name: self._as_condition(copy.copy(condition)) for name, condition in conditions.items()}

    def named_conditions(self, seed: int) -> "dict[str, Task]":
        """Returns the evaluation conditions under their names in the table of results, for `Run.prompts`."""
        return {str(name): condition for name, condition in self.plan_conditions(seed).items()}

    def draw_test_prompts(self, rng: Random) -> Prompts:
        """Draws the prompts that this task is evaluated on, if it is one of `named_conditions`."""
        return self.draw(rng)

    def draw_condition(self, chunk: Chunk) -> EvaluationBatch:
        """Draws one chunk of this condition's prompts, with the function that measures a model's outputs on them."""
        prompts = self.draw(chunk.random())
        if generates(self) and (fault := fault_in_generation(prompts)):
            raise hook_error(self, "datasets" if has_datasets(type(self)) else "sample", fault)
        return EvaluationBatch(prompts.packed, prompts.mask, partial(metrics.measure, self, prompts, chunk))

    def tabulate_conditions(self, totals: dict[Any, Totals], seed: int) -> EvaluationResults:
        """Builds one model's tables and scores from the totals of the conditions that `plan_conditions` returned."""
        rows = [{"test": str(name), **total.means} for name, total in totals.items()]
        if any(row.keys() != rows[0].keys() for row in rows):
            raise hook_error(self, "tests", "must give the same metrics and baselines for every evaluation condition")
        positions = [{"test": str(name), **row} for name, total in totals.items() for row in total.by_position()]
        tables = {"results": stack_rows(rows), "positions": stack_rows(positions)}

        losses = _LossesByCondition(zip(totals, tables["results"]["loss"]))
        losses.named = named_scores(tables["results"], "test")
        losses.is_partial = all(total.is_partial for total in totals.values())
        with explain_user_errors(type(self), "scores"), task_context(self):
            return EvaluationResults(tables, {str(name): float(score) for name, score in self.scores(losses).items()})

    def early_and_late(self, probe: Predictor) -> tuple[Tensor, Tensor]:
        """Measures the loss with little context and with much, for the convergence flag `no_context`.

        By default, these are the mean losses over the first and the last quarter of the positions that count, on
        prompts like the training ones. If some baselines improve along the prompt, the lowest of their late losses is
        subtracted from both. If prompts have only one such position, the loss of the best constant prediction takes the
        place of the early loss.

        Override this method if the start and the end of your prompts do not represent little and much context.
        Overriding it turns the flag on, as `learns_in_context` does.

        Args:
            probe: The trained model. `probe.random()` returns a `Random` to sample prompts with, and
                `probe.predict(prompts.packed)` returns the model's outputs, of shape [count, reads, outputs].

        Returns:
            Two tensors with one entry for each prompt: its loss with little context, and its loss with much.
        """
        batch = self.draw_convergence_batch(probe.whole())
        measured = batch.measure(probe.predict(batch.inputs))
        early, late = context.early_and_late({name: values.numpy(force=True) for name, values in measured.items()})
        return torch.from_numpy(early), torch.from_numpy(late)

    def draw_convergence_batch(self, chunk: Chunk) -> EvaluationBatch:
        """Draws prompts like the training ones, with the function that measures what the convergence flags need."""
        prompts = self.draw(chunk.random())

        def measure(outputs: Tensor) -> dict[str, Tensor]:
            baselines = list(self._baselines(prompts, chunk).values())
            return context.measure_context(prompts, outputs, baselines, user_loss(self, prompts))

        return EvaluationBatch(prompts.packed, None, measure)

    def parse_eval_options(
        self, given: Mapping[str, Any], baselines: tuple[str, ...], tasks: Sequence["Task"], task_name: str
    ) -> TaskEvalOptions:
        """Parses and validates the options of `fasticl eval` that the general code does not know.

        `tasks` has the task of each cell that will be evaluated, and `task_name` is the name that `--task` gave.
        """
        if given:
            raise SettingsError(
                f"{option_name(next(iter(given)))} is an option for the built-in regression tasks. For {task_name}, "
                "evaluate under other values of its own settings, with --set KEY=VALUES."
            )
        return TaskEvalOptions()

    def check_seed(self, seed: int) -> None:
        """Raises SettingsError if the task's settings cannot be used with this seed."""

    def format_prompt(self, prompts: Prompts, row: int) -> str:
        """Formats one prompt of a batch as text, for `fasticl sample`."""

        def text(value: Tensor) -> str:
            numbers = [f"{x:+.3f}" if isinstance(x, float) else str(x) for x in value.flatten().tolist()]
            return numbers[0] if len(numbers) == 1 else f"({', '.join(numbers)})"

        reads = layout_of(prompts).reads if isinstance(prompts.read, slice) else prompts.read[row].tolist()
        target_texts = {
            t: f"  ->  {text(target)}{note}"
            for t, target, note in zip(reads, prompts.targets[row], weight_notes(prompts, row))
        }
        return "\n".join(
            f"{t:4}  {text(token)}{target_texts.get(t, '')}" for t, token in enumerate(prompts.inputs[row])
        )
