"""Chooses the cells that locate a boundary along one axis, and no others."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.grid.follows import Rules, apply_rules
from fasticl.results.boundary import Criterion, in_logs
from fasticl.results.crossing import split
from fasticl.settings.setting import flag, show

# Trains the cells so far, and gives the criterion with each one's score: NaN if it diverged, None if it is beaten.
Judge = Callable[[Sequence[Cell]], tuple[Criterion, list[float | None]]]


@dataclass
class Search:
    """Along one axis of a coarse grid. On an axis that is in logs, the resolution is a ratio."""

    coarse: Sequence[Cell]
    rules: Rules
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
            example = (
                "coarse angles to start from, like --phi 30:180:30"
                if self.axis == "phi"
                else f"a coarse {flag(self.axis)}"
            )
            raise SettingsError(f"--refine needs {example}. --along names another axis.")
        self._seeds = list(dict.fromkeys(cell["seed"] for cell in self.coarse))
        self._first = [
            cell for cell in self.coarse if cell["seed"] == self._seeds[0] or self.axis not in cell.effective
        ]
        if self.budget is not None and self.budget < len(self._first):
            raise SettingsError(
                f"The coarse grid alone has {len(self._first)} cells, over the budget of {self.budget}. Raise --budget."
            )
        self._logs, self._whole = in_logs(self.axis, values), isinstance(values[0], int)
        if self._logs and self.resolution is not None and self.resolution <= 1:
            raise SettingsError(
                f"{flag(self.axis)} is spread geometrically, so --resolution is a ratio above 1, like 1.2."
            )
        usual = 5.0 if self.axis == "phi" else np.diff(self._place(np.array(values))).min() / 4
        self._step = usual if self.resolution is None else self._place(self.resolution)

    def run(self, judge: Judge) -> bool:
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
            lines: dict[Hashable, dict[Any, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
            for cell, score in zip(asked, scores):
                if score is not None and self.axis in cell.settings:
                    lines[self._line(cell)][cell[self.axis]][cell["seed"]] = score
            wanted = [
                [self._cell(like, value, seed) for like in cells.values()]
                for line, cells in candidates.items()
                for value in self._next_values(lines[line], criterion, next(iter(cells.values())))
                for seed in self._seeds
                if seed not in lines[line].get(value, ())
            ]
        return True

    def _line(self, cell: Cell) -> Hashable:
        free = (self.axis, self.best_of, "seed", *self.rules)
        return tuple(value for name, value in cell.settings.items() if name not in free)

    def _place(self, value: Any) -> Any:
        return np.log(value) if self._logs else value

    def _cell(self, like: Cell, value: Any, seed: int) -> Cell:
        settings = like.settings | {self.axis: value, "seed": seed}
        return Cell(like.pairing, apply_rules(self.rules, settings, like.pairing.settings))

    def _between(self, like: Cell, place: float, low: Any, high: Any) -> list[Any]:
        """The value nearest a place that lies strictly between two others and makes a valid cell, if there is one."""
        value = float(np.exp(place)) if self._logs else place
        near = sorted(range(round(value) - 64, round(value) + 65), key=lambda whole: abs(whole - value))
        for candidate in near if self._whole else [float(f"{value:.4g}" if self._logs else show(round(value, 9)))]:
            with suppress(SettingsError):  # such as a width that does not split into the heads
                if low < candidate < high:
                    self._cell(like, like.pairing.settings[self.axis].one(candidate), like["seed"]).check()
                    return [candidate]
        return []

    def _next_values(self, scores: dict[Any, dict[int, float]], criterion: Criterion, like: Cell) -> list[Any]:
        """Confirm the bracket with every seed; then halve it; then add a neighbour on each side, for the interval."""
        finite = {value: [score for score in scores[value].values() if np.isfinite(score)] for value in sorted(scores)}
        values = [value for value in finite if finite[value] and np.isfinite(value)]
        if not values:
            return []
        means, counts = (np.array([measure(finite[value]) for value in values]) for measure in (np.mean, len))
        if criterion.rises(self.axis, means, counts):
            cut = len(values) - int(split(means[::-1], counts[::-1], criterion.level))
        else:
            cut = int(split(means, counts, criterion.level))
        bracket = values[max(cut - 1, 0) : cut + 1]
        if unconfirmed := [value for value in bracket if len(scores[value]) < len(self._seeds)]:
            return unconfirmed
        if len(bracket) < 2:
            return []
        low, high = map(self._place, bracket)
        halfway = low + max(round((high - low) / 2 / self._step), 1) * self._step
        if high - low > self._step * 1.01 and (middle := self._between(like, halfway, *bracket)):
            return middle
        below, above = low - self._step, high + self._step
        ends = [
            value for value, place in ((values[0], below), (values[-1], above)) if np.isclose(self._place(value), place)
        ]
        beside = self._between(like, below, values[0], bracket[0]) + self._between(like, above, bracket[1], values[-1])
        return [*ends, *beside] if len(self._seeds) > 1 else []
