"""The layer norm, linear, MLP and dropout layers of a transformer block, with separate weights for each model.

Matrices are [M, out, in], in the compute dtype. The residual stream and the biases are fp32, and so are a layer norm's
gain and shift (`weight` and `bias` in `nn.LayerNorm`).
"""

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm

from fasticl_kernels.calls import recorded
from fasticl_kernels.philox import Dropout
from fasticl_kernels.philox import dropout_reference as dropout_reference
from fasticl_kernels.validate import FLOATS, FP32, MAX_WIDTH, NORM_EPS, Arguments


def _norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:], eps=NORM_EPS) * gain[:, None, None] + shift[:, None, None]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = (x.to(weight.dtype).flatten(1, 2) @ weight.mT).unflatten(1, x.shape[1:3])
    return out if bias is None else out + bias[:, None, None]


def norm_linear_reference(x: Tensor, gain: Tensor, shift: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The reference implementation of `norm_linear`, in plain PyTorch."""
    return _linear(_norm(x, gain, shift), weight, bias).to(weight.dtype)


def linear_residual_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, dropout: Dropout | None = None
) -> Tensor:
    """The reference implementation of `linear_residual`, in plain PyTorch."""
    return residual + dropout_reference(_linear(x, weight, bias).to(residual.dtype), dropout)


def norm_mlp_reference(
    x: Tensor, gain: Tensor, shift: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor,
    down_bias: Tensor | None, dropout: Dropout | None = None, activation: str = "relu",
) -> Tensor:  # fmt: skip
    """The reference implementation of `norm_mlp`, in plain PyTorch."""
    hidden = norm_linear_reference(x, gain, shift, up, up_bias)
    hidden = gelu(hidden, approximate="tanh") if is_gelu(activation, "norm_mlp") else hidden.relu()
    return linear_residual_reference(hidden, down, down_bias, x, dropout)


@recorded
def norm_linear(x: Tensor, gain: Tensor, shift: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `layer_norm(x) @ weight.T + bias` in one kernel launch.

    Args:
        x: The residual stream, [M, B, T, D] fp32.
        gain: The layer norm's weight, [M, D] fp32.
        shift: The layer norm's bias, [M, D] fp32.
        weight: The linear layer's weight, [M, N, D] in fp32, bf16 or fp16.
        bias: The linear layer's bias, [M, N] fp32, or None.

    Returns:
        The output, [M, B, T, N] in the dtype of `weight`.

    Raises:
        ValueError: If a tensor has the wrong shape, dtype or device, or D is above 512.
    """
    check = _check_norm("norm_linear", x, gain, shift)
    check.tensor("weight", weight, "M N D", FLOATS)
    bias = _checked_bias(check, "bias", bias, "M N", weight)
    from fasticl_kernels.gpu import linear as gpu

    return gpu.norm_linear(*(tensor.contiguous() for tensor in (x, gain, shift, weight, bias)))[0]


@recorded
def linear_residual(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, dropout: Dropout | None = None
) -> Tensor:
    """Computes `residual + dropout(x @ weight.T + bias)` in one kernel launch.

    Args:
        x: The input, [M, B, T, K] in fp32, bf16 or fp16. It is cast to the dtype of `weight`.
        weight: The linear layer's weight, [M, D, K] in fp32, bf16 or fp16.
        bias: The linear layer's bias, [M, D] fp32, or None.
        residual: The residual stream, [M, B, T, D] fp32.
        dropout: Dropout on the linear layer's output, or None.

    Returns:
        The new residual stream, [M, B, T, D] fp32.

    Raises:
        ValueError: If a tensor has the wrong shape, dtype or device, D is above 512, or `dropout` is invalid.
    """
    check = Arguments("linear_residual")
    check.tensor("x", x, "M B T K", FLOATS)
    check.tensor("weight", weight, "M D K", FLOATS)
    check.tensor("residual", residual, "M B T D", FP32)
    check.number("the width", residual.shape[3], 1, MAX_WIDTH)
    bias, drop = _checked_bias(check, "bias", bias, "M D", weight), check.dropout(dropout)
    from fasticl_kernels.gpu import linear as gpu

    return gpu.linear_residual(*(tensor.contiguous() for tensor in (x.to(weight.dtype), weight, bias, residual)), *drop)


@recorded
def norm_mlp(
    x: Tensor, gain: Tensor, shift: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor,
    down_bias: Tensor | None, dropout: Dropout | None = None, activation: str = "relu",
) -> Tensor:  # fmt: skip
    """Computes `x + dropout(mlp(layer_norm(x)))` in one kernel launch.

    The MLP is `activation(h @ up.T + up_bias) @ down.T + down_bias`. Its hidden layer is not stored: the backward pass
    recomputes it.

    Args:
        x: The residual stream, [M, B, T, D] fp32.
        gain: The layer norm's weight, [M, D] fp32.
        shift: The layer norm's bias, [M, D] fp32.
        up: The first layer's weight, [M, F, D] in fp32, bf16 or fp16.
        up_bias: The first layer's bias, [M, F] fp32, or None.
        down: The second layer's weight, [M, D, F] in the dtype of `up`.
        down_bias: The second layer's bias, [M, D] fp32, or None.
        dropout: Dropout on the MLP's output, or None.
        activation: "relu", or "gelu" for GELU's tanh approximation.

    Returns:
        The new residual stream, [M, B, T, D] fp32.

    Raises:
        ValueError: If a tensor has the wrong shape, dtype or device, D is above 512, or `dropout` or `activation` is
            invalid.
    """
    check = _check_norm("norm_mlp", x, gain, shift)
    check.tensor("up", up, "M F D", FLOATS)
    check.tensor("down", down, "M D F", (up.dtype,))
    up_bias = _checked_bias(check, "up_bias", up_bias, "M F", up)
    down_bias, drop = _checked_bias(check, "down_bias", down_bias, "M D", down), check.dropout(dropout)
    from fasticl_kernels.gpu import mlp as gpu

    tensors = (tensor.contiguous() for tensor in (x, gain, shift, up, up_bias, down, down_bias))
    return gpu.norm_mlp(*tensors, *drop, is_gelu(activation, "norm_mlp"))[0]


@recorded
def dropout(x: Tensor, dropout: Dropout | None) -> Tensor:
    """Applies dropout with a counter-based mask, in one kernel launch.

    Args:
        x: The input, [M, B, T, D] in fp32, bf16 or fp16.
        dropout: The dropout probability and the counters that determine the mask, or None.

    Returns:
        `x` with the dropped elements zeroed and the others scaled by 1 / (1 - rate). If `dropout` is None or its rate
        is 0, no kernel runs and `x` itself is returned.

    Raises:
        ValueError: If `x` has the wrong shape, dtype or device, or `dropout` is invalid.
    """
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
    """Validates a bias. None becomes zeros, which costs almost nothing and halves the number of kernel variants."""
    if bias is None:
        return weight.new_zeros(weight.shape[:2], dtype=torch.float32)
    check.tensor(name, bias, axes, FP32)
    return bias
