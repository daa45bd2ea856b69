"""Chooses the cells that locate a boundary along one axis, and no others."""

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

# Trains the cells so far, and gives the criterion with each one's score: NaN if it diverged, None if it is beaten.
ScoreCells = Callable[[Sequence[Cell]], tuple[Criterion, list[float | None]]]
_MAX_PLACES = 100_000


@dataclass
class BoundarySearch:
    """Along one axis of a coarse grid. On an axis that is in logs, the resolution is a ratio."""

    coarse: Sequence[Cell]
    rules: DerivedSettings
    axis: str
    best_of: str = ""  # all of its values are trained wherever one is, and the best one's score counts
    resolution: float | None = None
    budget: int | None = None

    def __post_init__(self) -> None:
        if self.axis == "step" or self.coarse[0].origin:
            raise SettingsError("--refine adds cells along a setting, so it cannot follow steps, or go with --from.")
        self._searched = [cell for cell in self.coarse if self.axis in cell.effective]
        values = sorted({cell[self.axis] for cell in self._searched} - {np.inf, -np.inf})
        if len(values) < 2:
            example = declared(self.axis).coarse_sweep or f"a coarse {option_name(self.axis)}"
            raise SettingsError(f"--refine needs {example}. --along names another axis.")
        self._seeds = list(dict.fromkeys(cell["seed"] for cell in self.coarse))
        self._first = [
            cell for cell in self.coarse if cell["seed"] == self._seeds[0] or self.axis not in cell.effective
        ]
        if self.budget is not None and self.budget < len(self._first):
            raise SettingsError(
                f"The coarse grid alone has {len(self._first)} cells, over the budget of {self.budget}. Raise --budget."
            )
        self._places = self._fine_grid(values)

    def _fine_grid(self, coarse: list[Any]) -> list[Any]:
        """The coarse values, and those that lie whole steps of the resolution above each."""
        logs = in_logs(self.axis, coarse)
        if logs and self.resolution is not None and self.resolution <= 1:
            raise SettingsError(
                f"{option_name(self.axis)} is spread geometrically, so --resolution is a ratio above 1, like 1.2."
            )
        scale: Any = np.log if logs else np.asarray
        usual = declared(self.axis).resolution or np.diff(scale(coarse)).min() / 4
        step = usual if self.resolution is None else scale(self.resolution)
        if np.ptp(scale(coarse)) / step > _MAX_PLACES:
            raise SettingsError(f"That --resolution gives over {_MAX_PLACES:,} places to choose from. Raise it.")
        parts = [np.arange(low + step, high - step / 100, step) for low, high in itertools.pairwise(scale(coarse))]
        between = np.concatenate(parts).tolist()
        between = [float(f"{math.exp(place):.4g}" if logs else format_value(round(place, 9))) for place in between]
        return sorted({*coarse, *(map(round, between) if isinstance(coarse[0], int) else between)})

    def run(self, judge: ScoreCells) -> bool:
        """False if the budget ran out.

        Each round depends only on the rounds before, never on what else the folder holds. So a resumed run asks for the
        same cells as an unbroken one.
        """
        candidates: dict[Hashable, dict[Any, Cell]] = defaultdict(dict)  # of each line, by their value of `best_of`
        for cell in self._searched:
            candidates[self._line(cell)].setdefault(cell.settings.get(self.best_of), cell)
        asked: list[Cell] = []
        wanted = [self._first]  # groups of cells that are trained together or not at all
        while wanted:
            totals = [len(asked) + count for count in itertools.accumulate(map(len, wanted))]
            affordable = [group for group, total in zip(wanted, totals) if total <= (self.budget or total)]
            asked += itertools.chain.from_iterable(affordable)
            criterion, scores = judge(asked)
            if len(affordable) < len(wanted):
                return False
            lines: dict[Hashable, dict[tuple[int, Any], float]] = defaultdict(dict)  # by seed and place
            for cell, score in zip(asked, scores):
                if score is not None and self.axis in cell.settings:
                    lines[self._line(cell)][cell["seed"], cell[self.axis]] = score
            wanted = [
                group
                for line, cells in candidates.items()
                for group in self._next_cells(lines[line], criterion, list(cells.values()))
            ]
        return True

    def _line(self, cell: Cell) -> Hashable:
        free = (self.axis, self.best_of, "seed", *self.rules)
        return tuple(value for name, value in cell.settings.items() if name not in free)

    def _cell(self, like: Cell, place: float, seed: int) -> Cell:
        settings = like.settings | {self.axis: like.pairing.settings[self.axis].one(place), "seed": seed}
        cell = Cell(like.pairing, apply_rules(self.rules, settings, like.pairing.settings))
        cell.check()
        return cell

    def _next_cells(
        self, scores: dict[tuple[int, Any], float], criterion: Criterion, candidates: list[Cell]
    ) -> list[list[Cell]]:
        """The first seed narrows its bracket down to the resolution. The others then start where it ended."""
        places = list(self._places)
        while True:
            keys = itertools.product(self._seeds, places)
            rows = [(*key, scores.get(key, math.nan), not math.isfinite(scores.get(key, 0))) for key in keys]
            points = pd.DataFrame(rows, columns=["seed", "place", "score", "diverged"])
            curves = curves_of(self.axis, points, criterion.level, criterion.rises(self.axis, points))
            guess = median_interval([curve.value() for curve in curves.values()]).value
            seeds = self._seeds[:1] if curves[self._seeds[0]].next_places(guess) else self._seeds
            wanted = [(place, seed) for seed in seeds for place in curves[seed].next_places(guess)[:1]]
            groups = []
            for place, seed in wanted:
                try:
                    groups.append([self._cell(like, place, seed) for like in candidates])
                except SettingsError:  # such as a width that does not split into the heads
                    places.remove(place)
                    break
            else:
                return groups
