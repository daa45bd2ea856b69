"""Samples linear regression prompts whose task vectors come from a cap or band of the unit sphere."""

import torch
from torch import Tensor

from fasticl_kernels.calls import recorded
from fasticl_kernels.philox import TASK_DRAW, Stream, normals, to_integer, to_uniform, words
from fasticl_kernels.sphere import KNOTS, band_points
from fasticl_kernels.validate import FP32, INT64, Arguments


def cap_batch_reference(
    seeds: Tensor, step: Tensor, tables: Tensor, pools: Tensor, noise_std: Tensor,
    batch: int, examples: int, dim: int, stream: int = Stream.TRAIN, first: int = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The reference implementation of `cap_batch`, in plain PyTorch."""
    seed, pool = seeds[:, None], pools[:, None]
    index = torch.arange(first, first + batch, device=seeds.device)

    # Task i of a pool is drawn from counter i of the pool stream, so a pool needs no storage.
    fresh = pool == 0
    member = to_integer(words(seed, stream, 0, index, step, 1)[..., 0], pool)
    task_stream = torch.where(fresh, int(stream), int(Stream.POOL))
    task_index, task_step = torch.where(fresh, index, member), torch.where(fresh, step, 0)
    uniform = to_uniform(words(seed, task_stream, TASK_DRAW, task_index, task_step, 1))[..., 0]
    w = band_points(tables, uniform, normals(seed, task_stream, TASK_DRAW + 1, task_index, task_step, dim - 1))

    x = normals(seed, stream, 1, index, step, examples * dim).unflatten(-1, (examples, dim))
    y = (x * w[:, :, None]).sum(-1) + noise_std[:, None, None] * normals(seed, stream, 2, index, step, examples)
    y_tokens = torch.nn.functional.pad(y[..., None], (0, dim - 1))
    return torch.stack([x, y_tokens], dim=3).flatten(2, 3)[:, :, :-1], y


@recorded
def cap_batch(
    seeds: Tensor, step: Tensor, tables: Tensor, pools: Tensor, noise_std: Tensor,
    batch: int, examples: int, dim: int, stream: int = Stream.TRAIN, first: int = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Samples one batch of linear regression prompts for each model, in one kernel launch.

    Each prompt has a unit task vector w, standard normal inputs x, and labels y = w . x + noise. The op draws the same
    random bits as `cap_batch_reference`, so their values agree up to fp32 rounding.

    Args:
        seeds: Each model's seed, [M] int64.
        step: The training step, [] int64.
        tables: Each model's `sphere.band_table`, [M, 2049] fp32.
        pools: The number of tasks in each model's pool, [M] int64. With 0, every prompt gets a new task.
        noise_std: The standard deviation of the label noise, [M] fp32.
        batch: The number of prompts for each model, B.
        examples: The number of (x, y) pairs in a prompt, from 1 to 2^18.
        dim: The dimension of x, from 2 to 2048.
        stream: The `philox.Stream` to draw from.
        first: The index of the first prompt in the step's full batch, for sampling a batch in parts.

    Returns:
        The tokens, [M, B, 2 * examples - 1, dim], and the labels, [M, B, examples], both fp32. Tokens alternate between
        x and (y, 0, ..., 0). The last label has no token.

    Raises:
        ValueError: If a tensor has the wrong shape, dtype or device, or an integer is out of range.
    """
    check = Arguments("cap_batch")
    check.tensor("seeds", seeds, "M", INT64)
    check.tensor("step", step, "", INT64)
    check.tensor("tables", tables, f"M {KNOTS}", FP32)
    check.tensor("pools", pools, "M", INT64)
    check.tensor("noise_std", noise_std, "M", FP32)
    check.number("batch", batch, 1)
    check.number("examples", examples, 1, 2**18)
    check.number("dim", dim, 2, 2048)
    check.number("stream", int(stream), 0)
    check.number("first", first, 0, 2**30)
    from fasticl_kernels.gpu import cap as gpu

    return gpu.cap_batch(seeds, step, tables, pools, noise_std, batch, examples, dim, int(stream), first)
