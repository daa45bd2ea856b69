"""Timing tile sizes on the card, once. The winners are kept on disk for each card and version of Triton.

A choice is named by its function in `tuning` and that function's arguments, which are one model's sizes and dtype. So
it never depends on the stack, and a choice that is on disk is never timed again.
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
_WORTH_A_CHANGE = 0.99  # of the time of the whole work; less of a gain may be noise
_SIZES = {"BLOCK_ROWS": (16, 32, 64, 128), "BLOCK_N": (16, 32, 64, 128), "num_warps": (2, 4, 8)}


def card() -> str | None:
    """The card's name, or None where nothing can be timed."""
    if triton.knobs.runtime.interpret or not torch.cuda.is_available() or detect_fake_mode() is not None:
        return None
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.get_device_name()


def milliseconds(work: Work) -> float:
    """The card's time for one call: the median of five, after one that compiles."""
    work()
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(20_000_000)  # noqa: SLF001  (cycles, in which the host queues the launches)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def tune(make_work: Callable[[], Work], folder: Path, build: Build, timer: Timer = milliseconds) -> None:
    """Settle each choice of tiles that the work makes, for the rest of the process. FASTICL_AUTOTUNE=0 turns it off.

    `build` is given the launches of all that is about to be timed.
    """
    name = None if os.environ.get("FASTICL_AUTOTUNE") == "0" else card()
    if name is None:
        return
    work, paths = make_work(), {}
    with tuning.noting() as defaults, record(dry=True):
        work()
    for choice, default in defaults.items():
        identity = json.dumps([name, triton.__version__, choice, default])  # new defaults void the old winner
        path = folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
        if tiles := tuning.tuned.get(choice) or _read(path):
            tuning.tuned[choice] = tiles
        else:
            paths[choice] = path
    for choice, tiles in _fastest({choice: defaults[choice] for choice in paths}, work, build, timer).items():
        tuning.tuned[choice] = _keep(paths[choice], tiles)


def _neighbours(tiles: Tiles) -> Iterator[Tiles]:
    """Small changes: a tile or the warps halved or doubled, rows and warps together, and a stage more or fewer."""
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
    except FAILURES:  # mostly, more shared memory than the card has
        pass
    finally:
        del tuning.tuned[choice]


def _fastest(defaults: dict[str, Tiles], work: Work, build: Build, timer: Timer) -> dict[str, Tiles]:
    """Times each small change alone, and then the best of them together."""
    timed: dict[str, list[tuple[float, Tiles]]] = {choice: [] for choice in defaults}

    def time_all(changes: list[tuple[str, Tiles]]) -> None:
        with record(dry=True) as launches:
            for choice, change in changes:
                with _trying(choice, defaults[choice] | change):
                    work()
        build(launches)
        for choice, change in changes:
            with _trying(choice, defaults[choice] | change):
                timed[choice].append((timer(work) * (1 if change else _WORTH_A_CHANGE), change))

    def gains(choice: str) -> list[Tiles]:
        """The changes that beat the default, the best first."""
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


def _keep(path: Path, tiles: Tiles) -> Tiles:
    """The tiles to use. Of processes that tune at once, all take the first one's, so that their bits agree."""
    with suppress(OSError):  # FileExistsError for all but the first
        path.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            json.dump(tiles, draft)
            draft.flush()
            if path.exists() and _read(path) is None:
                path.unlink()
            os.link(draft.name, path)
    return _read(path) or tiles
