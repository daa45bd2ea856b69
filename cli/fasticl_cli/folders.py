"""Defines the commands that work on an existing run folder."""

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


_chart = grouped("Drawing a chart of any table, instead of the standard figures")
_appearance = grouped("The chart's appearance")


@click.command(cls=GroupedCommand)
@folder_argument
@click.option(
    "--threshold",
    metavar="X",
    help="The level that separates the phases.  [default: the task's, which is 0.01 for cap]",
)
@view_options
@_chart("--x", metavar="COLUMN", help="The column on the horizontal axis.")
@_chart("--y", metavar="COLUMN", help="The column on the vertical axis, or a list of several.")
@_chart(
    "--lines",
    metavar="COLUMN",
    help="Draw a line for each value of this column. Any other axis that varies gets panels.",
)
@_chart(
    "--colour",
    "--color",
    metavar="COLUMN",
    help="Draw a heat map of this column over x and y. The column may hold numbers or names.",
)
@_chart("--each-seed", is_flag=True, help="Draw a line for each seed, instead of their mean.")
@_chart("--panels", metavar="COLUMN", help="Draw a panel for each value of this column.")
@_chart("--table", metavar="NAME", help="The table to draw.  [default: results]")
@_chart(
    "--where", metavar="KEY=VALUES", multiple=True, help="Draw only the rows with these values. It can be repeated."
)
@_chart("--name", metavar="NAME", help="Write NAME.png and NAME.pdf.  [default: chart]")
@_appearance("--x-label", metavar="TEXT", help="The label of the horizontal axis.")
@_appearance("--y-label", metavar="TEXT", help="The label of the vertical axis.")
@_appearance("--log-x", is_flag=True, help="Make the horizontal axis logarithmic.")
@_appearance(
    "--log-y/--no-log-y",
    default=None,
    help="Make the vertical axis logarithmic.  [default: on, except for an accuracy]",
)
@_appearance("--size", metavar="WIDTHxHEIGHT", help="The size in inches, such as 3.5x2.5.")
@_appearance(
    "--caption/--no-caption", default=None, help="Add a line that names the preset and the models.  [default: on]"
)
def plot(folder: str, threshold: Any, along: Any, criterion: Any, best_of: Any, **options: Any) -> None:
    """Redraw the tables and figures, or draw a chart of any table.

    This never trains a model. The folder remembers --along, --criterion and --best-of until you give them as 'none'.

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
    """Show the progress of a run folder, with any failures.

    You can run this while another command trains in the folder. It then also shows the time left. It gives the
    step, the training loss and the last evaluation of each cell that is under way.
    """
    from fasticl.store.folder import Folder
    from fasticl.store.status import read_status

    click.echo(read_status(Folder(folder)))


@click.command("eval", cls=GroupedCommand)
@folder_argument
@click.option(
    "--name",
    metavar="NAME",
    help="Write the results to eval-NAME.csv, so that they do not replace those of another evaluation.  "
    "[default: the probe's name; with no probe, the file is eval.csv]",
)
@click.option(
    "--prompts",
    metavar="N",
    help="The number of test prompts for each evaluation condition.  [default: the run's --test-prompts]",
)
@click.option(
    "--baselines/--no-baselines",
    default=True,
    help="For a regression task, also evaluate least squares, ridge, dMMSE, Bayes and the in-cap bound.  [default: on]",
)
@click.option(
    "--where",
    metavar="KEY=VALUES",
    multiple=True,
    help="Evaluate only the cells with these values. It can be repeated.",
)
@click.option(
    "--set",
    "changes",
    metavar="KEY=VALUES",
    multiple=True,
    help="Evaluate with these values of a setting of the task. It can be repeated.",
)
@click.option(
    "--step",
    metavar="STEPS",
    help="Evaluate the snapshots of these steps: a list, log:K or all.  [default: the last step]",
)
@click.option(
    "--probe",
    metavar="NAME",
    help="Run a probe, which measures inside the models: heads, linear, or one that your task defines.",
)
@click.option(
    "--ablate",
    metavar="HEADS",
    help="Zero the output of one attention head (L1H0), several (L0H0+L1H1), none, or each in turn (each).",
)
@click.option("--remove", is_flag=True, help="Delete the evaluation that --name gives, instead of evaluating.")
@click.option(
    "--task", metavar="FILE:NAME", help="Load the user-defined task from this file, instead of the folder's copy."
)
@click.option(
    "--model", metavar="FILE:NAME", help="Load a user-defined model from this file, instead of the folder's copy."
)
@trust_option
@backend_option
@together(
    *(
        setting_option(setting, "Evaluation conditions for the regression tasks (each can be swept)")
        for setting in catalog.EVALUATION_SETTINGS
    )
)
def evaluate(folder: str, baselines: bool, changes: Any, task: Any, model: Any, trust: bool, **options: Any) -> None:
    """Evaluate trained models under new conditions.

    The results are printed beside those of any baselines, and written to DIR with a figure.

    \b
        fasticl eval DIR --set length=64,128 --step 100,1000
        fasticl eval DIR --probe heads --step all
        fasticl eval DIR --probe linear --where model=lstm
        fasticl eval DIR --ablate each
        fasticl eval DIR --delta 0,175 --context 0:11:1
        fasticl eval DIR --tasks fresh --radius 0.25:2:0.25
    """
    run = fasticl.Run(folder, task=task, model=model, trust=trust)
    if options.pop("remove"):
        run.remove_evaluation(options["name"] or options["probe"] or "eval")
        click.echo("Removed that evaluation.")
        return
    where = pairs("--where", "model=lstm", options.pop("where"))
    table = run.evaluate(baselines=baselines, set=pairs("--set", "length=64", changes), where=where, **given(options))
    output.show_table(table.drop(columns=list(distance_columns(table.columns).values())), 20)
    if run.written:
        click.echo(f"In {run.path}: {', '.join(sorted(path.name for path in run.written))}")


@click.command()
@folder_argument
def report(folder: str) -> None:
    """Write report.html, a self-contained page of the results."""
    click.echo(fasticl.Run(folder).report())


@click.command(context_settings=OPEN_ENDED)
@folder_argument
@click.argument("file")
@click.option("--step", type=int, help="Use the snapshot of this training step.  [default: the last step]")
@click.pass_context
def export(ctx: click.Context, folder: str, file: str, step: int | None) -> None:
    """Write one cell's weights to a safetensors file.

    Select the cell by giving its settings after FILE.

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
@click.option("--step", type=int, help="Use the snapshot of this training step.  [default: the last step]")
@trust_option
@click.pass_context
def attention(ctx: click.Context, folder: str, step: int | None, trust: bool) -> None:
    """Draw one cell's attention maps on a test prompt.

    Select the cell by giving its settings. The figure is written to DIR as attention.png and attention.pdf.

    \b
        fasticl attention DIR --phi 90 --n 64
    """
    where = given({}, ctx.args)
    run = open_run(folder, where, trust)
    run.attention(step, **where)
    click.echo(run.path / "attention.png")


@click.command(context_settings=OPEN_ENDED)
@folder_argument
@click.option("--dry-run", is_flag=True, help="List the selected cells, without removing them.")
@click.pass_context
def remove(ctx: click.Context, folder: str, dry_run: bool) -> None:
    """Remove the cells that have the given settings.

    The cells leave the tables and figures, but their files stay in DIR until `fasticl purge`. `fasticl restore` undoes
    the removal.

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
    """Restore the cells of the last `fasticl remove`."""
    click.echo(f"Restored {pluralise(fasticl.Run(folder).restore(), 'cell')}.")


@click.command()
@folder_argument
def purge(folder: str) -> None:
    """Permanently delete the files of all removed cells."""
    click.echo(f"Deleted {pluralise(fasticl.Run(folder).purge(), 'cell')}.")


@click.command()
@folder_argument
@click.argument("others", nargs=-1, required=True)
def merge(folder: str, others: tuple[str, ...]) -> None:
    """Copy the cells of other run folders into DIR.

    The folders must have the same task, preset and user-defined code. The OTHERS are not changed.
    """
    for other in others:
        click.echo(f"Copied {pluralise(fasticl.Run(folder).merge(other), 'cell')} from {other}.")
