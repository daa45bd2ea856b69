"""The randomness that a task is given. It is a pure function of the seed, the step and the place in the batch."""

import copy
import hashlib
import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from fasticl_kernels import philox
from fasticl_kernels.philox import Stream
from fasticl_kernels.sphere import band_points, band_table

_DRAWS = philox.TASK_DRAW  # the room that each Random has in the counter's `draw`
_FIRST_SHARED_DRAW = 0x7F00_0000  # past those of `pool`


def _own_stream(*place: object) -> int:
    """For draws that have no room in one of `Stream`'s: those of a pool within a pool, and those past `_DRAWS`."""
    digest = hashlib.sha256(repr(place).encode()).digest()
    return 1 << 30 | int.from_bytes(digest[:4], "little") >> 2


class Random:
    """Random numbers for `count` prompts at once: every result has that many rows.

    A row depends only on its own prompt and on how many calls came before, so make the same calls each time.
    `step` is each prompt's training step, for a curriculum; `training` is false in a test.
    """

    # A back end's subclass puts quicker sources of the same numbers here.
    _words: Callable[..., Tensor] = staticmethod(philox.words)
    _normals: Callable[..., Tensor] = staticmethod(philox.normals)

    def __init__(
        self,
        seed: int,
        stream: int,
        steps: range,
        batch: int,
        *,
        device: torch.device | str = "cpu",
        first: int = 0,
    ) -> None:
        self.seed, self.count, self.device = seed, len(steps) * batch, torch.device(device)
        self.training = self.shares_prefixes = stream == Stream.TRAIN
        self._steps, self._batch = steps, batch
        self._stream, self._first_draw, self._draws = int(stream), 0, 0
        self._path: tuple[int, ...] = ()  # the calls that led here, which are what names a pool
        self._is_pool = False
        self._pools: list[tuple[Random, int]] = []  # each finite pool that `pool` has made from it, with its size
        self._first = first  # the first prompt's place in the batch
        self._rows: tuple[int, ...] = (self.count,)  # a result's leading axes

    @cached_property
    def step(self) -> Tensor:
        steps = torch.arange(self._steps.start, self._steps.stop, self._steps.step, device=self.device)
        return steps[:, None].expand(-1, self._batch).flatten()

    @cached_property
    def _index(self) -> Tensor:
        return torch.arange(self._first, self._first + self._batch, device=self.device).repeat(len(self._steps))

    def _next(self, source: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        stream, draw = self._stream, self._first_draw + self._draws
        if self._draws >= _DRAWS:
            stream, draw = _own_stream("further", stream, self._first_draw), self._draws
        self._draws += 1
        values = source(self.seed, stream, draw, self._index, self.step, math.prod(shape))
        return values.reshape(*self._rows, *shape)

    def words(self, *shape: int) -> Tensor:
        """[count, *shape], 32 random bits in each int64."""
        return self._next(self._words, shape)

    def uniform(self, *shape: int) -> Tensor:
        """[count, *shape], strictly between 0 and 1."""
        return philox.to_uniform(self.words(*shape))

    def normal(self, *shape: int) -> Tensor:
        """[count, *shape], standard normal."""
        return self._next(self._normals, shape)

    def integers(self, high: int, *shape: int) -> Tensor:
        """[count, *shape], from 0 to high - 1."""
        if not 1 <= high <= 2**31:
            raise ValueError(f"high must be from 1 to 2^31, not {high}")
        return philox.to_integer(self.words(*shape), int(high))

    def band(self, dim: int, low_deg: float, high_deg: float, *shape: int) -> Tensor:
        """[count, *shape, dim]: uniform unit vectors between two angles from the first axis. A cap starts at 0."""
        table = band_table(dim, low_deg, high_deg).to(self.device)
        points = band_points(table, self.uniform(*shape).flatten(), self.normal(*shape, dim - 1).reshape(-1, dim - 1))
        return points.view(*self._rows, *shape, dim)

    def per_prefix(self, values: Tensor, queries: int) -> Tensor:
        """`values` [count, ...], where each run of `queries` prompts in a training batch has those of its first.

        In a test, and in a finite training set, every prompt keeps its own.
        """
        if queries < 1 or len(values) != len(self._steps) * self._batch:
            raise ValueError("per_prefix takes a tensor with a row for each prompt, and 1 or more queries")
        rows = torch.arange(len(values), device=values.device)
        return values[rows - rows % self._batch % queries] if self.shares_prefixes else values

    def pool(self, n: float, members: Tensor | None = None) -> "Random":
        """A Random for drawing each prompt's task from a fixed pool of n; with `inf`, a fresh task each time.

        The pool is the same at every step and in tests, and a smaller pool is the start of a larger one.
        Each call is another pool, also on a Random that is itself a pool's. `members` names the tasks to draw, in place
        of a random one for each prompt.
        """
        picked = self.integers(1 if n == math.inf else int(n))
        child: Random = copy.copy(self) if n == math.inf else self._at_members(picked if members is None else members)
        child._path, child._draws, child._is_pool = (*self._path, self._draws), 0, n != math.inf
        stream = int(Stream.POOL) if child._is_pool else self._stream
        if self._path or self._draws * _DRAWS >= _FIRST_SHARED_DRAW:
            child._stream, child._first_draw = _own_stream(child._is_pool, stream, child._path), 0
        else:
            child._stream, child._first_draw = stream, self._draws * _DRAWS
        if child._is_pool:
            self._pools.append((child, int(n)))
        return child

    def first_pool(self, most: int) -> "Random | None":
        """With a row for each member of the first finite pool that was drawn from, unless that has over `most`."""
        if not self._pools or self._pools[0][1] > most:
            return None
        pool, size = self._pools[0]
        return self.shared(torch.arange(size, device=self.device), pool)

    def shared(self, members: Tensor, pool: "int | Random" = 0) -> "Random":
        """A Random for these members of a pool, with results [*members.shape, *shape]. A member is below 2^31.

        Every call with the same `pool` sees the same members, so a prompt may use many of them, in many places.
        `pool` is what `rng.pool(n)` returned, or a number from 0 to 255 for a further pool, apart from all of those.
        """
        if isinstance(pool, Random):
            if not pool._is_pool:  # noqa: SLF001
                raise ValueError("pool must be what rng.pool(n) returned, with a finite n")
            return pool._at_members(members)  # noqa: SLF001
        if not 0 <= pool < 256:
            raise ValueError(f"pool must be from 0 to 255, not {pool}")
        child: Random = self._at_members(members)
        child._stream, child._first_draw = int(Stream.POOL), _FIRST_SHARED_DRAW + pool * _DRAWS
        child._path, child._is_pool = (-1 - pool,), True
        return child

    def _at_members(self, members: Tensor) -> "Random":
        child: Random = copy.copy(self)
        child._index, child._rows, child._draws = members.long().flatten(), tuple(members.shape), 0
        child.count, child.step = len(child._index), torch.zeros_like(child._index)
        return child
