"""view.json: how a folder's tables and figures were last asked for, so that whatever writes one of them agrees."""

from typing import Any

import msgspec


class View(msgspec.Struct, frozen=True):
    along: list[str] = []  # the axes of boundaries, if not the usual ones
    criterion: tuple[str, float] | None = None  # a score and its level, before the task's own
    best_of: str = ""  # only this setting's best value is shown
    threshold: float | None = None  # of the last `plot`
    charts: dict[str, dict[str, Any]] = {}  # that the user has drawn, by name
    report: bool = False  # whether the folder has one
