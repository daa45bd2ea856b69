"""Measures how long a worker holds Python's GIL for each task at `laptop`, and calculates the speed-up on 16 cores.

    python -m bench.lock_share [TASK ...]

A timer interrupts the process at regular intervals of its processor time, and a signal handler in C++ counts whether
the worker holds the GIL. This benchmark needs Linux.
"""

import ctypes
import math
import signal
import sys
import tempfile
from pathlib import Path

import fasticl
from bench.machine import describe_machine, markdown
from fasticl.settings import catalog
from fasticl_kernels.cpu import build

EXAMPLES = Path(__file__).parents[1] / "docs/examples"
TASKS = [*catalog.TASKS, f"{EXAMPLES / 'my_cap.py'}:MyCap", f"{EXAMPLES / 'markov.py'}:Markov"]
CORES, SAMPLES = 16, 2000
_SAMPLER = """
#include <pthread.h>
#include <signal.h>
#include <system.h>
static int (*has_lock)();
static pthread_t waiting;
static int64_t counts[2];
static void note(int) { if (pthread_self() != waiting) counts[has_lock() != 0]++; }
EXPORT int64_t count(int64_t held) { return counts[held]; }
EXPORT void start(int (*check)()) { has_lock = check, waiting = pthread_self(), counts[0] = counts[1] = 0, signal(SIGPROF, note); }
"""  # noqa: E501


def lock_share(task: str) -> tuple[float, int]:
    """Return the share of samples in which the worker held the GIL, and the number of samples.

    One worker trains whole cells, including their data, evaluations and files.
    """

    def train(seed: int, **settings: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            grid = fasticl.Grid(task, preset="laptop", seed=seed, **settings)
            fasticl.train(grid, folder, backend="cpu", workers=1, draw=False, quiet=True)

    train(0, steps=300)  # a warm-up, for the builds and imports
    sampler, seed = build.load(_SAMPLER), 0
    build.call(sampler.start, ctypes.pythonapi.PyGILState_Check)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    while (samples := build.call(sampler.count, 0) + build.call(sampler.count, 1)) < SAMPLES:
        train(seed := seed + 1)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return build.call(sampler.count, 1) / samples, samples


def speed_up(share: float, cores: int) -> float:
    """Return the speed-up over one core, if workers need the GIL at random times and queue for it.

    The calculation ignores shared caches and changes in clock speed.
    """
    weights = [math.perm(cores, queued) * (share / (1 - share)) ** queued for queued in range(cores + 1)]
    free = sum((cores - queued) * weight for queued, weight in enumerate(weights)) / sum(weights)
    return free / (1 - share)


if __name__ == "__main__":
    rows = []
    for task in sys.argv[1:] or TASKS:
        share, samples = lock_share(task)
        error = math.sqrt(share * (1 - share) / samples)
        rows.append([Path(task).name, f"{share:.1%} ±{error:.1%}", f"{speed_up(share, CORES):.1f}x"])
    head = ["Task", "Time holding the GIL", f"Speed-up on {CORES} cores, calculated"]
    print(f"{describe_machine(False)}\n\n{markdown(head, rows)}")
