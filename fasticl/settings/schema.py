"""What a task's tables look like, and how its phases are read from them."""

from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

Columns = dict[str, list[Any]]  # a table, column by column
Tables = dict[str, Columns]
TRAIN_SET = "train-set"  # the table of the loss on a finite training set, and on prompts held out from it
TRAIN_SET_SCORES = ("train_set_loss", "held_out_loss")
NO_NEAREST = "no nearest"  # true in the stored rows of a model that is at chance, or that lacks a baseline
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


def free_name(name: str, taken: Collection[str]) -> str:
    """A name that a user has taken stays theirs, and the later column gets an underscore."""
    return free_name(f"{name}_", taken) if name in taken else name


def distance_columns(columns: Collection[str]) -> dict[str, str]:
    """By baseline, the columns of a test's table that hold its distance from the model."""
    baselines = [name.partition("_")[2] for name in columns if name.startswith(("loss_", "mse_"))]
    found = {}
    for baseline in baselines:
        name = f"distance_{baseline}"
        is_users = f"{name}_" in columns or "distance" in columns  # a metric of theirs, or its twin
        found[baseline] = f"{name}_" if is_users else name
    return {baseline: name for baseline, name in found.items() if name in columns}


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
