"""Passes each evaluation of a training run to the function that the user gave as `callback`."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fasticl.grid.cell import Cell
from fasticl.settings.schema import named_scores
from fasticl.settings.setting import Value, format_settings
from fasticl.store.cellfile import recent_loss
from fasticl.store.folder import Folder
from fasticl.training.worker import Report


@dataclass(frozen=True)
class Evaluation:
    """One evaluation of one cell during training, as the `callback` of `fasticl.train` receives it.

    Attributes:
        name: The settings that tell the cell apart from the others, such as `"seed=0 lr=0.01"`.
        settings: All the settings that have an effect on the cell.
        step: The number of training steps before the evaluation.
        training_loss: The mean training loss of the 20 steps before it.
        scores: Each score by name, as in the table `scores`.
        results: The rows that the evaluation adds to the table of results, each as a dictionary.
    """

    name: str
    settings: dict[str, Value]
    step: int
    training_loss: float
    scores: dict[str, float]
    results: list[dict[str, Any]]


class EvaluationFeed:
    """Collects new evaluations from any thread, and delivers them in order on the thread that calls `deliver`."""

    def __init__(self, callback: Callable[[Evaluation], object], axes: Sequence[str]) -> None:
        self._callback, self._axes = callback, axes
        self._seen: dict[str, set[int]] = {}  # by cell, the steps of the evaluations that are known
        self._waiting: deque[Evaluation] = deque()

    def begin(self, folder: Folder, cells: Sequence[Cell]) -> None:
        """Leaves out the evaluations that these cells' checkpoints have already."""
        for cell in folder.survey(cell.id for cell in cells):
            self._seen[cell.id] = {evaluation["step"] for evaluation in (cell.record.tests if cell.record else ())}

    def collect(self, cell: Cell, report: Report) -> None:
        for found in (found for found in report.evaluations if found["step"] not in self._seen[cell.id]):
            self._seen[cell.id].add(step := found["step"])
            results, settings = found["tables"]["results"], cell.effective
            scores = named_scores(results, cell.task.table_form.key) | found["scores"]
            rows = [dict(zip(results, row)) for row in zip(*results.values())]
            name, loss = format_settings(settings, self._axes), recent_loss(report.losses[:step])
            self._waiting.append(Evaluation(name, settings, step, loss, scores, rows))

    def deliver(self) -> None:
        while self._waiting:
            self._callback(self._waiting.popleft())
