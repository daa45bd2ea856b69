"""The commands that describe a grid: train-grid, reproduce and sample."""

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

_going_on, _deciding = grouped("Going on from stored models"), grouped("Deciding claims")


def _finish(run: "fasticl.Run") -> None:
    from fasticl.results.advice import divergence_remedy

    if (run.data.gathered.facts["status"] == "diverged").all():
        raise fasticl.FasticlError(f"Every model diverged. {divergence_remedy(run.data)} Use another --out folder.")


def _run_recipe(recipe: Recipe, dry_run: bool) -> None:
    if dry_run:
        for grid in recipe.grids:
            output.show_plan(grid, recipe.options)
        return
    run = recipe.run()
    output.show_run(run)
    output.show_verdicts(recipe.verdicts(run))
    _finish(run)


def _decide(recipe: Recipe, hours: Any, dry_run: bool) -> None:
    from fasticl.recipes.scheduler import scheduler_for

    if dry_run:
        scheduler = scheduler_for(recipe, quiet=True)
        for standing in scheduler.recipe_runs[0].claim_progress:
            output.show_cost(standing.verdict, scheduler.seconds(standing))
    else:
        output.show_verdicts(fasticl.decide(recipe, hours))


def _reproduce_all(words: str | None, hours: Any, dry_run: bool, settings: dict[str, Any]) -> None:
    from fasticl.api.reproduce import reproduce_all
    from fasticl.recipes.findings import tally

    page, findings = reproduce_all(words, hours=hours, dry_run=dry_run, **settings)
    for own in findings:
        click.echo(f"\n{own.recipe}")
        for verdict, seconds in zip(own.verdicts, own.seconds_left):
            output.show_cost(verdict, seconds)
    click.echo(f"\n{tally(findings)}." + ("" if dry_run else f" {page} has the figures and the verdicts."))


@click.command("train-grid", cls=GroupedCommand, context_settings=OPEN_ENDED)
@click.option("--config", metavar="FILE", help="A TOML file of settings, such as a recipe. Options override it.")
@out_options
@grid_options()
@view_options
@refine_options
@_going_on("--from", "source", metavar="DIR", help="Start each cell from a stored one. Its settings are the defaults.")
@_going_on("--from-where", metavar="KEY=VALUE", multiple=True, help="Go on from only these cells.")
@_going_on("--keep-optimiser", is_flag=True, help="Store the optimiser's state; with --from, also start from it.")
@_going_on("--trust", is_flag=True, help="Run a folder's copy of a user's code, which you have read.")
@run_options
@click.pass_context
def train_grid(ctx: click.Context, /, **options: Any) -> None:
    """Train a model for every cell of a grid, and draw the phase diagram.

    \b
        fasticl train-grid --phi 15:180:15 --n 4:2048

    \b
    Any setting of the task, model or optimiser can be swept:
        15:180:15   from 15 to 180 in steps of 15
        4:2048      doubling, for counts
        30,60,120   a list
        1e-4:1:x3   multiplying by 3
        width/16    following another setting

    The preset fills in the rest; --dry-run shows its values. Run the same command again to carry on after an
    interruption, or a wider one to add cells.
    """
    config, source, from_where = options.pop("config"), options.pop("source"), options.pop("from_where")
    dry_run, baselines, trust = options.pop("dry_run"), options.pop("baselines"), options.pop("trust")
    settings = given(options, ctx.args)
    if (source is None and from_where) or (source is not None and config is not None):
        raise click.UsageError("--from-where needs --from, and --from cannot go with --config.")
    if config is not None:
        recipe = Recipe(Path(config), **settings)
        recipe.options.trust = trust
        recipe.evals += [{"name": "baselines" if recipe.evals else "eval"}] if baselines else []
        _run_recipe(recipe, dry_run)
        return
    how = TrainOptions(trust=trust, **{name: settings.pop(name) for name in RUN_OPTIONS if name in settings})
    if source is not None:
        stored = open_run(source, settings, trust)
        grid = stored.continued(pairs("--from-where", "lr=0.01", from_where), how.keep_optimiser, **settings)
    else:
        grid = fasticl.Grid(**{"preset": "laptop" if how.backend == "cpu" else None} | settings)
    if dry_run:
        output.show_plan(grid, how)
        return
    from fasticl.api.train import train_and_open
    from fasticl.runs.train import GridTraining

    training = GridTraining([grid], how, quiet=False)
    del grid  # so that its memory is free when the tables are made
    run = train_and_open(training, draw=True)
    if baselines and not run.results().empty:
        run.evaluate(backend=how.backend)
    output.show_run(run)
    _finish(run)


@click.command(cls=GroupedCommand, context_settings=OPEN_ENDED)
@click.argument("name", required=False)
@click.option("--list", "listing", is_flag=True, help="List the recipes.")
@click.option("--show", is_flag=True, help="Print the recipe's TOML, to copy and edit.")
@_deciding("--decide", is_flag=True, help="Train only what the claims read, and add seeds until each is decided.")
@_deciding("--all", "every", is_flag=True, help="Decide every recipe, or those with one of NAME's words.")
@_deciding("--hours", metavar="X", help="Stop after this long. The same command carries on.  [default: 8]")
@out_options
@grid_options(hidden=True)
@run_options
@click.pass_context
def reproduce(ctx: click.Context, name: str | None, listing: bool, show: bool, dry_run: bool, **options: Any) -> None:
    """Run a paper's experiment, and set our result beside the published one.

    NAME is a built-in recipe or a TOML file. Any setting of train-grid may be given too, and overrides the recipe's.
    """
    decide, every, hours = options.pop("decide"), options.pop("every"), options.pop("hours")
    if hours is not None and not (decide or every):
        raise click.UsageError("--hours needs --decide or --all.")
    if listing:
        for known, path in Recipe.built_in().items():
            click.echo(f"{known:26}{read_toml(path)['description']}")
    elif every:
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
@click.option("--count", default="2", metavar="N", help="Prompts for each cell.  [default: 2]")
@click.option("--step", default="0", metavar="N", help="The training step to show.  [default: 0]")
@click.option("--config", metavar="FILE", help="A TOML file of settings.")
@grid_options()
@click.pass_context
def sample(ctx: click.Context, count: Any, step: Any, config: str | None, **options: Any) -> None:
    """Print training prompts as a person reads them."""
    settings = given(options, ctx.args)
    grid = fasticl.Grid(**settings) if config is None else Recipe(Path(config), **settings).grid
    click.echo(fasticl.sample_prompts(grid, count, step))
