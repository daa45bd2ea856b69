"""Warns of evaluation conditions that a model cannot take, or whose prompts are also in the training set."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fasticl.grid.cell import Cell

if TYPE_CHECKING:
    from fasticl.tasks.prompts import Layout


def why_cannot_take(cell: Cell, layout: "Layout") -> str | None:
    """Returns why the cell's model cannot be evaluated on prompts of this layout, or None if it can."""
    if cell.model.takes(layout):
        return None
    if cell.built_in.get("positions") == "learned":
        return f"{cell['model']} has positions for {cell.layout.tokens} tokens, not for {layout.tokens}"
    return f"{cell['model']} was built for {cell.layout.tokens} tokens, and does not run on {layout.tokens}"


def _skipped_conditions(cells: Sequence[Cell]) -> list[str]:
    from fasticl.tasks.conditions import condition_layout

    by_task, skipped = dict[Any, dict[Any, "Layout"]](), dict[str, tuple[str, dict[Any, None]]]()
    for cell in {(cell.task, cell.data_seed, cell.model): cell for cell in cells}.values():
        if (key := (cell.task, cell.data_seed)) not in by_task:
            conditions = cell.task.plan_conditions(cell["seed"])
            by_task[key] = {name: condition_layout(condition) for name, condition in conditions.items()}
        for name, layout in by_task[key].items():
            if reason := why_cannot_take(cell, layout):
                skipped.setdefault(cell["model"], (reason, {}))[1][name] = None
    return [
        f"Some cells skip the evaluation on {', '.join(map(repr, names))}, because {reason}."
        + " Without learned positions, as with --positions rope, it takes any length." * ("positions" in reason)
        for reason, names in skipped.values()
    ]


def _overlaps(cells: Sequence[Cell]) -> list[str]:
    """Returns a message for each test set with prompts that are in the training set, about its worst cell."""
    import torch

    from fasticl.tasks.datasets import TRAIN, datasets_of, row_hashes
    from fasticl.tasks.hooks import has_datasets

    worst: dict[Any, tuple[float, int, int]] = {}
    with_data = [cell for cell in cells if cell.data_seed is not None]
    for cell in {(cell.task, cell.data_seed, cell.train_prompts): cell for cell in with_data}.values():
        trained_on = row_hashes(datasets_of(cell.task).rows(TRAIN, torch.arange(cell.train_prompts or 0)))
        for name, condition in cell.task.plan_conditions(cell["seed"]).items():
            if not has_datasets(type(condition)):
                continue
            datasets, drawn_from = datasets_of(condition), condition._dataset_name  # noqa: SLF001
            if drawn_from != TRAIN or datasets is not datasets_of(cell.task):
                is_seen = torch.isin(row_hashes(datasets.prompts(drawn_from)), trained_on)
                count, size = int(is_seen.sum()), len(is_seen)
                worst[name] = max(worst.get(name, (0, 0, 0)), (count / size, count, size))
    return [
        f"{'Up to ' * (len(cells) > 1)}{count:,} of the {size:,} prompts of '{name}' are also in the training set, so "
        "its results partly measure memorisation."
        for name, (_, count, size) in worst.items()
        if count
    ]


def warn_of_conditions(cells: Sequence[Cell]) -> None:
    if cells[0].pairing.task.code:
        for message in _skipped_conditions(cells) + _overlaps(cells):
            warnings.warn(message, stacklevel=6)
