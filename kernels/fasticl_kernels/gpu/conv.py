"""Mamba's depthwise causal convolution with SiLU.

    x, out, grad  [M, B, T, E]
    weight, bias  [M, E, W], [M, E]

One program owns BLOCK_T tokens and BLOCK_E channels of one sequence. Shifted tiles are read again, from cache.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fasticl_kernels.gpu.launch import blocks, launch, operator, padded
from fasticl_kernels.gpu.sums import new_parts, sum_parts
from fasticl_kernels.gpu.tiles import split_program, store

BLOCK_T = 32


@triton.jit
def _load_tokens(ptr: tl.tensor, token: tl.tensor, length: tl.tensor, channel: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Loads a tile in fp32, with zeros before the first token and after the last."""
    inside = (token[:, None] >= 0) & (token[:, None] < length) & (channel[None, :] < E)
    return tl.load(ptr + token[:, None] * E + channel[None, :], mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _convolve(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, token: tl.tensor, length: tl.tensor,
    channel: tl.tensor,
    E: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.load(bias_ptr + channel, mask=channel < E, other=0.0)[None, :]
    for tap in tl.static_range(W):
        weight = tl.load(weight_ptr + channel * W + tap, mask=channel < E, other=0.0)
        total = total + weight[None, :] * _load_tokens(x_ptr, token + (tap - W + 1), length, channel, E)
    return total


@triton.jit(do_not_specialize=["batch", "length"])
def _causal_conv_forward(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor, batch: int, length: int,
    E: tl.constexpr, W: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    """out[t] = silu(bias + the sum over taps of weight[tap] x[t + tap - W + 1])."""
    part, tile = split_program((E + BLOCK_E - 1) // BLOCK_E)
    spans = tl.cdiv(length, BLOCK_T)
    model, offset = part // spans // batch, part // spans * length * E
    token = (part % spans).to(tl.int32) * BLOCK_T + tl.arange(0, BLOCK_T)
    channel = tile * BLOCK_E + tl.arange(0, BLOCK_E)
    total = _convolve(x_ptr + offset, weight_ptr + model * E * W, bias_ptr + model * E, token, length, channel, E, W)
    store((out_ptr + offset, length, E, E, 1), token, channel, total * tl.sigmoid(total))


@triton.jit(do_not_specialize=["batch", "length"])
def _causal_conv_backward(
    grad_ptr: tl.tensor, x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, grad_x_ptr: tl.tensor,
    parts_ptr: tl.tensor, batch: int, length: int,
    E: tl.constexpr, W: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    """Computes grad_x. parts [M, B * spans, W + 1, E] add up to the gradients of each tap and then of the bias."""
    part, tile = split_program((E + BLOCK_E - 1) // BLOCK_E)
    spans = tl.cdiv(length, BLOCK_T)
    model, offset = part // spans // batch, part // spans * length * E
    token = (part % spans).to(tl.int32) * BLOCK_T + tl.arange(0, BLOCK_T)
    channel = tile * BLOCK_E + tl.arange(0, BLOCK_E)
    x_ptr += offset
    weight_ptr += model * E * W
    parts_ptr += part * (W + 1) * E

    grad_x = tl.zeros((BLOCK_T, BLOCK_E), tl.float32)
    for ahead in tl.static_range(W):  # a token feeds its own output and the W - 1 after it
        total = _convolve(x_ptr, weight_ptr, bias_ptr + model * E, token + ahead, length, channel, E, W)
        gate = tl.sigmoid(total)
        grad = _load_tokens(grad_ptr + offset, token + ahead, length, channel, E) * gate * (1 + total * (1 - gate))
        grad_x += grad * tl.load(weight_ptr + channel * W + (W - 1 - ahead), mask=channel < E, other=0.0)[None, :]
        if ahead == 0:
            for tap in tl.static_range(W):
                x = _load_tokens(x_ptr, token + (tap - W + 1), length, channel, E)
                tl.store(parts_ptr + tap * E + channel, tl.sum(grad * x, 0), mask=channel < E)
            tl.store(parts_ptr + W * E + channel, tl.sum(grad, 0), mask=channel < E)
    store((grad_x_ptr + offset, length, E, E, 1), token, channel, grad_x)


def _launch(kernel: Any, reads: tuple[Tensor, ...], writes: tuple[Tensor, ...], taps: int) -> None:
    models, batch, length, channels = reads[0].shape
    block = min(padded(channels), 32)
    programs = models * batch * blocks(length, BLOCK_T) * blocks(channels, block)
    launch(kernel, programs, reads, writes, batch, length, E=channels, W=taps, BLOCK_T=BLOCK_T, BLOCK_E=block)


@operator
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(_causal_conv_forward, (x, weight, bias), (out,), weight.shape[2])
    return out


@operator
def causal_conv_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    (_, batch, length, channels), taps = x.shape, weight.shape[2]
    grad_x, parts = x.new_empty(x.shape), new_parts(x, batch * blocks(length, BLOCK_T), (taps + 1) * channels)
    _launch(_causal_conv_backward, (grad, x, weight, bias), (grad_x, parts), taps)
    return grad_x, sum_parts(parts)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    grad_x, packed = causal_conv_backward(grad, *ctx.saved_tensors)
    packed = packed.unflatten(1, (-1, grad.shape[3]))
    return grad_x, packed[:, :-1].mT, packed[:, -1]


causal_conv.register_autograd(_gradients, setup_context=_save)
