"""Compares the cost per cell in grids of 1,200 and 12,000 short cells, and times reading their run folders."""

import os
import subprocess
import sys
import tempfile
import time

from bench.machine import describe_machine, markdown

FASTICL = [sys.executable, "-m", "fasticl_cli"]


def timed(*command: str) -> tuple[float, float]:
    """Run a command, and return its seconds and its peak memory in MB."""
    began = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return time.perf_counter() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def train_command(folder: str, *grid: str) -> list[str]:
    """Return the command that trains a grid of short cells into `folder`."""
    short = ["--preset", "laptop", "--backend", "cpu", "--steps", "50", "--test-prompts", "16"]
    return [*FASTICL, "train-grid", *grid, *short, "--out", folder]


def row(seeds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        command = train_command(folder, "--phi", "15:180:15", "--n", "4:2048", "--seeds", str(seeds))
        seconds, megabytes = timed(*command)
        reopen = timed(sys.executable, "-c", "import sys, fasticl; fasticl.Run(sys.argv[1]).results()", folder)
        reads = reopen, timed(*FASTICL, "status", folder), timed(*FASTICL, "plot", folder), timed(*command)
    cells = 120 * seeds
    return [f"{cells:,}", f"{1000 * seconds / cells:.1f}", f"{megabytes:.0f}", *(f"{took:.1f}" for took, _ in reads)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as warm:
        timed(*train_command(warm))  # builds the kernels
    print(f"{describe_machine()}; whole commands, 50 steps per cell\n")
    head = ["Cells", "ms per cell", "Peak MB", "Reopen, s", "status, s", "plot, s", "train-grid again, s"]
    print(markdown(head, [row(10), row(100)]))
