"""`decide` and `reproduce_all`: train only the cells that recipes' claims need."""

import os
from pathlib import Path
from typing import Any

from fasticl.api.recipe import Recipe
from fasticl.grid.machine import default_preset
from fasticl.process import in_float32
from fasticl.recipes.cell_cache import Lenders
from fasticl.recipes.claims import Verdict
from fasticl.recipes.findings import Findings
from fasticl.recipes.reproduce import PAGE, findings_of, recipes_matching, save_findings, write_page
from fasticl.recipes.scheduler import Campaign, Inquiry, campaign_of, deadline_after


@in_float32()
def decide(recipe: Recipe, hours: float | None = None, quiet: bool = False) -> list[Verdict]:
    """Trains only the cells that the claims read, and adds seeds until each is decided or the time is spent."""
    deadline, campaign = deadline_after(hours), campaign_of(recipe, quiet)
    campaign.run(deadline)
    (inquiry,) = campaign.inquiries
    inquiry.conclude()
    return [standing.verdict for standing in inquiry.standings]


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
    campaign = Campaign(recipes, Lenders(sorted(out.glob("*/")), recipes[0].options.precision), quiet)
    findings = {inquiry: findings_of(campaign, inquiry) for inquiry in campaign.inquiries}

    def keep(inquiry: Inquiry, has_ended: bool = False) -> Path:
        if has_ended or not inquiry.open:
            inquiry.conclude()
        findings[inquiry] = findings_of(campaign, inquiry)
        save_findings(inquiry.folder.path, findings[inquiry])
        return write_page(out)

    written = out / PAGE
    if not dry_run:
        campaign.run(deadline, keep)
        for inquiry in campaign.inquiries:
            written = keep(inquiry, has_ended=True)
    return written, list(findings.values())
