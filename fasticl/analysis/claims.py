"""Sets a run's result beside a published claim, and says whether it holds, fails or is undecided."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fasticl.analysis.crossing import Interval
from fasticl.analysis.measures import Measure, difference
from fasticl.analysis.run_data import RunData
from fasticl.analysis.select import same
from fasticl.errors import SettingsError
from fasticl.settings.setting import describe
from fasticl.store.cellfile import MARKS

RELATIONS = ("below", "above", "near")
HOLDS, FAILS, UNDECIDED, NOT_TESTABLE = "holds", "fails", "undecided", "not testable at this preset"


class _Fields(NamedTuple):
    claim: str
    ours: str
    holds: bool


class Verdict(_Fields):
    """`outcome` is one of the four above, and `holds` is true for the first alone. It unpacks as its three fields."""

    outcome: str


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

    def lacks(self, cells: list[dict[str, Any]]) -> str:
        """Those of `needs` that some cell does not meet."""
        return describe(
            {
                name: value
                for name, value in self.needs.items()
                if not all(same(cell.get(name), value) for cell in cells)
            }
        )

    def judge(self, run: RunData) -> Verdict:
        ours = self.measure.interval(self.measure.values(run))
        if isinstance(self.against, Measure):
            theirs, gap = self.against.interval(self.against.values(run)), difference(self.measure, self.against, run)
            numbers = f"{_text(ours)} against {_text(theirs)}"
            numbers += f"; difference {_text(gap)}" if math.isfinite(gap.value) else ""
        else:
            numbers, gap = _text(ours), Interval(*(end - self.against for end in ours))
        unsettled, cells = self._unsettled(run)
        outcome = self._outcome(gap)
        for count, what in ((run.gathered.unfinished, "are not finished"), (len(run.gathered.diverged), "diverged")):
            numbers += f" ({count} of the recipe's {len(run.cell_ids)} models {what})" if count else ""
        if lacking := self.lacks([run.manifest.settings(cell_id) for cell_id in run.cell_ids]):
            outcome, numbers = NOT_TESTABLE, f"{numbers} (the claim is for {lacking})"
        elif unsettled and not math.isnan(ours.value):
            outcome = UNDECIDED if 2 * unsettled >= cells else outcome
            numbers += f" ({unsettled} of {cells} {'control ' if self.control else ''}models have not settled)"
        elif math.isnan(ours.low) and not math.isnan(ours.value):
            numbers += " (one seed gives no interval)"
        verdict = Verdict(self.says, f"{self.shows}: {numbers}" if self.shows else numbers, outcome == HOLDS)
        verdict.outcome = outcome
        return verdict

    def _outcome(self, gap: Interval) -> str:
        """The whole interval must lie on one side. A comparison with NaN is false, and so undecided."""
        low, high, margin = gap.low, gap.high, self.margin
        holds, fails = {
            "below": (high < -margin, low >= -margin),
            "above": (low > margin, high <= margin),
            "near": (-margin <= low and high <= margin, low > margin or high < -margin),
        }[self.relation]
        return HOLDS if holds else FAILS if fails else UNDECIDED

    def _unsettled(self, run: RunData) -> tuple[int, int]:
        """How many of the models that the claim rests on have not settled, and how many there are."""
        rows = self.measure.rows(run)
        own = {axis: rows[axis].unique().tolist() for axis in run.axes if axis in rows and rows[axis].notna().any()}
        cells = run.rows("scores", self.control or own)
        return int(cells[list(MARKS)].any(axis=1).sum()), len(cells)


def _text(interval: Interval) -> str:
    def number(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

    if not math.isfinite(interval.value):
        return "no data" if math.isnan(interval.value) else "never" if interval.value > 0 else "from the start"
    ends = "" if math.isnan(interval.low) else f" [{number(interval.low)}, {number(interval.high)}]"
    return number(interval.value) + ends
