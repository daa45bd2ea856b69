"""Finds out what this machine can do: how many cores are available, and whether its GPU can be used."""

import importlib.util
import math
import os
import re
import shutil
import sysconfig
from pathlib import Path

import joblib

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _nested_quotas() -> list[int]:
    """Returns the CPU quotas, in cores, of this process's cgroups and their ancestors.

    joblib reads only the quota at the top of the cgroup tree, but that of a job or a service lies further down.
    """
    quotas = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for folder in (Path(group), *Path(group).parents):
            files = [_CGROUPS / controllers / folder.relative_to("/") / name for name in names]
            numbers = [word for file in files if os.access(file, os.R_OK) for word in file.read_text().split()]
            if len(numbers) == 2 and numbers[0].isdecimal():
                quotas.append(math.ceil(int(numbers[0]) / int(numbers[1])))
    return quotas


def cores() -> int:
    """Returns the number of usable cores: the smallest of the affinity mask, any cgroup quota and OMP_NUM_THREADS."""
    requested = re.match(r"\s*([1-9]\d*)", os.environ.get("OMP_NUM_THREADS", ""))
    return min(joblib.cpu_count(), *_nested_quotas(), int(requested[1]) if requested else joblib.cpu_count())


def why_no_gpu() -> str | None:
    """Returns the reason why PyTorch cannot use a GPU here, or None if it can."""
    import torch

    if not torch.cuda.is_available():
        return "there is no CUDA GPU"
    if torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability()
    for kind, built in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list())):
        # Machine code runs on later GPUs of its own generation, and PTX on any later GPU.
        if int(built) <= 10 * major + minor and (kind == "compute" or int(built) // 10 == major):
            return None
    return (
        f"torch {torch.__version__} was not built for the {torch.cuda.get_device_name()} (sm_{major}{minor}); "
        "pytorch.org has builds for other versions of CUDA"
    )


def why_no_triton_compiler() -> str | None:
    """Returns the reason why Triton, and so `torch.compile`, cannot compile for the GPU, or None if it can.

    Triton compiles a launcher in C for each kernel, so it needs a C compiler and Python's headers.
    """
    import torch

    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if not torch.version.hip and torch.cuda.get_device_capability() < (7, 0):
        return f"the {torch.cuda.get_device_name()} is too old for Triton"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler (install gcc, or set CC)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's headers (install python3-dev)"
    return None


def why_no_triton_kernels() -> str | None:
    """Returns the reason why fasticl's Triton kernels cannot run on the GPU, or None if they can."""
    import torch

    if reason := why_no_gpu() or why_no_triton_compiler():
        return reason
    if torch.version.hip:
        return "the Triton kernels are checked only for NVIDIA GPUs"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"the {torch.cuda.get_device_name()} is too old for the Triton kernels, which need sm_80 or later"
    return None
