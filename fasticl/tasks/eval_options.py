"""The hook through which a task handles options of `fasticl eval` that only some tasks have, such as `--delta`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fasticl.settings.schema import Columns


@dataclass(frozen=True)
class TaskEvalOptions:
    """The task-specific options of one `eval`, as `Task.parse_eval_options` returns them.

    This class is the default, which evaluates a task on its usual conditions. A task with options subclasses it.
    """

    values: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # the values of each option that was given
    baselines: tuple[str, ...] = ()  # the built-in baselines to compute, for a task that has them

    def key_columns(self, task: Any) -> list[str]:
        """Returns the columns that tell one model's rows apart."""
        return [task.table_form.key]

    def apply(self, task: Any, overrides: Mapping[str, Any]) -> Any:
        """Returns the task to evaluate. `task` already has the `overrides` that `--set` gave."""
        return task

    def select_columns(self, task: Any, results: Columns) -> Columns:
        """Returns the columns of the task's results that belong in the evaluation's table."""
        return results

    def why_too_long(self, trained: Any, model: str, overrides: Mapping[str, Any]) -> str | None:
        """Explains why the prompts are too long for the model's positions. Returns None if `--set` is the cause."""
        return None
