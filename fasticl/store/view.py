"""view.json: how a folder's tables and figures were last asked for, so that whatever writes one of them agrees."""

from typing import Any

import msgspec


class View(msgspec.Struct, frozen=True):
    along: list[str] = []  # the axes of boundaries, if not the usual ones
    criterion: tuple[str, float] | None = None  # a score and its level, before the task's own
    earlier_criteria: list[tuple[str, float]] = []  # that were given before it. Their rows stay in the tables
    best_of: str = ""  # only this setting's best value is shown
    threshold: float | None = None  # of the last `plot`
    charts: dict[str, dict[str, Any]] = {}  # that the user has drawn, by name
    report: bool = False  # whether the folder has one

    @property
    def criteria(self) -> list[tuple[str, float]]:
        return [self.criterion, *self.earlier_criteria] if self.criterion else []

    def with_criteria(self, criteria: list[tuple[str, float]]) -> "View":
        return msgspec.structs.replace(self, criterion=next(iter(criteria), None), earlier_criteria=criteria[1:])
