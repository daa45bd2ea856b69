"""What the commands print."""

import os
import shutil
import sys
import textwrap
from typing import TYPE_CHECKING

import click

from fasticl.api.options import Options
from fasticl.settings.setting import describe, duration

if TYPE_CHECKING:
    import pandas as pd

    from fasticl import Grid, Recipe, Run


def show_table(frame: "pd.DataFrame", most: int = 40) -> None:
    click.echo(frame.head(most).to_string(index=False, na_rep="", float_format=lambda value: f"{value:.4g}"))
    if len(frame) > most:
        click.echo(f"... and {len(frame) - most:,} more rows")


def show_run(run: "Run", threshold: float | None = None) -> None:
    """The phase diagram if the task has one, and otherwise the last test's mean over seeds."""
    from fasticl.figures.layout import text_diagram

    task, results = run.data.task, run.results()
    if task.phases:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        click.echo(text_diagram(run.data, threshold, colour, shutil.get_terminal_size((120, 40)).columns))
    elif not results.empty:
        if task.by_step:
            results = run.data.rows("results", {"step": "last"})
        results = results[results["delta"].isin([0, 90, 175])] if "delta" in results else results
        axes, key = [axis for axis in run.data.axes if axis != "seed"], task.keys[0]
        means = results.groupby([*axes, key], dropna=False, sort=False)[task.value].mean()
        click.echo(f"Mean {task.value} by {key} ({run.preset} preset)")
        show_table(
            means.unstack(key, sort=False).reset_index().rename_axis(columns=None) if axes else means.reset_index()
        )
    if run.data.criteria() and results["seed"].nunique() == 1 and not run.boundary(threshold).empty:
        click.echo("One seed gives boundary.csv no intervals; --seeds 4 adds them.")
    files = sorted(path.name for path in run.path.iterdir() if path.suffix in (".csv", ".png"))
    click.echo(
        textwrap.fill(f"In {run.path}: {', '.join(files)} (each figure also as PDF)", 110, break_on_hyphens=False)
    )


def show_verdicts(recipe: "Recipe", run: "Run") -> None:
    for verdict in recipe.verdicts(run):
        click.echo(
            f"\nPublished: {verdict.claim}\nOurs:      {verdict.ours}\nVerdict:   {verdict.outcome} ({run.preset})"
        )


def show_plan(grid: "Grid", options: Options) -> None:
    from fasticl import estimate

    cost = estimate(grid, options.out, backend=options.backend, precision=options.precision, workers=options.workers)
    cells = list(grid)
    for cell in cells[:500]:
        click.echo(describe({axis: cell[axis] for axis in grid.axes if axis in cell}))
    if len(cells) > 500:
        click.echo(f"... and {len(cells) - 500:,} more")
    shared = {name: value for name, value in cells[0].items() if name not in grid.axes and value != ""}
    shared = {name: value for name, value in shared.items() if all(cell.get(name) == value for cell in cells)}
    click.echo(textwrap.fill(f"Preset {grid.preset}; every cell has {describe(shared)}", 110))
    click.echo(
        f"{len(cells):,} cells, {cost.cells:,} still to train: about {duration(cost.seconds)} of training "
        f"on this machine, in about {cost.memory_bytes / 1e9:.1f} GB of memory."
    )
    if options.refine:
        click.echo("--refine trains only some of these, and adds others near the boundaries.")
