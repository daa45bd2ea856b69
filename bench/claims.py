"""Runs recipes (by default all) at a preset, and prints their rows of docs/results.md.

A recipe none of whose claims can be tested at the preset is not trained.
"""

import click

import fasticl
from bench.machine import markdown
from fasticl.results.claims import NOT_TESTABLE
from fasticl.settings import catalog


def rows_of(name: str, recipe: fasticl.Recipe) -> list[list[str]]:
    lacking = [claim.lacks(list(recipe.grid)) for claim in recipe.claims]
    found = [(f"not run (the claim is for {settings})", NOT_TESTABLE) for settings in lacking]
    if not all(lacking):
        found = [(verdict.ours, verdict.outcome) for verdict in recipe.verdicts(recipe.run(quiet=True))]
    return [[f"`{name}`", claim.says, recipe.grid.preset, *own] for claim, own in zip(recipe.claims, found)]


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--preset", default="laptop", type=click.Choice(catalog.PRESETS), show_default=True)
def main(names: tuple[str, ...], preset: str) -> None:
    rows = [row for name in names or fasticl.Recipe.built_in() for row in rows_of(name, fasticl.Recipe(name, preset))]
    click.echo(markdown(["Recipe", "Claim", "Preset", "Our result", "Verdict"], rows))


if __name__ == "__main__":
    main()
