"""The layers of a transformer block around its attention, each model with its own weights.

Matrices are [M, out, in], in the compute dtype. The residual stream, gains, shifts and biases are fp32.
"""

from torch import Tensor
from torch.nn.functional import layer_norm

from fasticl_kernels.philox import Dropout
from fasticl_kernels.philox import dropout_reference as dropout_reference

NORM_EPS = 1e-5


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
    down_bias: Tensor | None, dropout: Dropout | None = None,
) -> Tensor:  # fmt: skip
    """The definition of `norm_mlp`: x + dropout(relu(norm(x) up^T + up_bias) down^T + down_bias).

    x [M, B, T, D]; gain, shift and down_bias [M, D]; up [M, F, D]; up_bias [M, F]; down [M, D, F].
    """
    hidden = norm_linear_reference(x, gain, shift, up, up_bias).relu()
    return linear_residual_reference(hidden, down, down_bias, x, dropout)
