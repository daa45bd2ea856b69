"""What every benchmark says about the machine, and how it prints a table."""

import platform
import statistics
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
from joblib import cpu_count

CACHES = "FASTICL_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"  # the variables that name their folders


def describe_machine(gpu: bool = False) -> str:
    if gpu:
        software = f"torch {torch.__version__}, Triton {version('triton')}"
        return f"{torch.cuda.get_device_name()} with {cpu_count()} cores, {software}"
    info = Path("/proc/cpuinfo")
    fields = dict(
        (key.strip(), value.strip())
        for key, _, value in (line.partition(":") for line in (info.read_text().splitlines() if info.exists() else ()))
    )
    name = fields.get("model name") or platform.processor() or platform.machine()
    family = f" (family {fields['cpu family']}, model {fields['model']})" if "cpu family" in fields else ""
    return f"{name}{family}, {torch.backends.cpu.get_cpu_capability()}, {cpu_count()} cores, torch {torch.__version__}"


def peak_memory() -> int:
    """This process's, in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def with_spread(values: Sequence[float]) -> str:
    """The median, and half the range as a share of it."""
    median = statistics.median(values)
    return f"{figure(median)} ±{(max(values) - min(values)) / 2 / median:.0%}"


def markdown(head: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [head, ["---"] * len(head), *rows])
