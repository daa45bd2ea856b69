"""The commands that read a run folder, or change its cells."""

from typing import Any

import click

import fasticl
from fasticl.settings import catalog
from fasticl.settings.setting import counted
from fasticl_cli import output
from fasticl_cli.options import (
    OPEN_ENDED,
    GroupedCommand,
    backend_option,
    given,
    grouped,
    pairs,
    setting_option,
    together,
    view_options,
)

folder_argument = click.argument("folder", metavar="DIR")


_chart = grouped("A chart of any table, in place of the usual figures")


@click.command(cls=GroupedCommand)
@folder_argument
@click.option("--threshold", metavar="X", help="The loss that divides the phases.  [default: the task's; 0.01 for cap]")
@view_options
@_chart("--x", metavar="COLUMN", help="Across.")
@_chart("--y", metavar="COLUMN", help="Up; a list draws several.")
@_chart("--lines", metavar="COLUMN", help="A line for each of its values. Any other axis gets panels.")
@_chart("--colour", "--color", metavar="COLUMN", help="A heat map of this, over x and y.")
@_chart("--table", metavar="NAME", help="[default: results]")
@_chart("--where", metavar="KEY=VALUES", multiple=True, help="Only these rows.")
@_chart("--name", metavar="NAME", help="Write NAME.png and NAME.pdf.  [default: chart]")
def plot(folder: str, threshold: Any, along: Any, criterion: Any, best_of: Any, **chart: Any) -> None:
    """Write the tables and figures again, with no training.

    \b
        fasticl plot DIR --best-of lr --along width
        fasticl plot DIR --x width --y model --colour accuracy
    """
    run, chart, view = fasticl.Run(folder), given(chart), dict(along=along, criterion=criterion, best_of=best_of)
    if chart and not {"x", "y"} <= chart.keys():
        raise click.UsageError("A chart needs both --x and --y.")
    if not chart or threshold or any(view.values()):
        run.plot(threshold, **view)
    if chart:
        where = {
            key: values.split(",") for key, values in pairs("--where", "test=fresh", chart.pop("where", ())).items()
        }
        run.chart(**chart, where=where)
        click.echo(run.path / f"{chart.get('name', 'chart')}.png")
        return
    output.show_run(run, threshold)
    if advice := run.data.advice():
        click.echo(advice, err=True)


@click.command()
@folder_argument
def status(folder: str) -> None:
    """Show progress, failures and time left, also during a run."""
    from fasticl.analysis.status import read_status
    from fasticl.store.folder import Folder

    click.echo(read_status(Folder(folder)))


@click.command("eval", cls=GroupedCommand)
@folder_argument
@click.option(
    "--name", default="eval", metavar="NAME", help="Write eval-NAME.csv, and keep other answers.  [default: eval.csv]"
)
@click.option("--prompts", metavar="N", help="Prompts for each question.  [default: as in the run's tests]")
@click.option(
    "--baselines/--no-baselines", default=True, help="Least squares, ridge, dMMSE, Bayes and the in-cap bound."
)
@click.option(
    "--set", "changes", metavar="KEY=VALUES", multiple=True, help="Test under other values of a task's setting."
)
@click.option("--step", metavar="STEPS", help="Ask the snapshots of these steps.  [default: the last step]")
@backend_option
@together(
    *(
        setting_option(setting, "Questions for the regression tasks (each can be swept)")
        for setting in catalog.QUESTIONS
    )
)
def evaluate(folder: str, baselines: bool, changes: Any, **options: Any) -> None:
    """Ask stored models new questions, beside the baselines.

    \b
        fasticl eval DIR --set length=64,128 --step 100,1000
        fasticl eval DIR --delta 0,175 --context 0:11:1
        fasticl eval DIR --tasks fresh --radius 0.25:2:0.25
    """
    from fasticl.analysis.evaluate import table_names

    run = fasticl.Run(folder)
    table = run.evaluate(baselines=baselines, set=pairs("--set", "length=64", changes), **given(options))
    output.show_table(table.drop(columns=list(table.filter(like="distance_"))), 20)
    name, nearest_name = table_names(options["name"])
    nearest = f", and {nearest_name}.csv with each cell's nearest baseline" if "nearest" in table else ""
    click.echo(f"In {run.path}: {name}.csv, {name}.png, {name}.pdf{nearest}")


@click.command()
@folder_argument
def report(folder: str) -> None:
    """Write report.html: one page to send to a colleague."""
    click.echo(fasticl.Run(folder).report())


@click.command(context_settings=OPEN_ENDED)
@folder_argument
@click.argument("file")
@click.option("--step", type=int, help="A snapshot's step.  [default: the last step]")
@click.pass_context
def export(ctx: click.Context, folder: str, file: str, step: int | None) -> None:
    """Write one cell's weights as safetensors.

    \b
        fasticl export DIR model.safetensors --phi 90 --n 64
    """
    if file.startswith("--"):
        raise click.UsageError(
            "Give the file to write before the settings: fasticl export DIR model.safetensors --phi 90"
        )
    click.echo(fasticl.Run(folder).export(file, step, **given({}, ctx.args)))


@click.command(context_settings=OPEN_ENDED)
@folder_argument
@click.option("--step", type=int, help="A snapshot's step.  [default: the last step]")
@click.pass_context
def attention(ctx: click.Context, folder: str, step: int | None) -> None:
    """Draw one cell's maps of attention.

    \b
        fasticl attention DIR --phi 90 --n 64
    """
    run = fasticl.Run(folder)
    run.attention(step, **given({}, ctx.args))
    click.echo(run.path / "attention.png")


@click.command(context_settings=OPEN_ENDED)
@folder_argument
@click.pass_context
def remove(ctx: click.Context, folder: str) -> None:
    """Delete the cells that have some values.

    \b
        fasticl remove DIR --lr 0.1,0.3
    """
    click.echo(f"Removed {counted(fasticl.Run(folder).remove(**given({}, ctx.args)), 'cell')}.")


@click.command()
@folder_argument
@click.argument("others", nargs=-1, required=True)
def merge(folder: str, others: tuple[str, ...]) -> None:
    """Copy the cells of other run folders into DIR."""
    for other in others:
        click.echo(f"Copied {counted(fasticl.Run(folder).merge(other), 'cell')} from {other}.")
