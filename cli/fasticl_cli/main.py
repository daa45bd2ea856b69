"""Defines the `fasticl` command. Nothing that is imported here loads PyTorch, so that --help is fast."""

import sys
import warnings
from typing import Any

import click

import fasticl
from fasticl.errors import Detached
from fasticl.training.heartbeat import heartbeat
from fasticl_cli import folders, training


class _Commands(click.Group):
    """The group of commands. It prints warnings, and errors that a user can fix, as messages without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except Detached as message:
            click.echo(message)
        except fasticl.FasticlError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException("Out of memory. Lower --workers, --batch, --width or --test-prompts.") from None
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Nothing is lost: run the same command to resume.", err=True)
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(fasticl.__version__, prog_name="fasticl")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Train whole grids of small in-context learners at once, and draw their phase diagrams."""
    for stream in (sys.stdout, sys.stderr):  # a console that cannot encode φ then prints "?" instead of failing
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    ctx.with_resource(heartbeat(f"Running fasticl {ctx.invoked_subcommand}"))


@main.command()
def doctor() -> None:
    """Show what is installed, and check the kernels on this machine."""
    from fasticl.api.doctor import diagnose

    healthy = True
    for line, ok in diagnose():
        click.echo(line)
        healthy &= ok
    if not healthy:
        raise click.ClickException(
            "A kernel gives wrong results on this machine. Use --backend reference, and please report this."
        )


for command in (
    training.train_grid,
    training.reproduce,
    training.sample,
    folders.plot,
    folders.status,
    folders.evaluate,
    folders.report,
    folders.export,
    folders.attention,
    folders.remove,
    folders.restore,
    folders.purge,
    folders.merge,
):
    main.add_command(command)
