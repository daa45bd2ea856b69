"""The `Task` base class, which both the built-in tasks and user-defined tasks subclass."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import torch
from torch import Tensor

from fasticl.errors import SettingsError, UserCodeError
from fasticl.settings.schema import TableForm, Tables, free_name, named_scores
from fasticl.settings.setting import option_name
from fasticl.tasks import context
from fasticl.tasks.eval_options import TaskEvalOptions
from fasticl.tasks.evaluation import (
    Chunk,
    EvaluationBatch,
    Predictor,
    Trace,
    placeholder_predictor,
    run_evaluations,
    stack_rows,
)
from fasticl.tasks.heads import head_scores
from fasticl.tasks.prompts import (
    Layout,
    Prompts,
    fault_in_shapes,
    fault_in_sharing,
    fault_in_values,
    layout_of,
    zero_masked_targets,
)
from fasticl.tasks.random import Random
from fasticl.tasks.scoring import Totals, distance, standard_metrics
from fasticl.usercode.gpu_names import NAMES_A_GPU, cpu_for_gpu
from fasticl.usercode.tracebacks import explain_user_errors, method_location
from fasticl_kernels.philox import Stream

# The documented class attributes that are never settings, even if a subclass annotates them.
CLASS_ATTRIBUTES = ("phases", "otherwise", "threshold", "higher_is_better", "may_look_ahead", "learns_in_context")
_NOT_SETTINGS = ("axes", *CLASS_ATTRIBUTES)  # `usercode.reachable` needs the same names, and cannot import this layer
_COLUMNS = ("test", "position", "step", "seed", "model", "loss", "loss_se", "accuracy", "error")
_MAX_NUMBERS = 1 << 27  # in one prompt and its outputs; an evaluation holds at least 16 prompts at a time


class EvaluationResults(NamedTuple):
    """One model's evaluation: its tables, which include 'results', and the scores for phases and boundaries."""

    tables: Tables
    scores: dict[str, float]


class _LossesByCondition(dict[Any, float]):
    """The argument of `Task.scores`. It lists each condition's loss, and also looks up CONDITION_COLUMN."""

    named: dict[str, float]

    def __missing__(self, name: str) -> float:
        return self.named[name]


def is_built_in(task: "Task") -> bool:
    """Returns whether the task's class is one of fasticl's. A user's subclass of such a class is not."""
    return type(task).__module__.startswith("fasticl.")


def task_context(task: "Task") -> AbstractContextManager[Any]:
    """Returns the context in which a task's methods run. If the task names a GPU, that is `cpu_for_gpu`."""
    return cpu_for_gpu(type(task._trained or task) in NAMES_A_GPU)  # noqa: SLF001


def weight_notes(prompts: Prompts, row: int) -> list[str]:
    """Returns a note for each read position of one prompt, which is empty if its weight in the loss is 1."""
    mask = [1] * prompts.targets.shape[1] if prompts.mask is None else prompts.mask[row].tolist()
    return ["" if weight == 1 else f"  (weight {weight:g})" if weight else "  (not in the loss)" for weight in mask]


@dataclass_transform(kw_only_default=True)
class Task:
    """The base class of a task, which generates the prompts that a model is trained and evaluated on.

    Subclass it and write `sample`. Each annotated field with a default is a setting, which you can sweep in a `Grid` or
    on the command line. A subclass is a keyword-only dataclass, so it needs no `__init__`.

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
    higher_is_better: ClassVar[tuple[str, ...]] = ()  # names of custom metrics and scores; accuracy is implied
    may_look_ahead: ClassVar[bool] = False  # True if later tokens reveal no target, so a model need not be causal
    learns_in_context: ClassVar[bool] = False  # whether the loss should fall along a prompt, for the flag `no_context`
    table_form: ClassVar[TableForm] = TableForm()  # only built-in tasks change this

    _trained: "Task | None" = None  # in an evaluation condition, the task that the model was trained on

    def __init_subclass__(cls) -> None:
        annotations = inspect.get_annotations(cls)
        cls.__annotations__ = {name: kind for name, kind in annotations.items() if name not in _NOT_SETTINGS}
        dataclass(cls, unsafe_hash=True, kw_only=True)

    def sample(self, rng: Random) -> Prompts:
        """Generates a batch of prompts. Every task must override this method.

        A prompt may depend only on the task's settings and on its own row of each call to `rng`. Do not use PyTorch's
        global generator, or a statistic of the batch.

        Args:
            rng: The source of all randomness. Each call on it returns one row for each prompt.

        Returns:
            `rng.count` prompts. Their shape must be the same in every call.

        Raises:
            UserCodeError: If the subclass does not override this method.
        """
        raise UserCodeError(f"{type(self).__name__} needs a method sample(self, rng) that returns fasticl.Prompts.")

    def tests(self) -> "dict[str, Task]":
        """Defines the evaluation conditions.

        Returns:
            A dictionary from each condition's name to the task that generates its prompts, which is usually `self` or
            the result of `replace`. The name goes in the `test` column of the results. The default is `{"train":
            self}`.
        """
        return {"train": self}

    def test_metrics(self, prompts: Prompts, outputs: Tensor) -> dict[str, Tensor]:
        """Computes further columns of the results. They are also computed for each baseline.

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
        values over the prompts, and ignores NaN.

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
        return self._as_condition(dataclasses.replace(self, **settings))  # type: ignore[type-var]

    def _as_condition(self, condition: "Task") -> "Task":
        """Records in `condition` which task the model was trained on, and returns it."""
        condition._trained = self._trained or self  # noqa: SLF001
        return condition

    def layout(self) -> Layout:
        """Finds the shape of the prompts by sampling some.

        It also dry-runs every evaluation condition, which finds most faults of a user-defined task before training.
        """
        layout = layout_of(self.draw(Random(0, Stream.TRAIN, range(1), 5)))
        if layout.numbers > _MAX_NUMBERS:
            raise SettingsError(
                f"One prompt of {type(self).__name__} and its outputs hold {layout.numbers:,} numbers, but the limit "
                f"is {_MAX_NUMBERS:,}. Use a smaller vocabulary, or read fewer positions."
            )
        for condition in self.plan_conditions(0).values():
            condition.draw(Random(0, Stream.TEST, range(1), 3), layout)
        self._check_score_names(self.evaluate(placeholder_predictor(layout, 3), layout))
        return layout

    def _check_score_names(self, evaluated: EvaluationResults) -> None:
        """Refuses score names that collide, and a phase that names a score which does not exist."""
        for score in evaluated.scores:
            if score in ("seed", "model", "phase", *vars(self)):
                raise self._fault(f"uses the name '{score}', which is also a setting or a column. Rename it", "tests")
        results = evaluated.tables["results"]
        derived = [f"{test}_{column}" for test in results["test"] for column in results]
        for score in derived:
            if derived.count(score) > 1:
                raise self._fault(
                    f"has two conditions whose metrics both make the score '{score}'. Rename one", "tests"
                )
        scores = evaluated.scores | named_scores(results, "test")
        for score in self.phases.values():
            if score not in scores:
                name = type(self).__name__
                raise UserCodeError(f"{name}.phases names '{score}', but the scores are: {', '.join(scores)}.")

    def _fault(self, what: str, method: str = "sample") -> UserCodeError:
        """Builds an error that starts with the file and line of one of the task's methods."""
        return UserCodeError(f"{method_location(type(self), method)} {what}.")

    def draw(self, rng: Random, layout: Layout | None = None) -> Prompts:
        """Calls `sample`, validates the prompts, and converts them to the dtypes and device that the backends take."""
        with (
            explain_user_errors(type(self), "sample"),
            task_context(self),
            torch.device(rng.device) if rng.device.type != "cpu" else torch.no_grad(),
        ):
            prompts = self.sample(rng)
        # The test suite checks the values of built-in tasks, so they are not checked again at every step.
        built_in = is_built_in(self)
        if fault := fault_in_shapes(prompts, rng.count):
            raise self._fault(fault)
        if not built_in and (fault := fault_in_values(prompts := zero_masked_targets(prompts))):
            raise self._fault(fault)
        if not built_in and (fault := fault_in_sharing(prompts, rng)):
            raise self._fault(fault)
        if layout is not None and layout_of(prompts) != layout:
            raise self._fault(
                f"changed shape, from {layout.describe()} to {layout_of(prompts).describe()}. "
                "Pad the prompts to one shape, and use mask to leave the padding out of the loss"
            )
        inputs, targets = (
            (tensor.float() if tensor.is_floating_point() else tensor.long()).to(rng.device).contiguous()
            for tensor in prompts[:2]
        )
        mask = None if prompts.mask is None else prompts.mask.float().to(rng.device).contiguous()
        read = prompts.read if isinstance(prompts.read, slice) else prompts.read.long().to(rng.device)
        return prompts._replace(inputs=inputs, targets=targets, read=read, mask=mask)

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

    def measure(self, prompts: Prompts, chunk: Chunk, outputs: Tensor) -> dict[str, Tensor]:
        """Computes every column of the results, before averaging. A baseline's are named COLUMN_BASELINE."""

        def metrics_of(predicted: Tensor) -> dict[str, Tensor]:
            with explain_user_errors(type(self), "test_metrics"), task_context(self):
                custom = dict(self.test_metrics(prompts, predicted))
            for name, values in custom.items():
                if name in (*_COLUMNS, *vars(self)):
                    raise self._fault(f"names a metric '{name}', which is already a column. Rename it", "test_metrics")
                if getattr(values, "shape", None) not in (outputs.shape[:1], outputs.shape[:2]):
                    wanted = f"[count, reads] = {list(outputs.shape[:2])}, or [count]"
                    raise self._fault(f"must give '{name}' as a tensor {wanted}", "test_metrics")
            return standard_metrics(prompts, predicted) | {name: values.float() for name, values in custom.items()}

        columns, distances = metrics_of(outputs), {}
        for baseline, predicted in self._baselines(prompts, chunk).items():
            if not isinstance(predicted, Tensor) or predicted.numel() != outputs.numel() or baseline == "se":
                wanted = f"[count, reads, outputs] = {list(outputs.shape)}"
                raise self._fault(
                    f"must give '{baseline}' as a tensor {wanted}, and not name it 'se'", "test_baselines"
                )
            predicted = predicted.float().reshape(outputs.shape)
            baseline_columns = {f"{name}_{baseline}": values for name, values in metrics_of(predicted).items()}
            if clashes := baseline_columns.keys() & columns.keys():
                raise self._fault(f"gives a second column '{min(clashes)}'. Rename the baseline", "test_baselines")
            columns |= baseline_columns
            distances[f"distance_{baseline}"] = distance(outputs, predicted, not prompts.targets.is_floating_point())
        return columns | {free_name(name, columns): values for name, values in distances.items()}

    def evaluate(self, predictor: Predictor, layout: Layout) -> EvaluationResults:
        """Evaluates one model in every condition.

        A built-in task customises this by overriding `plan_conditions`, `draw_condition` and `tabulate_conditions`.
        """
        draws = {key: condition.draw_condition for key, condition in self.plan_conditions(predictor.seed).items()}
        (totals,) = run_evaluations(draws, layout, predictor, self.test_on)
        return self.evaluation_results(totals, predictor.seed, layout)

    def evaluation_results(self, totals: dict[Any, Totals], seed: int, layout: Layout) -> EvaluationResults:
        """Tabulates one model's totals, and adds a `token` column if a read's number is not its token's index."""
        evaluated = self.tabulate_conditions(totals, seed)
        positions = evaluated.tables.get("positions", {})
        if "test" in positions and not layout.picks and layout.reads != range(len(layout.reads)):
            positions.setdefault("token", [layout.reads[position] for position in positions["position"]])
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
            raise self._fault("must return a dict of names and tasks, like {'train': self}", "tests")
        return {name: self._as_condition(copy.copy(condition)) for name, condition in conditions.items()}

    def draw_condition(self, chunk: Chunk) -> EvaluationBatch:
        """Draws one chunk of this condition's prompts, with the function that measures a model's outputs on them."""
        prompts = self.draw(chunk.random())
        return EvaluationBatch(prompts.packed, prompts.mask, partial(self.measure, prompts, chunk))

    def tabulate_conditions(self, totals: dict[Any, Totals], seed: int) -> EvaluationResults:
        """Builds one model's tables and scores from the totals of the conditions that `plan_conditions` returned."""
        rows = [{"test": str(name), **total.means} for name, total in totals.items()]
        if any(row.keys() != rows[0].keys() for row in rows):
            raise self._fault("must give the same metrics and baselines for every evaluation condition", "tests")
        positions = [{"test": str(name), **row} for name, total in totals.items() for row in total.by_position()]
        tables = {"results": stack_rows(rows), "positions": stack_rows(positions)}

        losses = _LossesByCondition(zip(totals, tables["results"]["loss"]))
        losses.named = named_scores(tables["results"], "test")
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
            return context.measure_context(prompts, outputs, list(self._baselines(prompts, chunk).values()))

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
