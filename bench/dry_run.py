"""Compares the time and memory that --dry-run estimates with what the run then takes.

Each case starts from the laptop preset. Most multiply one quantity by ten.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from bench.machine import describe_machine, markdown, peak_memory

_MY_TRANSFORMER = f"{Path(__file__).parents[1]}/docs/examples/my_models.py:Transformer"
# The steps of each case are chosen so that it takes a few seconds.
CASES: dict[str, dict[str, Any]] = {
    "usual": {},
    "cells": dict(seeds=20, steps=900),
    "steps": dict(steps=45_000),
    "batch": dict(batch=320, steps=1500),
    "width": dict(width=160, steps=200),
    "layers": dict(layers=40, steps=1500),
    "examples": dict(examples=120, steps=400),
    "dim": dict(dim=30),
    "test_prompts": dict(test_prompts=5120),
    "evals": dict(evals=10),
    "test_prompts, 200 times": dict(test_prompts=102_400, steps=100),
    "own model": dict(model=_MY_TRANSFORMER, width="8,16,32", steps=3000),
    "own model on reference": dict(model=_MY_TRANSFORMER, width="8,16,32", steps=100, backend="reference"),
}


def run_case(name: str, what: str) -> None:
    """Print a case's seconds and bytes as JSON. `what` is "expected" for the estimate, or "measured" for a real run.

    Call this in a new process, so that the peak memory is that of one case. Estimate first, which builds the kernels.
    """
    import fasticl

    settings: dict[str, Any] = {"seeds": 2} | CASES[name]
    backend = settings.pop("backend", "cpu")
    grid = fasticl.Grid(preset="laptop", **settings)
    with tempfile.TemporaryDirectory() as folder:
        if what == "expected":
            print(json.dumps(fasticl.estimate(grid, folder, backend=backend)[1:]))
            return
        import fasticl.figures.standard  # loading libraries is start-up, which the estimate leaves out
        import fasticl.runs.train
        from fasticl.runs.announce import announce
        from fasticl.runs.options import TrainOptions

        announce([grid], TrainOptions(backend=backend), lambda _: None)  # traces and checks a user-defined model
        began = time.perf_counter()
        run = fasticl.train(grid, folder, backend=backend, draw=False, quiet=True)
        seconds = time.perf_counter() - began - run.seconds["tables and figures"]
    print(json.dumps([seconds, peak_memory()]))


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
def main(names: tuple[str, ...]) -> None:
    rows = []
    for name in names or CASES:
        commands = [
            f"from bench.dry_run import run_case; run_case({name!r}, {what!r})" for what in ("expected", "measured")
        ]
        expected, measured = (json.loads(subprocess.check_output([sys.executable, "-c", code])) for code in commands)
        seconds, gigabytes = (
            f"{expected[0]:.1f} / {measured[0]:.1f}",
            f"{expected[1] / 1e9:.2f} / {measured[1] / 1e9:.2f}",
        )
        rows.append([name, seconds, f"{expected[0] / measured[0]:.2f}", gigabytes, f"{expected[1] / measured[1]:.2f}"])
    head = ["Case", "Seconds, estimated / measured", "Ratio", "GB, estimated / measured", "Ratio"]
    click.echo(f"{describe_machine()}\n\n{markdown(head, rows)}")


if __name__ == "__main__":
    main()
