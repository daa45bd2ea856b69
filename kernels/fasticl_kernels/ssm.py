"""The two sequence ops of a Mamba mixer (Gu and Dao 2023), each model with its own weights.

Axes: E channels, N states per channel, W taps (the convolution's kernel size). Arithmetic is in at least fp32.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from fasticl_kernels.calls import recorded
from fasticl_kernels.validate import FLOATS, Arguments

MAX_TAPS = 8  # the backward pass unrolls W * W loads
MAX_STATES = 256  # one warp holds all the states of a channel


def causal_conv_reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The reference implementation of `causal_conv`, in plain PyTorch."""
    length, taps = x.shape[2], weight.shape[2]
    padded = pad(x.to(torch.promote_types(x.dtype, torch.float32)), (0, 0, taps - 1, 0))
    total = bias[:, None, None]
    for tap in range(taps):
        total = total + padded[:, :, tap : tap + length] * weight[:, None, None, :, tap]
    return silu(total).to(x.dtype)


def selective_scan_reference(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, dt_bias: Tensor
) -> Tensor:
    """The reference implementation of `selective_scan`, in plain PyTorch."""
    dtype = u.dtype
    u, dt, B, C, z = (tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in (u, dt, B, C, z))
    delta = softplus(dt + dt_bias[:, None, None])
    state, outputs = u.new_zeros(()), []
    for delta_t, input_t, B_t, C_t in zip(*(tensor.unbind(2) for tensor in (delta, delta * u, B, C))):
        state = (delta_t[..., None] * A[:, None]).exp() * state + input_t[..., None] * B_t[:, :, None]  # [M, B, E, N]
        outputs.append((state * C_t[:, :, None]).sum(-1))
    return ((torch.stack(outputs, dim=2) + D[:, None, None] * u) * silu(z)).to(dtype)


@recorded
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Applies a depthwise causal convolution followed by SiLU, in one kernel launch.

    Each tensor may be fp32, bf16 or fp16.

    Args:
        x: The input, [M, B, T, E].
        weight: The filters, [M, E, W]. The last tap multiplies the current token.
        bias: The bias, [M, E].

    Returns:
        The output, [M, B, T, E] in the dtype of `x`.

    Raises:
        ValueError: If a tensor has the wrong shape, dtype or device, or W is above 8.
    """
    check = Arguments("causal_conv")
    check.tensor("x", x, "M B T E", FLOATS)
    check.tensor("weight", weight, "M E W", FLOATS)
    check.tensor("bias", bias, "M E", FLOATS)
    check.number("W, the number of taps,", weight.shape[2], 1, MAX_TAPS)
    from fasticl_kernels.gpu import conv as gpu

    return gpu.causal_conv(x.contiguous(), weight.float().contiguous(), bias.float().contiguous())


@recorded
def selective_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, dt_bias: Tensor
) -> Tensor:
    """Computes Mamba's gated selective scan, in one kernel launch.

    Each tensor may be fp32, bf16 or fp16. The forward pass saves every fourth state, and the backward pass recomputes
    the others. The recurrence is::

        delta = softplus(dt + dt_bias)
        state[t] = exp(delta[t] A) state[t - 1] + delta[t] u[t] B[t]
        out[t] = (state[t] . C[t] + D u[t]) silu(z[t])

    Args:
        u: The input, [M, B, T, E].
        dt: The step sizes before the bias and the softplus, [M, B, T, E].
        A: The diagonal of each channel's state matrix, [M, E, N]. Its values are negative.
        B: The input projection, [M, B, T, N].
        C: The output projection, [M, B, T, N].
        D: The weight of the skip connection, [M, E].
        z: The gate before its SiLU, [M, B, T, E].
        dt_bias: The bias of the step sizes, [M, E].

    Returns:
        The output, [M, B, T, E] in the dtype of `u`.

    Raises:
        ValueError: If a tensor has the wrong shape, dtype or device, or N is above 256.
    """
    check = Arguments("selective_scan")
    for name, tensor, axes in (
        ("u", u, "M B T E"), ("dt", dt, "M B T E"), ("A", A, "M E N"), ("B", B, "M B T N"), ("C", C, "M B T N"),
        ("D", D, "M E"), ("z", z, "M B T E"), ("dt_bias", dt_bias, "M E"),
    ):  # fmt: skip
        check.tensor(name, tensor, axes, FLOATS)
    check.number("N, the number of states,", A.shape[2], 1, MAX_STATES)
    from fasticl_kernels.gpu import scan as gpu

    tensors = u, dt, A.float(), B, C, D.float(), z, dt_bias.float()
    return gpu.selective_scan(*(tensor.contiguous() for tensor in tensors))[0]
