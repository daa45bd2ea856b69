"""The random numbers that a task draws its prompts from.

They are counter-based: each is a pure function of the seed, the stream, the step, the prompt's index in the batch and
the number of earlier calls.
"""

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

_DRAWS = philox.TASK_DRAW  # the number of values of the counter's `draw` field that each Random owns
_FIRST_SHARED_DRAW = 0x7F00_0000  # `shared` numbers its draws from here, above all those of `pool`


def _derived_stream(*key: object) -> int:
    """Hashes a key into a stream, for draws that `Stream` has no room for: nested pools and calls past `_DRAWS`."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return 1 << 30 | int.from_bytes(digest[:4], "little") >> 2


class Random:
    """The random number generator that `Task.sample` receives. You do not construct one yourself.

    Every method draws for `count` prompts at once, and returns one row for each. A row depends only on the seed, the
    prompt's step and index, whether it is for training, and the number of earlier calls. Therefore `sample` must make
    the same calls in the same order every time.

    Example:
        A regression task that takes its weights from a pool of `n`, and draws new inputs for every prompt:

        >>> class Linear(fasticl.Task):
        ...     n: float = 4
        ...
        ...     def sample(self, rng):
        ...         w = rng.pool(self.n).normal(1, 3)  # [count, 1, 3], with at most n different rows
        ...         x = rng.normal(8, 3)  # [count, 8, 3]
        ...         return fasticl.Prompts(x, (x * w).sum(-1))
    """

    # A backend's subclass replaces these with faster sources of the same numbers.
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
        self._path: tuple[int, ...] = ()  # the chain of `pool` calls that led here, which identifies a pool
        self._is_pool = False
        self._pools: list[tuple[Random, int]] = []  # each finite pool that `pool` has made from it, with its size
        self._first = first  # the first prompt's index in the batch
        self._rows: tuple[int, ...] = (self.count,)  # the leading axes of every result

    @cached_property
    def step(self) -> Tensor:
        """Each prompt's training step, of shape [count]."""
        steps = torch.arange(self._steps.start, self._steps.stop, self._steps.step, device=self.device)
        return steps[:, None].expand(-1, self._batch).flatten()

    @cached_property
    def _index(self) -> Tensor:
        """Each prompt's index in its batch, or in a pool each row's member."""
        return torch.arange(self._first, self._first + self._batch, device=self.device).repeat(len(self._steps))

    def _next(self, source: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        """Draws from `source` at the next value of the call counter."""
        stream, draw = self._stream, self._first_draw + self._draws
        if self._draws >= _DRAWS:
            stream, draw = _derived_stream("further", stream, self._first_draw), self._draws
        self._draws += 1
        values = source(self.seed, stream, draw, self._index, self.step, math.prod(shape))
        return values.reshape(*self._rows, *shape)

    def words(self, *shape: int) -> Tensor:
        """Draws random bits.

        Args:
            *shape: The shape of each prompt's result.

        Returns:
            An int64 tensor of shape `[count, *shape]`, with 32 random bits in each entry.
        """
        return self._next(self._words, shape)

    def uniform(self, *shape: int) -> Tensor:
        """Draws numbers that are uniform between 0 and 1, and never equal to either.

        Args:
            *shape: The shape of each prompt's result.

        Returns:
            A float tensor of shape `[count, *shape]`.
        """
        return philox.to_uniform(self.words(*shape))

    def normal(self, *shape: int) -> Tensor:
        """Draws standard normal numbers.

        Args:
            *shape: The shape of each prompt's result.

        Returns:
            A float tensor of shape `[count, *shape]`.
        """
        return self._next(self._normals, shape)

    def integers(self, high: int, *shape: int) -> Tensor:
        """Draws integers uniformly from 0 to `high - 1`.

        Args:
            high: The number of possible values, from 1 to 2^31.
            *shape: The shape of each prompt's result.

        Returns:
            An integer tensor of shape `[count, *shape]`.

        Raises:
            ValueError: If `high` is out of range.
        """
        if not 1 <= high <= 2**31:
            raise ValueError(f"high must be from 1 to 2^31, not {high}")
        return philox.to_integer(self.words(*shape), int(high))

    def band(self, dim: int, low_deg: float, high_deg: float, *shape: int) -> Tensor:
        """Draws unit vectors uniformly from the band of the sphere between two angles from the first axis.

        Args:
            dim: The dimension of the vectors.
            low_deg: The smallest angle, in degrees. With 0, the band is a cap.
            high_deg: The largest angle, in degrees, up to 180.
            *shape: The shape of each prompt's array of vectors. Leave it out for one vector.

        Returns:
            A float tensor of shape `[count, *shape, dim]`.
        """
        table = band_table(dim, low_deg, high_deg).to(self.device)
        points = band_points(table, self.uniform(*shape).flatten(), self.normal(*shape, dim - 1).reshape(-1, dim - 1))
        return points.view(*self._rows, *shape, dim)

    def per_prefix(self, values: Tensor, queries: int) -> Tensor:
        """Gives each group of consecutive training prompts the values of its first prompt.

        Use it on everything that determines a shared prefix, and declare the prefix with `Prompts(..., prefix=,
        queries=)`.

        Args:
            values: A tensor with one row for each prompt.
            queries: The number of prompts in a group. A group never spans two training batches.

        Returns:
            A tensor with the shape of `values`. In evaluation, and for a finite training set, it is `values` itself.

        Raises:
            ValueError: If `values` does not have one row for each prompt, or `queries` is below 1.
        """
        if queries < 1 or len(values) != len(self._steps) * self._batch:
            raise ValueError("per_prefix takes a tensor with a row for each prompt, and 1 or more queries")
        rows = torch.arange(len(values), device=values.device)
        return values[rows - rows % self._batch % queries] if self.shares_prefixes else values

    def pool(self, n: float, members: Tensor | None = None) -> "Random":
        """Assigns each prompt to a random member of a fixed pool, and returns a generator for those members.

        What you draw from the returned generator depends only on the seed and the member, so it is the same at every
        step and in evaluation. A smaller pool is the start of a larger one. Each call makes a separate pool, and pools
        can be nested.

        Args:
            n: The number of members. With `math.inf`, every prompt gets a new member.
            members: An integer tensor with each prompt's member, to use instead of a random one. It is ignored if `n`
                is infinite.

        Returns:
            A `Random` with one row for each prompt.

        Raises:
            ValueError: If `n` is finite and not between 1 and 2^31.
        """
        picked = self.integers(1 if n == math.inf else int(n))
        child: Random = copy.copy(self) if n == math.inf else self._at_members(picked if members is None else members)
        child._path, child._draws, child._is_pool = (*self._path, self._draws), 0, n != math.inf
        stream = int(Stream.POOL) if child._is_pool else self._stream
        if self._path or self._draws * _DRAWS >= _FIRST_SHARED_DRAW:
            child._stream, child._first_draw = _derived_stream(child._is_pool, stream, child._path), 0
        else:
            child._stream, child._first_draw = stream, self._draws * _DRAWS
        if child._is_pool:
            self._pools.append((child, int(n)))
        return child

    def first_pool(self, most: int) -> "Random | None":
        """Returns a generator with a row for each member of the first finite pool that `pool` has made.

        Returns None if there is no such pool, or if it has more than `most` members.
        """
        if not self._pools or self._pools[0][1] > most:
            return None
        pool, size = self._pools[0]
        return self.shared(torch.arange(size, device=self.device), pool)

    def shared(self, members: Tensor, pool: "int | Random" = 0) -> "Random":
        """Returns a generator for any members of a pool, so that one prompt can use many of them.

        A member gives the same numbers wherever it occurs, in every call with the same `pool`.

        Args:
            members: An integer tensor of any shape, with values below 2^31.
            pool: The result of `rng.pool(n)`, to read that pool. Otherwise, a number from 0 to 255 that names a
                separate pool, which is independent of those that `rng.pool` makes.

        Returns:
            A `Random` whose results have the shape `[*members.shape, *shape]`.

        Raises:
            ValueError: If `pool` is a number out of range, or a `Random` that is not a finite pool.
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
        """Returns a copy whose rows are these pool members, and whose numbers do not depend on the step."""
        child: Random = copy.copy(self)
        child._index, child._rows, child._draws = members.long().flatten(), tuple(members.shape), 0
        child.count, child.step = len(child._index), torch.zeros_like(child._index)
        return child
