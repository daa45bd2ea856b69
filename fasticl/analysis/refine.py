"""Chooses the cells that locate a boundary along one axis, and no others."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fasticl.analysis.crossing import split
from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.grid.grid import Grid


def check_refinable(grid: Grid, along: str, budget: int | None) -> None:
    task = grid.task.cls
    if not (task.phases or task.table_form.criteria) or along not in grid.task.settings:
        raise SettingsError(
            f"--refine searches along {along} for a boundary, and task {grid.task.name} has none. Leave it out."
        )
    if len(grid.sweeps.get(along, ())) < 2:
        raise SettingsError(f"--refine needs coarse angles to start from, like --{along} 30:180:30.")
    first = sum(cell["seed"] == grid.cells[0]["seed"] for cell in grid.cells)
    if budget is not None and budget < first:
        raise SettingsError(f"The coarse grid alone has {first} cells, over the budget of {budget}. Raise --budget.")


def refine(
    grid: Grid,
    along: str,
    level: float,
    resolution: float,
    budget: int | None,
    score: Callable[[Sequence[Cell]], list[float]],
) -> bool:
    """Calls `score` on round after round of cells; it gives NaN for one that diverged. False if the budget ran out.

    Each round depends only on the rounds before, never on what else the folder holds. So a resumed run asks for the
    same cells as an unbroken one.
    """
    seeds = list(dict.fromkeys(cell["seed"] for cell in grid.cells))
    wanted = [cell for cell in grid.cells if cell["seed"] == seeds[0]]
    lines: dict[Any, dict[float, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    examples: dict[Any, Cell] = {}
    spent = 0
    while wanted:
        affordable = wanted if budget is None else wanted[: budget - spent]
        for cell, value in zip(affordable, score(affordable)):
            line = tuple(value for name, value in cell.settings.items() if name not in (along, "seed"))
            lines[line][cell[along]][cell["seed"]], examples[line] = value, cell
        spent += len(affordable)
        if len(affordable) < len(wanted):
            return False
        wanted = [
            Cell(like.task_component, like.model_component, like.settings | {along: angle, "seed": seed})
            for line, like in examples.items()
            for angle in _next_angles(lines[line], len(seeds), level, resolution)
            for seed in seeds
            if seed not in lines[line].get(angle, ())
        ]
    return True


def _next_angles(scores: dict[float, dict[int, float]], seeds: int, level: float, resolution: float) -> list[float]:
    """Confirm the bracket with every seed; then halve it; then add a neighbour on each side, for the interval."""
    finite = {angle: [value for value in scores[angle].values() if np.isfinite(value)] for angle in sorted(scores)}
    angles = [angle for angle, values in finite.items() if values]
    if not angles:
        return []
    means, counts = (np.array([measure(finite[angle]) for angle in angles]) for measure in (np.mean, len))
    cut = int(split(means, counts, level))
    bracket = angles[max(cut - 1, 0) : cut + 1]
    if unconfirmed := [angle for angle in bracket if len(scores[angle]) < seeds]:
        return unconfirmed
    if len(bracket) < 2:
        return []
    low, high = bracket
    if high - low > resolution * (1 + 1e-9):
        middle = round(low + max(round((high - low) / 2 / resolution), 1) * resolution, 9)
        return [middle]
    beside = [round(angle, 9) for angle in (low - resolution, high + resolution) if angles[0] <= angle <= angles[-1]]
    return beside if seeds > 1 else []
