"""Chooses the cells that locate a boundary along one axis, and no others."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fasticl.analysis.crossing import split
from fasticl.analysis.phases import in_logs, rises
from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.grid.grid import Grid, followed, setting_of
from fasticl.settings.setting import flag, show


def check_refinable(grid: Grid, along: str, has_criteria: bool, budget: int | None) -> None:
    if not has_criteria:
        raise SettingsError(f"Task {grid.task.name} has no rule for a boundary. Give --refine one with --criterion.")
    if along == "step" or grid.listed is not None:
        raise SettingsError("--refine adds cells along a setting, so it cannot follow steps, or go with --from.")
    if len(grid.sweeps.get(along, ())) < 2:
        example = "coarse angles to start from, like --phi 30:180:30" if along == "phi" else f"a coarse {flag(along)}"
        raise SettingsError(f"--refine needs {example}. --along names another axis.")
    first = sum(cell["seed"] == grid.cells[0]["seed"] for cell in grid.cells)
    if budget is not None and budget < first:
        raise SettingsError(f"The coarse grid alone has {first} cells, over the budget of {budget}. Raise --budget.")


class _Axis:
    """Where cells may be put. On an axis that is in logs, the resolution is a ratio."""

    def __init__(self, grid: Grid, name: str, resolution: float | None) -> None:
        self.grid, self.name = grid, name
        values = sorted(value for value in grid.sweeps[name] if np.isfinite(value))  # type: ignore[type-var]
        self.logs, self.whole = in_logs(name, values), isinstance(values[0], int)
        usual = 5.0 if name == "phi" else np.diff(self.place(np.array(values))).min() / 4 if len(values) > 1 else 1
        if self.logs and resolution is not None and resolution <= 1:
            raise SettingsError(f"{flag(name)} is spread geometrically, so --resolution is a ratio above 1, like 1.2.")
        self.step = usual if resolution is None else self.place(resolution)

    def place(self, value: Any) -> Any:
        return np.log(value) if self.logs else value

    def cell(self, like: Cell, value: Any, seed: int) -> Cell:
        settings = followed(self.grid, like.model_component, like.settings | {self.name: value, "seed": seed})
        return Cell(like.task_component, like.model_component, settings)

    def between(self, like: Cell, place: float, low: Any, high: Any) -> list[Any]:
        """The value nearest a place that lies strictly between two others and makes a valid cell, if there is one."""
        value = float(np.exp(place)) if self.logs else place
        near = sorted(range(round(value) - 64, round(value) + 65), key=lambda own: abs(own - value))
        setting: Any = setting_of(self.grid, self.name)
        for candidate in near if self.whole else [float(f"{value:.4g}" if self.logs else show(round(value, 9)))]:
            with suppress(SettingsError):  # such as a width that does not split into the heads
                if low < candidate < high:
                    self.cell(like, setting.one(candidate), like["seed"]).check()
                    return [candidate]
        return []


def refine(
    grid: Grid,
    along: str,
    level: float,
    resolution: float | None,
    budget: int | None,
    score: Callable[[Sequence[Cell]], list[float]],
) -> bool:
    """Calls `score` on round after round of cells; it gives NaN for one that diverged. False if the budget ran out.

    Each round depends only on the rounds before, never on what else the folder holds. So a resumed run asks for the
    same cells as an unbroken one.
    """
    axis = _Axis(grid, along, resolution)
    seeds = list(dict.fromkeys(cell["seed"] for cell in grid.cells))
    wanted = [cell for cell in grid.cells if cell["seed"] == seeds[0]]
    lines: dict[Any, dict[float, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    examples: dict[Any, Cell] = {}
    spent = 0
    while wanted:
        affordable = wanted if budget is None else wanted[: budget - spent]
        for cell, value in zip(affordable, score(affordable)):
            line = tuple(value for name, value in cell.settings.items() if name not in (along, "seed", *grid.follows))
            lines[line][cell[along]][cell["seed"]], examples[line] = value, cell
        spent += len(affordable)
        if len(affordable) < len(wanted):
            return False
        wanted = [
            axis.cell(like, value, seed)
            for line, like in examples.items()
            for value in _next_values(lines[line], len(seeds), level, axis, like)
            for seed in seeds
            if seed not in lines[line].get(value, ())
        ]
    return True


def _next_values(scores: dict[Any, dict[int, float]], seeds: int, level: float, axis: _Axis, like: Cell) -> list[Any]:
    """Confirm the bracket with every seed; then halve it; then add a neighbour on each side, for the interval."""
    finite = {value: [own for own in scores[value].values() if np.isfinite(own)] for value in sorted(scores)}
    values = [value for value, own in finite.items() if own and np.isfinite(value)]
    if not values:
        return []
    means, counts = (np.array([measure(finite[value]) for value in values]) for measure in (np.mean, len))
    if rises(axis.name, means):
        cut = len(values) - int(split(means[::-1], counts[::-1], level))
    else:
        cut = int(split(means, counts, level))
    bracket = values[max(cut - 1, 0) : cut + 1]
    if unconfirmed := [value for value in bracket if len(scores[value]) < seeds]:
        return unconfirmed
    if len(bracket) < 2:
        return []
    low, high = map(axis.place, bracket)
    halfway = low + max(round((high - low) / 2 / axis.step), 1) * axis.step
    if high - low > axis.step * 1.01 and (middle := axis.between(like, halfway, *bracket)):
        return middle
    places = axis.place(np.array(values))
    wanted = [(low - axis.step, values[0], bracket[0]), (high + axis.step, bracket[1], values[-1])]
    beside = [value for place, *ends in wanted for value in axis.between(like, place, *ends)]
    ends = [values[i] for i, place in ((0, low - axis.step), (-1, high + axis.step)) if np.isclose(places[i], place)]
    return [*ends, *beside] if seeds > 1 else []
