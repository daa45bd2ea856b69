"""Trains only the cells that claims read, adds seeds until each is decided, and takes the cheapest claim first."""

import itertools
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.grid.machine import cores
from fasticl.process import in_float32
from fasticl.recipes.cell_cache import CellCache
from fasticl.recipes.claims import FAILS, HOLDS, NOT_TESTABLE, Evidence, Verdict
from fasticl.recipes.definition import RecipeDefinition
from fasticl.results.median import seeds_per_look
from fasticl.runs.estimate import CellCosts
from fasticl.runs.options import folder_for
from fasticl.runs.plan import plan_training
from fasticl.runs.train import GridTraining
from fasticl.settings.setting import Setting
from fasticl.training.progress import log

HOURS = Setting("hours", "real", 8.0, low=0, high=10_000)
MAX_SEEDS = 40  # a claim that needs more lies too near its edge to be worth them


@dataclass
class ClaimProgress:
    """Where one claim stands. It is open while it wants cells."""

    verdict: Verdict
    now: list[Cell] = field(default_factory=list)
    later: list[Cell] = field(default_factory=list)

    @property
    def cells(self) -> set[Cell]:
        return {*self.now, *self.later}


class RecipeRun:
    """One recipe's claims, and its folder."""

    def __init__(self, recipe: RecipeDefinition, cell_cache: CellCache, quiet: bool) -> None:
        if recipe.options.refine:
            raise SettingsError("--decide picks its own cells, so it cannot go with --refine. Leave one out.")
        self.folder, self._cell_cache, self._quiet = folder_for(recipe.grid, recipe.options.out), cell_cache, quiet
        self.recipe = recipe
        self._seeds = list(dict.fromkeys(cell["seed"] for cell in recipe.grid.cells))
        self._seeds += range(max(self._seeds) + 1, max(self._seeds) + 1 + MAX_SEEDS)
        self._tried: set[str] = set()  # the ids of cells that have had their turn
        self._plan_seeds(seeds_per_look()[0])
        recipe.check(may_be_open=False)
        self._review()

    @cached_property
    def _training(self) -> GridTraining:
        return self.recipe.training(self._quiet)

    def _plan_seeds(self, count: int) -> None:
        self._planned_seeds, self._grids = count, self.recipe.grids_on(self._seeds[:count])

    def _review(self) -> None:
        self.plan = plan_training(self._grids, self.recipe.options, list(self.recipe.variants))
        results = self.plan.results
        results.keep_only_evaluations(self.recipe.eval_options)
        self.claim_progress: list[ClaimProgress] = []
        for claim in self.recipe.claims:
            with warnings.catch_warnings(action="ignore"):  # whatever the folder lacks is about to be wanted
                evidence = Evidence(claim, results)
            look = claim.next_look(evidence.gaps(self._seeds[: self._planned_seeds]))
            if self._planned_seeds < look <= MAX_SEEDS:
                self._plan_seeds(look)
                self._review()
                return
            self.claim_progress.append(self._standing(evidence, look))

    def _standing(self, evidence: Evidence, look: int) -> ClaimProgress:
        seeds = self._seeds[: min(look, self._planned_seeds)]
        verdict, so_far = evidence.verdict(seeds), evidence.verdict(evidence.begun(seeds))
        if verdict.outcome in (HOLDS, FAILS):
            return ClaimProgress(verdict)
        so_far = replace(so_far, outcome=verdict.outcome)
        if verdict.outcome == NOT_TESTABLE or look > MAX_SEEDS or evidence.is_on_a_plateau(seeds):
            return ClaimProgress(so_far)
        now, later = map(self.plan.cells_at, evidence.wanted(seeds))
        now = [cell for cell in now if cell.id not in self._tried]
        return ClaimProgress(so_far, now, later if now else [])

    @property
    def open(self) -> list[ClaimProgress]:
        return [standing for standing in self.claim_progress if standing.now]

    def train(self, cells: Sequence[Cell], seconds: float) -> None:
        """These cells, for at most that long. It also takes any other of its own that a lender has."""
        lent = [cell for cell in self.plan.cells.values() if self._cell_cache.has(cell)]
        if cells or lent:
            finished = self._training.run_part([*cells, *lent], self.plan.cells, self._cell_cache.copy_into, seconds)
            self._tried.update(cell.id for cell in finished)
            self._cell_cache.read(self.folder)
            self._review()

    def conclude(self) -> None:
        """Draws the figures of all that it has, if that is anything."""
        self.train([], 0)
        if self.folder.is_run():
            self._training.write_results(draw=True)


class Scheduler:
    """Some recipes' claims, which share the time and their finished cells."""

    def __init__(self, recipes: Sequence[RecipeDefinition], cell_cache: CellCache, quiet: bool) -> None:
        self._cell_cache, self._costs = cell_cache, CellCosts(recipes[0].options)
        self._workers = recipes[0].options.workers or cores()
        self._log = partial(log, quiet=quiet)
        self._log("Timing each model, to take the cheapest claims first.")
        self.recipe_runs = [RecipeRun(recipe, cell_cache, quiet) for recipe in recipes]

    def seconds(self, standing: ClaimProgress, sharers: Counter[str] | None = None) -> float:
        """Until its next verdict could come. With `sharers`, each claim that wants a cell pays a part."""
        cells = [cell for cell in standing.cells if not self._cell_cache.has(cell)]
        return sum(self._costs.seconds(cell) / (sharers[cell.id] if sharers else 1) for cell in cells)

    def _next_round(self) -> tuple[RecipeRun, list[Cell], ClaimProgress] | None:
        """The cheapest claim's cells, and those of its recipe's next cheapest while cores would stand idle."""
        pairs = [(recipe_run, standing) for recipe_run in self.recipe_runs for standing in recipe_run.open]
        sharers = Counter(cell.id for _, standing in pairs for cell in standing.cells)
        pairs.sort(key=lambda pair: self.seconds(pair[1], sharers))
        if not pairs:
            return None
        recipe_run, first = pairs[0]
        cells = dict.fromkeys(first.now)
        for standing in (standing for other, standing in pairs[1:] if other is recipe_run):
            if 0 < sum(not self._cell_cache.has(cell) for cell in cells) < self._workers:
                cells |= dict.fromkeys(standing.now)
        return recipe_run, list(cells), first

    def run(self, deadline: float, keep: Callable[[RecipeRun], object] = lambda recipe_run: None) -> None:
        """Until `time.monotonic` reaches the deadline. `keep` is called with each inquiry that has moved on."""
        for number in itertools.count(1):
            found = self._next_round()
            if found is None or (time.monotonic() >= deadline and self.seconds(found[2]) > 0):
                return
            recipe_run, cells, first = found
            self._log(f"Round {number}, {recipe_run.recipe.name}: {first.verdict.claim}.")
            recipe_run.train(cells, deadline - time.monotonic())
            keep(recipe_run)


def deadline_after(hours: object) -> float:
    return time.monotonic() + 3600 * float(HOURS.one(HOURS.default if hours is None else hours))


@in_float32()
def scheduler_for(recipe: RecipeDefinition, quiet: bool) -> Scheduler:
    if not recipe.claims:
        raise SettingsError(f"{recipe.path.name} has no [[claim]] to decide. Add one, or leave out --decide.")
    return Scheduler([recipe], CellCache([], None), quiet)
