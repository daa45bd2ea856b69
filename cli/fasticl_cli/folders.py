"""The commands that read a run folder, or change its cells."""

from pathlib import Path
from typing import Any

import click

import fasticl
from fasticl.settings import catalog
from fasticl.settings.schema import distance_columns
from fasticl.settings.setting import pluralise
from fasticl_cli import output
from fasticl_cli.options import (
    OPEN_ENDED,
    GroupedCommand,
    as_text,
    backend_option,
    given,
    grouped,
    open_run,
    pairs,
    setting_option,
    together,
    trust_option,
    view_options,
)

folder_argument = click.argument("folder", metavar="DIR")


_chart = grouped("A chart of any table, in place of the usual figures")
_look = grouped("The chart's look")


@click.command(cls=GroupedCommand)
@folder_argument
@click.option("--threshold", metavar="X", help="The loss that divides the phases.  [default: the task's; 0.01 for cap]")
@view_options
@_chart("--x", metavar="COLUMN", help="Across.")
@_chart("--y", metavar="COLUMN", help="Up; a list draws several.")
@_chart("--lines", metavar="COLUMN", help="A line for each of its values. Any other axis gets panels.")
@_chart("--colour", "--color", metavar="COLUMN", help="A heat map of this, over x and y. It may hold names.")
@_chart("--each-seed", is_flag=True, help="A line for each seed, in place of their mean.")
@_chart("--panels", metavar="COLUMN", help="A panel for each of its values.")
@_chart("--table", metavar="NAME", help="[default: results]")
@_chart("--where", metavar="KEY=VALUES", multiple=True, help="Only these rows.")
@_chart("--name", metavar="NAME", help="Write NAME.png and NAME.pdf.  [default: chart]")
@_look("--x-label", metavar="TEXT")
@_look("--y-label", metavar="TEXT")
@_look("--log-x", is_flag=True)
@_look("--log-y/--no-log-y", default=None, help="[default: on, but for an accuracy]")
@_look("--size", metavar="WIDTHxHEIGHT", help="In inches, like 3.5x2.5.")
@_look("--caption/--no-caption", default=None, help="The line that names the preset and the models.  [default: on]")
def plot(folder: str, threshold: Any, along: Any, criterion: Any, best_of: Any, **options: Any) -> None:
    """Write the tables and figures again, with no training.

    \b
        fasticl plot DIR --best-of lr --along width
        fasticl plot DIR --x width --y model --colour accuracy
        fasticl plot DIR --table training --x step --y n --colour nearest
    """
    run, view = fasticl.Run(folder), dict(along=along, criterion=criterion, best_of=best_of)
    chart = given(options) | {name: options[name] for name in ("log_y", "caption") if options[name] is not None}
    chart |= {name: as_text(chart[name]) for name in chart.keys() & {"x_label", "y_label"}}
    if chart and not {"x", "y"} <= chart.keys():
        raise click.UsageError("A chart needs both --x and --y.")
    if not chart or threshold or any(view.values()):
        run.plot(threshold, **view)
    if chart:
        run.chart(where=pairs("--where", "test=fresh", chart.pop("where", ())), **chart)
        click.echo(run.path / f"{chart.get('name', 'chart')}.png")
        return
    from fasticl.results.advice import convergence_advice

    output.show_run(run)
    for line in convergence_advice(run.data):
        click.echo(line, err=True)


@click.command()
@folder_argument
def status(folder: str) -> None:
    """Show progress, failures and time left, also during a run."""
    from fasticl.store.folder import Folder
    from fasticl.store.status import read_status

    click.echo(read_status(Folder(folder)))


@click.command("eval", cls=GroupedCommand)
@folder_argument
@click.option(
    "--name", metavar="NAME", help="Write eval-NAME.csv, and keep other answers.  [default: the probe's, or eval.csv]"
)
@click.option("--prompts", metavar="N", help="Prompts for each question.  [default: as in the run's tests]")
@click.option(
    "--baselines/--no-baselines", default=True, help="Least squares, ridge, dMMSE, Bayes and the in-cap bound."
)
@click.option(
    "--set", "changes", metavar="KEY=VALUES", multiple=True, help="Test under other values of a task's setting."
)
@click.option("--step", metavar="STEPS", help="Ask the snapshots of these steps, log:K or all.  [default: the last]")
@click.option("--probe", metavar="NAME", help="Measure inside the models: heads, or a probe of your task's.")
@click.option("--ablate", metavar="HEADS", help="Switch off a head (L1H0), several (L0H0+L1H1), none, or each.")
@click.option("--remove", is_flag=True, help="Delete the evaluation that --name gives, and ask nothing.")
@click.option("--task", metavar="FILE:NAME", help="Your own file for the folder's task, in place of its copy.")
@click.option("--model", metavar="FILE:NAME", help="The same for its models.")
@trust_option
@backend_option
@together(
    *(
        setting_option(setting, "Questions for the regression tasks (each can be swept)")
        for setting in catalog.EVALUATION_SETTINGS
    )
)
def evaluate(folder: str, baselines: bool, changes: Any, task: Any, model: Any, trust: bool, **options: Any) -> None:
    """Ask stored models new questions, beside the baselines.

    \b
        fasticl eval DIR --set length=64,128 --step 100,1000
        fasticl eval DIR --probe heads --step all
        fasticl eval DIR --ablate each
        fasticl eval DIR --delta 0,175 --context 0:11:1
        fasticl eval DIR --tasks fresh --radius 0.25:2:0.25
    """
    run = fasticl.Run(folder, task=task, model=model, trust=trust)
    if options.pop("remove"):
        run.remove_evaluation(options["name"] or options["probe"] or "eval")
        click.echo("Removed that evaluation.")
        return
    table = run.evaluate(baselines=baselines, set=pairs("--set", "length=64", changes), **given(options))
    output.show_table(table.drop(columns=list(distance_columns(table.columns).values())), 20)
    if run.written:
        click.echo(f"In {run.path}: {', '.join(sorted(path.name for path in run.written))}")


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
    from fasticl.runs.stored_cells import export_weights, pick

    results = fasticl.Run(folder).data
    click.echo(export_weights(results, pick(results, given({}, ctx.args)), step, Path(file)))


@click.command(context_settings=OPEN_ENDED)
@folder_argument
@click.option("--step", type=int, help="A snapshot's step.  [default: the last step]")
@trust_option
@click.pass_context
def attention(ctx: click.Context, folder: str, step: int | None, trust: bool) -> None:
    """Draw one cell's maps of attention.

    \b
        fasticl attention DIR --phi 90 --n 64
    """
    where = given({}, ctx.args)
    run = open_run(folder, where, trust)
    run.attention(step, **where)
    click.echo(run.path / "attention.png")


@click.command(context_settings=OPEN_ENDED)
@folder_argument
@click.option("--dry-run", is_flag=True, help="List the cells, and remove none.")
@click.pass_context
def remove(ctx: click.Context, folder: str, dry_run: bool) -> None:
    """Take out the cells that have some values. It can be undone.

    \b
        fasticl remove DIR --lr 0.1,0.3
    """
    from fasticl.runs.remove import cells_to_remove

    run, where = fasticl.Run(folder), given({}, ctx.args)
    if dry_run:
        cells = cells_to_remove(run.data.folder, where)
        output.show_table(cells)
        click.echo(f"This would remove {pluralise(len(cells), 'cell')}.")
    elif count := run.remove(**where):
        removed = pluralise(count, "cell")
        click.echo(f"Removed {removed}. `fasticl restore` undoes it, and `fasticl purge` frees the space.")
    else:
        click.echo("Those cells were removed already. The tables are up to date.")


@click.command()
@folder_argument
def restore(folder: str) -> None:
    """Undo the last remove."""
    click.echo(f"Restored {pluralise(fasticl.Run(folder).restore(), 'cell')}.")


@click.command()
@folder_argument
def purge(folder: str) -> None:
    """Delete the files of all removed cells, for good."""
    click.echo(f"Deleted {pluralise(fasticl.Run(folder).purge(), 'cell')}.")


@click.command()
@folder_argument
@click.argument("others", nargs=-1, required=True)
def merge(folder: str, others: tuple[str, ...]) -> None:
    """Copy the cells of other run folders into DIR."""
    for other in others:
        click.echo(f"Copied {pluralise(fasticl.Run(folder).merge(other), 'cell')} from {other}.")
