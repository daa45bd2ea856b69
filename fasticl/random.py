"""The randomness that a task is given. It is a pure function of the seed, the step and the place in the batch."""

import copy
import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from fasticl_kernels import philox
from fasticl_kernels.cpu import samplers
from fasticl_kernels.philox import Stream
from fasticl_kernels.sphere import band_points, band_table


class Random:
    """Random numbers for `count` prompts at once: every result has that many rows.

    A row depends only on its own prompt and on how many calls came before, so make the same calls each time.
    `step` is each prompt's training step, for a curriculum; `training` is false in a test.
    """

    def __init__(
        self,
        seed: int,
        stream: int,
        steps: range,
        batch: int,
        backend: str = "reference",
        device: torch.device | str = "cpu",
    ) -> None:
        self.seed, self.count, self.device = seed, len(steps) * batch, torch.device(device)
        self.training = stream == Stream.TRAIN
        self._stream, self._steps, self._batch, self._backend = int(stream), steps, batch, backend
        self._draws = 0

    @cached_property
    def step(self) -> Tensor:
        steps = torch.arange(self._steps.start, self._steps.stop, device=self.device)
        return steps[:, None].expand(-1, self._batch).flatten()

    @cached_property
    def _index(self) -> Tensor:
        return torch.arange(self._batch, device=self.device).repeat(len(self._steps))

    def _next(self, source: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        self._draws += 1
        values = source(self.seed, self._stream, self._draws - 1, self._index, self.step, math.prod(shape))
        return values.reshape(self.count, *shape)

    def _words(self, shape: tuple[int, ...]) -> Tensor:
        if self._backend == "triton":
            from fasticl_kernels.random import random_words

            return self._next(random_words, shape)
        return self._next(samplers.words if self._backend == "cpu" else philox.words, shape)

    def uniform(self, *shape: int) -> Tensor:
        """[count, *shape], strictly between 0 and 1."""
        return philox.to_uniform(self._words(shape))

    def normal(self, *shape: int) -> Tensor:
        """[count, *shape], standard normal."""
        return self._next(samplers.normals if self._backend == "cpu" else philox.normals, shape)

    def integers(self, high: int, *shape: int) -> Tensor:
        """[count, *shape], from 0 to high - 1."""
        if not 1 <= high <= 2**31:
            raise ValueError(f"high must be from 1 to 2^31, not {high}")
        return philox.to_integer(self._words(shape), int(high))

    def band(self, dim: int, low_deg: float, high_deg: float, *shape: int) -> Tensor:
        """[count, *shape, dim]: uniform unit vectors between two angles from the first axis. A cap starts at 0."""
        table = band_table(dim, low_deg, high_deg).to(self.device)
        points = band_points(table, self.uniform(*shape).flatten(), self.normal(*shape, dim - 1).reshape(-1, dim - 1))
        return points.view(self.count, *shape, dim)

    def pool(self, n: float) -> "Random":
        """A Random for drawing each prompt's task from a fixed pool of n; with `inf`, a fresh task each time.

        The pool is the same at every step and in tests, and a smaller pool is the start of a larger one.
        """
        return self._members(self.integers(1 if n == math.inf else int(n)), fresh=n == math.inf)

    def _members(self, index: Tensor, fresh: bool = False) -> "Random":
        child = copy.copy(self)
        child._draws = (self._draws << 16) % (2**32 - 1)  # clear of this one's own draws
        if not fresh:
            child.count, child._stream, child._index, child.step = (
                len(index),
                Stream.POOL,
                index,
                torch.zeros_like(index),
            )
        return child
