"""Chooses the cells that locate the critical angle, and no others."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fasticl.analysis.crossing import split
from fasticl.cell import Cell
from fasticl.errors import SettingsError
from fasticl.grid import Grid


def check_refinable(grid: Grid, budget: int | None) -> None:
    task: Any = grid._task.cls
    if not (task.phases or task._criteria) or "phi" not in grid._task.settings:
        raise SettingsError(
            f"--refine searches along phi for a boundary, and task {grid._task.name} has none. Leave it out."
        )
    if len(grid._sweeps.get("phi", ())) < 2:
        raise SettingsError("--refine needs coarse angles to start from, like --phi 30:180:30.")
    first = sum(cell["seed"] == grid._cells[0]["seed"] for cell in grid._cells)
    if budget is not None and budget < first:
        raise SettingsError(f"The coarse grid alone has {first} cells, over the budget of {budget}. Raise --budget.")


def refine(
    grid: Grid, level: float, resolution: float, budget: int | None, score: Callable[[Sequence[Cell]], list[float]]
) -> bool:
    """Calls `score` on round after round of cells; it gives NaN for one that diverged. False if the budget ran out.

    Each round depends only on the rounds before, never on what else the folder holds. So a resumed run asks for the
    same cells as an unbroken one.
    """
    seeds = list(dict.fromkeys(cell["seed"] for cell in grid._cells))
    wanted = [cell for cell in grid._cells if cell["seed"] == seeds[0]]
    lines: dict[Any, dict[float, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    examples: dict[Any, Cell] = {}
    spent = 0
    while wanted:
        affordable = wanted if budget is None else wanted[: budget - spent]
        for cell, value in zip(affordable, score(affordable)):
            line = tuple(value for name, value in cell.settings.items() if name not in ("phi", "seed"))
            lines[line][cell["phi"]][cell["seed"]], examples[line] = value, cell
        spent += len(affordable)
        if len(affordable) < len(wanted):
            return False
        wanted = [
            Cell(like.task_component, like.model_component, like.settings | {"phi": phi, "seed": seed})
            for line, like in examples.items()
            for phi in _next_angles(lines[line], len(seeds), level, resolution)
            for seed in seeds
            if seed not in lines[line].get(phi, ())
        ]
    return True


def _next_angles(scores: dict[float, dict[int, float]], seeds: int, level: float, resolution: float) -> list[float]:
    """Confirm the bracket with every seed; then halve it; then add a neighbour on each side, for the interval."""
    finite = {phi: [value for value in scores[phi].values() if np.isfinite(value)] for phi in sorted(scores)}
    angles = [phi for phi, values in finite.items() if values]
    if not angles:
        return []
    means, counts = (np.array([measure(finite[phi]) for phi in angles]) for measure in (np.mean, len))
    cut = int(split(means, counts, level))
    bracket = angles[max(cut - 1, 0) : cut + 1]
    if unconfirmed := [phi for phi in bracket if len(scores[phi]) < seeds]:
        return unconfirmed
    if len(bracket) < 2:
        return []
    low, high = bracket
    if high - low > resolution * (1 + 1e-9):
        middle = round(low + max(round((high - low) / 2 / resolution), 1) * resolution, 9)
        return [middle]
    beside = [round(phi, 9) for phi in (low - resolution, high + resolution) if angles[0] <= phi <= angles[-1]]
    return beside if seeds > 1 else []
