"""Supports `reproduce --all`: selects built-in recipes, and writes their findings and the page of results."""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fasticl.errors import SettingsError
from fasticl.figures.chart import Chart
from fasticl.recipes.definition import RecipeDefinition
from fasticl.recipes.findings import Comparison, Findings, page
from fasticl.recipes.reading import read_toml
from fasticl.recipes.scheduler import RecipeRun, Scheduler
from fasticl.results.results import Results
from fasticl.settings.setting import as_list, format_settings, normalise_name
from fasticl.store.files import atomic_write, read_json
from fasticl.store.outputs import Outputs

PAGE, FINDINGS = "results.md", "findings.json"


def recipes_matching(words: Any) -> list[str]:
    """Returns the built-in recipes whose name or description contains any of the words, or all of them for None."""
    texts = {
        name: normalise_name(f"{name} {read_toml(path)['description']}")
        for name, path in RecipeDefinition.built_in().items()
    }
    wanted = [""] if words is None else [normalise_name(str(word)) for word in as_list(words)]
    for word in wanted:
        if not any(word in text for text in texts.values()):
            raise SettingsError(f"No recipe's name or description has '{word}'. `fasticl reproduce --list` lists them.")
    return [name for name, text in texts.items() if any(word in text for word in wanted)]


def _published(chart: Chart) -> Iterator[tuple[dict[str, Any], float]]:
    """Yields each published y value of a chart, after the selector of the point that it belongs to."""
    for entry in chart.published:
        ys = np.ravel(entry.get(chart.y[0], [])).tolist()
        xs = [{chart.x: x} for x in np.ravel(entry.get(chart.x, [])).tolist()] or [{chart.x: "last"}] * len(ys)
        others = {name: as_list(given) for name, given in entry.items() if name not in (chart.x, chart.y[0])}
        for values, (x, y) in itertools.product(itertools.product(*others.values()), zip(xs, ys)):
            yield dict(zip(others, values)) | x, y


def _comparisons(results: Results, chart: Chart) -> list[Comparison]:
    """Pairs each published value of a chart with the seeds' values, or with none if the point is ambiguous."""
    table, comparisons = results.select(chart.table, chart.where), []
    for point, published in _published(chart):
        rows = table.select(point)
        values = [] if set(rows.open_keys()) - {"seed"} else rows.frame[chart.y[0]].tolist()
        comparisons.append(Comparison(format_settings(point), published, [float(f"{value:.6g}") for value in values]))
    return comparisons


def findings_of(scheduler: Scheduler, recipe_run: RecipeRun) -> Findings:
    """Returns a recipe's findings so far."""
    recipe, claim_progress = recipe_run.recipe, recipe_run.claim_progress
    drawn = [chart for chart in recipe.charts if (recipe_run.folder.path / f"{chart.name}.png").exists()]
    headline = next((chart for chart in drawn if chart.headline), None)
    return Findings(
        recipe=recipe.name,
        description=recipe.description,
        verdicts=[progress.verdict for progress in claim_progress],
        seconds_left=[math.ceil(scheduler.seconds(progress)) for progress in claim_progress],
        figures=[chart.name for chart in drawn],
        headline=headline.name if headline else "",
        comparisons=_comparisons(recipe_run.plan.results, headline) if headline else [],
    )


def write_page(out: Path) -> Path:
    """Writes the page of results for every recipe under `out`, including earlier runs, and returns its path."""
    fix = "Delete it, and run its recipe again."
    findings = [read_json(path, Findings, fix) for path in sorted(out.glob(f"*/{FINDINGS}"))]
    (path,) = Outputs(out).write({PAGE: page(findings).encode()})
    return path


def save_findings(folder: Path, findings: Findings) -> None:
    atomic_write(folder / FINDINGS, json.dumps(msgspec.to_builtins(findings), ensure_ascii=False) + "\n")
