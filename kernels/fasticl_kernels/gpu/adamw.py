"""Gradient clipping and AdamW on flat [M, P] buffers, in three kernels: squared norms, scale factors, update."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from fasticl_kernels.gpu.launch import blocks, launch, operator
from fasticl_kernels.gpu.tiles import split_program


@triton.jit
def clip_factor(norm: tl.tensor, hyper_ptr: tl.tensor) -> tl.tensor:
    """Returns the factor by which gradient clipping scales one model's gradient."""
    clip = tl.load(hyper_ptr + 4)
    clip_scale = clip / (norm + 1e-6)
    return tl.where((clip <= 0) | (clip_scale >= 1), 1.0, clip_scale)  # NaN stays NaN


@triton.jit
def _adamw_squares(grads_ptr: tl.tensor, parts_ptr: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    """parts [M, tiles] = the sum of squares of each tile of BLOCK gradients."""
    model, tile = split_program(tl.cdiv(size, BLOCK))
    index = tile * BLOCK + tl.arange(0, BLOCK)
    grad = tl.load(grads_ptr + model * size + index, mask=index < size, other=0.0)
    tl.store(parts_ptr + tl.program_id(0), tl.sum(grad * grad))


@triton.jit(do_not_specialize=["parts"])
def _adamw_factors(
    parts_ptr: tl.tensor, hyper_ptr: tl.tensor, lr_ptr: tl.tensor, step_ptr: tl.tensor, norm_ptr: tl.tensor,
    factors_ptr: tl.tensor, parts: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """norm [M], and factors [M, 3]: the clipping factor, lr / (1 - beta1^t) and 1 / sqrt(1 - beta2^t)."""
    model = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, parts, BLOCK):
        part = start + tl.arange(0, BLOCK)
        squares += tl.load(parts_ptr + model * parts + part, mask=part < parts, other=0.0)
    norm = tl.sqrt_rn(tl.sum(squares))
    tl.store(norm_ptr + model, norm)
    tl.store(factors_ptr + model * 3, clip_factor(norm, hyper_ptr + model * 5))

    # In fp32, 1 - 0.999^t would lose four digits at small t.
    steps = (tl.load(step_ptr) + 1).to(tl.float64)
    correction1 = 1 - tl.exp(steps * tl.log(1 - tl.load(hyper_ptr + model * 5).to(tl.float64)))
    correction2 = 1 - tl.exp(steps * tl.log(1 - tl.load(hyper_ptr + model * 5 + 1).to(tl.float64)))
    tl.store(factors_ptr + model * 3 + 1, tl.load(lr_ptr + model) / correction1.to(tl.float32))
    tl.store(factors_ptr + model * 3 + 2, 1 / tl.sqrt_rn(correction2.to(tl.float32)))


@triton.jit
def _adamw_update(
    grads_ptr: tl.tensor, hyper_ptr: tl.tensor, lr_ptr: tl.tensor, factors_ptr: tl.tensor, only_decay_ptr: tl.tensor,
    params_ptr: tl.tensor, exp_avg_ptr: tl.tensor, exp_avg_sq_ptr: tl.tensor, size: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Updates BLOCK parameters of one model, in place."""
    model, tile = split_program(tl.cdiv(size, BLOCK))
    hyper_ptr += model * 5
    factors_ptr += model * 3
    one_minus_beta1, one_minus_beta2, eps, weight_decay = (
        tl.load(hyper_ptr),
        tl.load(hyper_ptr + 1),
        tl.load(hyper_ptr + 2),
        tl.load(hyper_ptr + 3),
    )
    clip_scale, step_size, rsqrt_correction2 = tl.load(factors_ptr), tl.load(factors_ptr + 1), tl.load(factors_ptr + 2)
    index = tile * BLOCK + tl.arange(0, BLOCK)
    offset, inside = model * size + index, index < size

    grad = tl.load(grads_ptr + offset, mask=inside, other=0.0) * clip_scale
    exp_avg = tl.load(exp_avg_ptr + offset, mask=inside, other=0.0)
    exp_avg_sq = tl.load(exp_avg_sq_ptr + offset, mask=inside, other=1.0)
    params = tl.load(params_ptr + offset, mask=inside, other=0.0)
    exp_avg += one_minus_beta1 * (grad - exp_avg)
    exp_avg_sq += one_minus_beta2 * (grad * grad - exp_avg_sq)
    update = step_size * exp_avg / (tl.sqrt_rn(exp_avg_sq) * rsqrt_correction2 + eps)
    if only_decay_ptr is not None:
        update = tl.where(tl.load(only_decay_ptr + offset, mask=inside, other=0) != 0, 0.0, update)
    params = params * (1 - tl.load(lr_ptr + model) * weight_decay) - update
    tl.store(exp_avg_ptr + offset, exp_avg, mask=inside)
    tl.store(exp_avg_sq_ptr + offset, exp_avg_sq, mask=inside)
    tl.store(params_ptr + offset, params, mask=inside)


@partial(operator, mutates=("params", "exp_avg", "exp_avg_sq"))
def adamw(
    params: Tensor, grads: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, hyper: Tensor, lr: Tensor, step: Tensor,
    only_decay: Tensor | None,
) -> Tensor:  # fmt: skip
    models, size = params.shape
    parts, norm, factors = lr.new_empty(models, blocks(size, 4096)), lr.new_empty(models), lr.new_empty(models, 3)
    launch(_adamw_squares, parts.numel(), (grads,), (parts,), size, BLOCK=4096)
    launch(_adamw_factors, models, (parts, hyper, lr, step), (norm, factors), parts.shape[1], BLOCK=256, num_warps=1)
    launch(
        _adamw_update, models * blocks(size, 1024), (grads, hyper, lr, factors, only_decay), (), size,
        updates=(params, exp_avg, exp_avg_sq), BLOCK=1024,
    )  # fmt: skip
    return norm
