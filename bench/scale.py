"""Whether 12,000 short cells cost the same each as 1,200, and how long a large run folder takes to read."""

import os
import subprocess
import sys
import tempfile
import time

from bench.machine import describe_machine, markdown

FASTICL = [sys.executable, "-m", "fasticl_cli"]


def timed(*command: str) -> tuple[float, float]:
    """A whole process's seconds, and its peak memory in MB."""
    began = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return time.perf_counter() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def train(folder: str, *grid: str) -> list[str]:
    short = ["--preset", "laptop", "--backend", "cpu", "--steps", "50", "--test-prompts", "16"]
    return [*FASTICL, "train-grid", *grid, *short, "--out", folder]


def row(seeds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        command = train(folder, "--phi", "15:180:15", "--n", "4:2048", "--seeds", str(seeds))
        seconds, megabytes = timed(*command)
        reopen = timed(sys.executable, "-c", "import sys, fasticl; fasticl.Run(sys.argv[1]).results()", folder)
        reads = reopen, timed(*FASTICL, "status", folder), timed(*FASTICL, "plot", folder), timed(*command)
    cells = 120 * seeds
    return [f"{cells:,}", f"{1000 * seconds / cells:.1f}", f"{megabytes:.0f}", *(f"{took:.1f}" for took, _ in reads)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as warm:
        timed(*train(warm))  # builds the kernels
    print(f"{describe_machine()}; whole commands, 50 steps a cell\n")
    head = ["Cells", "ms a cell", "Peak MB", "Reopen, s", "status, s", "plot, s", "train-grid again, s"]
    print(markdown(head, [row(10), row(100)]))
