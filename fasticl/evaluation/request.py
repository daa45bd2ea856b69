"""The questions of one `eval`, as tasks with some settings replaced."""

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
from fasticl.backends.stack import Engine, Stack
from fasticl.errors import SettingsError
from fasticl.evaluation.ablations import Ablation, Ablations, heads_of, name_of
from fasticl.evaluation.probes import PART_KEYS, method_of, run_probe
from fasticl.evaluation.snapshots import Steps, read_steps
from fasticl.grid.cell import Cell, Settings
from fasticl.settings import catalog
from fasticl.settings.schema import Columns
from fasticl.settings.setting import MAX_CELLS, Setting, format_settings, option_name, pluralise, reject_unknown
from fasticl.stacking.extra_state import ExtraState
from fasticl.tasks.base import Task
from fasticl.tasks.cap import OnCap
from fasticl.tasks.evaluation import placeholder_predictor
from fasticl.tasks.heads import Head
from fasticl.tasks.prompts import Layout
from fasticl.tasks.regression import Regression, RegressionCondition
from fasticl.usercode.tracebacks import explain_user_errors

_QUESTIONS = {setting.name: setting for setting in catalog.EVALUATION_SETTINGS}
_SOURCES = ("delta", "tasks", "arc")
_MAX_ROWS = 10 * MAX_CELLS
_PROBE_ROOM = 4  # times the size of a trace: for the forward pass that makes it, and for the probe's own tensors
_HEADS_BYTES = 1 << 29  # the built-in probe scores each prompt by itself, and so takes only this much at a time


class EvaluationRequest:
    """`options` are those of `Run.evaluate`, and are checked against the cells that will be asked."""

    def __init__(self, options: Mapping[str, Any], cells: Sequence[Cell]) -> None:
        given = {name: value for name, value in options.items() if value is not None and name != "name"}
        prompts = dataclasses.replace(catalog.SETTINGS["test_prompts"], name="prompts")
        self.prompts: int | None = prompts.one(given.pop("prompts")) if "prompts" in given else None
        self.steps: Steps = read_steps(given.pop("step")) if "step" in given else ()
        self._ablations = Ablations(given.pop("ablate")) if "ablate" in given else None
        probe = Setting("probe", "text", "").one(given.pop("probe")) if "probe" in given else ""
        self._probe = probe and method_of(cells[0].task, probe)
        self._baselines = tuple(given.pop("baselines"))
        self._sweeps = _read_set(given.pop("set", {}), cells[0])
        self._asked = _read_asked(given, cells)
        if self._probe and self._asked:
            other = option_name(next(iter(self._asked)))
            raise SettingsError(
                f"--probe uses prompts like the training ones, so leave out {other}. --set changes them."
            )
        if math.prod(map(len, [cells, *self._sweeps.values(), *self._asked.values()])) > _MAX_ROWS:
            raise SettingsError(f"That is over {_MAX_ROWS:,} rows. Ask fewer questions at once.")
        self._changes = [dict(zip(self._sweeps, values)) for values in itertools.product(*self._sweeps.values())]

        one_of_each = {cell.model: cell for cell in cells}
        for cell, change in itertools.product(one_of_each.values(), self._changes):
            self._check_fit(cell, change)
        if self._ablations:
            self._heads = {model: _heads(_untrained(cell)) for model, cell in one_of_each.items()}
        tried = [self._probed(_untrained(cell), cell.task, 2) for cell in one_of_each.values()] if self._probe else []
        self._probe_finds_nothing = bool(self._probe) and not any(tried)
        parts = [key for key in PART_KEYS if any(key in table for table in tried)]
        self.keys = [
            *(["step"] if self.steps else []),
            *(f"set_{name}" for name in self._sweeps),
            *(["ablate"] if self._ablations else []),
            *(parts if self._probe else self._keys_of_tests(cells[0].task)),
        ]

    def _keys_of_tests(self, task: Task) -> list[str]:
        names = list(self._asked)
        if not any(source in names for source in _SOURCES):
            names.insert(0, task.table_form.key)
        return names + (["context"] if isinstance(task, Regression) and "context" not in names else [])

    def check_applicable(self) -> None:
        if self._ablations:
            self._ablations.check(list(self._heads.values()))
        if self._probe_finds_nothing:
            name = self._probe.removeprefix("probe_")
            raise SettingsError(
                f"--probe {name} finds nothing in these models. Only softmax attention has maps, and only if its "
                "weights are normalised before they are used."
            )

    def _probed(self, stack: PlainStack, task: Task, prompts: int) -> Columns:
        """A user's probe may fit something to its prompts, so it is given them all at once."""
        probe, name = stack.predictor(0, prompts), self._probe.removeprefix("probe_")
        trace = stack.trace(task.draw(stack.predictor(0, 1).random()).inputs)
        each = _PROBE_ROOM * sum(tensor.nbytes for tensor in (trace.output, *trace.hidden, *trace.attention))
        free, is_built_in = free_bytes(stack.engine), getattr(type(task), self._probe) is Task.probe_heads
        size = max(min(_HEADS_BYTES // each, stack.piece_size()), 1) if is_built_in else prompts
        if size * each > free:
            fix = f"Give --prompts {free // each} or fewer." if free >= each else "Use shorter prompts."
            raise SettingsError(
                f"--probe {name} would take about {size * each / 1e9:,.1f} GB to see {pluralise(size, 'prompt')} "
                f"at once, and {free / 1e9:,.1f} GB are free. {fix}"
            )
        return run_probe(task, self._probe, probe.chunks(size), stack.trace)

    def _task(self, cell: Cell, change: Settings) -> tuple[Task, Layout]:
        if not change and not isinstance(cell.task, Regression):
            return cell.task, cell.layout
        with explain_user_errors(type(cell.task), "sample"):
            settings = cell.pairing.task.settings
            task = cell.task.replace(**{name: settings[name].argument(value) for name, value in change.items()})
            if isinstance(task, Regression) and not self._probe:
                task = task.replace(examples=max(task.examples, max(self._asked.get("context", [0])) + 1))
                task = task.replace(evaluated_on=tuple(self._questions(task, change)))
            task.check_seed(cell["seed"])
            return task, task.layout()

    def _questions(self, task: Regression, change: Settings) -> Iterator[RegressionCondition]:
        usual = {
            "context": task.examples - 1,
            "baselines": self._baselines,
            "test_pole_only": change.get("pole_only", False),
        }
        for source in (
            [RegressionCondition()] if any(source in self._asked for source in _SOURCES) else task.default_conditions()
        ):
            for values in itertools.product(*self._asked.values()):
                yield source._replace(**usual | dict(zip(self._asked, values)))

    def _check_fit(self, cell: Cell, change: Settings) -> None:
        task, layout = self._task(cell, change)
        if layout.io_shape != cell.layout.io_shape:
            raise SettingsError(
                f"--set {format_settings(change)} changes the size of a token or of an output, which a model cannot."
            )
        if layout.tokens == cell.layout.tokens or cell.model.takes(layout):
            return
        if isinstance(task, Regression) and "examples" not in change:
            examples = cell.task_arguments["examples"]
            cause = f"{cell['model']} has positions for {examples} examples, so --context goes up to {examples - 1}"
        else:
            cause = (
                f"--set {format_settings(change)} makes {layout.tokens} tokens, and {cell['model']} has positions for "
            )
            cause += str(cell.layout.tokens)
        raise SettingsError(f"{cause}. Models without learned positions take any length, as with --positions rope.")

    def rows(self, stack: Stack, step: int) -> Iterator[Columns]:
        """The rows of the stack's one model, for each combination of `--set`'s values and each ablation."""
        (cell,) = stack.cells
        ablations = self._ablations.of(self._heads[cell.model]) if self._ablations else [()]
        for change, ablation in itertools.product(self._changes, ablations):
            results = self._answer(stack, *self._task(cell, change), ablation)
            leading = ({"step": step} if self.steps else {}) | {f"set_{name}": value for name, value in change.items()}
            leading |= {"ablate": name_of(ablation)} if self._ablations else {}
            if count := max(map(len, results.values()), default=0):
                yield {name: [value] * count for name, value in leading.items()} | results

    def _answer(self, stack: Stack, task: Task, layout: Layout, ablation: Ablation) -> Columns:
        """A stack's kernels have one length, and cannot be opened up. So the plain module may have to answer."""
        prompts = self.prompts or stack.cells[0]["test_prompts"]
        if self._probe or ablation or layout != stack.layout:
            stack = plain = PlainStack.twin_of(stack, 0, stack.extra_state(0) or ExtraState())
            plain.layout, plain.ablated = layout, ablation
            if self._probe:
                return self._probed(plain, task, prompts)
        results = task.evaluate(stack.predictor(0, prompts), layout).tables["results"]
        if isinstance(task, Regression):  # it gives every field of a question, asked or not
            measured = [name for name in results if name not in RegressionCondition._fields]
            return {name: results[name] for name in (*self.keys, *measured) if name in results}
        return results

    def untrained_rows(self, cell: Cell, step: int) -> Iterator[Columns]:
        """The rows that a cell would give, from its untrained model."""
        return self.rows(_untrained(cell), step)

    def warn_of_inactive_settings(self, cell: Cell) -> None:
        """A task's tests may replace a setting themselves, or never read it."""
        first = self._changes[0]
        for name, values in () if self._probe else self._sweeps.items():
            compared = {*values} if len(values) > 1 else {*values, cell.task_arguments[name]}
            if len(compared) > 1 and len({self._shown(cell, first | {name: value}) for value in compared}) == 1:
                warnings.warn(f"--set {name} changes nothing that these tests show a model.", stacklevel=2)

    def _shown(self, cell: Cell, change: Settings) -> str:
        """A few of the tests' prompts, and their results with no model."""
        task, layout = self._task(cell, change)
        if isinstance(task, Regression):
            task = task.replace(evaluated_on=tuple(question._replace(baselines=()) for question in task.evaluated_on))
        probe, seen = placeholder_predictor(layout, 16), []

        def predict(inputs: Tensor) -> Tensor:
            seen.append(hash(inputs.numpy().tobytes()))
            return probe.predict(inputs)

        return repr((task.evaluate(probe._replace(predict=predict), layout).tables, seen))


def _untrained(cell: Cell) -> Any:
    return fresh_stack(Engine("plain"), [cell])


def _heads(stack: PlainStack) -> list[Head]:
    return heads_of(stack.trace(stack.cells[0].task.draw(stack.predictor(0, 2).random()).inputs).attention)


def _read_set(given: Any, cell: Cell) -> dict[str, tuple[Any, ...]]:
    task = cell.pairing.task
    if not isinstance(given, dict):
        raise SettingsError("'set' must be a table of the task's settings, like { length = 64 }.")
    given = catalog.canonical(given, task.settings)
    reject_unknown(given, task.settings, f"--set: task {task.name} has no setting")
    return {name: task.settings[name].values(values) for name, values in given.items()}


def _read_asked(given: Mapping[str, Any], cells: Sequence[Cell]) -> dict[str, tuple[Any, ...]]:
    """The values of each question that only the regression tasks have."""
    task = cells[0].task
    if given and not isinstance(task, Regression):
        raise SettingsError(
            f"{option_name(next(iter(given)))} is a question for the built-in regression tasks. For "
            f"{cells[0].pairing.task.name}, test under other values of its own settings, with --set KEY=VALUES."
        )
    given = {catalog.EVALUATION_ALIASES.get(name, name): value for name, value in catalog.canonical(given).items()}
    reject_unknown(given, _QUESTIONS, "eval has no question")
    asked = {name: setting.values(given[name]) for name, setting in _QUESTIONS.items() if name in given}
    sources = [name for name in _SOURCES if name in asked]
    if len(sources) > 1:
        raise SettingsError(f"{' and '.join(map(option_name, sources))} each say where the tasks come from. Give one.")
    if "delta" in asked and not isinstance(task, OnCap):
        raise SettingsError("--delta needs a task that lives on a cap. Use --tasks fresh,pool.")
    if "band_width" in asked and not (isinstance(task, OnCap) and sources in ([], ["delta"])):
        raise SettingsError("--band-width needs --delta.")
    has_pools = all(1 < cell.task_arguments.get("n", 0) < math.inf for cell in cells)
    if "arc" in asked and not (isinstance(task, OnCap) and task.linear and has_pools):
        raise SettingsError("--arc needs linear cap tasks, and every cell to have a finite pool of 2 or more (--n).")
    return asked
