"""Sets a run's result beside a published claim, and says whether it holds, fails or is undecided."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from fasticl.errors import SettingsError
from fasticl.recipes.measures import Measure, Reading, Wanted
from fasticl.results.describe import describe_models
from fasticl.results.median import MISSING, SeedValue, at_their_worst, ends, median_interval, seeds_per_look
from fasticl.results.results import Results
from fasticl.results.select import picked
from fasticl.results.table import OpenKeyError
from fasticl.settings.setting import format_settings, pluralise

RELATIONS = ("below", "above", "near")
HOLDS, FAILS, UNDECIDED, NOT_TESTABLE = "holds", "fails", "undecided", "not testable at this preset"
HOW_TO_CLOSE = "Pick one in `where`, or ask for that with `mean_over`."
_ANY_VALUE = SeedValue(math.inf, -math.inf)  # of a seed that will turn out as either verdict needs


@dataclass(frozen=True)
class Verdict:
    claim: str
    ours: str
    outcome: str  # one of the four above
    about: str = ""  # the models and their optimiser
    seeds: dict[int, list[float | str]] = field(default_factory=dict)  # the measure, then any that it is set against

    @property
    def holds(self) -> bool:
        return self.outcome == HOLDS


@dataclass
class Claim:
    """That `measure` is below, above or near `against` in the typical seed: by more than `margin`, or within it."""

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
        return format_settings(self.needs, unmet)

    def outcome(self, gaps: Sequence[SeedValue]) -> str:
        """From each seed's measure less `against`. The whole interval must lie on one side, and NaN lies on none."""
        margin, (low, high) = self.margin, ends(at_their_worst(gaps))
        if {"below": high < -margin, "above": low > margin, "near": -margin <= low and high <= margin}[self.relation]:
            return HOLDS
        low, high = ends(gaps)
        fails = {"below": low >= -margin, "above": high <= margin, "near": low > margin or high < -margin}
        return FAILS if fails[self.relation] else UNDECIDED

    def next_look(self, gaps: Sequence[SeedValue]) -> int:
        """The fewest of the seeds, in order, that decide it or still may. Those past `gaps` are yet to be trained."""
        hoped = [_ANY_VALUE if gap.censored == MISSING else gap for gap in gaps]
        for seeds in seeds_per_look():
            if self.outcome((hoped + [_ANY_VALUE] * seeds)[:seeds]) != UNDECIDED:
                return seeds
        return seeds_per_look()[-1]

    def judge(self, results: Results) -> Verdict:
        """On all the seeds of `results`."""
        try:
            evidence = Evidence(self, results)
        except OpenKeyError as error:
            return Verdict(self.says, f"{error} {HOW_TO_CLOSE}", UNDECIDED)
        return evidence.verdict(evidence.seeds)


class Evidence:
    """What a run has to say on a claim, seed by seed."""

    def __init__(self, claim: Claim, results: Results) -> None:
        self.claim, self._results = claim, results
        if axes := [axis for measure in claim.measures for axis in measure.open_axes(results)]:
            raise OpenKeyError(f"Its measure would span several values of {' and '.join(dict.fromkeys(axes))}.")
        self._readings = [Reading(measure, results) for measure in claim.measures]
        self.seeds = sorted({seed for reading in self._readings for seed in reading.seeds})
        control = results.select("cells", claim.control).row_cell_indices if claim.control else []
        self._control = pd.Index(control, dtype=int)

    def gaps(self, seeds: Sequence[int]) -> list[SeedValue]:
        ours, against = self._readings[0], self.claim.against
        if isinstance(against, Measure):
            return [ours.value(seed).less(self._readings[1].value(seed)) for seed in seeds]
        return [ours.value(seed).less(SeedValue.exactly(against)) for seed in seeds]

    def _of(self, cells: pd.Index, seeds: Sequence[int]) -> pd.Index:
        return cells[self._results.all_cells.frame["seed"][cells].isin(seeds)]

    def wanted(self, seeds: Sequence[int]) -> Wanted:
        """The cells that a verdict on these seeds still needs."""
        guess = math.nan if isinstance(self.claim.against, Measure) else self.claim.against
        each = [reading.wanted(seeds, guess) for reading in self._readings]
        control = self._of(self._control, seeds).difference(self._results.finished).tolist()
        now = [*(cell for wanted in each for cell in wanted.now), *control]
        return Wanted(list(dict.fromkeys(now)), [cell for wanted in each for cell in wanted.later])

    def begun(self, seeds: Sequence[int]) -> list[int]:
        """The seeds up to the last that has a value."""
        known = [rank for rank, gap in enumerate(self.gaps(seeds), 1) if gap.censored != MISSING]
        return list(seeds[: max(known, default=0)])

    def is_on_a_plateau(self, seeds: Sequence[int]) -> bool:
        """Whether the first look at them, or a later one, has found that too few models settle."""
        begun = self.begun(seeds)
        unsettled, cells = self._unsettled(begun)
        is_trained = self._of(self._control, begun).difference(self._results.finished).empty
        return len(begun) >= seeds_per_look()[0] and is_trained and 0 < cells <= 2 * unsettled

    def _unsettled(self, seeds: Sequence[int]) -> tuple[int, int]:
        """How many of the models that the claim rests on have not settled, and how many there are.

        Of two measures, it is the less settled that counts. But a model may be shown to beat one that never learns.
        """
        claim, done = self.claim, self._results.with_status("done").index
        if claim.control:
            groups = [self._of(self._control, seeds)]
        else:
            rests_on_both = claim.relation == "near" or claim.outcome(self.gaps(seeds)) == FAILS
            readings = self._readings if rests_on_both else self._readings[:1]
            groups = [self._of(reading.cells.index, seeds).intersection(done) for reading in readings]
        settled = done.difference(self._results.not_converged.index)
        counts = [(len(cells.difference(settled)), len(cells)) for cells in groups]
        return max(counts, key=lambda count: count[0] / max(count[1], 1))

    def _numbers(self, seeds: Sequence[int], gaps: Sequence[SeedValue]) -> str:
        words = " against ".join(_text([reading.value(seed) for seed in seeds]) for reading in self._readings)
        has_difference = len(self._readings) > 1 and math.isfinite(median_interval(gaps).value)
        return f"{words}; difference {_text(gaps)}" if has_difference else words

    def verdict(self, seeds: Sequence[int]) -> Verdict:
        claim, results, gaps = self.claim, self._results, self.gaps(seeds)
        outcome, censored = claim.outcome(gaps), Counter(gap.censored for gap in gaps if gap.censored)
        notes = [pluralise(len(seeds), "seed")]
        notes += [f"{reason}: {count}" for reason, count in censored.items()]
        if len(seeds) < seeds_per_look()[0]:
            notes.append(f"a verdict needs {seeds_per_look()[0]}")
        unsettled, cells = self._unsettled(seeds)
        if claim.control and not cells:
            outcome = UNDECIDED
            notes.append(f"no control model has {format_settings(claim.control)}")
        elif unsettled and censored[MISSING] < len(seeds):
            outcome = UNDECIDED if 2 * unsettled >= cells else outcome
            notes.append(f"{unsettled} of {cells} {'control ' if claim.control else ''}models have not settled")
        if lacking := claim.lacks([results.manifest.settings(cell_id) for cell_id in results.cell_ids]):
            outcome = NOT_TESTABLE
            notes.append(f"the claim is for {lacking}")
        ours = f"{claim.shows}{': ' if claim.shows else ''}{self._numbers(seeds, gaps)} ({'; '.join(notes)})"
        ours = ours if seeds or lacking else "no data"
        read = pd.Index([cell for reading in self._readings for cell in reading.cells.index])
        values = {seed: [_entry(reading.value(seed)) for reading in self._readings] for seed in seeds}
        return Verdict(claim.says, ours, outcome, describe_models(results, read), values)


def _number(value: float) -> str:
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _entry(value: SeedValue) -> float | str:
    if math.isnan(value.number):
        return value.censored
    if math.isinf(value.number):
        return f"above {_number(value.low)}" if value.number > 0 else f"below {_number(value.high)}"
    return float(f"{value.number:.6g}")


def _text(values: Sequence[SeedValue]) -> str:
    interval = median_interval(values)
    if math.isnan(interval.value):
        return "no data" if all(value.censored == MISSING for value in values) else "no value"
    if math.isinf(interval.value):
        return "never" if interval.value > 0 else "from the start"
    is_bounded = math.isfinite(interval.low) or math.isfinite(interval.high)
    return _number(interval.value) + (f" [{_number(interval.low)}, {_number(interval.high)}]" if is_bounded else "")
