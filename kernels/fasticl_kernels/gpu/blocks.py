"""Launches the kernels of a transformer's fused blocks, forward and backward.

All the blocks form one op, because between two ops autograd would cast the residual stream's gradient to fp32.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl_kernels.gpu.attention import draw_mask
from fasticl_kernels.gpu.block_attention import block_attention_backward, block_attention_forward
from fasticl_kernels.gpu.block_mlp import block_mlp_backward, block_mlp_forward
from fasticl_kernels.gpu.block_weights import block_fold, block_unfold
from fasticl_kernels.gpu.launch import Strided, blocks, launch, operator, padded
from fasticl_kernels.gpu.linear import weight_parts
from fasticl_kernels.gpu.mlp import mlp_weight_parts
from fasticl_kernels.gpu.random import drop_scalars
from fasticl_kernels.gpu.sums import new_parts
from fasticl_kernels.gpu.tuning import layer_tiles, sequence_tiles
from fasticl_kernels.philox import SITES

_MLP_SPANS = 4  # few, since each span writes both matrices in fp32 and the hidden units already give parallelism


class _Saved(NamedTuple):
    """The tensors that one block saves for its backward pass."""

    qkv: Tensor
    qkv_bias: Tensor
    mix: Tensor
    up: Tensor
    up_bias: Tensor
    down: Tensor
    x_hat: Tensor
    inverse_std: Tensor
    attended: Tensor
    log_sum: Tensor
    mlp_x_hat: Tensor
    mlp_inverse_std: Tensor
    kept: Tensor  # the attention dropout mask; empty without attention dropout


def _fold(packed: Tensor, width: int, hidden: int, qkv_bias: bool, dtype: torch.dtype) -> list[Tensor]:
    """Returns the folded weight and bias of qkv, mix, up and down, in that order."""
    models, folded = packed.shape[0], []
    for outputs, inputs in ((3 * width, width), (width, width), (hidden, width), (width, hidden)):
        folded += [packed.new_empty(models, outputs, inputs, dtype=dtype), packed.new_empty(models, outputs)]
    block_n = 2048 // padded(width)
    tiles = blocks(max(3 * width, hidden), block_n)
    launch(
        block_fold, models * tiles, (Strided(packed),), folded, packed.stride(0),
        D=width, F=hidden, QKV_BIASES=3 * width * qkv_bias, TILES=tiles, BLOCK_N=block_n, BLOCK_D=padded(width),
    )  # fmt: skip
    return folded


def _mask_offsets(seeds: Tensor) -> Tensor:
    """Returns, for each model, the distance back to the first model with the same seed, [M].

    Only that first model generates the attention dropout mask. The others read its mask.
    """
    ordered, order = seeds.sort(stable=True)
    return torch.arange(seeds.shape[0], device=seeds.device) - order[torch.searchsorted(ordered, seeds.contiguous())]


@operator
def transformer_blocks(
    x: Tensor, flat: Tensor, starts: Sequence[int], has_qkv_bias: bool, heads: int, hidden: int, gelu: bool,
    dtype: torch.dtype, map_seeds: Tensor | None, map_step: Tensor | None, map_rate: float, map_site: int,
    seeds: Tensor | None, step: Tensor | None, rate: float, site: int,
) -> list[Tensor]:  # fmt: skip
    """Returns the output, followed by the fields of each block's `_Saved`.

    `starts` holds each block's offset in `flat`, followed by the end of the last block.
    """
    models, batch, length, width = x.shape
    mask_offset = None if map_seeds is None else _mask_offsets(map_seeds)
    saved: list[Tensor] = []
    for layer, (start, stop) in enumerate(pairwise(starts)):
        packed = flat[:, start:stop]
        qkv, qkv_bias, mix, mix_bias, up, up_bias, down, down_bias = _fold(packed, width, hidden, has_qkv_bias, dtype)
        kept = None
        if map_seeds is not None:
            kept = draw_mask(map_seeds, map_step, mask_offset, map_rate, map_site + SITES * layer, batch, heads, length)

        middle, x_hat, attended = x.new_empty(x.shape), qkv.new_empty(x.shape), qkv.new_empty(x.shape)
        inverse_std, log_sum = x.new_empty(models, batch, length), x.new_empty(models, batch, heads, length)
        launch(
            block_attention_forward, models * batch, (x, qkv, qkv_bias, mix, mix_bias, kept, mask_offset, seeds, step),
            (middle, x_hat, inverse_std, attended, log_sum),
            batch, length, 1 / (1 - map_rate), *drop_scalars(rate, site + SITES * layer),
            **_attention_constants("forward", x, heads, dtype),
        )  # fmt: skip

        x, mlp_x_hat, mlp_inverse_std = x.new_empty(x.shape), up.new_empty(x.shape), x.new_empty(x.shape[:3])
        tiles = layer_tiles("block_mlp", width, dtype)
        launch(
            block_mlp_forward, models * blocks(batch * length, tiles["BLOCK_ROWS"]),
            (middle, up, up_bias, down, down_bias, seeds, step), (x, mlp_x_hat, mlp_inverse_std),
            batch * length, length, *drop_scalars(rate, site + SITES * layer + 1),
            D=width, F=hidden, GELU=gelu, **tiles,
        )  # fmt: skip
        saved += _Saved(
            qkv, qkv_bias, mix, up, up_bias, down, x_hat, inverse_std, attended, log_sum, mlp_x_hat,
            mlp_inverse_std, x.new_empty(0, dtype=torch.int32) if kept is None else kept,
        )  # fmt: skip
    return [x, *saved]


def _attention_constants(direction: str, x: Tensor, heads: int, dtype: torch.dtype) -> dict[str, Any]:
    length, width = int(x.shape[2]), int(x.shape[3])
    tiles = sequence_tiles(direction, padded(length, 32), width, width // heads, dtype)
    return {"D": width, "HEAD": width // heads, "TILES": blocks(length, tiles["BLOCK"]), **tiles}


@operator
def transformer_blocks_backward(
    grad: Tensor, flat: Tensor, saved: Sequence[Tensor], map_seeds: Tensor | None, seeds: Tensor | None,
    step: Tensor | None, starts: Sequence[int], has_qkv_bias: bool, heads: int, hidden: int, gelu: bool,
    map_rate: float, rate: float, site: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the gradient of x, in the matrices' dtype, and the gradient of `flat`."""
    (models, batch, length, width), per_block = grad.shape, len(_Saved._fields)
    mask_offset = None if map_seeds is None else _mask_offsets(map_seeds)
    grad, grad_flat = grad.to(saved[0].dtype), flat.new_empty(flat.shape)
    grad_flat[:, : starts[0]], grad_flat[:, starts[-1] :] = 0, 0
    for layer, (start, stop) in reversed(list(enumerate(pairwise(starts)))):
        block = _Saved(*saved[layer * per_block : (layer + 1) * per_block])
        tiles = layer_tiles("block_mlp_backward", width, grad.dtype, gelu)
        grad_middle, dropped = grad.new_empty(grad.shape), grad.new_empty(grad.shape)
        down_bias = new_parts(grad, blocks(batch * length, tiles["BLOCK_ROWS"]), width)
        launch(
            block_mlp_backward, models * down_bias.shape[1],
            (grad, block.mlp_x_hat, block.mlp_inverse_std, block.up, block.up_bias, block.down, seeds, step),
            (grad_middle, dropped, down_bias), batch * length, length, *drop_scalars(rate, site + SITES * layer + 1),
            D=width, F=hidden, GELU=gelu, **tiles,
        )  # fmt: skip
        mlp = mlp_weight_parts(dropped, block.mlp_x_hat, block.up, block.up_bias, block.down, gelu, _MLP_SPANS)

        grad, grad_qkv = grad.new_empty(grad.shape), grad.new_empty(models, batch, length, 3 * width)
        kept = None if mask_offset is None else block.kept
        launch(
            block_attention_backward, models * batch,
            (grad_middle, block.x_hat, block.inverse_std, block.attended, block.log_sum, block.qkv, block.qkv_bias,
             block.mix, kept, mask_offset, seeds, step),
            (grad, dropped, grad_qkv), batch, length, 1 / (1 - map_rate), *drop_scalars(rate, site + SITES * layer),
            **_attention_constants("backward", grad, heads, grad.dtype),
        )  # fmt: skip
        qkv, mix = weight_parts(grad_qkv, block.x_hat), weight_parts(dropped, block.attended)

        launch(
            block_unfold, models * 4 * blocks(width, 16), (Strided(flat[:, start:stop]), qkv, mix, mlp, down_bias),
            (grad_flat[:, start:stop],), flat.shape[1], qkv.shape[1], mlp.shape[1], down_bias.shape[1],
            D=width, F=hidden, QKV_BIASES=3 * width * has_qkv_bias, BLOCK_N=min(padded(max(3 * width, hidden)), 128),
            BLOCK_D=16,
        )  # fmt: skip
    return grad, grad_flat


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, flat, *shape, _, map_seeds, _, map_rate, _, seeds, step, rate, site = inputs
    ctx.scalars = *shape, map_rate, rate, site
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would allocate a zero gradient for each saved tensor
    ctx.save_for_backward(flat, map_seeds, seeds, step, *output[1:])


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    flat, map_seeds, seeds, step, *saved = ctx.saved_tensors
    grad_x, grad_flat = transformer_blocks_backward(grads[0], flat, saved, map_seeds, seeds, step, *ctx.scalars)
    return grad_x.float(), grad_flat, *[None] * 14


transformer_blocks.register_autograd(_gradients, setup_context=_save)
