"""Raw random words for a task that has no sampler kernel of its own."""

from torch import Tensor

from fasticl_kernels.calls import listed
from fasticl_kernels.philox import words
from fasticl_kernels.validate import INT64, Arguments


def random_words_reference(seed: int, stream: int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    """The definition of `random_words`: [n, count] int64 words below 2^32, for `index` and `step` [n] int64."""
    return words(seed, stream, draw, index, step, count)


@listed
def random_words(seed: int, stream: int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    """`random_words_reference` in one launch, bit for bit."""
    check = Arguments("random_words")
    check.tensor("index", index, "n", INT64)
    check.tensor("step", step, "n", INT64)
    check.number("seed", seed, 0)
    check.number("stream", int(stream), 0)
    check.number("draw", draw, 0)
    check.number("count", count, 1)
    from fasticl_kernels.gpu import random as gpu

    return gpu.random_words(seed, int(stream), draw, index, step, count)
