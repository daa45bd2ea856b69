"""Mamba's selective scan.

    u, dt, z, out, grad  [M, B, T, E]
    B, C                 [M, B, T, N]
    A; D, dt_bias        [M, E, N]; [M, E]  fp32
    saved                [M, B, chunks, E, N]  fp32: the state before each chunk of CHUNK tokens

One warp scans one sequence for BLOCK_E channels, with their states in registers. The scan is sequential in time,
because a stack has enough sequences to fill a GPU. A chunk is unrolled and reads all its tokens before it writes any,
so that the loads overlap. The backward pass recomputes a chunk's states from `saved`, and visits them in reverse.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasticl_kernels.gpu.launch import blocks, launch, operator, padded
from fasticl_kernels.gpu.sums import new_parts, sum_parts
from fasticl_kernels.gpu.tiles import load, split_program, store

CHUNK = 4


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Returns log(1 + e^x). Step sizes are near 0.001, so the rounding error of 1 + small is divided out."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    log1p = tl.where(rounded == 0, small, tl.log(1 + small) * small / tl.where(rounded == 0, 1.0, rounded))
    return tl.where(x > 0, x, 0.0) + log1p


@triton.jit(do_not_specialize=["batch", "length"])
def _selective_scan_forward(
    u_ptr: tl.tensor, dt_ptr: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor, c_ptr: tl.tensor, d_ptr: tl.tensor,
    z_ptr: tl.tensor, dt_bias_ptr: tl.tensor, out_ptr: tl.tensor, saved_ptr: tl.tensor, batch: int, length: int,
    E: tl.constexpr, N: tl.constexpr, CHUNK: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """state = exp(delta A) state + delta u B, and out = (state . C + D u) silu(z), token by token."""
    sequence, tile = split_program((E + BLOCK_E - 1) // BLOCK_E)
    model, chunks = sequence // batch, tl.cdiv(length, CHUNK)
    e, n = tile * BLOCK_E + tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_N)
    a = load((a_ptr + model * E * N, E, N, N, 1), e, n)
    skip = tl.load(d_ptr + model * E + e, mask=e < E, other=0.0)
    dt_bias = tl.load(dt_bias_ptr + model * E + e, mask=e < E, other=0.0)

    state = tl.zeros((BLOCK_E, BLOCK_N), tl.float32)
    for chunk in range(chunks):
        store((saved_ptr + (sequence * chunks + chunk) * E * N, E, N, N, 1), e, n, state)
        first, remaining = sequence * length + chunk * CHUNK, length - chunk * CHUNK
        outs: tl.tuple = ()
        for t in tl.static_range(CHUNK):
            at_e, in_e = (first + t) * E + e, e < tl.where(t < remaining, E, 0)
            at_n, in_n = (first + t) * N + n, n < tl.where(t < remaining, N, 0)
            u = tl.load(u_ptr + at_e, mask=in_e, other=0.0).to(tl.float32)
            z = tl.load(z_ptr + at_e, mask=in_e, other=0.0).to(tl.float32)
            b = tl.load(b_ptr + at_n, mask=in_n, other=0.0).to(tl.float32)
            c = tl.load(c_ptr + at_n, mask=in_n, other=0.0).to(tl.float32)
            delta = _softplus(tl.load(dt_ptr + at_e, mask=in_e, other=0.0).to(tl.float32) + dt_bias)
            state = tl.exp(delta[:, None] * a) * state + (delta * u)[:, None] * b[None, :]
            outs += ((tl.sum(state * c[None, :], 1) + skip * u) * z * tl.sigmoid(z),)
        for t in tl.static_range(CHUNK):
            tl.store(out_ptr + (first + t) * E + e, outs[t], mask=e < tl.where(t < remaining, E, 0))


@triton.jit(do_not_specialize=["batch", "length"])
def _selective_scan_backward(
    grad_ptr: tl.tensor, u_ptr: tl.tensor, dt_ptr: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor, c_ptr: tl.tensor,
    d_ptr: tl.tensor, z_ptr: tl.tensor, dt_bias_ptr: tl.tensor, saved_ptr: tl.tensor, grad_u_ptr: tl.tensor,
    grad_dt_ptr: tl.tensor, grad_z_ptr: tl.tensor, token_parts_ptr: tl.tensor, model_parts_ptr: tl.tensor, batch: int,
    length: int,
    E: tl.constexpr, N: tl.constexpr, CHUNK: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of u, dt and z, and partial sums of the rest.

    token_parts  [M * B, tiles, T, 2, N]  add up over tiles of channels to the gradients of B and C
    model_parts  [M, B, E * N + 2 * E]    add up over sequences to those of A, D and dt_bias

    Tokens past the end have a zero `grad`, and the reverse scan visits them first, so they add nothing.
    """
    sequence, tile = split_program((E + BLOCK_E - 1) // BLOCK_E)
    model, chunks = sequence // batch, tl.cdiv(length, CHUNK)
    e, n = tile * BLOCK_E + tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_N)
    a = load((a_ptr + model * E * N, E, N, N, 1), e, n)
    skip = tl.load(d_ptr + model * E + e, mask=e < E, other=0.0)
    dt_bias = tl.load(dt_bias_ptr + model * E + e, mask=e < E, other=0.0)
    token_parts_ptr += tl.program_id(0).to(tl.int64) * length * 2 * N

    grad_state, grad_a = tl.zeros((BLOCK_E, BLOCK_N), tl.float32), tl.zeros((BLOCK_E, BLOCK_N), tl.float32)
    grad_skip, grad_dt_bias = tl.zeros((BLOCK_E,), tl.float32), tl.zeros((BLOCK_E,), tl.float32)
    for done in range(chunks):
        chunk = chunks - 1 - done
        first, remaining = sequence * length + chunk * CHUNK, length - chunk * CHUNK
        states: tl.tuple = (load((saved_ptr + (sequence * chunks + chunk) * E * N, E, N, N, 1), e, n),)
        tokens: tl.tuple = ()
        for t in tl.static_range(CHUNK):
            at_e, in_e = (first + t) * E + e, e < tl.where(t < remaining, E, 0)
            at_n, in_n = (first + t) * N + n, n < tl.where(t < remaining, N, 0)
            grad = tl.load(grad_ptr + at_e, mask=in_e, other=0.0).to(tl.float32)
            u = tl.load(u_ptr + at_e, mask=in_e, other=0.0).to(tl.float32)
            z = tl.load(z_ptr + at_e, mask=in_e, other=0.0).to(tl.float32)
            b = tl.load(b_ptr + at_n, mask=in_n, other=0.0).to(tl.float32)
            c = tl.load(c_ptr + at_n, mask=in_n, other=0.0).to(tl.float32)
            dt = tl.load(dt_ptr + at_e, mask=in_e, other=0.0).to(tl.float32) + dt_bias
            delta = _softplus(dt)
            states += (tl.exp(delta[:, None] * a) * states[t] + (delta * u)[:, None] * b[None, :],)
            tokens += ((grad, u, z, b, c, dt, delta),)

        for t in tl.static_range(CHUNK - 1, -1, -1):
            grad, u, z, b, c, dt, delta = tokens[t]
            at_e, in_e, in_n = (first + t) * E + e, e < tl.where(t < remaining, E, 0), n < tl.where(t < remaining, N, 0)
            parts_ptr = token_parts_ptr + (chunk * CHUNK + t) * 2 * N

            # Through the gate and the read-out.
            gate = tl.sigmoid(z)
            y = tl.sum(states[t + 1] * c[None, :], 1) + skip * u
            tl.store(grad_z_ptr + at_e, grad * y * gate * (1 + z * (1 - gate)), mask=in_e)
            grad_y = grad * z * gate
            grad_skip += grad_y * u
            tl.store(parts_ptr + N + n, tl.sum(grad_y[:, None] * states[t + 1], 0), mask=in_n)
            grad_state += grad_y[:, None] * c[None, :]

            # Through the input, and then the decay.
            tl.store(parts_ptr + n, tl.sum(grad_state * (delta * u)[:, None], 0), mask=in_n)
            grad_input = tl.sum(grad_state * b[None, :], 1)
            tl.store(grad_u_ptr + at_e, grad_input * delta + grad_y * skip, mask=in_e)
            grad_state *= tl.exp(delta[:, None] * a)
            grad_exponent = grad_state * states[t]
            grad_a += grad_exponent * delta[:, None]
            grad_dt = (grad_input * u + tl.sum(grad_exponent * a, 1)) * tl.sigmoid(dt)
            tl.store(grad_dt_ptr + at_e, grad_dt, mask=in_e)
            grad_dt_bias += grad_dt

    model_parts_ptr += sequence * (E * N + 2 * E)
    store((model_parts_ptr, E, N, N, 1), e, n, grad_a)
    tl.store(model_parts_ptr + E * N + e, grad_skip, mask=e < E)
    tl.store(model_parts_ptr + E * N + E + e, grad_dt_bias, mask=e < E)


def _tiles(channels: int, states: int) -> dict[str, Any]:
    block_n = padded(states, minimum=4)
    block_e = min(16, 256 // block_n)  # at most 8 states in a thread
    return {"E": channels, "N": states, "CHUNK": CHUNK, "BLOCK_E": block_e, "BLOCK_N": block_n, "num_warps": 1}


@operator
def selective_scan(
    u: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, z: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    (models, batch, length, channels), states = u.shape, a.shape[2]
    tiles = _tiles(channels, states)
    out, saved = u.new_empty(u.shape), a.new_empty(models, batch, blocks(length, CHUNK), channels, states)
    launch(
        _selective_scan_forward, models * batch * blocks(channels, tiles["BLOCK_E"]),
        (u, dt, a, b, c, d, z, dt_bias), (out, saved), batch, length, **tiles,
    )  # fmt: skip
    return out, saved


@operator
def selective_scan_backward(
    grad: Tensor, u: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, z: Tensor, dt_bias: Tensor,
    saved: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    (models, batch, length, channels), states = u.shape, a.shape[2]
    tiles = _tiles(channels, states)
    grad_u, grad_dt, grad_z = (tensor.new_empty(u.shape) for tensor in (u, dt, z))
    groups = blocks(channels, tiles["BLOCK_E"])
    token_parts = u.new_empty(models * batch, groups, length * 2 * states, dtype=torch.float32)
    model_parts = new_parts(u, batch, channels * (states + 2))
    launch(
        _selective_scan_backward, models * batch * groups, (grad, u, dt, a, b, c, d, z, dt_bias, saved),
        (grad_u, grad_dt, grad_z, token_parts, model_parts), batch, length, **tiles,
    )  # fmt: skip
    return grad_u, grad_dt, grad_z, sum_parts(token_parts, few=True), sum_parts(model_parts)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would allocate a zero gradient for `saved`
    ctx.save_for_backward(*inputs, output[1])


def _gradients(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, ...]:
    u, dt, a, b, c, d, z, dt_bias, saved = ctx.saved_tensors
    grad_u, grad_dt, grad_z, by_token, by_model = selective_scan_backward(grad, u, dt, a, b, c, d, z, dt_bias, saved)
    channels, states = a.shape[1:]
    grad_b, grad_c = by_token.view(*b.shape[:3], 2, states).unbind(3)
    grad_a, grad_d, grad_dt_bias = by_model.split([channels * states, channels, channels], dim=1)
    return grad_u, grad_dt, grad_a.view(a.shape), grad_b.to(b.dtype), grad_c.to(c.dtype), grad_d, grad_z, grad_dt_bias


selective_scan.register_autograd(_gradients, setup_context=_save)
