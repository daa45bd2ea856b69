"""Autotuning: times tile sizes on the GPU once, and caches the fastest on disk for each GPU and Triton version.

A "choice" is one call of a tile function in `tuning`, identified by the function's name and arguments. The arguments
are one model's sizes and dtype, so a choice never depends on the stack. A cached choice is never timed again.
"""

import hashlib
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, takewhile
from operator import itemgetter
from pathlib import Path

import torch
import triton
from torch._guards import detect_fake_mode

from fasticl_kernels.gpu import tuning
from fasticl_kernels.gpu.build import FAILURES
from fasticl_kernels.gpu.launch import Launch, record
from fasticl_kernels.gpu.tuning import Tiles

Work = Callable[[], object]
Build = Callable[[list[Launch]], None]
Timer = Callable[[Work], float]
_MIN_GAIN_RATIO = 0.99  # a change must cut the total time to this fraction, since a smaller gain may be noise
_SIZES = {"BLOCK_ROWS": (16, 32, 64, 128), "BLOCK_N": (16, 32, 64, 128), "num_warps": (2, 4, 8)}


def gpu_name() -> str | None:
    """Returns the GPU's name, or None if timing is impossible here."""
    if triton.knobs.runtime.interpret or not torch.cuda.is_available() or detect_fake_mode() is not None:
        return None
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.get_device_name()


def milliseconds(work: Work) -> float:
    """Returns the GPU time of one call: the median of five calls, after a warm-up call that compiles."""
    work()
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(20_000_000)  # noqa: SLF001  (keeps the GPU busy while the host queues the launches)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def tune(make_work: Callable[[], Work], folder: Path, build: Build, timer: Timer = milliseconds) -> None:
    """Tunes every choice of tiles that the work uses, for the rest of the process. FASTICL_AUTOTUNE=0 disables this.

    `build` receives the launches that are about to be timed, so that it can compile them in advance.
    """
    name = None if os.environ.get("FASTICL_AUTOTUNE") == "0" else gpu_name()
    if name is None:
        return
    work, paths = make_work(), {}
    with tuning.record_choices() as defaults, record(dry=True):
        work()
    for choice, default in defaults.items():
        identity = json.dumps([name, triton.__version__, choice, default])  # new defaults invalidate the cache
        path = folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
        if tiles := tuning.tuned.get(choice) or _read(path):
            tuning.tuned[choice] = tiles
        else:
            paths[choice] = path
    for choice, tiles in _fastest({choice: defaults[choice] for choice in paths}, work, build, timer).items():
        tuning.tuned[choice] = _write_once(paths[choice], tiles)


def _neighbours(tiles: Tiles) -> Iterator[Tiles]:
    """Yields small changes to `tiles`.

    A change halves or doubles one tile size, the warps, or the rows and warps together, or it adds or removes one
    pipeline stage.
    """
    for names in (["BLOCK_ROWS"], ["BLOCK_N"], ["num_warps"], ["BLOCK_ROWS", "num_warps"]):
        for factor in (0.5, 2):
            change = {name: int(tiles.get(name, 0) * factor) for name in names}
            if all(size in _SIZES[name] for name, size in change.items()):
                yield change
    yield from ({"num_stages": stages} for stages in (tiles["num_stages"] - 1, tiles["num_stages"] + 1) if stages)


@contextmanager
def _trying(choice: str, tiles: Tiles) -> Iterator[None]:
    tuning.tuned[choice] = tiles
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except FAILURES:  # usually because the tiles need more shared memory than the GPU has
        pass
    finally:
        del tuning.tuned[choice]


def _fastest(defaults: dict[str, Tiles], work: Work, build: Build, timer: Timer) -> dict[str, Tiles]:
    """Returns the fastest tiles for each choice. It times each change alone, and then the best changes combined."""
    timed: dict[str, list[tuple[float, Tiles]]] = {choice: [] for choice in defaults}

    def time_all(changes: list[tuple[str, Tiles]]) -> None:
        with record(dry=True) as launches:
            for choice, change in changes:
                with _trying(choice, defaults[choice] | change):
                    work()
        build(launches)
        for choice, change in changes:
            with _trying(choice, defaults[choice] | change):
                timed[choice].append((timer(work) * (1 if change else _MIN_GAIN_RATIO), change))

    def gains(choice: str) -> list[Tiles]:
        """Returns the changes that beat the default, best first."""
        return list(takewhile(bool, (change for _, change in sorted(timed[choice], key=itemgetter(0)))))

    time_all([(choice, change) for choice, default in defaults.items() for change in ({}, *_neighbours(default))])
    merged = {choice: list(accumulate(gains(choice)[:3], lambda kept, more: more | kept))[1:] for choice in defaults}
    time_all([(choice, change) for choice in defaults for change in merged[choice]])
    return {choice: default | next(iter(gains(choice)), {}) for choice, default in defaults.items()}


def _read(path: Path) -> Tiles | None:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):
        return None


def _write_once(path: Path, tiles: Tiles) -> Tiles:
    """Caches `tiles` and returns the tiles to use.

    If several processes tune at once, all use the tiles that were written first, so that their results are identical.
    """
    with suppress(OSError):  # FileExistsError for all but the first
        path.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            json.dump(tiles, draft)
            draft.flush()
            if path.exists() and _read(path) is None:
                path.unlink()
            os.link(draft.name, path)
    return _read(path) or tiles
