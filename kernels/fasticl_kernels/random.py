"""Raw random words for a task that has no sampler kernel of its own."""

from torch import Tensor

from fasticl_kernels.calls import recorded
from fasticl_kernels.philox import words
from fasticl_kernels.validate import INT64, Arguments


def random_words_reference(seed: int, stream: int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    """The reference implementation of `random_words`, in plain PyTorch."""
    return words(seed, stream, draw, index, step, count)


@recorded
def random_words(seed: int, stream: int, draw: int, index: Tensor, step: Tensor, count: int) -> Tensor:
    """Generates Philox random words for n sequences, in one kernel launch.

    The bits are identical to those of `random_words_reference`. The `philox` module explains the counters.

    Args:
        seed: The seed.
        stream: The `philox.Stream` to draw from.
        draw: The number that identifies this random array among those of a sequence.
        index: Each sequence's index in its batch, [n] int64.
        step: Each sequence's training step, [n] int64.
        count: The number of words for each sequence, at least 1.

    Returns:
        Integers in [0, 2^32), as [n, count] int64.

    Raises:
        ValueError: If a tensor has the wrong shape, dtype or device, `count` is 0, or an integer is outside [0, 2^31).
    """
    check = Arguments("random_words")
    check.tensor("index", index, "n", INT64)
    check.tensor("step", step, "n", INT64)
    check.number("seed", seed, 0)
    check.number("stream", int(stream), 0)
    check.number("draw", draw, 0)
    check.number("count", count, 1)
    from fasticl_kernels.gpu import random as gpu

    return gpu.random_words(seed, int(stream), draw, index, step, count)
