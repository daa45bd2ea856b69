"""Compares `--precision bf16` with fp32 on the `cpu` backend, in speed or in the boundary that it finds.

Speed is measured as in `bench.speed`, with one model on each core, and the two precisions take turns in each round.
"""

import math
import statistics
import tempfile
from collections.abc import Sequence
from typing import Any

import click
import pandas as pd
import torch

import fasticl
from bench.machine import describe_machine, markdown, with_spread
from bench.speed import fasticl_step, throughput_on_threads
from bench.workloads import WITH_BASELINES, cell_of
from fasticl.grid.machine import cores

PRECISIONS = "fp32", "bf16"
README_GRID = {"preset": "laptop", "phi": "15:180:15", "n": "4:2048", "seed": list(range(100, 106))}
_CROSSING = ["critical", "low", "high", "met"]  # the columns of a boundary table that do not identify its row


def speed_row(workload: str, rounds: int, seconds: float) -> list[str]:
    """Time a workload in each precision, and return its row of the table."""
    cell = cell_of(workload)
    methods = [[fasticl_step(cell, "cpu", precision=precision) for _ in range(cores())] for precision in PRECISIONS]
    for steps in methods:
        throughput_on_threads(steps, 0)
    by_round = [[throughput_on_threads(steps, seconds) for steps in methods] for _ in range(rounds)]
    ratio = statistics.median(bf16 / fp32 for fp32, bf16 in by_round)
    return [workload, *map(with_spread, zip(*by_round)), f"{ratio:.2f}x"]


def boundaries(precision: str, **settings: Any) -> pd.DataFrame:
    """Train a grid in one precision, and return its boundary table."""
    with tempfile.TemporaryDirectory() as folder:
        return fasticl.train(
            fasticl.Grid(**settings), folder, draw=False, backend="cpu", precision=precision
        ).boundary()


def _describe(critical: float, low: float, high: float, met: str) -> str:
    """Format a boundary with its interval, or say why there is none."""
    return f"{critical:.4g} ({low:.4g} to {high:.4g})" if met in ("above", "below") else str(met)


def _compare(fp32: Sequence[Any], bf16: Sequence[Any]) -> tuple[str, str]:
    """Return how far bf16 moves a boundary, and whether that is less than the width of fp32's interval."""
    (critical, low, high, met), (other, _, _, other_met) = fp32, bf16
    if met != other_met:
        return "", "no"
    if met not in ("above", "below"):
        return "", "no boundary in either"
    verdict = "yes" if abs(other - critical) < high - low else "no"
    return f"{other - critical:+.3g}", verdict if math.isfinite(high - low) else "no finite interval"


def boundary_report(fp32: pd.DataFrame, bf16: pd.DataFrame) -> str:
    """Format the boundaries of two runs of one grid side by side."""
    keys = [column for column in fp32 if column not in _CROSSING]
    first, second = (
        {tuple(map(str, row[: len(keys)])): row[len(keys) :] for row in table[keys + _CROSSING].to_numpy(object)}
        for table in (fp32, bf16)
    )
    missing = math.nan, math.nan, math.nan, "no row"  # a line whose models diverged
    pairs = {key: (first.get(key, missing), second.get(key, missing)) for key in first | second}
    rows = [[*key, _describe(*a), _describe(*b), *_compare(a, b)] for key, (a, b) in pairs.items()]
    return markdown(
        [*keys, "fp32 (95% interval)", "bf16 (95% interval)", "Moved by", "Less than fp32's interval"], rows
    )


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, type=click.Choice(WITH_BASELINES))
@click.option("--rounds", default=11, type=click.IntRange(1), show_default=True, help="Times to run each precision.")
@click.option(
    "--seconds", default=0.5, type=click.FloatRange(0), show_default=True, help="Seconds per precision and round."
)
@click.option("--boundary", is_flag=True, help="Time nothing, and train the README's grid over six seeds in both.")
def main(workloads: tuple[str, ...], rounds: int, seconds: float, boundary: bool) -> None:
    click.echo(f"{describe_machine()}\n")
    if boundary:
        # bf16 comes first, so that a processor without it is found out at once.
        bf16, fp32 = (boundaries(precision, **README_GRID) for precision in reversed(PRECISIONS))
        click.echo(boundary_report(fp32, bf16))
        return
    torch.set_num_threads(1)
    rows = [speed_row(name, rounds, seconds) for name in workloads or ("cap-laptop", "cap-small", "cap-paper")]
    click.echo(markdown(["Model-steps a second", *PRECISIONS, "bf16 over fp32"], rows))


if __name__ == "__main__":
    main()
