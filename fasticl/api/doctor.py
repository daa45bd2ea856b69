"""Implements `fasticl doctor`, which lists what is installed and checks every kernel that this machine can run."""

import platform
from collections.abc import Iterator

import torch

from fasticl.backends.choose import BACKENDS, choose, fresh_stack
from fasticl.backends.cpu import cpu_stack
from fasticl.backends.gpu.self_check import build_cases, check_stored_tiles, tiles_folder
from fasticl.backends.stack import Engine
from fasticl.errors import FasticlError
from fasticl.grid.grid import Grid
from fasticl.grid.machine import cores
from fasticl.runs.announce import versions
from fasticl.settings.setting import pluralise
from fasticl.training.progress import ConsoleLogger
from fasticl_kernels.cases import Case
from fasticl_kernels.checks import cases_at, check

_PACKAGES = ("fasticl", "torch", "triton", "numpy", "mamba-ssm", "causal-conv1d", "ray", "submitit", "tensorboard")
_CPU_TOLERANCE = 1e-4  # fp32 rounding gives an error of about 1e-6 here, and a wrong term gives over 1e-3
_CPU_CASES = (("cap", "transformer"), ("hcg", "mamba"), ("cap", "lstm"), ("cap", "gru"))


def _cpu_error(task: str, model: str) -> float:
    """Returns the relative error of the `cpu` backend against `reference`, in AdamW's `exp_avg` after three steps.

    Each backend draws its own prompts, so the comparison also checks the sampler.
    """
    cells = Grid(task, model=model, preset="laptop", steps=3, optimiser="adamw").cells
    exp_avgs = []
    for backend in ("cpu", "reference"):
        stack = fresh_stack(Engine(backend), cells)
        stack.advance(0, 3)
        exp_avgs.append(stack.state(0).exp_avg)
    return float((exp_avgs[0] - exp_avgs[1]).norm() / exp_avgs[1].norm())


def _check_line(name: str, error: float, tolerance: float) -> tuple[str, bool]:
    """Formats the result of one kernel's check, and returns it with whether the check passed."""
    ok = error <= tolerance
    return f"  {'ok   ' if ok else 'WRONG'} {name:36} error {error:.1e}, tolerance {tolerance:.0e}", ok


def _case_name(case: Case) -> str:
    return f"{case.name}, {str(case.dtype).removeprefix('torch.')}"


def diagnose() -> Iterator[tuple[str, bool]]:
    """Yields each line of the report as soon as it is known, with False if the line reports a wrong kernel."""
    installed = versions(*_PACKAGES)
    yield "Installed:     " + ", ".join(f"{name} {version}" for name, version in installed.items()), True
    yield "Not installed: " + (", ".join(name for name in _PACKAGES if name not in installed) or "nothing"), True
    yield f"Processor:     {platform.machine()}, {pluralise(cores(), 'core')}", True
    yield f"GPU:           {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}", True
    auto = choose("auto", None)
    yield f"auto picks {auto.path} in {auto.precision}: {auto.why}.", True

    if reason := BACKENDS["cpu"].why_unavailable():
        yield f"cpu kernels: not usable: {reason}.", True
    else:
        yield f"cpu kernels ({cpu_stack.describe_builds()}):", True
        for task, model in _CPU_CASES:
            try:
                yield _check_line(f"{model}, {task} sampler, AdamW", _cpu_error(task, model), _CPU_TOLERANCE)
            except FasticlError as error:
                yield f"  WRONG {model}: {error}", False

    if reason := BACKENDS["triton"].why_unavailable():
        yield f"triton kernels: not usable: {reason}.", True
        return
    engine = choose("triton", None)
    yield f"triton kernels ({'interpreted' if engine.device == 'cpu' else 'on the GPU'}):", True
    cases = [case for dtype in dict.fromkeys([engine.dtype, torch.float32]) for case in cases_at(dtype)]
    logger = ConsoleLogger(quiet=False)
    build_cases(cases, logger)
    for case in cases:
        result = check(case, engine.device)
        yield _check_line(_case_name(case), result.error, result.tolerance)

    if stored := check_stored_tiles(engine.device, logger):
        yield f"triton kernels with the tuned tiles in {tiles_folder()}:", True
    for case, result in stored:
        yield _check_line(f"{_case_name(case)}, width {case.shape.width}", result.error, result.tolerance)
    if not all(result.ok for _, result in stored):
        yield "A run discards wrong tiles before it trains. Deleting that folder discards all tuned tiles.", False
