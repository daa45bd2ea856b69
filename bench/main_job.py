"""Times each part of the main job, `fasticl train-grid --phi 15:180:15 --n 4:2048`, starting from empty caches."""

import os
import tempfile
import time
from typing import Any

import click
import psutil

from bench import CACHES
from bench.machine import describe_machine, markdown, peak_memory

STEP_PARTS = ("data", "forward", "backward", "optimiser", "steps")


def _report(run: Any, started: float, total: float, gpu: bool) -> None:
    """Print the time of each part. `started` is the start-up time and `total` the wall time, both in seconds."""
    from fasticl.grid.machine import cores

    # The workers' summed times are divided by their number. Tables and figures are made afterwards, on one thread.
    parts = {"start-up": started}
    timed = "kernels", "compiling", *STEP_PARTS, "evaluation", "files"
    parts |= {part: run.seconds[part] / (1 if gpu else cores()) for part in timed if part in run.seconds}
    parts |= {"tables and figures": run.seconds["tables and figures"]}
    parts["other" if gpu else "other (mostly one core waiting at the end)"] = total - sum(parts.values())
    outside_steps = 1 - sum(parts.get(part, 0) for part in STEP_PARTS) / total
    peak = peak_memory() / 1e9
    print(f"{describe_machine(gpu)}\n")
    print(markdown(["Part", "Seconds", "Share"], [[name, f"{s:.1f}", f"{s / total:.1%}"] for name, s in parts.items()]))
    print(f"\n{total:.0f} s in all, {outside_steps:.1%} of it outside the training steps; peak memory {peak:.2f} GB.")


def _compare(run: Any, on_cpu: Any) -> None:
    """Print how closely the run's phases and losses agree with those of the same grid trained on the CPU."""
    ours, theirs = (each.phases()["phase"] for each in (run, on_cpu))
    print(f"\n{(ours == theirs).sum()} of {len(ours)} cells have the phase that they have on the CPU.")
    ratios = run.table("scores")["loss_id"] / on_cpu.table("scores")["loss_id"]
    low, median, high = ratios.quantile([0.1, 0.5, 0.9])
    print(f"loss_id divided by the CPU's has median {median:.2f}, with 80% of cells from {low:.2f} to {high:.2f}.")


def main(cached: bool = False, against_cpu: bool = False, **settings: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update({} if cached else {name: os.path.join(scratch, name) for name in CACHES})
        import torch

        import fasticl

        grid, train = fasticl.Grid(**{"phi": "15:180:15", "n": "4:2048", "preset": "laptop"} | settings), fasticl.train
        started, began = time.time() - psutil.Process().create_time(), time.perf_counter()
        run = train(grid, os.path.join(scratch, "run"), quiet=True)
        _report(run, started, started + time.perf_counter() - began, torch.cuda.is_available())
        if against_cpu:
            _compare(run, train(grid, os.path.join(scratch, "cpu"), backend="cpu", draw=False, quiet=True))


@click.command(help=__doc__)
@click.option("--cached", is_flag=True, help="Use the existing caches instead of empty ones.")
@click.option("--against-cpu", is_flag=True, help="Also train the grid on the cpu backend, and compare the diagrams.")
@click.option("--seeds", default=1, type=click.IntRange(1), show_default=True, help="Seeds per configuration.")
def command(**options: Any) -> None:
    main(**options)


if __name__ == "__main__":
    command()
