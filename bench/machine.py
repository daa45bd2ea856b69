"""Helpers that all benchmarks share: a description of the machine, and the formatting of numbers and tables."""

import platform
import statistics
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
from joblib import cpu_count

from fasticl.settings.setting import pluralise


def describe_machine(gpu: bool = False) -> str:
    """Return one line that names the processor, or the GPU if `gpu` is true, and the software's versions."""
    cores = pluralise(cpu_count(), "core")
    if gpu:
        software = f"torch {torch.__version__}, Triton {version('triton')}"
        return f"{torch.cuda.get_device_name()} with {cores}, {software}"
    info = Path("/proc/cpuinfo")
    fields = dict(
        (key.strip(), value.strip())
        for key, _, value in (line.partition(":") for line in (info.read_text().splitlines() if info.exists() else ()))
    )
    name = fields.get("model name") or platform.processor() or platform.machine()
    family = f" (family {fields['cpu family']}, model {fields['model']})" if "cpu family" in fields else ""
    return f"{name}{family}, {torch.backends.cpu.get_cpu_capability()}, {cores}, torch {torch.__version__}"


def peak_memory() -> int:
    """Return this process's peak resident memory, in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def figure(value: float) -> str:
    """Format a number to three significant digits, or as an integer if it is 100 or more."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def with_spread(values: Sequence[float]) -> str:
    """Format the median, ± half the range as a percentage of the median."""
    median = statistics.median(values)
    return f"{figure(median)} ±{(max(values) - min(values)) / 2 / median:.0%}"


def markdown(head: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Format a Markdown table with the column headings `head`."""
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [head, ["---"] * len(head), *rows])
