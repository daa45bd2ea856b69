"""Sets a run's result beside a published claim, and says whether it holds, fails or is undecided."""

import math
from dataclasses import dataclass, field
from typing import Any

from fasticl.errors import SettingsError
from fasticl.results.crossing import Interval
from fasticl.results.measures import Measure, difference
from fasticl.results.results import Results
from fasticl.results.select import picked
from fasticl.results.table import OpenKeyError
from fasticl.settings.setting import describe

RELATIONS = ("below", "above", "near")
HOLDS, FAILS, UNDECIDED, NOT_TESTABLE = "holds", "fails", "undecided", "not testable at this preset"


@dataclass(frozen=True)
class Verdict:
    claim: str
    ours: str
    outcome: str  # one of the four above

    @property
    def holds(self) -> bool:
        return self.outcome == HOLDS


@dataclass
class Claim:
    """That `measure` is below, above or near `against`: by more than `margin` or, for near, within it."""

    says: str
    measure: Measure
    relation: str
    against: Measure | float
    margin: float = 0.0
    shows: str = ""  # what the numbers are
    needs: dict[str, Any] = field(default_factory=dict)  # the settings of the task that a published number is about
    control: dict[str, Any] = field(default_factory=dict)  # the cells that must have settled, if not the measure's

    def __post_init__(self) -> None:
        if self.relation not in RELATIONS:
            raise SettingsError(f"A claim's relation is one of {', '.join(RELATIONS)}, not '{self.relation}'.")

    @property
    def measures(self) -> list[Measure]:
        return [self.measure, self.against] if isinstance(self.against, Measure) else [self.measure]

    def lacks(self, cells: list[dict[str, Any]]) -> str:
        """Those of `needs` that some cell does not meet."""
        values = {name: {cell.get(name) for cell in cells} for name in self.needs}
        unmet = [
            name for name, needed in self.needs.items() if len(picked(values[name], name, needed)) < len(values[name])
        ]
        return describe(self.needs, unmet)

    def judge(self, results: Results) -> Verdict:
        try:
            ours, gap, numbers = self._compare(results)
        except OpenKeyError as error:
            return Verdict(self.says, f"{error} Pick one in `where`, or ask for that with `mean_over`.", UNDECIDED)
        outcome = self._outcome(gap)
        unsettled, cells = self._unsettled(results)
        for count, what in (
            (results.unfinished, "are not finished"),
            (len(results.with_status("diverged")), "diverged"),
        ):
            numbers += f" ({count} of the recipe's {len(results.cell_ids)} models {what})" if count else ""
        if lacking := self.lacks([results.manifest.settings(cell_id) for cell_id in results.cell_ids]):
            outcome, numbers = NOT_TESTABLE, f"{numbers} (the claim is for {lacking})"
        elif unsettled and not math.isnan(ours.value):
            outcome = UNDECIDED if 2 * unsettled >= cells else outcome
            numbers += f" ({unsettled} of {cells} {'control ' if self.control else ''}models have not settled)"
        elif math.isnan(ours.low) and not math.isnan(ours.value):
            numbers += " (one seed gives no interval)"
        return Verdict(self.says, f"{self.shows}: {numbers}" if self.shows else numbers, outcome)

    def _compare(self, results: Results) -> tuple[Interval, Interval, str]:
        """The measure, the measure less `against`, and those numbers in words."""
        ours = self.measure.interval(self.measure.values(results))
        if not isinstance(self.against, Measure):
            return ours, Interval(*(end - self.against for end in ours)), _text(ours)
        theirs = self.against.interval(self.against.values(results))
        gap = difference(self.measure, self.against, results)
        in_words = f"{_text(ours)} against {_text(theirs)}"
        return ours, gap, f"{in_words}; difference {_text(gap)}" if math.isfinite(gap.value) else in_words

    def _outcome(self, gap: Interval) -> str:
        """The whole interval must lie on one side. A comparison with NaN is false, and so undecided."""
        low, high, margin = gap.low, gap.high, self.margin
        holds, fails = {
            "below": (high < -margin, low >= -margin),
            "above": (low > margin, high <= margin),
            "near": (-margin <= low and high <= margin, low > margin or high < -margin),
        }[self.relation]
        return HOLDS if holds else FAILS if fails else UNDECIDED

    def _unsettled(self, results: Results) -> tuple[int, int]:
        """How many of the models that the claim rests on have not settled, and how many there are."""
        rows = results.select("scores", self.control) if self.control else self.measure.rows(results)
        cells = rows.cell_indices.drop_duplicates()
        return int(cells.isin(results.unsettled.index).sum()), len(cells)


def _text(interval: Interval) -> str:
    def number(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

    if not math.isfinite(interval.value):
        return "no data" if math.isnan(interval.value) else "never" if interval.value > 0 else "from the start"
    ends = "" if math.isnan(interval.low) else f" [{number(interval.low)}, {number(interval.high)}]"
    return number(interval.value) + ends
