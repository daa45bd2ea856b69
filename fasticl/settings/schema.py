"""What a task's tables look like, and how its phases are read from them."""

from typing import Any, NamedTuple

import msgspec

Columns = dict[str, list[Any]]  # a table, column by column
Tables = dict[str, Columns]
# The columns that name a row of a test's table, besides the task's own key.
TABLE_KEYS = {
    "positions": ["position"],
    "sizes": ["size"],
    "train-sizes": ["size"],
    "labels": ["position"],
    "train-labels": ["position"],
}


class TableForm(NamedTuple):
    """The shape of a task's results."""

    key: str = "test"  # the column that names a row
    value: str = "loss"
    by_step: bool = False  # whether results keep the tests made during training
    criteria: tuple[tuple[str, float], ...] = ()  # boundaries besides the first phase's: a score and its level


class Schema(msgspec.Struct):
    """All that tables and figures need to know of a task, so that they need none of its code."""

    axes: list[str]
    form: TableForm
    phases: list[tuple[str, str]]  # in order: each phase, and the score that must be below the threshold
    otherwise: str
    threshold: float
    higher_is_better: list[str] = []

    @classmethod
    def of(cls, task: Any) -> "Schema":
        return cls(
            axes=list(task.axes),
            form=task.table_form,
            phases=list(task.phases.items()),
            otherwise=task.otherwise,
            threshold=task.threshold,
            higher_is_better=list(task.higher_is_better),
        )

    @property
    def phase_scores(self) -> list[str]:
        """Each once, that of the last phase first."""
        return list(reversed(dict.fromkeys(score for _, score in self.phases)))


def named_scores(results: Columns, key: str) -> dict[str, float]:
    """Each result of a named test as TEST_COLUMN, with TEST_error for 1 less the accuracy."""
    scores = {}
    for row, test in enumerate(results.get(key, [])):
        if not isinstance(test, str):
            continue
        for column, values in results.items():
            if column not in (key, "loss_se", "mse_se"):
                scores[f"{test}_{column}"] = values[row]
        if "accuracy" in results:
            scores[f"{test}_error"] = 1 - results["accuracy"][row]
    return scores
