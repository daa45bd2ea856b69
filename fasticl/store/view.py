"""The display options that a run folder remembers in view.json, so that every command writes the same outputs."""

from typing import Any

import msgspec


class View(msgspec.Struct, frozen=True):
    """The contents of view.json."""

    along: list[str] = []  # the axes along which boundaries are found; empty for the default ones
    criterion: tuple[str, float] | None = None  # a score and its level, which take precedence over the task's criteria
    earlier_criteria: list[tuple[str, float]] = []  # criteria of earlier commands, whose rows stay in the tables
    best_of: str = ""  # a setting of which only the best value is shown
    threshold: float | None = None  # the threshold for phases that the last `plot` was given
    charts: dict[str, dict[str, Any]] = {}  # the options of each chart that the user has drawn, by name
    report: bool = False  # whether the folder has a report

    @property
    def criteria(self) -> list[tuple[str, float]]:
        """The criteria that the user has given, with the latest first."""
        return [self.criterion, *self.earlier_criteria] if self.criterion else []

    def with_criteria(self, criteria: list[tuple[str, float]]) -> "View":
        return msgspec.structs.replace(self, criterion=next(iter(criteria), None), earlier_criteria=criteria[1:])
