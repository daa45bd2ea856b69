"""Times `fasticl train-grid` on the README's grid and then `fasticl eval`, as whole commands, and prints their ratio.

Options after -- are added to `fasticl eval`. Each round evaluates a fresh copy of the trained folder.
"""

import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click

from bench.machine import describe_machine, markdown, with_spread

README_GRID = "--phi 15:180:15 --n 4:2048"


def _seconds(*words: object) -> float:
    """Run one fasticl command in a new process, and return its wall time."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "fasticl_cli", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(done.stderr)
    return time.perf_counter() - began


def main(
    rounds: int = 11, train_each_round: bool = False, grid: str = README_GRID, eval_options: Sequence[str] = ()
) -> None:
    training, evaluation = list[float](), list[float]()
    with tempfile.TemporaryDirectory() as scratch:
        trained, copy = Path(scratch, "trained"), Path(scratch, "copy")
        # One step builds the kernels, so that compiling them does not lengthen the training.
        shapes = re.sub(r"--steps[ =]\S+", "", grid)
        _seconds("train-grid", *shlex.split(shapes), "--steps", 1, "--out", Path(scratch, "warm-up"))
        for _ in range(rounds):
            if train_each_round or not training:
                shutil.rmtree(trained, ignore_errors=True)
                training.append(_seconds("train-grid", *shlex.split(grid), "--out", trained))
            shutil.copytree(trained, copy)
            evaluation.append(_seconds("eval", copy, *eval_options))
            shutil.rmtree(copy)
    commands = {f"train-grid {grid}": training, shlex.join(["eval", *eval_options]): evaluation}
    rows = [[f"`fasticl {name}`", len(times), with_spread(times)] for name, times in commands.items()]
    print(f"{describe_machine()}\n\n{markdown(['Command', 'Rounds', 'Seconds'], rows)}")
    print(f"\nEvaluation takes {statistics.median(evaluation) / statistics.median(training):.2f} of training's time.")


@click.command(help=__doc__)
@click.option("--rounds", default=11, type=click.IntRange(1), show_default=True, help="How often to time evaluation.")
@click.option("--train-each-round", is_flag=True, help="Time training in every round, instead of only in the first.")
@click.option("--grid", default=README_GRID, show_default=True, help="The options of train-grid.")
@click.argument("eval_options", nargs=-1)
def command(rounds: int, train_each_round: bool, grid: str, eval_options: Sequence[str]) -> None:
    main(rounds, train_each_round, grid, eval_options)


if __name__ == "__main__":
    command()
