"""Prints tables, summaries, verdicts and plans for the commands."""

import os
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from fasticl.results.columns import declared
from fasticl.runs.options import TrainOptions
from fasticl.settings.schema import free_name
from fasticl.settings.setting import format_duration, format_settings

if TYPE_CHECKING:
    import pandas as pd

    from fasticl import Grid, Run
    from fasticl.recipes.claims import Verdict
    from fasticl.results.results import Results

_MAX_CELLS_SHOWN = 500


def show_table(frame: "pd.DataFrame", max_rows: int = 40) -> None:
    click.echo(frame.head(max_rows).to_string(index=False, na_rep="", float_format=lambda value: f"{value:.4g}"))
    if len(frame) > max_rows:
        click.echo(f"... and {len(frame) - max_rows:,} more rows")


def _show_means(results: "Results") -> None:
    """Prints the final evaluation's mean over seeds, with a column for each evaluation condition."""
    form = results.schema.form
    table = results.select("results", {"step": "last"} if form.by_step else {})
    key, value = table.column(form.key), table.column(form.value)
    if shown := declared(form.key).summary_values:
        table = table.select({key: list(shown)})
    axes = [axis for axis in results.cells.axes if axis != "seed"]
    means = table.reduce([*axes, key], [value])[value]
    click.echo(f"Mean {value} by {key} ({results.manifest.preset} preset)")
    wide = means.unstack(key, sort=False).rename_axis(columns=None) if axes else means
    show_table(wide.reset_index(allow_duplicates=True))


def show_run(run: "Run") -> None:
    """Prints the phase diagram, or the mean results if the task has no phases, and then lists the folder's files."""
    from fasticl.figures.style import models
    from fasticl.figures.text import text_diagram

    results = run.data
    if results.schema.phases and not results.convergence_flags.empty:
        in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        click.echo(text_diagram(results, in_colour, shutil.get_terminal_size((120, 40)).columns))
    elif not results.with_status("done").empty:
        _show_means(results)
    if results.cells.frame["model"].nunique() > 1:
        click.echo(textwrap.fill(f"Models: {models(results)}", 110))
    if results.cells.frame["seed"].nunique() < 6 and not results.boundary().frame.empty:
        click.echo("boundary.csv has no intervals, because they need six seeds. --seeds 6 adds them.")
    files = sorted(path.name for path in run.path.iterdir() if path.suffix in (".csv", ".png"))
    click.echo(
        textwrap.fill(f"In {run.path}: {', '.join(files)} (each figure also as PDF)", 110, break_on_hyphens=False)
    )


def show_verdicts(verdicts: "Sequence[Verdict]") -> None:
    for verdict in verdicts:
        about = f" ({verdict.about})" if verdict.about else ""
        claim = f"Published: {verdict.claim} ({verdict.source})" if verdict.source else f"Claim:     {verdict.claim}"
        click.echo(f"\n{claim}\nOurs:      {verdict.ours}\nVerdict:   {verdict.outcome}{about}")


def show_cost(verdict: "Verdict", seconds: float) -> None:
    """Prints a claim's outcome so far, and the least further training time that deciding it would take."""
    cost = f", for at least {format_duration(max(seconds, 1))} more" if seconds else ""
    click.echo(f"  {verdict.claim}: {verdict.outcome}{cost}")


def show_paper_offer(grid: "Grid", options: TrainOptions) -> None:
    """Offers the `paper` preset in a dry run, whenever the real run would."""
    from fasticl.runs.announce import paper_offer

    if offer := paper_offer(grid.preset_is_given, options):
        click.echo(offer, err=True)


def show_plan(grid: "Grid", options: TrainOptions) -> None:
    """Prints a grid's cells, the settings that they share, and the estimated time and memory."""
    from fasticl.runs.estimate import estimate_grids
    from fasticl.training.progress import ConsoleLogger

    cost, columns = estimate_grids([grid], options, ConsoleLogger(quiet=False)), grid.columns
    cells = [cell.effective | {free_name("parameters", cell.settings): cell.model.size} for cell in grid.cells]
    shared = {name: value for name, value in cells[0].items() if all(cell.get(name) == value for cell in cells)}
    for cell in cells[:_MAX_CELLS_SHOWN]:
        size = [name for name in list(cell)[-1:] if name not in shared]
        click.echo(format_settings(cell, [*columns.axes, *columns.dependents, *size]))
    if len(cells) > _MAX_CELLS_SHOWN:
        click.echo(f"... and {len(cells) - _MAX_CELLS_SHOWN:,} more")
    shared = {name: value for name, value in shared.items() if name not in columns.axes and value != ""}
    click.echo(textwrap.fill(f"Preset {grid.preset}; every cell has {format_settings(shared)}", 110))
    click.echo(
        f"{len(cells):,} cells, {cost.cells:,} still to train: about {format_duration(cost.seconds)} of training "
        f"on this machine, in about {cost.memory_bytes / 1e9:.1f} GB of memory."
    )
    if options.refine:
        click.echo("--refine trains only some of these, and adds others near the boundaries.")
