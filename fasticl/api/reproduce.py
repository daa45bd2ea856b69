"""`decide` and `reproduce_all`: train only the cells that recipes' claims need."""

import os
from pathlib import Path
from typing import Any

from fasticl.api.recipe import Recipe
from fasticl.grid.machine import default_preset
from fasticl.process import in_float32
from fasticl.recipes.cell_cache import CellCache
from fasticl.recipes.claims import Verdict
from fasticl.recipes.findings import Findings
from fasticl.recipes.reproduce import PAGE, findings_of, recipes_matching, save_findings, write_page
from fasticl.recipes.scheduler import RecipeRun, Scheduler, deadline_after, scheduler_for


@in_float32()
def decide(recipe: Recipe, hours: float | None = None, quiet: bool = False) -> list[Verdict]:
    """Trains only the cells that the claims read, and adds seeds until each is decided or the time is spent."""
    deadline, scheduler = deadline_after(hours), scheduler_for(recipe, quiet)
    scheduler.run(deadline)
    (recipe_run,) = scheduler.recipe_runs
    recipe_run.conclude()
    return [standing.verdict for standing in recipe_run.claim_progress]


@in_float32()
def reproduce_all(
    words: Any = None,
    *,
    preset: str | None = None,
    out: str | os.PathLike[str] | None = None,
    hours: Any = None,
    dry_run: bool = False,
    quiet: bool = False,
    **overrides: Any,
) -> tuple[Path, list[Findings]]:
    """Each recipe has a run folder under `out`. Returns the page and what it is made from."""
    deadline, preset = deadline_after(hours), preset or default_preset(overrides.get("backend", "auto"))
    out = Path("runs", f"all-{preset}") if out is None else Path(out).expanduser()
    recipes = [Recipe(name, preset, out=out / name, **overrides) for name in recipes_matching(words)]
    scheduler = Scheduler(recipes, CellCache(sorted(out.glob("*/")), recipes[0].options.precision), quiet)
    findings = {recipe_run: findings_of(scheduler, recipe_run) for recipe_run in scheduler.recipe_runs}

    def keep(recipe_run: RecipeRun, has_ended: bool = False) -> Path:
        if has_ended or not recipe_run.open:
            recipe_run.conclude()
        findings[recipe_run] = findings_of(scheduler, recipe_run)
        save_findings(recipe_run.folder.path, findings[recipe_run])
        return write_page(out)

    written = out / PAGE
    if not dry_run:
        scheduler.run(deadline, keep)
        for recipe_run in scheduler.recipe_runs:
            written = keep(recipe_run, has_ended=True)
    return written, list(findings.values())
