"""What is installed, which back end `auto` picks, and whether each usable kernel is right."""

import platform
from collections.abc import Iterator

import torch

from fasticl.backends.choose import BACKENDS, choose, fresh_stack
from fasticl.backends.cpu import cpu_stack
from fasticl.backends.gpu.self_check import build_cases
from fasticl.backends.stack import Engine, Logger
from fasticl.errors import FasticlError
from fasticl.grid.grid import Grid
from fasticl.grid.machine import cores
from fasticl.runs.announce import versions
from fasticl_kernels.checks import cases_at, check

_PACKAGES = ("fasticl", "torch", "triton", "numpy", "mamba-ssm", "causal-conv1d", "ray", "submitit", "tensorboard")
_CPU_TOLERANCE = 1e-4  # fp32 rounding is about 1e-6 here, and any wrong term is above 1e-3
_CPU_CASES = (("cap", "transformer"), ("hcg", "mamba"), ("cap", "lstm"), ("cap", "gru"))


def _cpu_error(task: str, model: str) -> float:
    """The relative error of the gradients' running mean after three steps, each back end drawing its own data."""
    cells = Grid(task, model=model, preset="laptop", steps=3, optimiser="adamw").cells
    means = []
    for backend in ("cpu", "reference"):
        stack = fresh_stack(Engine(backend), cells)
        stack.advance(0, 3)
        means.append(stack.state(0).exp_avg)
    return float((means[0] - means[1]).norm() / means[1].norm())


def _verdict(name: str, error: float, tolerance: float) -> tuple[str, bool]:
    ok = error <= tolerance
    return f"  {'ok   ' if ok else 'WRONG'} {name:36} error {error:.1e}, tolerance {tolerance:.0e}", ok


def diagnose() -> Iterator[tuple[str, bool]]:
    """Lines to print as they come, each with whether it is free of faults."""
    installed = versions(*_PACKAGES)
    yield "Installed:     " + ", ".join(f"{name} {version}" for name, version in installed.items()), True
    yield "Not installed: " + (", ".join(name for name in _PACKAGES if name not in installed) or "nothing"), True
    yield f"Processor:     {platform.machine()}, {cores()} cores", True
    yield f"GPU:           {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}", True
    auto = choose("auto", None)
    yield f"auto picks {auto.path} in {auto.precision}: {auto.why}.", True

    if obstacle := BACKENDS["cpu"].why_unavailable():
        yield f"cpu kernels: not usable: {obstacle}.", True
    else:
        yield f"cpu kernels ({cpu_stack.describe_builds()}):", True
        for task, model in _CPU_CASES:
            try:
                yield _verdict(f"{model}, {task} sampler, AdamW", _cpu_error(task, model), _CPU_TOLERANCE)
            except FasticlError as error:
                yield f"  WRONG {model}: {error}", False

    if obstacle := BACKENDS["triton"].why_unavailable():
        yield f"triton kernels: not usable: {obstacle}.", True
        return
    engine = choose("triton", None)
    yield f"triton kernels ({'interpreted' if engine.device == 'cpu' else 'on the GPU'}):", True
    cases = [case for dtype in dict.fromkeys([engine.dtype, torch.float32]) for case in cases_at(dtype)]
    build_cases(cases, Logger())
    for case in cases:
        found = check(case, engine.device)
        yield _verdict(f"{case.name}, {str(case.dtype).removeprefix('torch.')}", found.error, found.tolerance)
