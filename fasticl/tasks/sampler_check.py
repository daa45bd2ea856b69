"""Checks by drawing prompts that each depends only on its seed, stream, step and index."""

from collections.abc import Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from fasticl.errors import UserCodeError
from fasticl.process import seeded
from fasticl.tasks.base import Task
from fasticl.tasks.hook_check import check_hooks
from fasticl.tasks.prompts import layout_of
from fasticl.tasks.random import Random
from fasticl.usercode.tracebacks import method_location
from fasticl_kernels.philox import Stream

_BATCH = 16
_TOLERANCE = 1e-4  # a draw of another size may round differently
_USE_RNG = "Take all randomness from rng. A library that needs a seed can have one for each prompt, from rng.words()"
_NOT_REPEATABLE = f"gave different prompts for the same rng, so it draws from another generator. {_USE_RNG}"
_DEPENDS_ON_OTHERS = (
    "gave other prompts when they were drawn beside other ones. One call draws many steps, so use no statistic of the "
    f"batch, no rng.step[0] for all rows, and the same calls of rng each time. {_USE_RNG}"
)
_DEPENDS_ON_ROW = (
    f"gave other prompts in other rows for the same numbers of rng, and every call repeats them. {_USE_RNG}"
)
_IGNORES_SEED = f"gave the same prompts for every seed. {_USE_RNG}"
_TESTS_ON_TRAINING = f"gave the first training prompts again in a test. {_USE_RNG}"


class _SameInEveryRow(Random):
    """Gives every row the random numbers of the first."""

    @cached_property
    def _index(self) -> Tensor:
        return torch.zeros(self.count, dtype=torch.int64)


def _draw(task: Task, rng: Random) -> list[Tensor]:
    """The inputs with the read positions, the targets and the mask, each [count, numbers]."""
    prompts = task.draw(rng)
    mask = torch.ones(prompts.targets.shape[:2]) if prompts.mask is None else prompts.mask
    return [tensor.flatten(1).double() for tensor in (prompts.packed, prompts.targets, mask)]


def _equal(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    return all(map(torch.equal, ours, theirs))


def _rows_take_turns(rows: list[Tensor]) -> bool:
    """Whether the rows repeat with some period, as those of `arange(rng.count) % n` do and a generator's do not."""
    sums = torch.stack([part @ torch.arange(part.shape[1]).cos().double() for part in rows])
    slack = _TOLERANCE * torch.stack([part.norm(dim=1).max() for part in rows])[:, None]
    periods = range(1, sums.shape[1] - 2 * _BATCH + 1)
    return any(((sums[:, period:] - sums[:, :-period]).abs() <= slack).all() for period in periods)


def _faults_in(task: Task, stream: Stream, steps: range) -> Iterator[str]:
    """Draws three batches in one call, and then each of them in the same rows of another call."""
    batch = 3 * _BATCH // len(steps)
    whole = _draw(task, Random(0, stream, steps, batch))
    with seeded(1):
        again = _draw(task, Random(0, stream, steps, batch))
    if not _equal(whole, again):
        yield _NOT_REPEATABLE
    for earlier, step in enumerate(steps):
        part = _draw(task, Random(0, stream, range(step - earlier, step + 1), _BATCH))
        rows = slice(earlier * _BATCH, (earlier + 1) * _BATCH)
        if any(
            a.shape[1] != b.shape[1] or (a[rows] - b[rows]).norm() > _TOLERANCE * a[rows].norm()
            for a, b in zip(whole, part)
        ):
            yield _DEPENDS_ON_OTHERS
    for step in {steps[0], steps[-1]}:
        repeated = partial(_SameInEveryRow, 0, stream, range(step, step + 1))
        if not _rows_take_turns(_draw(task, repeated(3 * _BATCH))):
            longest_period = layout_of(task.draw(repeated(1))).test_chunk  # a test would never reach the rest
            if not _rows_take_turns(_draw(task, repeated(longest_period + 2 * _BATCH))):
                yield _DEPENDS_ON_ROW


def _faults(task: Task, steps: int) -> Iterator[str]:
    half = max((steps - 1) // 2, 2)
    spread = range(0, 2 * half + 1, half)  # the start, the middle and the end of training
    if _equal(*(_draw(task, Random(seed, Stream.TRAIN, spread, 4 * _BATCH)) for seed in (0, 1))):
        yield _IGNORES_SEED
    yield from _faults_in(task, Stream.TRAIN, spread)
    first, last = (_draw(task, Random(0, Stream.TRAIN, range(step, step + 1), 4 * _BATCH)) for step in (0, spread[-1]))
    for test in task.plan_conditions(0).values():
        yield from _faults_in(test, Stream.TEST, range(1))
        # A task may be to memorise a pool. Then its steps repeat each other as well.
        if not _equal(first, last) and _equal(first, _draw(test, Random(0, Stream.TEST, range(1), 4 * _BATCH))):
            yield _TESTS_ON_TRAINING


def check_sampler(task: Task, steps: int) -> None:
    """Refuses a user's task that would not train for this many steps as it is written."""
    check_hooks(type(task))
    with seeded(0):
        if fault := next(_faults(task, steps), None):
            raise UserCodeError(f"{method_location(type(task), 'sample')} {fault}.")
