"""Implements --refine, which trains only the cells that are needed to locate a boundary along one axis."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.grid.derived_settings import DerivedSettings, apply_rules
from fasticl.results.boundary import Criterion
from fasticl.results.columns import declared
from fasticl.results.crossing import curves_of, in_logs
from fasticl.results.median import median_interval
from fasticl.settings.setting import format_value, option_name

# Trains the given cells, and returns the criterion and each cell's score. A score is NaN if the cell diverged, and None
# if --best-of chose another cell.
ScoreCells = Callable[[Sequence[Cell]], tuple[Criterion, list[float | None]]]
_MAX_POSITIONS = 100_000


@dataclass
class BoundarySearch:
    """A bisection search along one axis of a coarse grid.

    Each line, meaning the cells that share all their other settings, is searched separately.
    """

    coarse: Sequence[Cell]
    rules: DerivedSettings
    axis: str
    best_of: str = ""  # every value of this setting is trained at each position, and the best one's score counts
    resolution: float | None = None  # a ratio if the axis is in log space, and otherwise a difference
    budget: int | None = None  # the most cells to train

    def __post_init__(self) -> None:
        if self.axis == "step" or self.coarse[0].origin:
            raise SettingsError(
                "--refine adds cells along a setting, so it cannot be used with --along step or --from."
            )
        self._searched = [cell for cell in self.coarse if self.axis in cell.effective]
        values = sorted({cell[self.axis] for cell in self._searched} - {np.inf, -np.inf})
        if len(values) < 2:
            example = declared(self.axis).coarse_sweep or f"a coarse {option_name(self.axis)}"
            raise SettingsError(f"--refine needs {example}. --along names another axis.")
        self._seeds = list(dict.fromkeys(cell["seed"] for cell in self.coarse))
        self._first_round = [
            cell for cell in self.coarse if cell["seed"] == self._seeds[0] or self.axis not in cell.effective
        ]
        if self.budget is not None and self.budget < len(self._first_round):
            raise SettingsError(
                f"The coarse grid alone has {len(self._first_round)} cells, over the budget of {self.budget}. "
                "Raise --budget."
            )
        self._positions = self._fine_grid(values)

    def _fine_grid(self, coarse: list[Any]) -> list[Any]:
        """Returns the values that may be trained: the coarse ones, and steps of the resolution above each."""
        logs = in_logs(self.axis, coarse)
        if logs and self.resolution is not None and self.resolution <= 1:
            raise SettingsError(
                f"{option_name(self.axis)} is spaced geometrically, so --resolution is a ratio above 1, like 1.2."
            )
        scale: Any = np.log if logs else np.asarray
        default_step = declared(self.axis).resolution or np.diff(scale(coarse)).min() / 4
        step = default_step if self.resolution is None else scale(self.resolution)
        if np.ptp(scale(coarse)) / step > _MAX_POSITIONS:
            raise SettingsError(f"That --resolution gives over {_MAX_POSITIONS:,} values to choose from. Raise it.")
        parts = [np.arange(low + step, high - step / 100, step) for low, high in itertools.pairwise(scale(coarse))]
        between = np.concatenate(parts).tolist()
        between = [
            float(f"{math.exp(position):.4g}" if logs else format_value(round(position, 9))) for position in between
        ]
        return sorted({*coarse, *(map(round, between) if isinstance(coarse[0], int) else between)})

    def run(self, score_cells: ScoreCells) -> bool:
        """Trains cells in rounds until every crossing is bracketed. Returns False if the budget ran out.

        Each round depends only on the earlier rounds, never on what else the folder holds, so a resumed search trains
        the same cells as an uninterrupted one.
        """
        candidates: dict[Hashable, dict[Any, Cell]] = defaultdict(dict)  # by line, then by value of `best_of`
        for cell in self._searched:
            candidates[self._line(cell)].setdefault(cell.settings.get(self.best_of), cell)
        trained: list[Cell] = []
        wanted = [self._first_round]  # groups of cells that are trained together or not at all
        while wanted:
            totals = [len(trained) + count for count in itertools.accumulate(map(len, wanted))]
            affordable = [group for group, total in zip(wanted, totals) if total <= (self.budget or total)]
            trained += itertools.chain.from_iterable(affordable)
            criterion, scores = score_cells(trained)
            if len(affordable) < len(wanted):
                return False
            lines: dict[Hashable, dict[tuple[int, Any], float]] = defaultdict(
                dict
            )  # by line, then by seed and position
            for cell, score in zip(trained, scores):
                if score is not None and self.axis in cell.settings:
                    lines[self._line(cell)][cell["seed"], cell[self.axis]] = score
            wanted = [
                group
                for line, cells in candidates.items()
                for group in self._next_cells(lines[line], criterion, list(cells.values()))
            ]
        return True

    def _line(self, cell: Cell) -> Hashable:
        """Returns a key that is the same for all the cells of one line."""
        free = (self.axis, self.best_of, "seed", *self.rules)
        return tuple(value for name, value in cell.settings.items() if name not in free)

    def _cell(self, template: Cell, position: float, seed: int) -> Cell:
        """Returns `template` at another position and seed. Raises SettingsError if that cell is invalid."""
        settings = template.settings | {self.axis: template.pairing.settings[self.axis].one(position), "seed": seed}
        cell = Cell(template.pairing, apply_rules(self.rules, settings, template.pairing.settings))
        cell.check()
        return cell

    def _next_cells(
        self, scores: dict[tuple[int, Any], float], criterion: Criterion, candidates: list[Cell]
    ) -> list[list[Cell]]:
        """Returns the groups of cells that one line needs next, or none if its search is complete.

        The first seed narrows its bracket down to the resolution. The other seeds then start from its crossing.
        """
        positions = list(self._positions)
        while True:
            keys = itertools.product(self._seeds, positions)
            rows = [(*key, scores.get(key, math.nan), not math.isfinite(scores.get(key, 0))) for key in keys]
            points = pd.DataFrame(rows, columns=["seed", "position", "score", "diverged"])
            curves = curves_of(self.axis, points, criterion.level, criterion.rises(self.axis, points))
            guess = median_interval([curve.value() for curve in curves.values()]).value
            seeds = self._seeds[:1] if curves[self._seeds[0]].next_positions(guess) else self._seeds
            wanted = [(position, seed) for seed in seeds for position in curves[seed].next_positions(guess)[:1]]
            groups = []
            for position, seed in wanted:
                try:
                    groups.append([self._cell(template, position, seed) for template in candidates])
                except SettingsError:  # such as a width that does not split into the heads
                    positions.remove(position)
                    break
            else:
                return groups
