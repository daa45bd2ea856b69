"""Defines the commands that take a grid or a recipe: train-grid, reproduce and sample."""

from pathlib import Path
from typing import Any

import click

import fasticl
from fasticl.api.recipe import Recipe
from fasticl.recipes.reading import read_toml
from fasticl.runs.options import RUN_OPTIONS, TrainOptions
from fasticl_cli import output
from fasticl_cli.options import (
    OPEN_ENDED,
    GroupedCommand,
    given,
    grid_options,
    grouped,
    open_run,
    out_options,
    pairs,
    refine_options,
    run_options,
    view_options,
)

_warm_start, _deciding = grouped("Warm-starting from trained models"), grouped("Deciding claims")


def _fail_if_all_diverged(run: "fasticl.Run") -> None:
    from fasticl.results.advice import divergence_remedy

    if (run.data.gathered.facts["status"] == "diverged").all():
        raise fasticl.FasticlError(f"Every model diverged. {divergence_remedy(run.data)} Use another --out folder.")


def _run_recipe(recipe: Recipe, dry_run: bool) -> None:
    """Runs a recipe and prints its results and verdicts. With `dry_run`, it prints only the cells and their cost."""
    if dry_run:
        output.show_paper_offer(recipe.grid, recipe.options)
        for grid in recipe.grids:
            output.show_plan(grid, recipe.options)
        return
    run = recipe.run()
    output.show_run(run)
    output.show_verdicts(recipe.verdicts(run))
    _fail_if_all_diverged(run)


def _decide(recipe: Recipe, hours: Any, dry_run: bool) -> None:
    """Implements `reproduce --decide`."""
    from fasticl.recipes.scheduler import scheduler_for

    if dry_run:
        output.show_paper_offer(recipe.grid, recipe.options)
        scheduler = scheduler_for(recipe, quiet=False)
        for progress in scheduler.recipe_runs[0].claim_progress:
            output.show_cost(progress.verdict, scheduler.seconds(progress))
    else:
        output.show_verdicts(fasticl.decide(recipe, hours))


def _reproduce_all(words: str | None, hours: Any, dry_run: bool, settings: dict[str, Any]) -> None:
    """Implements `reproduce --all`."""
    from fasticl.api.reproduce import reproduce_all
    from fasticl.recipes.findings import tally

    page, findings = reproduce_all(words, hours=hours, dry_run=dry_run, **settings)
    for found in findings:
        click.echo(f"\n{found.recipe}")
        for verdict, seconds in zip(found.verdicts, found.seconds_left):
            output.show_cost(verdict, seconds)
    click.echo(f"\n{tally(findings)}." + ("" if dry_run else f" {page} has the figures and the verdicts."))


@click.command("train-grid", cls=GroupedCommand, context_settings=OPEN_ENDED)
@click.option(
    "--config", metavar="FILE", help="Read the settings from a TOML file, such as a recipe. Options override the file."
)
@out_options
@grid_options()
@view_options
@refine_options
@_warm_start(
    "--from",
    "source",
    metavar="DIR",
    help="Start from the weights of the cells in this run folder. Their settings are the defaults.",
)
@_warm_start(
    "--from-where",
    metavar="KEY=VALUE",
    multiple=True,
    help="Start only from the stored cells with this value. It can be repeated.",
)
@_warm_start(
    "--keep-optimiser",
    is_flag=True,
    help="Store the optimiser's final state. With --from, also start from the stored state.",
)
@_warm_start("--trust", is_flag=True, help="Allow a folder's copy of user-defined code to run. Read that code first.")
@run_options
@click.pass_context
def train_grid(ctx: click.Context, /, **options: Any) -> None:
    """Train a grid of models, and draw the phase diagram.

    \b
        fasticl train-grid --phi 15:180:15 --n 4:2048

    \b
    Any setting of the task, model or optimiser can be swept:
        15:180:15   from 15 to 180 in steps of 15
        4:2048      doubling from 4 to 2048, for settings that are counts
        30,60,120   a list of values
        1e-4:1:x3   multiplying by 3, from 1e-4 up to 1
        width/16    computed from another setting

    A cell is one model, with one combination of the swept values. The preset fills in the settings that you leave out,
    and --dry-run shows their values. Run the same command again to resume after an interruption, or run it with a
    wider grid to add cells. A long run draws the finished cells every few minutes, and on Ctrl-C.
    """
    config, source, from_where = options.pop("config"), options.pop("source"), options.pop("from_where")
    dry_run, baselines, trust = options.pop("dry_run"), options.pop("baselines"), options.pop("trust")
    settings = given(options, ctx.args)
    if (source is None and from_where) or (source is not None and config is not None):
        raise click.UsageError("--from-where needs --from, and --from cannot be combined with --config.")
    if config is not None:
        recipe = Recipe(Path(config), **settings)
        recipe.options.trust = trust
        recipe.evals += [{"name": "baselines" if recipe.evals else "eval"}] if baselines else []
        _run_recipe(recipe, dry_run)
        return
    train_options = TrainOptions(trust=trust, **{name: settings.pop(name) for name in RUN_OPTIONS if name in settings})
    if source is not None:
        stored = open_run(source, settings, trust)
        grid = stored.continued(pairs("--from-where", "lr=0.01", from_where), train_options.keep_optimiser, **settings)
    else:
        grid = fasticl.Grid(**settings)
    if dry_run:
        output.show_paper_offer(grid, train_options)
        output.show_plan(grid, train_options)
        return
    from fasticl.api.train import train_and_open
    from fasticl.runs.train import GridTraining

    training = GridTraining([grid], train_options, quiet=False)
    del grid  # so that its memory is free when the tables are made
    run = train_and_open(training, draw=True)
    if baselines and not run.results().empty:
        run.evaluate(backend=train_options.backend)
    output.show_run(run)
    _fail_if_all_diverged(run)


@click.command(cls=GroupedCommand, context_settings=OPEN_ENDED)
@click.argument("name", required=False)
@click.option("--list", "listing", is_flag=True, help="List the built-in recipes.")
@click.option("--show", is_flag=True, help="Print the recipe's TOML file, so that you can copy and edit it.")
@_deciding(
    "--decide",
    is_flag=True,
    help="Train only the cells that the claims need, and add seeds until each claim is decided.",
)
@_deciding(
    "--all",
    "all_recipes",
    is_flag=True,
    help="Decide the claims of all built-in recipes. NAME is then an optional comma-separated list of words, and "
    "selects the recipes whose name or description has one of them.",
)
@_deciding("--hours", metavar="X", help="Stop after this many hours. Run the same command to resume.  [default: 8]")
@out_options
@grid_options(hidden=True)
@run_options
@click.pass_context
def reproduce(ctx: click.Context, name: str | None, listing: bool, show: bool, dry_run: bool, **options: Any) -> None:
    """Run a paper's experiment, and check its published claims.

    \b
        fasticl reproduce --list
        fasticl reproduce cap-transition --preset small

    NAME is a built-in recipe or a TOML file. You can also give any setting of train-grid, which overrides the recipe's
    value.
    """
    decide, all_recipes, hours = options.pop("decide"), options.pop("all_recipes"), options.pop("hours")
    if hours is not None and not (decide or all_recipes):
        raise click.UsageError("--hours needs --decide or --all.")
    if listing:
        for recipe_name, path in Recipe.built_in().items():
            click.echo(f"{recipe_name:26}{read_toml(path)['description']}")
    elif all_recipes:
        _reproduce_all(name, hours, dry_run, given(options, ctx.args))
    elif name is None:
        raise click.UsageError("Name a recipe. `fasticl reproduce --list` lists them.")
    elif show:
        read_toml(Recipe.find(name))
        click.echo(Recipe.find(name).read_bytes(), nl=False)
    elif decide:
        _decide(Recipe(name, **given(options, ctx.args)), hours, dry_run)
    else:
        _run_recipe(Recipe(name, **given(options, ctx.args)), dry_run)


@click.command(cls=GroupedCommand, context_settings=OPEN_ENDED)
@click.option("--count", default="2", metavar="N", help="The number of prompts for each cell.  [default: 2]")
@click.option("--step", default="0", metavar="N", help="The training step whose prompts to show.  [default: 0]")
@click.option("--config", metavar="FILE", help="Read the settings from a TOML file. Options override the file.")
@grid_options()
@click.pass_context
def sample(ctx: click.Context, count: Any, step: Any, config: str | None, **options: Any) -> None:
    """Print some of each cell's training prompts, without training.

    \b
        fasticl sample --task mqar --count 3
    """
    settings = given(options, ctx.args)
    grid = fasticl.Grid(**settings) if config is None else Recipe(Path(config), **settings).grid
    click.echo(fasticl.sample_prompts(grid, count, step))
