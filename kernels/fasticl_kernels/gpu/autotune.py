"""Autotuning: times tile sizes on the GPU once, and adopts the fastest after they have passed a check.

A "choice" is one call of a tile function in `tuning`, identified by the function's name and arguments. The arguments
are one model's sizes and dtype, so a choice never depends on the stack. A stored choice is never timed again.
"""

import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, takewhile
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from fasticl_kernels import internals
from fasticl_kernels.gpu import tuning
from fasticl_kernels.gpu.build import FAILURES, Progress
from fasticl_kernels.gpu.launch import Launch, record
from fasticl_kernels.gpu.tile_cache import SIZES, TileFile
from fasticl_kernels.gpu.tuning import Tiles

Work = Callable[[], object]
Build = Callable[[list[Launch]], None]
Timer = Callable[[Work], float]
_MIN_GAIN_RATIO = 0.99  # a change must cut the total time to this fraction, since a smaller gain may be noise


class _Proposal(NamedTuple):
    file: TileFile
    tiles: Tiles


_proposals: dict[str, _Proposal] = {}  # by choice; only `adopt` puts these tiles to use


def gpu_name() -> str | None:
    """Returns the GPU's name, or None if timing is impossible here."""
    tensors_are_fake = torch.empty(0, device="cpu").untyped_storage().device.type == "meta"
    if triton.knobs.runtime.interpret or not torch.cuda.is_available() or tensors_are_fake:
        return None
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.get_device_name()


def milliseconds(work: Work) -> float:
    """Returns the GPU time of one call: the median of five calls, after a warm-up call that compiles."""
    work()
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with internals.optional("leaving launch times out of the timing of tiles"):
            torch.cuda._sleep(20_000_000)  # noqa: SLF001  (keeps the GPU busy while the host queues the launches)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def tune(
    make_work: Callable[[], Work],
    folder: Path,
    build: Build,
    timer: Timer = milliseconds,
    progress: Progress = lambda trials, _: trials,
) -> None:
    """Proposes stored or newly timed tiles for every choice that the work makes. FASTICL_AUTOTUNE=0 disables this.

    The tiles are neither used nor stored until `adopt` has checked them. `build` receives the launches that are about
    to be timed, so that it can compile them in advance.
    """
    name = None if os.environ.get("FASTICL_AUTOTUNE") == "0" else gpu_name()
    if name is None:
        return
    work, untimed = make_work(), {}
    defaults = _choices(work)
    for choice in [choice for choice in defaults if choice not in _proposals]:
        file = TileFile(folder, name, choice, defaults[choice])
        if tiles := file.read():
            _proposals[choice] = _Proposal(file, tiles)
        else:
            untimed[choice] = file
    fastest = _fastest({choice: defaults[choice] for choice in untimed}, work, build, timer, progress)
    _proposals.update({choice: _Proposal(untimed[choice], tiles) for choice, tiles in fastest.items()})


def adopt(cases: dict[str, Work], first_fault: Callable[[], str | None], log: Callable[[str], None]) -> str | None:
    """Checks the tiles proposed for these cases, and then stores them and uses them for the rest of the process.

    `cases` maps each encoded case to a dry run of it. `first_fault` checks the cases with the tiles in use, and
    describes a failure. Tiles that fail are forgotten, and the defaults are checked and stored in their place. Returns
    the failure if the defaults fail too.
    """
    users: dict[str, list[str]] = defaultdict(list)
    for case, dry_run in cases.items() if _proposals else ():
        for choice in _choices(dry_run):
            users[choice].append(case)
    files = {choice: _proposals[choice].file for choice in users if choice in _proposals}
    tiles = {choice: _proposals[choice].tiles for choice in files}
    defaults = {choice: file.default for choice, file in files.items()}

    def fault_with(candidates: dict[str, Tiles]) -> str | None:
        with _using(candidates):
            fault = first_fault()
        for choice, file in files.items() if fault else ():
            file.forget(candidates[choice])
            tuning.tuned.pop(choice, None)
            _proposals[choice] = _Proposal(file, file.default)
        return fault

    fault = fault_with(tiles)
    if fault and tiles != defaults:
        log(f"Discarding the tuned tiles, and checking the default ones: with the tuned tiles, {fault}.")
        fault = fault_with(tiles := defaults)
    if fault:
        return fault
    # Processes that tune at once all take the tiles that were stored first, so that their results are identical.
    stored = {choice: file.write_once(tiles[choice], users[choice]) for choice, file in files.items()}
    if stored != tiles and not fault_with(stored):
        tiles = stored
    _proposals.update({choice: _Proposal(files[choice], tiles[choice]) for choice in files})
    tuning.tuned.update(tiles)
    return None


@contextmanager
def using_stored(folder: Path, gpu: str, work: Work) -> Iterator[None]:
    """Uses, inside the `with` block, the tiles stored for the choices that `work` makes."""
    stored = {choice: TileFile(folder, gpu, choice, default).read() for choice, default in _choices(work).items()}
    with _using({choice: tiles for choice, tiles in stored.items() if tiles}):
        yield


def _choices(work: Work) -> dict[str, Tiles]:
    """Returns the choices that the work makes, each with its default tiles."""
    with tuning.record_choices() as defaults, record(dry=True):
        work()
    return defaults


@contextmanager
def _using(tiles: dict[str, Tiles]) -> Iterator[None]:
    before, tuning.tuned = tuning.tuned, tuning.tuned | tiles
    try:
        yield
    finally:
        tuning.tuned = before


def _neighbours(tiles: Tiles) -> Iterator[Tiles]:
    """Yields small changes to `tiles`.

    A change halves or doubles one tile size, the warps, or the rows and warps together, or it adds or removes one
    pipeline stage.
    """
    for names in (["BLOCK_ROWS"], ["BLOCK_N"], ["num_warps"], ["BLOCK_ROWS", "num_warps"]):
        for factor in (0.5, 2):
            change = {name: int(tiles.get(name, 0) * factor) for name in names}
            if all(size in SIZES[name] for name, size in change.items()):
                yield change
    yield from ({"num_stages": stages} for stages in (tiles["num_stages"] - 1, tiles["num_stages"] + 1) if stages)


@contextmanager
def _trying(choice: str, tiles: Tiles) -> Iterator[None]:
    try:
        with _using({choice: tiles}):
            yield
    except torch.OutOfMemoryError:
        raise
    except FAILURES:  # usually because the tiles need more shared memory than the GPU has
        pass


def _fastest(
    defaults: dict[str, Tiles], work: Work, build: Build, timer: Timer, progress: Progress
) -> dict[str, Tiles]:
    """Returns the fastest tiles for each choice. It times each change alone, and then the best changes combined."""
    timed: dict[str, list[tuple[float, Tiles]]] = {choice: [] for choice in defaults}

    def time_all(changes: list[tuple[str, Tiles]]) -> None:
        with record(dry=True) as launches:
            for choice, change in changes:
                with _trying(choice, defaults[choice] | change):
                    work()
        build(launches)
        for choice, change in progress(iter(changes), len(changes)):
            with _trying(choice, defaults[choice] | change):
                timed[choice].append((timer(work) * (1 if change else _MIN_GAIN_RATIO), change))

    def gains(choice: str) -> list[Tiles]:
        """Returns the changes that beat the default, best first."""
        return list(takewhile(bool, (change for _, change in sorted(timed[choice], key=itemgetter(0)))))

    time_all([(choice, change) for choice, default in defaults.items() for change in ({}, *_neighbours(default))])
    merged = {choice: list(accumulate(gains(choice)[:3], lambda kept, more: more | kept))[1:] for choice in defaults}
    time_all([(choice, change) for choice in defaults for change in merged[choice]])
    return {choice: default | next(iter(gains(choice)), {}) for choice, default in defaults.items()}
