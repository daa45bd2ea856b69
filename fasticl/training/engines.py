"""Picks the back end for a cell, and sizes its stacks."""

import importlib.util
import os
from dataclasses import dataclass
from functools import cache

import psutil
import torch

from fasticl.cell import Cell
from fasticl.errors import FasticlError, SettingsError
from fasticl.models.base import Model, parameter_count
from fasticl_kernels.cpu import build

# A stack whose residual stream has this many numbers keeps a GPU busy. A larger one only slows its checkpoints.
_GPU_STREAM = 1 << 25
_CPU_STACK_BYTES = 1 << 28


@dataclass(frozen=True)
class Engine:
    """A back end as it runs here."""

    backend: str
    device: str = "cpu"
    precision: str = "fp32"
    compiled: bool = False
    why: str = "as asked"
    fallback: bool = False  # slower than a user would expect, so `why` is announced

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32


def cores() -> int:
    """How many this process may use, under its affinity mask and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = file.read().split()
        return min(count, -(-int(quota) // int(period)))
    except (OSError, ValueError):
        return count


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on")


def no_cpu_kernels(model: Model | None) -> str | None:
    if model is not None and model.body() is None:
        return "your own model has no fused kernels"
    try:
        build.load("static_assert(__cplusplus >= 201703L);")  # quick, and shows that compiling and loading work
    except build.BuildError as error:
        return str(error)
    return None


def no_triton_kernels(model: Model | None) -> str | None:
    if model is not None and model.body() is None:
        return "your own model has no fused kernels"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if not interpreting():
        if not torch.cuda.is_available():
            return "there is no CUDA GPU (TRITON_INTERPRET=1 runs the kernels, slowly, without one)"
        if torch.version.hip:
            return "the Triton kernels are checked only for NVIDIA cards"
        if torch.cuda.get_device_capability() < (8, 0):
            return f"the {torch.cuda.get_device_name()} is too old for the Triton kernels, which need sm_80 or later"
    return None if model is None else model.unsupported_by_triton()


def choose(backend: str, precision: str | None, model: Model | None = None) -> Engine:
    """The engine for a model; with None, for the built-in models at their presets."""
    gpu = torch.cuda.is_available()
    wanted = ("triton" if gpu else "cpu") if backend == "auto" else backend
    why = "as asked" if backend != "auto" else "there is a CUDA GPU" if gpu else "there is no CUDA GPU"
    obstacle = {"cpu": no_cpu_kernels, "triton": no_triton_kernels}.get(wanted, lambda _: None)(model)
    if obstacle and backend != "auto":
        raise SettingsError(f"--backend {backend} cannot run: {obstacle}. Use --backend auto.")
    has_bf16 = gpu and torch.cuda.get_device_capability() >= (8, 0)
    if obstacle:
        compiled = (
            gpu and importlib.util.find_spec("triton") is not None and torch.cuda.get_device_capability() >= (7, 0)
        )
        compiled = compiled and (model is None or model.compiles)
        return Engine("reference", "cuda" if gpu else "cpu", "fp32", compiled, obstacle, fallback=True)
    if wanted == "triton" and has_bf16 and not interpreting():
        return Engine("triton", "cuda", precision or "bf16", True, why)
    if precision == "bf16":
        raise SettingsError("--precision bf16 needs the triton back end on a GPU. Leave it out, or use fp32.")
    return Engine(wanted, "cuda" if gpu and wanted == "reference" else "cpu", why=why)


@cache
def self_check(engine: Engine, model: Model) -> None:
    """Holds each kernel to its definition on this very card, before the first step."""
    from fasticl_kernels.checks import check_kernels
    from fasticl_kernels.examples import Shape

    names = [*model.ops, "adamw", "cap_batch", "hcg_batch", "random_words"]
    for check in check_kernels(engine.device, engine.dtype, names, Shape(**model.kernel_sizes())):
        if not check.ok:
            raise FasticlError(
                f"The {check.name} kernel is wrong on this GPU: its error is {check.error:.2g}, over "
                f"{check.tolerance:.2g}. Use --backend reference, and please report the output of `fasticl doctor`."
            )


def model_bytes(engine: Engine, cell: Cell) -> int:
    """An estimate, on the high side, of one model's memory in training."""
    kept = cell.model.activations(cell.layout) + 3 * cell.layout.tokens * (cell.layout.features + cell.layout.outputs)
    # The CPU kernel works on 16 sequences at a time. Fused kernels keep under half of what plain PyTorch does.
    sequences = {"cpu": 8.0, "triton": cell["batch"] / 2}.get(engine.backend, cell["batch"])
    batch = 3 * cell["batch"] * cell.layout.tokens * (2 if cell.layout.symbols else cell.layout.features)
    return int(4 * (kept * sequences + batch + 10 * parameter_count(cell.model, cell.layout) + 2 * cell["steps"]))


def free_bytes(engine: Engine) -> int:
    if engine.device == "cpu":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()


def stack_size(engine: Engine, cell: Cell, cells: int) -> int:
    """Models in a stack, evened out so that the last stack is as full as it can be."""
    if engine.backend == "cpu":
        return 1  # a thread takes a whole model
    most = min(int(0.7 * free_bytes(engine)), _CPU_STACK_BYTES if engine.device == "cpu" else 1 << 62) // model_bytes(
        engine, cell
    )
    if engine.device == "cuda":
        most = min(most, _GPU_STREAM // (cell["batch"] * cell.layout.tokens * cell.settings.get("width", 32)))
    stacks = -(-cells // max(most, 1))
    return -(-cells // stacks)


def check_memory(engine: Engine, cell: Cell) -> None:
    needed, free = model_bytes(engine, cell), free_bytes(engine)
    if needed > 2 * free:  # the estimate is rough, so only a clear miss is refused
        raise SettingsError(
            f"One model needs about {needed / 1e9:,.0f} GB, and {free / 1e9:,.0f} GB are free. "
            "Lower --width, --layers, --examples or --batch."
        )
