"""Checks that each prompt of a user-defined task depends only on its seed, stream, step and index in the batch."""

from collections.abc import Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from fasticl.errors import UserCodeError
from fasticl.process import seeded
from fasticl.tasks.base import Task
from fasticl.tasks.prompts import layout_of
from fasticl.tasks.random import Random
from fasticl.usercode.tracebacks import method_location
from fasticl_kernels.philox import Stream

_BATCH = 16
_TOLERANCE = 1e-4  # a draw of another size may round differently
_USE_RNG = "Take all randomness from rng. A library that needs a seed can have one for each prompt, from rng.words()"
_NOT_REPEATABLE = f"gave different prompts for the same rng, so it draws from another generator. {_USE_RNG}"
_DEPENDS_ON_OTHERS = (
    "gave prompts that depend on the other prompts of the same call. One call draws many steps, so use no statistic "
    f"of the batch, do not use rng.step[0] for all rows, and make the same calls of rng each time. {_USE_RNG}"
)
_DEPENDS_ON_ROW = (
    f"gave different prompts in rows that had the same numbers from rng, and every call repeats those prompts. "
    f"{_USE_RNG}"
)
_IGNORES_SEED = f"gave the same prompts for every seed. {_USE_RNG}"
_EVALUATES_ON_TRAINING = f"gave the first training prompts again in an evaluation. {_USE_RNG}"


class _SameInEveryRow(Random):
    """A generator that gives every row the random numbers of the first row."""

    @cached_property
    def _index(self) -> Tensor:
        return torch.zeros(self.count, dtype=torch.int64)


def _draw(task: Task, rng: Random) -> list[Tensor]:
    """Draws prompts, and returns the packed inputs, the targets and the mask, each flattened to [count, numbers]."""
    prompts = task.draw(rng)
    mask = torch.ones(prompts.targets.shape[:2]) if prompts.mask is None else prompts.mask
    return [tensor.flatten(1).double() for tensor in (prompts.packed, prompts.targets, mask)]


def _equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(map(torch.equal, first, second))


def _rows_are_periodic(rows: list[Tensor]) -> bool:
    """Returns whether the rows repeat with some period. Those of `arange(rng.count) % n` do, unlike a generator's."""
    sums = torch.stack([part @ torch.arange(part.shape[1]).cos().double() for part in rows])
    slack = _TOLERANCE * torch.stack([part.norm(dim=1).max() for part in rows])[:, None]
    periods = range(1, sums.shape[1] - 2 * _BATCH + 1)
    return any(((sums[:, period:] - sums[:, :-period]).abs() <= slack).all() for period in periods)


def _faults_in(task: Task, stream: Stream, steps: range) -> Iterator[str]:
    """Yields the faults found in one stream, by drawing the same prompts in several ways and comparing them.

    It repeats a call under another global seed, draws each batch beside other batches, and gives all rows the same
    random numbers.
    """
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
        if not _rows_are_periodic(_draw(task, repeated(3 * _BATCH))):
            longest_period = layout_of(task.draw(repeated(1))).test_chunk  # no chunk is longer than this
            if not _rows_are_periodic(_draw(task, repeated(longest_period + 2 * _BATCH))):
                yield _DEPENDS_ON_ROW


def _faults(task: Task, steps: int) -> Iterator[str]:
    """Yields a description of each fault in the training prompts and in each evaluation condition."""
    half = max((steps - 1) // 2, 2)
    spread = range(0, 2 * half + 1, half)  # the start, the middle and the end of training
    if _equal(*(_draw(task, Random(seed, Stream.TRAIN, spread, 4 * _BATCH)) for seed in (0, 1))):
        yield _IGNORES_SEED
    yield from _faults_in(task, Stream.TRAIN, spread)
    first, last = (_draw(task, Random(0, Stream.TRAIN, range(step, step + 1), 4 * _BATCH)) for step in (0, spread[-1]))
    for condition in task.plan_conditions(0).values():
        yield from _faults_in(condition, Stream.TEST, range(1))
        # A task may be to memorise a pool. Then its steps repeat each other as well.
        if not _equal(first, last) and _equal(first, _draw(condition, Random(0, Stream.TEST, range(1), 4 * _BATCH))):
            yield _EVALUATES_ON_TRAINING


def check_sampler(task: Task, steps: int) -> None:
    """Raises UserCodeError if a user-defined task would not train as written for this many steps."""
    with seeded(0):
        if fault := next(_faults(task, steps), None):
            raise UserCodeError(f"{method_location(type(task), 'sample')} {fault}.")
