"""The commands that read a run folder: plot, status, eval, report and export."""

from typing import Any

import click

import fasticl
from fasticl.settings import catalog
from fasticl_cli import output
from fasticl_cli.options import OPEN_ENDED, GroupedCommand, backend_option, given, setting_option, together

folder_argument = click.argument("folder", metavar="DIR")


@click.command()
@folder_argument
@click.option("--threshold", metavar="X", help="The loss that divides the phases.  [default: the task's; 0.01 for cap]")
def plot(folder: str, threshold: Any) -> None:
    """Write the tables and figures again, with no training."""
    run = fasticl.Run(folder)
    run.plot(threshold)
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
@backend_option
@together(*(setting_option(setting, "Questions (each can be swept)") for setting in catalog.QUESTIONS))
def evaluate(folder: str, baselines: bool, **options: Any) -> None:
    """Ask stored models new questions, beside the baselines.

    \b
        fasticl eval DIR --delta 0,175 --context 0:11:1
        fasticl eval DIR --tasks fresh --radius 0.25:2:0.25
    """
    from fasticl.analysis.evaluate import table_names

    run = fasticl.Run(folder)
    table = run.evaluate(baselines=baselines, **given(options))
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
