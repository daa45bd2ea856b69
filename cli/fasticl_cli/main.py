"""The `fasticl` command. Nothing imported here imports torch, so help answers at once."""

import sys
import warnings
from typing import Any

import click

import fasticl
from fasticl.errors import Detached
from fasticl_cli import folders, training


class _Commands(click.Group):
    """Turns what a user can mend into one message, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except Detached as news:
            click.echo(news)
        except fasticl.FasticlError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException("Out of memory. Lower --workers, --batch, --width or --test-prompts.") from None
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Nothing is lost: the same command carries on.", err=True)
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(fasticl.__version__, prog_name="fasticl")
def main() -> None:
    """Train whole grids of small in-context learners at once, and draw their phase diagrams."""
    for stream in (sys.stdout, sys.stderr):  # a console that has no φ gets a question mark, not an exception
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")


@main.command()
def doctor() -> None:
    """Show what is installed, and check every usable kernel."""
    from fasticl.api.doctor import diagnose

    healthy = True
    for line, ok in diagnose():
        click.echo(line)
        healthy &= ok
    if not healthy:
        raise click.ClickException(
            "A kernel is wrong on this machine. Use --backend reference, and please report this."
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
