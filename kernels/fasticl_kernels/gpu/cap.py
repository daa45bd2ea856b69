"""The sampler of `fasticl_kernels.cap`, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from fasticl_kernels import philox, sphere
from fasticl_kernels.gpu.launch import launch, operator, padded
from fasticl_kernels.gpu.random import normals, to_uniform, words
from fasticl_kernels.gpu.tiles import split_program, store
from fasticl_kernels.philox import Stream

POOL_STREAM = tl.constexpr(int(Stream.POOL))
TASK_DRAW = tl.constexpr(philox.TASK_DRAW)
KNOTS = tl.constexpr(sphere.KNOTS)
LOGIT_LIMIT = tl.constexpr(sphere.LOGIT_LIMIT)


@triton.jit(do_not_specialize=["batch", "examples", "dim", "stream", "first"])
def _cap_batch(
    seeds_ptr: tl.tensor, step_ptr: tl.tensor, tables_ptr: tl.tensor, pools_ptr: tl.tensor, noise_ptr: tl.tensor,
    tokens_ptr: tl.tensor, labels_ptr: tl.tensor, batch: int, examples: int, dim: int, stream: int, first: int,
    BLOCK_EXAMPLES: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """tokens [M, B, 2 * examples - 1, dim] and labels [M, B, examples]. One program owns one sequence."""
    model, index = split_program(batch)
    index += first
    sequence, axis = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM)
    seed, step, pool = tl.load(seeds_ptr + model), tl.load(step_ptr), tl.load(pools_ptr + model)
    zero = tl.zeros((), tl.int32)

    # 1. Choose the counter that generates the task: this sequence's own, or that of a member of the pool.
    fresh = pool == 0
    member = (words(seed, stream, 0, index, step, zero) * pool) >> 32
    task_stream, task_index = tl.where(fresh, stream, POOL_STREAM), tl.where(fresh, index.to(tl.int64), member)
    task_step = tl.where(fresh, step, 0)

    # 2. The task: a polar angle from the band's table, and a uniform direction around the pole.
    uniform = to_uniform(words(seed, task_stream, TASK_DRAW, task_index, task_step, zero))
    position = (tl.log(tl.div_rn(uniform, 1 - uniform)) + LOGIT_LIMIT) * ((KNOTS - 1) / (2 * LOGIT_LIMIT))
    knot = position.to(tl.int32)
    low, high = tl.load(tables_ptr + model * KNOTS + knot), tl.load(tables_ptr + model * KNOTS + knot + 1)
    angle = low + (position - knot.to(tl.float32)) * (high - low)
    direction = normals(seed, task_stream, TASK_DRAW + 1, task_index, task_step, tl.maximum(axis - 1, 0))
    direction = tl.where((axis > 0) & (axis < dim), direction, 0.0)
    w = tl.where(axis == 0, tl.cos(angle), tl.sin(angle) * direction / tl.sqrt(tl.sum(direction * direction)))

    # 3. Examples. The x tokens and the y tokens are each a matrix with a stride of two tokens.
    tokens_ptr += sequence * (2 * examples - 1) * dim
    noise_std = tl.load(noise_ptr + model)
    for start in range(0, examples, BLOCK_EXAMPLES):
        example = start + tl.arange(0, BLOCK_EXAMPLES)
        x = normals(seed, stream, 1, index, step, example[:, None] * dim + axis[None, :])
        y = tl.sum(x * w[None, :], 1) + noise_std * normals(seed, stream, 2, index, step, example)
        y_token = tl.where(axis[None, :] == 0, y[:, None], 0.0)
        store((tokens_ptr, examples, dim, 2 * dim, 1), example, axis, x)
        store((tokens_ptr + dim, examples - 1, dim, 2 * dim, 1), example, axis, y_token)
        tl.store(labels_ptr + sequence * examples + example, y, mask=example < examples)


@operator
def cap_batch(
    seeds: Tensor, step: Tensor, tables: Tensor, pools: Tensor, noise_std: Tensor,
    batch: int, examples: int, dim: int, stream: int, first: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    models, block_dim = seeds.shape[0], padded(dim, minimum=4)
    tokens, labels = tables.new_empty(models, batch, 2 * examples - 1, dim), tables.new_empty(models, batch, examples)
    launch(
        _cap_batch, models * batch, (seeds, step, tables, pools, noise_std), (tokens, labels),
        batch, examples, dim, stream, first, BLOCK_EXAMPLES=max(1, 256 // block_dim), BLOCK_DIM=block_dim,
    )  # fmt: skip
    return tokens, labels
