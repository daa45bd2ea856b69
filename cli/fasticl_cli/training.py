"""The commands that describe a grid: train-grid, reproduce and sample."""

from pathlib import Path
from typing import Any

import click

import fasticl
from fasticl.api.options import RUN_OPTIONS, Options
from fasticl.api.recipe import Recipe
from fasticl.recipes.reading import read_toml
from fasticl_cli import output
from fasticl_cli.options import OPEN_ENDED, GroupedCommand, given, grid_options, run_options


def _finish(run: "fasticl.Run") -> None:
    if len(run.data.gathered.diverged) == len(run.data.manifest.cells):
        raise fasticl.FasticlError("Every model diverged. Try a lower --lr, or --clip 1, in another --out folder.")


def _run_recipe(recipe: Recipe, dry_run: bool) -> None:
    if dry_run:
        for grid in recipe.variants.values() or [recipe.grid]:
            output.show_plan(grid, recipe.options)
        return
    run = recipe.run()
    output.show_run(run)
    output.show_verdicts(recipe, run)
    _finish(run)


@click.command("train-grid", cls=GroupedCommand, context_settings=OPEN_ENDED)
@click.option("--config", metavar="FILE", help="A TOML file of settings, such as a recipe. Options override it.")
@grid_options()
@run_options
@click.option("--refine", is_flag=True, help="Start from --phi, then add cells and seeds only near the boundary.")
@click.option("--resolution", metavar="DEGREES", help="Where --refine stops.  [default: 5]")
@click.option("--budget", metavar="N", help="The most cells that --refine may use.")
@click.option("--baselines", is_flag=True, help="Then run `fasticl eval` on the same tests, for the baselines.")
@click.pass_context
def train_grid(ctx: click.Context, config: str | None, dry_run: bool, baselines: bool, **options: Any) -> None:
    """Train a model for every cell of a grid, and draw the phase diagram.

    \b
        fasticl train-grid --phi 15:180:15 --n 4:2048

    \b
    Any setting of the task, model or optimiser can be swept:
        15:180:15   from 15 to 180 in steps of 15
        4:2048      doubling, for counts
        30,60,120   a list

    The preset fills in the rest; --dry-run shows its values. Run the same command again to carry on after an
    interruption, or a wider one to add cells.
    """
    settings = given(options, ctx.args)
    if config is not None:
        recipe = Recipe(Path(config), **settings)
        if baselines:
            recipe.evals.append({})
        _run_recipe(recipe, dry_run)
        return
    how = Options(**{name: settings.pop(name) for name in RUN_OPTIONS if name in settings})
    if how.backend == "cpu":
        settings.setdefault("preset", "laptop")
    grid = fasticl.Grid(**settings)
    if baselines:
        from fasticl.analysis.evaluate import read_questions

        read_questions({}, grid.cells)
    if dry_run:
        output.show_plan(grid, how)
        return
    run = fasticl.train(grid, **vars(how))
    if baselines and not run.results().empty:
        run.evaluate(backend=how.backend)
    output.show_run(run)
    _finish(run)


@click.command(cls=GroupedCommand, context_settings=OPEN_ENDED)
@click.argument("name", required=False)
@click.option("--list", "listing", is_flag=True, help="List the recipes.")
@click.option("--show", is_flag=True, help="Print the recipe's TOML, to copy and edit.")
@grid_options(hidden=True)
@run_options
@click.pass_context
def reproduce(ctx: click.Context, name: str | None, listing: bool, show: bool, dry_run: bool, **options: Any) -> None:
    """Run a paper's experiment, and set our result beside the published one.

    Any setting of train-grid may be given too, and overrides the recipe's.
    """
    if listing:
        for known, path in Recipe.built_in().items():
            click.echo(f"{known:26}{read_toml(path)['description']}")
    elif name is None:
        raise click.UsageError("Name a recipe. `fasticl reproduce --list` lists them.")
    elif show:
        read_toml(Recipe.find(name))
        click.echo(Recipe.find(name).read_bytes(), nl=False)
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
