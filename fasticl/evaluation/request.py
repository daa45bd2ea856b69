"""One `fasticl eval` request: it validates the options, and computes the rows of the table for each model."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from fasticl.backends.choose import fresh_stack
from fasticl.backends.memory import free_bytes
from fasticl.backends.plain import PlainStack
from fasticl.backends.plain_copies import with_copies
from fasticl.backends.stack import Engine, Stack
from fasticl.errors import SettingsError
from fasticl.evaluation import linear_probe
from fasticl.evaluation.ablations import Ablation, Ablations, heads_of, name_of
from fasticl.evaluation.probes import LINEAR, PART_KEYS, method_of, run_probe
from fasticl.evaluation.snapshots import Steps, read_steps
from fasticl.grid.cell import Cell, Settings
from fasticl.grid.condition_warnings import why_cannot_take
from fasticl.settings import catalog
from fasticl.settings.schema import SKIPPED, Columns
from fasticl.settings.setting import MAX_CELLS, Setting, format_settings, option_name, pluralise, reject_unknown
from fasticl.tasks.base import Task
from fasticl.tasks.conditions import condition_layout, distinct_prompts
from fasticl.tasks.eval_options import TaskEvalOptions
from fasticl.tasks.evaluation import placeholder_predictor
from fasticl.tasks.heads import Head
from fasticl.tasks.hooks import defines, is_built_in, takes, task_context
from fasticl.tasks.prompts import Layout
from fasticl.usercode.tracebacks import explain_user_errors

_MAX_ROWS = 10 * MAX_CELLS
_PROBE_MEMORY_FACTOR = 4  # times a trace's size, to allow for the forward pass and the probe's own tensors
_CHUNK_BYTES = 1 << 29  # the built-in probes take the traces in chunks of this size


class EvaluationRequest:
    """The parsed options of `Run.evaluate`. The constructor validates them against the cells to be evaluated.

    `keys` lists the columns that tell one cell's rows apart.
    """

    def __init__(self, options: Mapping[str, Any], cells: Sequence[Cell]) -> None:
        given = {name: value for name, value in options.items() if value is not None and name not in ("name", "where")}
        prompts = dataclasses.replace(catalog.SETTINGS["test_prompts"], name="prompts")
        self.prompts: int | None = prompts.one(given.pop("prompts")) if "prompts" in given else None
        self.steps: Steps = read_steps(given.pop("step")) if "step" in given else ()
        self._ablations = Ablations(given.pop("ablate")) if "ablate" in given else None
        probe = Setting("probe", "text", "").one(given.pop("probe")) if "probe" in given else ""
        self._probe = probe and method_of(cells[0].task, probe)
        self._is_linear = self._probe == LINEAR and not defines(type(cells[0].task), LINEAR)
        if self._ablations and takes(cells[0].task, self._probe or "test_metrics", "model"):
            raise SettingsError(
                f"--ablate would not reach the model that {cells[0].pairing.task.name} runs itself, in "
                f"{self._probe or 'test_metrics'}. Switch the heads off there, with hooks."
            )
        baselines = tuple(given.pop("baselines"))
        self._sweeps = _read_set(given.pop("set", {}), cells[0])
        tasks = [cell.task for cell in cells]
        self._task_options = tasks[0].parse_eval_options(given, baselines, tasks, cells[0].pairing.task.name)
        if self._probe and self._task_options.values:
            other = option_name(next(iter(self._task_options.values)))
            raise SettingsError(
                f"--probe uses prompts like the training ones, so leave out {other}. --set changes them."
            )
        if math.prod(map(len, [cells, *self._sweeps.values(), *self._task_options.values.values()])) > _MAX_ROWS:
            raise SettingsError(f"That is over {_MAX_ROWS:,} rows. Evaluate fewer values at once.")
        self._overrides = [dict(zip(self._sweeps, values)) for values in itertools.product(*self._sweeps.values())]

        one_of_each = {cell.model: cell for cell in cells}
        self._too_long = [
            self._why_too_long(cell, overrides)
            for cell, overrides in itertools.product(one_of_each.values(), self._overrides)
        ]
        if self._ablations:
            self._heads = {model: _heads(_untrained(cell)) for model, cell in one_of_each.items()}
        tried = (
            [self._run_probe(_untrained(cell), cell.task, 2) for cell in one_of_each.values()] if self._probe else []
        )
        self._probe_finds_nothing = bool(self._probe) and not any(tried)
        parts = [key for key in PART_KEYS if any(key in table for table in tried)]
        self.keys = [
            *(["step"] if self.steps else []),
            *(f"set_{name}" for name in self._sweeps),
            *(["ablate"] if self._ablations else []),
            *(parts if self._probe else self._task_options.key_columns(tasks[0])),
        ]

    def check_applicable(self) -> None:
        """Raises SettingsError if no model can take the prompts, or `--ablate` or `--probe` finds nothing in any."""
        if all(self._too_long):
            raise SettingsError(
                f"{self._too_long[0]}. Models without learned positions take any length, as with --positions rope."
            )
        if self._ablations:
            self._ablations.check(list(self._heads.values()))
        if self._probe_finds_nothing:
            name = self._probe.removeprefix("probe_")
            cause = "Only softmax attention has maps, and only if its weights are normalised before they are used"
            cause = "It needs submodules whose outputs are [batch, tokens, features]" if self._is_linear else cause
            raise SettingsError(f"--probe {name} finds nothing in these models. {cause}.")

    def _run_probe(self, stack: PlainStack, task: Task, prompts: int) -> Columns:
        """Runs the probe on the stack's model, if its traces fit in memory.

        A user-defined probe may fit something to its prompts, so it receives them all at once.
        """
        predictor, name = (
            stack.predictor(0, int(min(prompts, distinct_prompts(task)))),
            self._probe.removeprefix("probe_"),
        )
        predictor, prompts = with_copies(predictor, stack, [0], stacked=False), predictor.prompts
        trace = stack.trace(task.draw(stack.predictor(0, 1).random()).inputs)
        prompt_bytes = _PROBE_MEMORY_FACTOR * sum(
            tensor.nbytes for tensor in (trace.output, *trace.hidden, *trace.attention)
        )
        free = min(free_bytes(stack.engine), free_bytes(Engine("plain", predictor.device.type)))
        is_users = defines(type(task), self._probe)
        size = prompts if is_users else max(min(_CHUNK_BYTES // prompt_bytes, stack.piece_size()), 1)
        if size * prompt_bytes > free:
            fix = f"Give --prompts {free // prompt_bytes} or fewer." if free >= prompt_bytes else "Use shorter prompts."
            raise SettingsError(
                f"--probe {name} would take about {size * prompt_bytes / 1e9:,.1f} GB to see "
                f"{pluralise(size, 'prompt')} at once, and {free / 1e9:,.1f} GB are free. {fix}"
            )
        if self._is_linear:
            return linear_probe.run_linear_probe(task, predictor.chunks(size), stack.trace)
        return run_probe(task, self._probe, predictor.chunks(size), stack.trace)

    def _task(self, cell: Cell, overrides: Settings, options: TaskEvalOptions) -> tuple[Task, Layout]:
        """Returns the task to evaluate and its layout, after the values of `--set` and the task's own options."""
        task, settings = cell.task, cell.pairing.task.settings
        with explain_user_errors(type(task), "sample"), task_context(task):
            if overrides:
                task = task.replace(**{name: settings[name].argument(value) for name, value in overrides.items()})
            if not self._probe:
                task = options.apply(task, overrides)
            if task is cell.task:
                return task, cell.layout
            task.check_seed(cell["seed"])
            return task, task.layout()

    def _why_too_long(self, cell: Cell, overrides: Settings) -> str | None:
        """Returns why the cell's model can take none of the prompts that these values of `--set` give, or else None.

        It raises SettingsError if the values change more than the prompts' length.
        """
        task, layout = self._task(cell, overrides, self._task_options)
        if layout.io_shape != cell.layout.io_shape:
            raise SettingsError(
                f"--set {format_settings(overrides)} changes the size of a token or of an output, "
                "which is fixed in a trained model."
            )
        conditions = () if self._probe or is_built_in(task) else task.plan_conditions(cell["seed"]).values()
        reasons = [why_cannot_take(cell, each) for each in [*map(condition_layout, conditions)] or [layout]]
        if not all(reasons):
            return None
        given = f"With --set {format_settings(overrides)}, " if overrides else ""
        return self._task_options.why_too_long(cell.task, cell["model"], overrides) or f"{given}{reasons[0]}"

    def warn_of_skipped_cells(self) -> None:
        if (reason := next(filter(None, self._too_long), None)) and not all(self._too_long):
            warnings.warn(f"Some cells are skipped, as the column '{SKIPPED}' shows. {reason}.", stacklevel=2)

    def needs_plain_copy(self, cell: Cell) -> bool:
        """Whether any of the cell's rows come from a plain PyTorch copy of its model. See `_evaluate`."""
        layouts = (self._task(cell, overrides, self._task_options)[1] for overrides in self._overrides)
        return bool(self._probe or self._ablations) or any(layout != cell.layout for layout in layouts)

    def rows(self, stack: Stack, step: int) -> Iterator[Columns]:
        """Yields the rows of the stack's only model, for each combination of `--set` values and each ablation."""
        (cell,) = stack.cells
        ablations = self._ablations.of(self._heads[cell.model]) if self._ablations else [()]
        for overrides, ablation in itertools.product(self._overrides, ablations):
            results = self._evaluate(stack, *self._task(cell, overrides, self._task_options), ablation)
            leading = ({"step": step} if self.steps else {}) | {
                f"set_{name}": value for name, value in overrides.items()
            }
            leading |= {"ablate": name_of(ablation)} if self._ablations else {}
            if count := max(map(len, results.values()), default=0):
                yield {name: [value] * count for name, value in leading.items()} | results

    def _evaluate(self, stack: Stack, task: Task, layout: Layout, ablation: Ablation) -> Columns:
        """Evaluates or probes the stack's model on one task.

        A stack's kernels hide their intermediate values, so a probe or an ablation runs on a plain PyTorch copy.
        """
        (cell,) = stack.cells
        prompts = self.prompts or max(cell["test_prompts"], linear_probe.MIN_PROMPTS * self._is_linear)
        if self._probe or ablation:
            stack = plain = PlainStack.from_stack(stack, 0)
            plain.ablated = ablation
            if self._probe:
                plain.layout, reason = layout, why_cannot_take(cell, layout)
                return {SKIPPED: [reason]} if reason else self._run_probe(plain, task, prompts)
        predictor = stack.predictor(0, prompts)._replace(takes_whole_sets=not self.prompts)
        results = task.evaluate(with_copies(predictor, stack, [0], stacked=False), layout).tables["results"]
        return self._task_options.select_columns(task, results) | {
            name: results[name] for name in results.keys() & {SKIPPED}
        }

    def untrained_rows(self, cell: Cell, step: int) -> Iterator[Columns]:
        """Yields the rows of a cell's untrained model, which show what columns the table will have."""
        return self.rows(_untrained(cell), step)

    def warn_of_inactive_settings(self, cell: Cell) -> None:
        """Warns of each `--set` setting that has no effect, because the conditions replace it or never read it."""
        first = self._overrides[0]
        for name, values in () if self._probe else self._sweeps.items():
            compared = {*values} if len(values) > 1 else {*values, cell.task_arguments[name]}
            if len(compared) > 1 and len({self._fingerprint(cell, first | {name: value}) for value in compared}) == 1:
                warnings.warn(
                    f"--set {name} changes nothing in the prompts or results of this evaluation.", stacklevel=2
                )

    def _fingerprint(self, cell: Cell, overrides: Settings) -> str:
        """Returns a fingerprint of the evaluation: a few prompts' hashes, and a placeholder model's results on them."""
        task, layout = self._task(cell, overrides, dataclasses.replace(self._task_options, baselines=()))
        predictor, seen = placeholder_predictor(layout, 16), []

        def predict(inputs: Tensor) -> Tensor:
            seen.append(hash(inputs.numpy().tobytes()))
            return predictor.predict(inputs)

        return repr((task.evaluate(predictor._replace(predict=predict), layout).tables, seen))


def _untrained(cell: Cell) -> Any:
    return fresh_stack(Engine("plain"), [cell])


def _heads(stack: PlainStack) -> list[Head]:
    return heads_of(stack.trace(stack.cells[0].task.draw(stack.predictor(0, 2).random()).inputs).attention)


def _read_set(given: Any, cell: Cell) -> dict[str, tuple[Any, ...]]:
    """Parses `--set` into the values to sweep for each of the task's settings."""
    task = cell.pairing.task
    if not isinstance(given, dict):
        raise SettingsError("'set' must be a table of the task's settings, like { length = 64 }.")
    given = catalog.canonical(given, task.settings)
    reject_unknown(given, task.settings, f"--set: task {task.name} has no setting")
    return {name: task.settings[name].values(values) for name, values in given.items()}
