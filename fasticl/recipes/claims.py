"""Compares a run's results with a claim, and decides whether the claim holds, fails or is undecided.

docs/reference/recipe-file.md gives the rules.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from fasticl.errors import SettingsError
from fasticl.recipes.measures import Measure, Measurement, NeededCells
from fasticl.results.describe import describe_models
from fasticl.results.median import MISSING, SeedValue, censored_as_missing, ends, median_interval, seeds_per_look
from fasticl.results.results import Results
from fasticl.results.select import picked
from fasticl.results.table import OpenKeyError
from fasticl.settings.setting import format_settings, pluralise

RELATIONS = ("below", "above", "near")
HOLDS, FAILS, UNDECIDED, NOT_TESTABLE = "holds", "fails", "undecided", "not testable at this preset"
DECIDED = (HOLDS, FAILS)
MAX_SEEDS = 40  # a claim that needs more seeds is too close to its limit to be worth deciding
OPEN_AXIS_ADVICE = "Select one value in `where`, or average over them with `mean_over`."
_ANY_VALUE = SeedValue(math.inf, -math.inf)  # an untrained seed, assumed to support whichever verdict is checked


@dataclass(frozen=True)
class Verdict:
    """The result of checking one claim of a recipe against a run.

    Attributes:
        claim: The claim, as text.
        ours: The measured result with its interval, as text.
        outcome: `"holds"`, `"fails"`, `"undecided"` or `"not testable at this preset"`.
        about: The models and the optimiser that were measured, as text.
        seeds: For each seed, a list with the value of the measure, followed by that of any measure that it is
            compared with, and then those of the claim's `also`. Where a seed has no finite value, the entry is text,
            such as `"diverged"` or `"above 180"`.
        source: The place where the claim is published, or an empty string if the recipe names none.
        converged: `False` if the claim cannot be decided on these seeds because half or more of the models that must
            converge have not, or because its `control` has no model.
    """

    claim: str
    ours: str
    outcome: str
    about: str = ""
    seeds: dict[int, list[float | str]] = field(default_factory=dict)
    source: str = ""
    converged: bool = True

    @property
    def holds(self) -> bool:
        """`True` if the outcome is `"holds"`."""
        return self.outcome == HOLDS


@dataclass
class Relation:
    """A statement that `measure` is below, above or near `against`.

    For `below` and `above`, the difference must exceed `margin`. For `near`, it must be within `margin`.
    """

    says: str
    measure: Measure
    relation: str
    against: Measure | float
    margin: float = 0.0

    def __post_init__(self) -> None:
        if self.relation not in RELATIONS:
            raise SettingsError(f"A claim's relation is one of {', '.join(RELATIONS)}, not '{self.relation}'.")

    @property
    def compared(self) -> list[Measure]:
        """The measure, followed by `against` if that is a measure too."""
        return [self.measure, self.against] if isinstance(self.against, Measure) else [self.measure]

    def is_true_between(self, low: float, high: float) -> bool:
        """Returns whether the statement is true for every gap, `measure` minus `against`, from `low` to `high`."""
        margin = self.margin
        return {"below": high < -margin, "above": low > margin, "near": -margin <= low and high <= margin}[
            self.relation
        ]


@dataclass
class Claim(Relation):
    """A relation that is claimed for the median seed. The fields are the keys of a recipe's `[[claim]]` section."""

    shows: str = ""  # a few words that say what the measured numbers are
    source: str = ""  # the place where the claim is published
    needs: dict[str, Any] = field(default_factory=dict)  # the settings that the published number is about
    control: dict[str, Any] = field(default_factory=dict)  # cells that must converge in place of the measured ones
    also: list[Relation] = field(default_factory=list)  # a seed for which one of these is false counts against

    @property
    def measures(self) -> list[Measure]:
        """All the measures that the claim reads, including those of `also`."""
        return [measure for relation in (self, *self.also) for measure in relation.compared]

    def lacks(self, cells: list[dict[str, Any]]) -> str:
        """Returns the settings of `needs` that some cell does not have, as text. It is empty if all are met."""
        values = {name: {cell.get(name) for cell in cells} for name in self.needs}
        unmet = [
            name for name, needed in self.needs.items() if len(picked(values[name], name, needed)) < len(values[name])
        ]
        return format_settings(self.needs, unmet)

    def outcome(self, gaps: Sequence[SeedValue]) -> str:
        """Returns the outcome, given each seed's gap: its measure minus `against`.

        A claim holds or fails only if the whole interval for the median gap does. With too few seeds, the ends of the
        interval are NaN, so every comparison is false and the claim is undecided.
        """
        if self.is_true_between(*ends(censored_as_missing(gaps))):
            return HOLDS
        margin, (low, high) = self.margin, ends(gaps)
        fails = {"below": low >= -margin, "above": high <= margin, "near": low > margin or high < -margin}
        return FAILS if fails[self.relation] else UNDECIDED

    def next_look(self, gaps: Sequence[SeedValue]) -> int:
        """Returns the smallest number of seeds, taken in order, that decides the claim or still could.

        A seed that is missing from `gaps` is yet to be trained, and is assumed to favour a decision.
        """
        best_case = [_ANY_VALUE if gap.censored == MISSING else gap for gap in gaps]
        for seeds in seeds_per_look():
            if self.outcome((best_case + [_ANY_VALUE] * seeds)[:seeds]) != UNDECIDED:
                return seeds
        return seeds_per_look()[-1]

    def judge(self, results: Results) -> Verdict:
        """Returns the verdict on all the seeds of `results`."""
        try:
            evidence = Evidence(self, results)
        except OpenKeyError as error:
            return Verdict(self.says, f"{error} {OPEN_AXIS_ADVICE}", UNDECIDED, source=self.source)
        return evidence.verdict(evidence.seeds)


class _MeasuredRelation:
    """A run's measured values for the two sides of a relation."""

    def __init__(self, relation: Relation, results: Results) -> None:
        self.relation = relation
        self.measurements = [Measurement(measure, results) for measure in relation.compared]

    def gap(self, seed: int) -> SeedValue:
        """Returns the seed's measure minus `against`."""
        against = self.relation.against
        other = self.measurements[1].value(seed) if isinstance(against, Measure) else SeedValue.exactly(against)
        return self.measurements[0].value(seed).less(other)

    def is_true(self, seed: int) -> bool:
        gap = self.gap(seed)
        return not gap.censored and self.relation.is_true_between(gap.low, gap.high)

    def wanted(self, seeds: Sequence[int]) -> list[NeededCells]:
        guess = math.nan if isinstance(self.relation.against, Measure) else self.relation.against
        return [measurement.wanted(seeds, guess) for measurement in self.measurements]


class Evidence:
    """A run's measured values for one claim, from which a verdict on any of its seeds is made."""

    def __init__(self, claim: Claim, results: Results) -> None:
        self.claim, self._results = claim, results
        if axes := [axis for measure in claim.measures for axis in measure.open_axes(results)]:
            raise OpenKeyError(f"Its measure would span several values of {' and '.join(dict.fromkeys(axes))}.")
        self._relations = [_MeasuredRelation(relation, results) for relation in (claim, *claim.also)]
        self._measurements = self._relations[0].measurements
        self.seeds = sorted({seed for measurement in self._measurements for seed in measurement.seeds})
        control = results.select("cells", claim.control).row_cell_indices if claim.control else []
        self._control = pd.Index(control, dtype=int)

    def gaps(self, seeds: Sequence[int]) -> list[SeedValue]:
        """Returns each seed's measure minus `against`, or a value against the claim if the seed fails its `also`."""
        return [self._gap(seed) for seed in seeds]

    def _gap(self, seed: int) -> SeedValue:
        main, *others = self._relations
        if (gap := main.gap(seed)).censored:
            return gap
        if any(other.gap(seed).censored == MISSING for other in others):
            return SeedValue.missing()
        false = [other.relation.says for other in others if not other.is_true(seed)]
        return SeedValue.contrary(f"not true that {false[0]}") if false else gap

    def _with_seeds(self, cells: pd.Index, seeds: Sequence[int]) -> pd.Index:
        """Returns those of the cells that have one of these seeds."""
        return cells[self._results.all_cells.frame["seed"][cells].isin(seeds)]

    def wanted(self, seeds: Sequence[int]) -> NeededCells:
        """Returns the cells that still have to be trained for a verdict on these seeds."""
        each = [wanted for relation in self._relations for wanted in relation.wanted(seeds)]
        control = self._with_seeds(self._control, seeds).difference(self._results.finished).tolist()
        now = [*(cell for wanted in each for cell in wanted.now), *control]
        return NeededCells(list(dict.fromkeys(now)), [cell for wanted in each for cell in wanted.later])

    def begun(self, seeds: Sequence[int]) -> list[int]:
        """Returns the seeds up to and including the last one that has a value."""
        known = [rank for rank, gap in enumerate(self.gaps(seeds), 1) if gap.censored != MISSING]
        return list(seeds[: max(known, default=0)])

    def is_on_a_plateau(self, verdict: Verdict) -> bool:
        """Returns whether a verdict has enough seeds, but at least half of its models have not converged."""
        seeds = list(verdict.seeds)
        is_trained = self._with_seeds(self._control, seeds).difference(self._results.finished).empty
        return len(seeds) >= seeds_per_look()[0] and is_trained and not verdict.converged

    def _trained(self, measurement: Measurement, seeds: Sequence[int]) -> pd.Index:
        """Returns the cells of these seeds that a measurement reads and that were trained to their last step."""
        return self._with_seeds(measurement.cells.index, seeds).intersection(self._results.with_status("done").index)

    def _must_converge(self, seeds: Sequence[int]) -> pd.Index:
        """Returns the cells that the convergence rule applies to.

        With two measures, these are the cells of the one whose models converged less often. The exception is a `below`
        or `above` claim that does not fail: it ignores `against`, because a model can be shown to beat one that never
        learns.
        """
        if self.claim.control:
            return self._with_seeds(self._control, seeds)
        rests_on_both = self.claim.relation == "near" or self.claim.outcome(self.gaps(seeds)) == FAILS
        groups = [
            self._trained(one, seeds) for one in (self._measurements if rests_on_both else self._measurements[:1])
        ]
        return max(groups, key=lambda cells: self._count_not_converged(cells) / max(len(cells), 1))

    def _rivals(self, seeds: Sequence[int]) -> pd.Index:
        """Returns the cells that only an `against` measure reads, in the claim or in its `also`."""
        sides = [[self._trained(one, seeds) for one in relation.measurements] for relation in self._relations]
        measured = [cell for first, *_ in sides for cell in first]
        return pd.Index([cell for _, *against in sides for cells in against for cell in cells]).difference(measured)

    def _count_not_converged(self, cells: pd.Index) -> int:
        converged = self._results.with_status("done").index.difference(self._results.not_converged.index)
        return len(cells.difference(converged))

    def _format_measures(self, seeds: Sequence[int], gaps: Sequence[SeedValue]) -> str:
        words = " against ".join(
            _format_median([measurement.value(seed) for seed in seeds]) for measurement in self._measurements
        )
        has_difference = len(self._measurements) > 1 and math.isfinite(median_interval(gaps).value)
        return f"{words}; difference {_format_median(gaps)}" if has_difference else words

    def verdict(self, seeds: Sequence[int]) -> Verdict:
        """Returns the verdict on these seeds."""
        claim, results, gaps = self.claim, self._results, self.gaps(seeds)
        outcome, censored = claim.outcome(gaps), Counter(gap.censored for gap in gaps if gap.censored)
        notes = [pluralise(len(seeds), "seed")]
        notes += [f"{reason}: {count}" for reason, count in censored.items()]
        if len(seeds) < seeds_per_look()[0]:
            notes.append(f"a verdict needs {seeds_per_look()[0]}")
        cells, converged = self._must_converge(seeds), True
        if claim.control and seeds and cells.empty:
            outcome, converged = UNDECIDED, False
            notes.append(f"no control model has {format_settings(claim.control)}")
        elif (not_converged := self._count_not_converged(cells)) and censored[MISSING] < len(seeds):
            converged = 2 * not_converged < len(cells)
            outcome = outcome if converged else UNDECIDED
            models = "control models" if claim.control else "models"
            notes.append(f"{not_converged} of {len(cells)} {models} have not converged")
        rivals = self._rivals(seeds).difference(cells)
        if not_converged := self._count_not_converged(rivals):
            notes.append(f"{not_converged} of {len(rivals)} models that it is compared with have not converged")
        if lacking := claim.lacks([results.manifest.settings(cell_id) for cell_id in results.cell_ids]):
            outcome = NOT_TESTABLE
            notes.append(f"the claim is for {lacking}")
        ours = f"{claim.shows}{': ' if claim.shows else ''}{self._format_measures(seeds, gaps)} ({'; '.join(notes)})"
        ours = ours if seeds or lacking else "no data"
        every = [measurement for relation in self._relations for measurement in relation.measurements]
        read = pd.Index([cell for measurement in every for cell in measurement.cells.index])
        values = {seed: [_seed_entry(measurement.value(seed)) for measurement in every] for seed in seeds}
        return Verdict(claim.says, ours, outcome, describe_models(results, read), values, claim.source, converged)


def _format_number(value: float) -> str:
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _seed_entry(value: SeedValue) -> float | str:
    """Returns a seed's entry in `Verdict.seeds`: its number, or text if it has no finite one."""
    if math.isnan(value.number):
        return value.censored
    if math.isinf(value.number):
        return f"above {_format_number(value.low)}" if value.number > 0 else f"below {_format_number(value.high)}"
    return float(f"{value.number:.6g}")


def _format_median(values: Sequence[SeedValue]) -> str:
    """Formats the median of the seeds' values, followed by its interval if that has a finite end."""
    interval = median_interval(values)
    if math.isnan(interval.value):
        return "no data" if all(value.censored == MISSING for value in values) else "no value"
    if math.isinf(interval.value):
        return "never" if interval.value > 0 else "from the start"
    is_bounded = math.isfinite(interval.low) or math.isfinite(interval.high)
    return _format_number(interval.value) + (
        f" [{_format_number(interval.low)}, {_format_number(interval.high)}]" if is_bounded else ""
    )
