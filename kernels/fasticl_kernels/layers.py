"""The layers of a transformer block around its attention, each model with its own weights.

Matrices are [M, out, in], in the compute dtype. The residual stream, gains, shifts and biases are fp32.
"""

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm

from fasticl_kernels.calls import listed
from fasticl_kernels.philox import Dropout
from fasticl_kernels.philox import dropout_reference as dropout_reference
from fasticl_kernels.validate import FLOATS, FP32, MAX_WIDTH, NORM_EPS, Arguments


def _norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:], eps=NORM_EPS) * gain[:, None, None] + shift[:, None, None]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = (x.to(weight.dtype).flatten(1, 2) @ weight.mT).unflatten(1, x.shape[1:3])
    return out if bias is None else out + bias[:, None, None]


def norm_linear_reference(x: Tensor, gain: Tensor, shift: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The definition of `norm_linear`: norm(x) weight^T + bias, [M, B, T, N] in the weight's dtype.

    x [M, B, T, D]; gain and shift [M, D]; weight [M, N, D]; bias [M, N].
    """
    return _linear(_norm(x, gain, shift), weight, bias).to(weight.dtype)


def linear_residual_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, dropout: Dropout | None = None
) -> Tensor:
    """The definition of `linear_residual`: residual + dropout(x weight^T + bias), in the residual's dtype.

    x [M, B, T, K], in the weight's dtype; weight [M, D, K]; bias [M, D]; residual [M, B, T, D].
    """
    return residual + dropout_reference(_linear(x, weight, bias).to(residual.dtype), dropout)


def norm_mlp_reference(
    x: Tensor, gain: Tensor, shift: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor,
    down_bias: Tensor | None, dropout: Dropout | None = None, activation: str = "relu",
) -> Tensor:  # fmt: skip
    """The definition of `norm_mlp`: x + dropout(activation(norm(x) up^T + up_bias) down^T + down_bias).

    x [M, B, T, D]; gain, shift and down_bias [M, D]; up [M, F, D]; up_bias [M, F]; down [M, D, F].
    `activation` is "relu", or "gelu" in its tanh form.
    """
    hidden = norm_linear_reference(x, gain, shift, up, up_bias)
    hidden = gelu(hidden, approximate="tanh") if is_gelu(activation, "norm_mlp") else hidden.relu()
    return linear_residual_reference(hidden, down, down_bias, x, dropout)


@listed
def norm_linear(x: Tensor, gain: Tensor, shift: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`norm_linear_reference` in one launch."""
    check = _check_norm("norm_linear", x, gain, shift)
    check.tensor("weight", weight, "M N D", FLOATS)
    bias = _checked_bias(check, "bias", bias, "M N", weight)
    from fasticl_kernels.gpu import linear as gpu

    return gpu.norm_linear(*(tensor.contiguous() for tensor in (x, gain, shift, weight, bias)))[0]


@listed
def linear_residual(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, dropout: Dropout | None = None
) -> Tensor:
    """`linear_residual_reference` in one launch."""
    check = Arguments("linear_residual")
    check.tensor("x", x, "M B T K", FLOATS)
    check.tensor("weight", weight, "M D K", FLOATS)
    check.tensor("residual", residual, "M B T D", FP32)
    check.number("the width", residual.shape[3], 1, MAX_WIDTH)
    bias, drop = _checked_bias(check, "bias", bias, "M D", weight), check.dropout(dropout)
    from fasticl_kernels.gpu import linear as gpu

    return gpu.linear_residual(*(tensor.contiguous() for tensor in (x.to(weight.dtype), weight, bias, residual)), *drop)


@listed
def norm_mlp(
    x: Tensor, gain: Tensor, shift: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor,
    down_bias: Tensor | None, dropout: Dropout | None = None, activation: str = "relu",
) -> Tensor:  # fmt: skip
    """`norm_mlp_reference` in one launch. The hidden layer is never stored: the backward pass computes it again."""
    check = _check_norm("norm_mlp", x, gain, shift)
    check.tensor("up", up, "M F D", FLOATS)
    check.tensor("down", down, "M D F", (up.dtype,))
    up_bias = _checked_bias(check, "up_bias", up_bias, "M F", up)
    down_bias, drop = _checked_bias(check, "down_bias", down_bias, "M D", down), check.dropout(dropout)
    from fasticl_kernels.gpu import mlp as gpu

    tensors = (tensor.contiguous() for tensor in (x, gain, shift, up, up_bias, down, down_bias))
    return gpu.norm_mlp(*tensors, *drop, is_gelu(activation, "norm_mlp"))[0]


@listed
def dropout(x: Tensor, dropout: Dropout | None) -> Tensor:
    """`dropout_reference` on x [M, B, T, D] in one launch, or in none when nothing is dropped."""
    check = Arguments("dropout")
    check.tensor("x", x, "M B T D", FLOATS)
    seeds, step, rate, site = check.dropout(dropout)
    if seeds is None:
        return x
    from fasticl_kernels.gpu import random as gpu

    return gpu.dropout(x, seeds, step, rate, site)


def is_gelu(activation: str, op: str) -> bool:
    if activation not in ("relu", "gelu"):
        raise ValueError(f"{op}: activation must be 'relu' or 'gelu', not {activation!r}.")
    return activation == "gelu"


def _check_norm(op: str, x: Tensor, gain: Tensor, shift: Tensor) -> Arguments:
    check = Arguments(op)
    check.tensor("x", x, "M B T D", FP32)
    check.tensor("gain", gain, "M D", FP32)
    check.tensor("shift", shift, "M D", FP32)
    check.number("the width", x.shape[3], 1, MAX_WIDTH)
    return check


def _checked_bias(check: Arguments, name: str, bias: Tensor | None, axes: str, weight: Tensor) -> Tensor:
    """No bias is a bias of zeros, which costs next to nothing and halves the kernel variants."""
    if bias is None:
        return weight.new_zeros(weight.shape[:2], dtype=torch.float32)
    check.tensor(name, bias, axes, FP32)
    return bias
