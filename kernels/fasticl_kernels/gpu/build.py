"""Building kernels for the card before their first launch, many at once."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Any

import torch
import triton

from fasticl_kernels.gpu.launch import Launch

Follow = Callable[[Iterator[Any], int], Iterable[Any]]  # is given the builds as they end, and their number
FAILURES = triton.TritonError, RuntimeError  # the second is what a pass of the compiler raises
_kernels: set[Any] = set()  # that have builds in memory


def _build(launch: Launch, device: int) -> None:
    with torch.cuda.device(device), suppress(*FAILURES):  # its launch will raise that again
        compiled = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)
        compiled[launch.grid]  # loads it, which in Triton 3.6 compiles a launcher in C


def build(launches: Iterable[Launch], threads: int, follow: Follow = lambda builds, _: builds) -> None:
    """Triton lets go of Python's lock while it compiles, so threads do. The interpreter needs no builds."""
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    _set_triton_ptxas_path()  # or torch.compile would change the assembler in mid-process
    distinct = {launch.variant: launch for launch in launches if isinstance(launch.kernel, triton.JITFunction)}
    if not distinct:
        return
    device = torch.cuda.current_device()
    for launch in distinct.values():
        _kernels.add(launch.kernel)
        launch.kernel.device_caches[device]  # made here, since two threads would each make their own
    pool = ThreadPoolExecutor(threads, "fasticl-build")
    try:
        builds: list[Future[None]] = [pool.submit(_build, launch, device) for launch in distinct.values()]
        for ended in follow(as_completed(builds), len(builds)):
            ended.result()
    finally:
        pool.shutdown(cancel_futures=True)


def avoid_wgmma() -> bool:
    """From now on, build for Hopper without its own matrix instructions. False if that would change nothing.

    Some versions of ptxas miscompile small products that use them (triton-lang/triton#11366).
    """
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9 or _uses_older_products():
        return False
    os.environ["DISABLE_MMA_V3"] = "1"  # which is in the key of Triton's cache on disk, but not of that in memory
    forget_builds()
    return True


def forget_builds() -> None:
    for kernel in _kernels:
        kernel.device_caches.clear()


def _uses_older_products() -> bool:
    return os.environ.get("DISABLE_MMA_V3", "0").lower() in ("1", "true", "on")
