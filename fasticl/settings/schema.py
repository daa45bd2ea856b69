"""Describes the tables that a task's evaluation produces, and how phases are read from them."""

from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

Columns = dict[str, list[Any]]  # a table, column by column
Tables = dict[str, Columns]
TRAIN_SET = "train-set"  # the table of the loss on a finite training set, and on prompts held out from it
TRAIN_SET_SCORES = ("train_set_loss", "held_out_loss")
NO_NEAREST = "no nearest"  # a stored column: true if the model is at chance or lacks a baseline
SKIPPED = "skipped"  # a column of text, which says why a model could not take an evaluation condition
# For each table of an evaluation, the columns that identify a row, besides `TableForm.key`.
TABLE_KEYS = {
    "positions": ["position"],
    "sizes": ["size"],
    "train-sizes": ["size"],
    "labels": ["position"],
    "train-labels": ["position"],
}


class TableForm(NamedTuple):
    """The layout of a task's table of results."""

    key: str = "test"  # the column that names a row's evaluation condition
    value: str = "loss"  # the column of the main metric
    by_step: bool = False  # whether the results include the evaluations made during training
    criteria: tuple[tuple[str, float], ...] = ()  # (score, level) of each criterion besides the first phase's


class Schema(msgspec.Struct):
    """Everything that tables and figures need to know about a task.

    A run folder stores the schema, so that its results can be read without running the task's code.
    """

    axes: list[str]
    form: TableForm
    phases: list[tuple[str, str]]  # in order: each phase, and the score that must be below the threshold
    otherwise: str  # the phase if no score is below the threshold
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
        """The scores that define the phases, without repeats, starting with that of the last phase."""
        return list(reversed(dict.fromkeys(score for _, score in self.phases)))


def free_name(name: str, taken: Collection[str]) -> str:
    """Returns `name`, with underscores appended until it is not in `taken`. So a user's column keeps its name."""
    return free_name(f"{name}_", taken) if name in taken else name


def distance_columns(columns: Collection[str]) -> dict[str, str]:
    """Maps each baseline of a results table to the column that holds its distance from the model."""
    baselines = [name.partition("_")[2] for name in columns if name.startswith(("loss_", "mse_"))]
    found = {}
    for baseline in baselines:
        name = f"distance_{baseline}"
        # A user-defined metric may have this name, or be called `distance`, which gives each baseline such a column.
        is_taken = f"{name}_" in columns or "distance" in columns
        found[baseline] = f"{name}_" if is_taken else name
    return {baseline: name for baseline, name in found.items() if name in columns}


def named_scores(results: Columns, key: str) -> dict[str, float]:
    """Returns the scores `CONDITION_COLUMN` for each named evaluation condition in a table of results.

    `key` is the column that names the conditions. If the table has an accuracy, `CONDITION_error` is 1 minus it.
    """
    scores = {}
    for row, condition in enumerate(results.get(key, [])):
        if not isinstance(condition, str):
            continue
        for column, values in results.items():
            if column not in (key, "loss_se", "mse_se") and not isinstance(values[row], str | None):
                scores[f"{condition}_{column}"] = values[row]
        if "accuracy" in results:
            scores[f"{condition}_error"] = 1 - results["accuracy"][row]
    return scores
