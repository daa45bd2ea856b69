"""The questions of one `eval`, as tasks with some settings replaced."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell, Settings
from fasticl.settings import catalog
from fasticl.settings.schema import Columns
from fasticl.settings.setting import MOST_CELLS, Setting, describe, flag, reject_unknown
from fasticl.tasks.base import Task
from fasticl.tasks.cap import OnCap
from fasticl.tasks.prompts import Layout
from fasticl.tasks.regression import Question, Regression
from fasticl.tasks.testing import Probe, stand_in
from fasticl.usercode.blame import blaming

_QUESTIONS = {setting.name: setting for setting in catalog.QUESTIONS}
_SOURCES = ("delta", "tasks", "arc")
_MOST_ROWS = 10 * MOST_CELLS


class Questions:
    """`options` are those of `Run.evaluate`, and are checked against the cells that will be asked."""

    def __init__(self, options: Mapping[str, Any], cells: Sequence[Cell]) -> None:
        given = {name: value for name, value in options.items() if value is not None and name != "name"}
        prompts = dataclasses.replace(catalog.SETTINGS["test_prompts"], name="prompts")
        self.prompts: int | None = prompts.one(given.pop("prompts")) if "prompts" in given else None
        self.steps: tuple[Any, ...] = (
            Setting("step", "count", 0, low=0).values(given.pop("step")) if "step" in given else ()
        )
        self._baselines = tuple(given.pop("baselines"))
        self._sweeps = _read_set(given.pop("set", {}), cells[0])
        self._asked = _read_asked(given, cells)
        if math.prod(map(len, [cells, *self._sweeps.values(), *self._asked.values()])) > _MOST_ROWS:
            raise SettingsError(f"That is over {_MOST_ROWS:,} rows. Ask fewer questions at once.")
        self._changes = [dict(zip(self._sweeps, values)) for values in itertools.product(*self._sweeps.values())]

        names = list(self._asked)
        if not any(source in names for source in _SOURCES):
            names.insert(0, cells[0].task.table_form.key)
        names += ["context"] if isinstance(cells[0].task, Regression) and "context" not in names else []
        self.keys = [*(["step"] if self.steps else []), *(f"set_{name}" for name in self._sweeps), *names]
        for cell, change in itertools.product({cell.model: cell for cell in cells}.values(), self._changes):
            self._check_fit(cell, change)

    def _task(self, cell: Cell, change: Settings) -> tuple[Task, Layout]:
        if not change and not isinstance(cell.task, Regression):
            return cell.task, cell.layout
        with blaming(type(cell.task), "sample"):
            task = cell.task.replace(**change)
            if isinstance(task, Regression):
                task = task.replace(examples=max(task.examples, max(self._asked.get("context", [0])) + 1))
                task = task.replace(asked=tuple(self._questions(task, change)))
            task.check_seed(cell["seed"])
            return task, task.layout()

    def _questions(self, task: Regression, change: Settings) -> Iterator[Question]:
        usual = {
            "context": task.examples - 1,
            "baselines": self._baselines,
            "test_pole_only": change.get("pole_only", False),
        }
        for source in [Question()] if any(source in self._asked for source in _SOURCES) else task.questions():
            for values in itertools.product(*self._asked.values()):
                yield source._replace(**usual | dict(zip(self._asked, values)))

    def _check_fit(self, cell: Cell, change: Settings) -> None:
        task, layout = self._task(cell, change)
        if layout.io_shape != cell.layout.io_shape:
            raise SettingsError(
                f"--set {describe(change)} changes the size of a token or of an output, which a model cannot."
            )
        if layout.tokens == cell.layout.tokens or cell.model.takes(layout):
            return
        if isinstance(task, Regression) and "examples" not in change:
            examples = cell.task_arguments["examples"]
            cause = f"{cell['model']} has positions for {examples} examples, so --context goes up to {examples - 1}"
        else:
            cause = f"--set {describe(change)} makes {layout.tokens} tokens, and {cell['model']} has positions for "
            cause += str(cell.layout.tokens)
        raise SettingsError(f"{cause}. Models without learned positions take any length, as with --positions rope.")

    def answers(self, cell: Cell, step: int, probe_for: Callable[[Layout], Probe]) -> Iterator[Columns]:
        """One model's rows, for each combination of `--set`'s values."""
        for change in self._changes:
            task, layout = self._task(cell, change)
            results = task.evaluate(probe_for(layout), layout).tables["results"]
            if isinstance(task, Regression):  # it gives every field of a question, asked or not
                measured = [name for name in results if name not in Question._fields]
                results = {name: results[name] for name in (*self.keys, *measured) if name in results}
            leading = ({"step": step} if self.steps else {}) | {f"set_{name}": value for name, value in change.items()}
            count = len(results[self.keys[-1]])
            yield {name: [value] * count for name, value in leading.items()} | results

    def warn_of_idle_settings(self, cell: Cell) -> None:
        """A task's tests may replace a setting themselves, or never read it."""
        first = self._changes[0]
        for name, values in self._sweeps.items():
            compared = {*values} if len(values) > 1 else {*values, cell.task_arguments[name]}
            if len(compared) > 1 and len({self._shown(cell, first | {name: value}) for value in compared}) == 1:
                warnings.warn(f"--set {name} changes nothing that these tests show a model.", stacklevel=2)

    def _shown(self, cell: Cell, change: Settings) -> str:
        """A few of the tests' prompts, and their results with no model."""
        task, layout = self._task(cell, change)
        if isinstance(task, Regression):
            task = task.replace(asked=tuple(question._replace(baselines=()) for question in task.asked))
        probe, seen = stand_in(layout, 16), []

        def predict(inputs: Tensor) -> Tensor:
            seen.append(hash(inputs.numpy().tobytes()))
            return probe.predict(inputs)

        return repr((task.evaluate(probe._replace(predict=predict), layout).tables, seen))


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
            f"{flag(next(iter(given)))} is a question for the built-in regression tasks. For "
            f"{cells[0].pairing.task.name}, test under other values of its own settings, with --set KEY=VALUES."
        )
    given = {catalog.QUESTION_ALIASES.get(name, name): value for name, value in catalog.canonical(given).items()}
    reject_unknown(given, _QUESTIONS, "eval has no question")
    asked = {name: setting.values(given[name]) for name, setting in _QUESTIONS.items() if name in given}
    sources = [name for name in _SOURCES if name in asked]
    if len(sources) > 1:
        raise SettingsError(f"{' and '.join(map(flag, sources))} each say where the tasks come from. Give one.")
    if "delta" in asked and not isinstance(task, OnCap):
        raise SettingsError("--delta needs a task that lives on a cap. Use --tasks fresh,pool.")
    if "band_width" in asked and not (isinstance(task, OnCap) and sources in ([], ["delta"])):
        raise SettingsError("--band-width needs --delta.")
    has_pools = all(1 < cell.task_arguments.get("n", 0) < math.inf for cell in cells)
    if "arc" in asked and not (isinstance(task, OnCap) and task.linear and has_pools):
        raise SettingsError("--arc needs linear cap tasks, and every cell to have a finite pool of 2 or more (--n).")
    return asked
