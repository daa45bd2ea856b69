"""Defines `decide` and `reproduce_all`, which train only the cells that recipes' claims need."""

import os
from pathlib import Path
from typing import Any

from fasticl.api.recipe import Recipe
from fasticl.process import in_float32
from fasticl.recipes.cell_cache import CellCache
from fasticl.recipes.claims import Verdict
from fasticl.recipes.findings import Findings
from fasticl.recipes.reproduce import PAGE, findings_of, recipes_matching, save_findings, write_page
from fasticl.recipes.scheduler import RecipeRun, Scheduler, deadline_after, scheduler_for
from fasticl.runs.announce import paper_offer
from fasticl.settings.catalog import DEFAULT_PRESET
from fasticl.training.heartbeat import heartbeat, log


@in_float32()
def decide(recipe: Recipe, hours: float | None = None, quiet: bool = False) -> list[Verdict]:
    """Trains only the cells that a recipe's claims need, and adds seeds until each claim is decided.

    This is the Python form of `fasticl reproduce --decide`. It starts with six seeds. It stops working on a claim when
    the claim holds or fails, when the models do not converge, or when a verdict would need more than 40 seeds.

    Args:
        recipe: The recipe whose claims to decide. The cells are stored in its run folder.
        hours: The time limit, which is 8 hours by default. When it is reached, checkpoints are written and the verdicts
            so far are returned. Call the function again to resume.
        quiet: Whether to suppress the progress messages.

    Returns:
        One verdict for each claim, as from `Recipe.verdicts`.

    Raises:
        SettingsError: If the recipe has no claims or uses `refine`, or if `hours` is invalid.
        RunFolderError: If the run folder is in use, cannot be written, or does not match the grid.
        UserCodeError: If a user-defined task or model fails.
        BackendError: If a kernel does not build, memory runs out, or a Ray or Slurm worker fails.
    """
    with heartbeat("Deciding the claims", quiet):
        deadline, scheduler = deadline_after(hours), scheduler_for(recipe, quiet)
        (recipe_run,) = scheduler.recipe_runs
        with scheduler.writing_outputs_if_interrupted():
            scheduler.run(deadline)
            recipe_run.conclude()
    return [progress.verdict for progress in recipe_run.claim_progress]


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
    """Decides the claims of many built-in recipes, and writes one page with their figures and verdicts.

    This is the Python form of `fasticl reproduce --all`. It works like `decide`, and always takes next the open claim
    that is cheapest to decide. A cell that several recipes share is trained only once.

    Args:
        words: A word or phrase, or a list of several. Only the recipes that have one of them in their name or
            description are run. By default all are run.
        preset: `"laptop"`, `"small"` or `"paper"`. The default is `"laptop"`.
        out: The folder for the page `results.md` and for each recipe's run folder. The default is `runs/all-PRESET`.
        hours: The time limit for all the recipes together, which is 8 hours by default. Call the function again to
            resume.
        dry_run: Whether only to estimate the cost of each claim. The page is then not written.
        quiet: Whether to suppress the progress messages.
        **overrides: Settings and options that replace those of every recipe, as for `Recipe`.

    Returns:
        The path of the page, and a list with the findings of each recipe. Each item has the name of the `recipe`, its
        `description`, its `verdicts`, and `seconds_left`, which gives for each claim the estimated time until its next
        verdict is possible.

    Raises:
        SettingsError: If a word matches no recipe, or an argument is invalid.
        RunFolderError: If a run folder is in use, cannot be written, or does not match its recipe.
        BackendError: If a kernel does not build, memory runs out, or a Ray or Slurm worker fails.
    """
    deadline, preset_is_given, preset = deadline_after(hours), bool(preset), preset or DEFAULT_PRESET
    out = Path("runs", f"all-{preset}") if out is None else Path(out).expanduser()
    with heartbeat("Reading the recipes", quiet):
        recipes = [Recipe(name, preset, out=out / name, **overrides) for name in recipes_matching(words)]
    if offer := paper_offer(preset_is_given, recipes[0].options):
        log(offer, quiet)
    with heartbeat("Deciding the claims", quiet):
        return _decide_all(recipes, out, deadline, dry_run, quiet)


def _decide_all(
    recipes: list[Recipe], out: Path, deadline: float, dry_run: bool, quiet: bool
) -> tuple[Path, list[Findings]]:
    scheduler = Scheduler(recipes, CellCache(sorted(out.glob("*/")), recipes[0].options.precision), quiet)
    findings = {recipe_run: findings_of(scheduler, recipe_run) for recipe_run in scheduler.recipe_runs}

    def save(recipe_run: RecipeRun, has_ended: bool = False) -> Path:
        """Stores one recipe's findings and rewrites the page, so that an interruption loses no verdict."""
        if has_ended or not recipe_run.open:
            recipe_run.conclude()
        findings[recipe_run] = findings_of(scheduler, recipe_run)
        save_findings(recipe_run.folder.path, findings[recipe_run])
        return write_page(out)

    page = out / PAGE
    if not dry_run:
        with scheduler.writing_outputs_if_interrupted():
            scheduler.run(deadline, save)
            for recipe_run in scheduler.recipe_runs:
                page = save(recipe_run, has_ended=True)
    return page, list(findings.values())
