"""Decides claims with as little training as possible, for `reproduce --decide` and `reproduce --all`.

The scheduler trains only the cells that claims read, adds seeds until each claim is decided, and always works on the
cheapest open claim first.
"""

import itertools
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.grid.machine import cores
from fasticl.process import in_float32
from fasticl.recipes.cell_cache import CellCache
from fasticl.recipes.claims import DECIDED, MAX_SEEDS, NOT_TESTABLE, Evidence, Verdict
from fasticl.recipes.definition import RecipeDefinition
from fasticl.results.median import seeds_per_look
from fasticl.runs.estimate import CellCosts
from fasticl.runs.options import folder_for
from fasticl.runs.plan import plan_training
from fasticl.runs.train import GridTraining, writing_outputs_if_interrupted
from fasticl.settings.setting import Setting
from fasticl.training.heartbeat import doing
from fasticl.training.progress import ConsoleLogger

HOURS = Setting("hours", "real", 8.0, low=0, high=10_000)


@dataclass
class ClaimProgress:
    """A claim's verdict so far, and the cells that it needs. The claim is open while `now` has any cells."""

    verdict: Verdict
    now: list[Cell] = field(default_factory=list)
    later: list[Cell] = field(default_factory=list)  # cells that are likely to be needed next

    @property
    def cells(self) -> set[Cell]:
        return {*self.now, *self.later}


class RecipeRun:
    """One recipe whose claims are being decided, with its run folder and the progress of each claim."""

    def __init__(self, recipe: RecipeDefinition, cell_cache: CellCache, quiet: bool) -> None:
        if recipe.options.refine:
            raise SettingsError("--decide picks its own cells, so it cannot be used with --refine. Leave one out.")
        self.folder, self._cell_cache, self._quiet = folder_for(recipe.grid, recipe.options.out), cell_cache, quiet
        self.recipe = recipe
        self.training: GridTraining | None = None  # made when first needed, because making it may compile the models
        self._seeds = list(dict.fromkeys(cell["seed"] for cell in recipe.grid.cells))
        self._seeds += range(max(self._seeds) + 1, max(self._seeds) + 1 + MAX_SEEDS)
        self._trained: set[str] = set()  # the ids of the cells that earlier rounds finished
        self._plan_seeds(seeds_per_look()[0])
        recipe.check(may_be_open=False)
        self._update_progress()

    @property
    def _training(self) -> GridTraining:
        self.training = self.training or self.recipe.training(self._quiet)
        return self.training

    def _plan_seeds(self, count: int) -> None:
        self._planned_seeds, self._grids = count, self.recipe.grids_on(self._seeds[:count])

    def _update_progress(self) -> None:
        """Reads the run folder and updates `claim_progress`, planning more seeds if a claim needs them."""
        self.plan = plan_training(self._grids, self.recipe.options, list(self.recipe.variants))
        results = self.plan.results
        results.keep_only_evaluations(self.recipe.eval_options)
        self.claim_progress: list[ClaimProgress] = []
        for claim in self.recipe.claims:
            with warnings.catch_warnings(action="ignore"):  # missing cells are expected: they are trained next
                evidence = Evidence(claim, results)
            seeds_needed = claim.next_look(evidence.gaps(self._seeds[: self._planned_seeds]))
            if self._planned_seeds < seeds_needed <= MAX_SEEDS:
                self._plan_seeds(seeds_needed)
                self._update_progress()
                return
            self.claim_progress.append(self._progress_of(evidence, seeds_needed))

    def _progress_of(self, evidence: Evidence, seeds_needed: int) -> ClaimProgress:
        seeds = self._seeds[: min(seeds_needed, self._planned_seeds)]
        verdict, so_far = evidence.verdict(seeds), evidence.verdict(evidence.begun(seeds))
        if verdict.outcome in DECIDED:
            return ClaimProgress(verdict)
        so_far = replace(so_far, outcome=verdict.outcome)
        if verdict.outcome == NOT_TESTABLE or seeds_needed > MAX_SEEDS or evidence.is_on_a_plateau(so_far):
            return ClaimProgress(so_far)
        now, later = map(self.plan.cells_at, evidence.wanted(seeds))
        now = [cell for cell in now if cell.id not in self._trained]
        return ClaimProgress(so_far, now, later if now else [])

    @property
    def open(self) -> list[ClaimProgress]:
        """The claims that need more cells."""
        return [progress for progress in self.claim_progress if progress.now]

    def train(self, cells: Sequence[Cell], seconds: float) -> None:
        """Trains these cells for at most `seconds`, and copies in every planned cell that the cache has."""
        cached = [cell for cell in self.plan.cells.values() if self._cell_cache.has(cell)]
        if cells or cached:
            finished = self._training.run_part([*cells, *cached], self.plan.cells, self._cell_cache.copy_into, seconds)
            self._trained.update(cell.id for cell in finished)
            self._cell_cache.read(self.folder)
            self._update_progress()

    def conclude(self) -> None:
        """Copies in any cached cells, then writes the tables and figures unless nothing has been trained."""
        self.train([], 0)
        if self.folder.is_run():
            self._training.write_results(draw=True)


class Scheduler:
    """Decides the claims of several recipes, which share one time limit and their finished cells."""

    def __init__(self, recipes: Sequence[RecipeDefinition], cell_cache: CellCache, quiet: bool) -> None:
        logger = ConsoleLogger(quiet)
        self._cell_cache, self._costs = cell_cache, CellCosts(recipes[0].options, logger)
        self._workers = recipes[0].options.workers or cores()
        self._log = logger.log
        self._log("Timing each model, to take the cheapest claims first.")
        with doing("Finding the cells that the claims need"):
            self.recipe_runs = [RecipeRun(recipe, cell_cache, quiet) for recipe in recipes]

    def writing_outputs_if_interrupted(self) -> AbstractContextManager[None]:
        """Returns a block in which Ctrl-C writes the outputs of every recipe that has been worked on."""
        return writing_outputs_if_interrupted(lambda: [one.training for one in self.recipe_runs if one.training])

    def seconds(self, progress: ClaimProgress, sharers: Counter[str] | None = None) -> float:
        """Estimates the training time until a claim's next verdict is possible.

        `sharers` counts the claims that need each cell. If it is given, a cell's time is divided among them.
        """
        cells = [cell for cell in progress.cells if not self._cell_cache.has(cell)]
        return sum(self._costs.seconds(cell) / (sharers[cell.id] if sharers else 1) for cell in cells)

    def _next_round(self) -> tuple[RecipeRun, list[Cell], ClaimProgress] | None:
        """Returns the next recipe to work on, the cells to train, and the cheapest claim, or None if none is open.

        If that claim's cells would leave workers idle, the cells of the same recipe's next cheapest claims are added.
        """
        pairs = [(recipe_run, progress) for recipe_run in self.recipe_runs for progress in recipe_run.open]
        sharers = Counter(cell.id for _, progress in pairs for cell in progress.cells)
        pairs.sort(key=lambda pair: self.seconds(pair[1], sharers))
        if not pairs:
            return None
        recipe_run, first = pairs[0]
        cells = dict.fromkeys(first.now)
        for progress in (progress for other, progress in pairs[1:] if other is recipe_run):
            if 0 < sum(not self._cell_cache.has(cell) for cell in cells) < self._workers:
                cells |= dict.fromkeys(progress.now)
        return recipe_run, list(cells), first

    def run(self, deadline: float, after_round: Callable[[RecipeRun], object] = lambda recipe_run: None) -> None:
        """Trains in rounds until no claim is open, or until `time.monotonic()` reaches the deadline.

        `after_round` is called after each round with the recipe that was worked on.
        """
        for number in itertools.count(1):
            found = self._next_round()
            if found is None or (time.monotonic() >= deadline and self.seconds(found[2]) > 0):
                return
            recipe_run, cells, first = found
            self._log(f"Round {number}, {recipe_run.recipe.name}: {first.verdict.claim}.")
            recipe_run.train(cells, deadline - time.monotonic())
            after_round(recipe_run)


def deadline_after(hours: object) -> float:
    """Returns the value that `time.monotonic()` will have after `hours`, or after the default time for None."""
    return time.monotonic() + 3600 * float(HOURS.one(HOURS.default if hours is None else hours))


@in_float32()
def scheduler_for(recipe: RecipeDefinition, quiet: bool) -> Scheduler:
    """Returns a scheduler for a single recipe, which must have claims."""
    if not recipe.claims:
        raise SettingsError(f"{recipe.path.name} has no [[claim]] to decide. Add one, or leave out --decide.")
    return Scheduler([recipe], CellCache([], None), quiet)
