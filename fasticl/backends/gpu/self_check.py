"""Builds the kernels that a stack will launch, and checks each against its reference implementation on this GPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fasticl.backends.memory import is_out_of_memory
from fasticl.backends.stack import Engine, Logger
from fasticl.grid.machine import cores
from fasticl_kernels import checks, internals
from fasticl_kernels.calls import Call
from fasticl_kernels.cases import Case, cases_like
from fasticl_kernels.cpu.build import cache_folder

_SEQUENCES = {"cuda": 32}  # sequences per example; a race condition shows only when many programs run at once


class WrongKernelError(Exception):
    """A kernel failed its check. The message completes the sentence "Using the reference backend: ..."."""


class _Passed(NamedTuple):
    case: Case
    tiles: str  # the tuned tile sizes with which the case passed


_passed: set[_Passed] = set()


def tiles_folder() -> Path:
    return cache_folder() / "tiles"


def build_cases(cases: list[Case], logger: Logger) -> None:
    """Compile, in parallel, every kernel that these cases launch."""
    from fasticl_kernels.gpu import build, launch

    with launch.record() as launches:
        for case in cases:
            checks.dry_run(case)
    build.build(launches, cores(), partial(logger.track, what="Building kernels"))
    _log_notices(logger)


def _log_notices(logger: Logger) -> None:
    """Say what is being done without, because a private name of torch or Triton is missing."""
    for notice in internals.take_notices():
        logger.log(notice)


@contextmanager
def using_stored_tiles() -> Iterator[list[Case]]:
    """Use the tiles stored for this GPU inside the `with` block, unchecked. Yield the cases that they once passed."""
    from fasticl_kernels.gpu import autotune, tile_cache

    if (gpu := autotune.gpu_name()) is None:
        yield []
        return
    cases = list(filter(None, map(Case.decode, tile_cache.stored_cases(tiles_folder(), gpu))))
    with autotune.using_stored(tiles_folder(), gpu, lambda: list(map(checks.dry_run, cases))):
        yield cases


def check_stored_tiles(device: str, logger: Logger) -> list[tuple[Case, checks.Check]]:
    """Check the tiles stored for this GPU on the cases that they once passed. Tiles that cannot run have error inf."""
    from fasticl_kernels.gpu import build

    results = []
    with using_stored_tiles() as cases:
        build_cases(cases, logger)
        for case in logger.track(cases, len(cases), "Checking stored tiles"):
            try:
                results.append((case, checks.check(case, device)))
            except build.FAILURES as error:
                if is_out_of_memory(error):
                    raise
                results.append(
                    (case, checks.Check(case.name, math.inf, checks.tolerance(case.name, case.dtype), False))
                )
    return results


def _first_fault(cases: list[Case], engine: Engine, logger: Logger) -> str | None:
    """Check the cases that have not yet passed. Describe the first failure, or return None if there is none."""
    from fasticl_kernels.gpu import build, tuning

    cases = [case for case in cases if _Passed(case, repr(tuning.tuned)) not in _passed]
    build_cases(cases, logger)
    for case in logger.track(cases, len(cases), "Checking kernels"):
        try:
            check = checks.check(case, engine.device)
        except build.FAILURES as error:
            if is_out_of_memory(error) or logger.stop.is_set():  # Ctrl-C also kills a running assembler
                raise
            return f"the {case.name} kernel cannot run on this GPU ({str(error).strip().splitlines()[-1]})"
        if not check.ok:
            return f"the {case.name} kernel is wrong on this GPU (error {check.error:.2g}, over {check.tolerance:.2g})"
        _passed.add(_Passed(case, repr(tuning.tuned)))
    return None


def check_calls(calls: list[Call], engine: Engine, logger: Logger) -> None:
    """Raise `WrongKernelError` unless every kernel that these calls launch is correct.

    Tuned tiles take effect here, if they pass. If a kernel fails with the default tiles too, and was built with
    Hopper's wgmma instructions, all are rebuilt without them and checked again.
    """
    _log_notices(logger)
    if not (cases := cases_like(calls, _SEQUENCES.get(engine.device, 1))):
        return
    from fasticl_kernels.gpu import autotune, build

    dry_runs: dict[str, autotune.Work] = {case.encode(): partial(checks.dry_run, case) for case in cases}
    check = partial(autotune.adopt, dry_runs, partial(_first_fault, cases, engine, logger), logger.log)
    fault = check()
    if fault and build.avoid_wgmma():
        logger.log(f"Building the kernels again without Hopper's wgmma instructions: {fault}.")
        _passed.clear()
        fault = check()
    _log_notices(logger)
    if fault:
        raise WrongKernelError(f"{fault}. Please report the output of `fasticl doctor`")
