"""The interface of a task. The built-in tasks and a user's own are written against the same one."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping, Sequence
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
from fasticl.usercode.tracebacks import explain_user_errors, method_location
from fasticl_kernels.philox import Stream

# The documented class attributes that are never settings, even if a subclass annotates them.
CLASS_ATTRIBUTES = ("phases", "otherwise", "threshold", "higher_is_better", "may_look_ahead", "learns_in_context")
_NOT_SETTINGS = ("axes", *CLASS_ATTRIBUTES)  # `usercode.reachable` needs the same names, and cannot import this layer
_COLUMNS = ("test", "position", "step", "seed", "model", "loss", "loss_se", "accuracy", "error")
_MAX_NUMBERS = 1 << 27  # in one prompt and its outputs. A test holds sixteen prompts at a time


class EvaluationResults(NamedTuple):
    """A test's tables, of which one is 'results', and the scores that phases and boundaries are read from."""

    tables: Tables
    scores: dict[str, float]


class _LossesByCondition(dict[Any, float]):
    """What `Task.scores` is given. It lists each test's loss, and can also be asked for TEST_COLUMN."""

    named: dict[str, float]

    def __missing__(self, name: str) -> float:
        return self.named[name]


def weights(prompts: Prompts, row: int) -> list[str]:
    """For `spell`: a note on each read whose weight in the loss is not 1."""
    mask = [1] * prompts.targets.shape[1] if prompts.mask is None else prompts.mask[row].tolist()
    return ["" if weight == 1 else f"  (weight {weight:g})" if weight else "  (not in the loss)" for weight in mask]


@dataclass_transform(kw_only_default=True)
class Task:
    """Subclass this and write `sample`. Each annotated field with a default becomes a setting that can be swept.

    For a phase diagram, set `phases`: a cell is in the first phase whose score is below `threshold`, and
    `otherwise` if there is none. Scores are the losses of `tests`, unless you override `scores`; and
    TEST_COLUMN for each column of the results, with TEST_error for 1 less the accuracy.
    """

    axes: ClassVar[tuple[str, ...]] = ()  # in every table, swept or not
    phases: ClassVar[dict[str, str]] = {}  # phase -> score
    otherwise: ClassVar[str] = "neither"
    threshold: ClassVar[float] = 0.01
    test_on: ClassVar[str] = "last"  # position that counts, or "all" of them
    higher_is_better: ClassVar[tuple[str, ...]] = ()  # of its own metrics and scores. An accuracy always is
    may_look_ahead: ClassVar[bool] = False  # whether later tokens give nothing away, so that a model may see them
    learns_in_context: ClassVar[bool] = False  # whether the loss should fall along a prompt, for the flag `no_context`
    table_form: ClassVar[TableForm] = TableForm()  # for the built-in tasks

    _trained: "Task | None" = None  # the task that the model was trained on, if this is a test of it

    def __init_subclass__(cls) -> None:
        annotations = inspect.get_annotations(cls)
        cls.__annotations__ = {name: kind for name, kind in annotations.items() if name not in _NOT_SETTINGS}
        dataclass(cls, unsafe_hash=True, kw_only=True)

    def sample(self, rng: Random) -> Prompts:
        """`rng.count` prompts, with all their randomness from `rng`."""
        raise UserCodeError(f"{type(self).__name__} needs a method sample(self, rng) that returns fasticl.Prompts.")

    def tests(self) -> "dict[str, Task]":
        """The tasks to test on, by name."""
        return {"train": self}

    def test_metrics(self, prompts: Prompts, outputs: Tensor) -> dict[str, Tensor]:
        """More to measure, by name, from outputs [count, reads, outputs]. Each is [count, reads] or [count]."""
        return {}

    def test_baselines(self, prompts: Prompts) -> dict[str, Tensor]:
        """Other predictors, by name. Each gives what a model would: values or logits, [count, reads, outputs].

        Add an argument `pool` to see the training pool, in every test. It is a `Random` with a row for each of its
        tasks, on which to repeat what `sample` does with `rng.pool(n)`; or None, if n is over 4,096.
        """
        return {}

    def probe_heads(self, prompts: Prompts, trace: Trace) -> dict[str, Any]:
        """For `fasticl eval --probe heads`. Any method probe_NAME of this form is another probe.

        Each value is [count], or a list with an entry for each layer, [count] or [count, heads]. NaN is left out.
        """
        return head_scores(prompts, trace.attention)

    def scores(self, losses: dict[str, float]) -> dict[str, float]:
        """The numbers that `phases` names, from each test's loss."""
        return losses

    def replace(self, **settings: Any) -> Any:
        """This task with some settings changed."""
        return self._as_its_test(dataclasses.replace(self, **settings))  # type: ignore[type-var]

    def _as_its_test(self, test: "Task") -> "Task":
        test._trained = self._trained or self  # noqa: SLF001
        return test

    def layout(self) -> Layout:
        """Found by sampling, which also finds most faults of a user's task before any training."""
        layout = layout_of(self.draw(Random(0, Stream.TRAIN, range(1), 5)))
        if layout.numbers > _MAX_NUMBERS:
            raise SettingsError(
                f"One prompt of {type(self).__name__} and its outputs hold {layout.numbers:,} numbers, and the most is "
                f"{_MAX_NUMBERS:,}. Use a smaller vocabulary, or read fewer positions."
            )
        for test in self.plan_conditions(0).values():
            test.draw(Random(0, Stream.TEST, range(1), 3), layout)
        self._check_score_names(self.evaluate(placeholder_predictor(layout, 3), layout))
        return layout

    def _check_score_names(self, findings: EvaluationResults) -> None:
        for score in findings.scores:
            if score in ("seed", "model", "phase", *vars(self)):
                raise self._fault(f"names a test '{score}', which is also a setting or a column. Rename it", "tests")
        results = findings.tables["results"]
        derived = [f"{test}_{column}" for test in results["test"] for column in results]
        for score in derived:
            if derived.count(score) > 1:
                raise self._fault(f"has two tests whose metrics both make the score '{score}'. Rename one", "tests")
        scores = findings.scores | named_scores(results, "test")
        for score in self.phases.values():
            if score not in scores:
                name = type(self).__name__
                raise UserCodeError(f"{name}.phases names '{score}', but the scores are: {', '.join(scores)}.")

    def _fault(self, what: str, method: str = "sample") -> UserCodeError:
        return UserCodeError(f"{method_location(type(self), method)} {what}.")

    def draw(self, rng: Random, layout: Layout | None = None) -> Prompts:
        """`sample`, checked, in the types that the kernels take."""
        with (
            explain_user_errors(type(self), "sample"),
            torch.device(rng.device) if rng.device.type != "cpu" else torch.no_grad(),
        ):
            prompts = self.sample(rng)
        built_in = type(self).__module__.startswith("fasticl.")  # its values are held by tests, not read at every step
        if fault := fault_in_shapes(prompts, rng.count):
            raise self._fault(fault)
        if not built_in and (fault := fault_in_values(prompts := zero_masked_targets(prompts))):
            raise self._fault(fault)
        if not built_in and (fault := fault_in_sharing(prompts, rng)):
            raise self._fault(fault)
        if layout is not None and layout_of(prompts) != layout:
            raise self._fault(
                f"changed shape, from {layout} to {layout_of(prompts)}. Pad, and use mask, to keep one shape"
            )
        inputs, targets = (
            (tensor.float() if tensor.is_floating_point() else tensor.long()).to(rng.device).contiguous()
            for tensor in prompts[:2]
        )
        mask = None if prompts.mask is None else prompts.mask.float().to(rng.device).contiguous()
        read = prompts.read if isinstance(prompts.read, slice) else prompts.read.long().to(rng.device)
        return prompts._replace(inputs=inputs, targets=targets, read=read, mask=mask)

    def _largest_pool(self) -> int:
        """That its baselines are given. They weigh each of a pool's tasks at every token."""
        return 4096

    def has_all_baselines(self) -> bool:
        """False if its pool is too large for the baselines that read it. No baseline is then named the nearest."""
        if "pool" not in inspect.signature(self.test_baselines).parameters:
            return True
        self.draw(rng := Random(0, Stream.TRAIN, range(1), 1))
        return rng.first_pool(self._largest_pool()) is not None or not rng._pools  # noqa: SLF001

    def _baselines(self, prompts: Prompts, chunk: Chunk) -> dict[str, Tensor]:
        wanted = {}
        if "pool" in inspect.signature(self.test_baselines).parameters:
            rng = chunk.source(chunk.seed, Stream.TRAIN, range(1), 1, device=chunk.device)
            (self._trained or self).draw(rng)
            wanted["pool"] = rng.first_pool(self._largest_pool())
        with explain_user_errors(type(self), "test_baselines"), torch.device(chunk.device):
            return dict(self.test_baselines(prompts, **wanted))

    def measure(self, prompts: Prompts, chunk: Chunk, outputs: Tensor) -> dict[str, Tensor]:
        """Every column of the results, before it is averaged. A baseline's are named COLUMN_BASELINE."""

        def of(predicted: Tensor) -> dict[str, Tensor]:
            with explain_user_errors(type(self), "test_metrics"):
                own = dict(self.test_metrics(prompts, predicted))
            for name, values in own.items():
                if name in (*_COLUMNS, *vars(self)):
                    raise self._fault(f"names a metric '{name}', which is already a column. Rename it", "test_metrics")
                if getattr(values, "shape", None) not in (outputs.shape[:1], outputs.shape[:2]):
                    wanted = f"[count, reads] = {list(outputs.shape[:2])}, or [count]"
                    raise self._fault(f"must give '{name}' as a tensor {wanted}", "test_metrics")
            return standard_metrics(prompts, predicted) | {name: values.float() for name, values in own.items()}

        found, distances = of(outputs), {}
        for baseline, predicted in self._baselines(prompts, chunk).items():
            if not isinstance(predicted, Tensor) or predicted.numel() != outputs.numel() or baseline == "se":
                wanted = f"[count, reads, outputs] = {list(outputs.shape)}"
                raise self._fault(
                    f"must give '{baseline}' as a tensor {wanted}, and not name it 'se'", "test_baselines"
                )
            predicted = predicted.float().reshape(outputs.shape)
            twins = {f"{name}_{baseline}": values for name, values in of(predicted).items()}
            if clashes := twins.keys() & found.keys():
                raise self._fault(f"gives a second column '{min(clashes)}'. Rename the baseline", "test_baselines")
            found |= twins
            distances[f"distance_{baseline}"] = distance(outputs, predicted, not prompts.targets.is_floating_point())
        return found | {free_name(name, found): values for name, values in distances.items()}

    def evaluate(self, probe: Predictor, layout: Layout) -> EvaluationResults:
        """Tests one model. Every task is tested through the next four methods."""
        draws = {key: test.draw_condition for key, test in self.plan_conditions(probe.seed).items()}
        (totals,) = run_evaluations(draws, layout, probe, self.test_on)
        return self.evaluation_results(totals, probe.seed, layout)

    def evaluation_results(self, totals: dict[Any, Totals], seed: int, layout: Layout) -> EvaluationResults:
        findings = self.tabulate_conditions(totals, seed)
        positions = findings.tables.get("positions", {})
        if "test" in positions and not layout.picks and layout.reads != range(len(layout.reads)):
            positions.setdefault("token", [layout.reads[position] for position in positions["position"]])
        return findings

    def plan_conditions(self, seed: int) -> "dict[Any, Task]":
        """A task for each test, under the key by which `tabulate_conditions` knows it."""
        with explain_user_errors(type(self), "tests"):
            tests = self.tests()
        if not isinstance(tests, dict) or not tests or not all(isinstance(test, Task) for test in tests.values()):
            raise self._fault("must return a dict of names and tasks, like {'train': self}", "tests")
        return {name: self._as_its_test(copy.copy(test)) for name, test in tests.items()}

    def draw_condition(self, chunk: Chunk) -> EvaluationBatch:
        """Some of a test's prompts, and how a model's outputs on them are measured."""
        prompts = self.draw(chunk.random())
        return EvaluationBatch(prompts.packed, prompts.mask, partial(self.measure, prompts, chunk))

    def tabulate_conditions(self, totals: dict[Any, Totals], seed: int) -> EvaluationResults:
        """The tables and scores of the tests that `plan_conditions` gave."""
        rows = [{"test": str(name), **own.means} for name, own in totals.items()]
        if any(row.keys() != rows[0].keys() for row in rows):
            raise self._fault("must give the same metrics and baselines for every test", "tests")
        positions = [{"test": str(name), **row} for name, own in totals.items() for row in own.by_position()]
        tables = {"results": stack_rows(rows), "positions": stack_rows(positions)}

        losses = _LossesByCondition(zip(totals, tables["results"]["loss"]))
        losses.named = named_scores(tables["results"], "test")
        with explain_user_errors(type(self), "scores"):
            return EvaluationResults(tables, {str(name): float(score) for name, score in self.scores(losses).items()})

    def early_and_late(self, probe: Predictor) -> tuple[Tensor, Tensor]:
        """For prompts like the training ones, each one's loss with little context and with much."""
        trial = self.draw_convergence_batch(probe.whole())
        measured = trial.measure(probe.predict(trial.inputs))
        early, late = context.early_and_late({name: values.numpy(force=True) for name, values in measured.items()})
        return torch.from_numpy(early), torch.from_numpy(late)

    def draw_convergence_batch(self, chunk: Chunk) -> EvaluationBatch:
        """Prompts like the training ones, and how to measure what the convergence flags need."""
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
        """Raises SettingsError if the task cannot be made with this seed."""

    def format_prompt(self, prompts: Prompts, row: int) -> str:
        """One prompt as a person reads it."""

        def text(value: Tensor) -> str:
            numbers = [f"{x:+.3f}" if isinstance(x, float) else str(x) for x in value.flatten().tolist()]
            return numbers[0] if len(numbers) == 1 else f"({', '.join(numbers)})"

        reads = layout_of(prompts).reads if isinstance(prompts.read, slice) else prompts.read[row].tolist()
        answers = {
            t: f"  ->  {text(target)}{note}"
            for t, target, note in zip(reads, prompts.targets[row], weights(prompts, row))
        }
        return "\n".join(f"{t:4}  {text(token)}{answers.get(t, '')}" for t, token in enumerate(prompts.inputs[row]))
