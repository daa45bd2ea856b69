"""What is installed, which back end `auto` picks, and whether each usable kernel is right."""

import importlib.metadata
import platform
from collections.abc import Iterator

import torch

from fasticl.errors import FasticlError
from fasticl.grid import Grid
from fasticl.training import engines
from fasticl.training.engines import Engine
from fasticl.training.job import initial_state
from fasticl.training.stack import make_stack
from fasticl_kernels.cpu import build

_PACKAGES = ("fasticl", "torch", "triton", "numpy", "mamba-ssm", "causal-conv1d", "ray", "submitit", "tensorboard")
_CPU_TOLERANCE = 1e-4  # fp32 rounding is about 1e-6 here, and any wrong term is above 1e-3
_CPU_CASES = (("cap", "transformer"), ("hcg", "mamba"), ("cap", "lstm"), ("cap", "gru"))


def versions(names: tuple[str, ...] = _PACKAGES) -> dict[str, str]:
    """Of Python and of those packages that are installed."""
    found = {"python": platform.python_version()}
    for name in names:
        if any(importlib.metadata.distributions(name=name)):
            found[name] = importlib.metadata.version(name)
    return found


def _cpu_error(task: str, model: str) -> float:
    """The relative error of the gradients' running mean after three steps, each back end drawing its own data."""
    (cell,) = Grid(task, model=model, preset="laptop", steps=3, optimiser="adamw")._cells
    means = []
    for backend in ("cpu", "reference"):
        stack = make_stack(Engine(backend), cell, 1)
        stack.load([cell], [initial_state(cell.model, cell.layout, 0)])
        stack.advance(0, 3)
        means.append(stack.state(0).mean)
    return float((means[0] - means[1]).norm() / means[1].norm())


def _verdict(name: str, error: float, tolerance: float) -> tuple[str, bool]:
    ok = error <= tolerance
    return f"  {'ok   ' if ok else 'WRONG'} {name:36} error {error:.1e}, tolerance {tolerance:.0e}", ok


def examine() -> Iterator[tuple[str, bool]]:
    """Lines to print as they come, each with whether it is free of faults."""
    installed = versions()
    yield "Installed:     " + ", ".join(f"{name} {version}" for name, version in installed.items()), True
    yield "Not installed: " + (", ".join(name for name in _PACKAGES if name not in installed) or "nothing"), True
    yield f"Processor:     {platform.machine()}, {engines.cores()} cores", True
    yield f"GPU:           {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}", True
    auto = engines.choose("auto", None)
    yield (
        f"auto picks {'compiled ' * (auto.compiled and auto.fallback)}{auto.backend} in {auto.precision}: {auto.why}.",
        True,
    )

    if obstacle := engines.no_cpu_kernels(None):
        yield f"cpu kernels: not usable: {obstacle}.", True
    else:
        yield f"cpu kernels (built by {build.toolchain()[0][0]}, cached in {build.cache_folder()}):", True
        for task, model in _CPU_CASES:
            try:
                yield _verdict(f"{model}, {task} sampler, AdamW", _cpu_error(task, model), _CPU_TOLERANCE)
            except FasticlError as error:
                yield f"  WRONG {model}: {error}", False

    if obstacle := engines.no_triton_kernels(None):
        yield f"triton kernels: not usable: {obstacle}.", True
        return
    from fasticl_kernels.checks import check_kernels

    engine = engines.choose("triton", None)
    yield f"triton kernels ({'interpreted' if engine.device == 'cpu' else 'on the GPU'}):", True
    for dtype in dict.fromkeys([engine.dtype, torch.float32]):
        for check in check_kernels(engine.device, dtype):
            yield _verdict(f"{check.name}, {str(dtype).removeprefix('torch.')}", check.error, check.tolerance)
