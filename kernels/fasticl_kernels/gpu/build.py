"""Compiles GPU kernels in parallel, before their first launch."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Any

import torch
import triton

from fasticl_kernels import internals
from fasticl_kernels.gpu.launch import Launch

Progress = Callable[[Iterator[Any], int], Iterable[Any]]  # wraps (items, their total) to report progress
FAILURES = triton.TritonError, RuntimeError  # a failing compiler pass raises RuntimeError
_kernels: set[Any] = set()  # the kernels that have compiled variants in memory


def _build(launch: Launch, device: int) -> None:
    with torch.cuda.device(device), suppress(*FAILURES):  # the real launch will raise the error again
        compiled = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)
        compiled[launch.grid]  # loads the kernel; in Triton 3.6 this also compiles a C launcher


def build(launches: Iterable[Launch], threads: int, progress: Progress = lambda builds, _: builds) -> None:
    """Compiles each distinct kernel variant among `launches`. Kernels that run in the interpreter are skipped.

    Threads are enough, because Triton releases the GIL while it compiles. A kernel that is not built here is built at
    its first launch.
    """
    with internals.optional("torch.compile's assembler for the kernels"):
        from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

        _set_triton_ptxas_path()  # otherwise torch.compile would switch to another ptxas later in the process
    launches = [launch for launch in launches if isinstance(launch.kernel, triton.JITFunction)]
    _kernels.update(launch.kernel for launch in launches)
    with internals.optional("building the kernels in parallel"):
        _build_in_parallel(launches, threads, progress)


def _build_in_parallel(launches: list[Launch], threads: int, progress: Progress) -> None:
    distinct = {launch.variant: launch for launch in launches}
    if not distinct:
        return
    device = torch.cuda.current_device()
    for launch in distinct.values():
        launch.kernel.device_caches[device]  # creates the cache now, or two threads would each create one
    pool = ThreadPoolExecutor(threads, "fasticl-build")
    try:
        builds: list[Future[None]] = [pool.submit(_build, launch, device) for launch in distinct.values()]
        for finished in progress(as_completed(builds), len(builds)):
            finished.result()
    finally:
        pool.shutdown(cancel_futures=True)


def avoid_wgmma() -> bool:
    """Disables Hopper's wgmma matrix instructions in later builds. Returns False if that would change nothing.

    Some versions of ptxas miscompile small matrix products that use them (triton-lang/triton#11366).
    """
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9 or _wgmma_is_disabled():
        return False
    with internals.optional("building the kernels again without wgmma"):
        forget_builds()
        os.environ["DISABLE_MMA_V3"] = "1"  # Triton's disk cache is keyed on this, but its in-memory cache is not
    return _wgmma_is_disabled()


def forget_builds() -> None:
    for kernel in _kernels:
        kernel.device_caches.clear()


def _wgmma_is_disabled() -> bool:
    return os.environ.get("DISABLE_MMA_V3", "0").lower() in ("1", "true", "on")
