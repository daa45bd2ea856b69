"""The evaluation conditions of the regression tasks, and the options of `fasticl eval` that choose them."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fasticl.errors import SettingsError
from fasticl.settings import catalog
from fasticl.settings.schema import Columns
from fasticl.settings.setting import option_name, reject_unknown
from fasticl.tasks.eval_options import TaskEvalOptions

_SETTINGS = {setting.name: setting for setting in catalog.EVALUATION_SETTINGS}
_SOURCES = ("delta", "tasks", "arc")  # the options that say where the test tasks come from


class RegressionCondition(NamedTuple):
    """One evaluation condition of a regression task. The defaults give prompts like the training ones.

    `catalog.EVALUATION_SETTINGS` describes the fields.
    """

    delta: float | None = None
    band_width: float = 5.0
    tasks: str = "pool"
    arc: float | None = None
    radius: float = 1.0
    test_noise_var: float | None = None
    test_pole_only: bool = False
    context: int | None = None  # None measures at every x
    baselines: tuple[str, ...] = ()

    @property
    def pooled(self) -> bool:
        """Whether the condition's tasks come from the training pool."""
        return self.tasks == "pool" and self.delta is None


class RegressionEvalOptions(TaskEvalOptions):
    """Each option sets a field of `RegressionCondition`, and each combination of their values is one condition."""

    @classmethod
    def parse(cls, given: Mapping[str, Any], baselines: tuple[str, ...]) -> "RegressionEvalOptions":
        given = {catalog.EVALUATION_ALIASES.get(name, name): value for name, value in catalog.canonical(given).items()}
        reject_unknown(given, _SETTINGS, "eval has no option")
        values = {name: setting.values(given[name]) for name, setting in _SETTINGS.items() if name in given}
        options = cls(values, baselines)
        if len(options.sources) > 1:
            names = " and ".join(map(option_name, options.sources))
            raise SettingsError(f"{names} each say where the tasks come from. Give one.")
        return options

    @property
    def sources(self) -> list[str]:
        """The given options that say where the test tasks come from. With none, the default conditions are used."""
        return [name for name in _SOURCES if name in self.values]

    def key_columns(self, task: Any) -> list[str]:
        names = list(self.values) if self.sources else [task.table_form.key, *self.values]
        return names if "context" in names else [*names, "context"]

    def apply(self, task: Any, overrides: Mapping[str, Any]) -> Any:
        """Lengthens the prompts to hold the longest `--context` and a query, and sets the conditions to evaluate."""
        task = task.replace(examples=max(task.examples, max(self.values.get("context", [0])) + 1))
        return task.replace(evaluated_on=tuple(self._conditions(task, overrides)))

    def _conditions(self, task: Any, overrides: Mapping[str, Any]) -> Iterator[RegressionCondition]:
        defaults = {
            "context": task.examples - 1,
            "baselines": self.baselines,
            "test_pole_only": overrides.get("pole_only", False),
        }
        for condition in [RegressionCondition()] if self.sources else task.default_conditions():
            for values in itertools.product(*self.values.values()):
                yield condition._replace(**defaults | dict(zip(self.values, values)))

    def select_columns(self, task: Any, results: Columns) -> Columns:
        """The task's results have every field of a condition. The table keeps only the fields that are its keys."""
        measured = [name for name in results if name not in RegressionCondition._fields]
        return {name: results[name] for name in (*self.key_columns(task), *measured) if name in results}

    def why_too_long(self, trained: Any, model: str, overrides: Mapping[str, Any]) -> str | None:
        if "examples" in overrides:
            return None
        return f"{model} has positions for {trained.examples} examples, so --context goes up to {trained.examples - 1}"
