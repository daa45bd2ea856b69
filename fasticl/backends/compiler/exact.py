"""Keeps the compiled module exact wherever a small error would change the result by a large step.

The compiler stores integers as floats, and its `exp`, `log` and similar functions differ from PyTorch's in their last
bits. Either can turn into a wrong integer: `log2(8).floor()` is 2 if the logarithm is slightly low. `refuse_inexact`
rejects such ops while the module is traced. `guard_integers` adds a run-time check for integers that are too large only
on other prompts.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fasticl.backends.compiler.recorder import Recorder, RefusedError
from fasticl.backends.compiler.values import apply

MAX_EXACT_INTEGER = 1 << 23  # up to here a float holds every integer, and the sum and quotient of any two
# Ops whose result jumps, so that an error in an argument's last bit can change it by a whole step.
_DISCONTINUOUS = "floor ceil trunc round sign floor_divide remainder gt ge lt le eq ne argmax argmin"
# Ops that only copy values, so that their results need no check of their range.
_COPYING = "clone copy cat stack repeat flip gather index index_select embedding where constant_pad_nd"


def _is_integer_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


def _is_small_exponent(exponent: Any) -> bool:
    return isinstance(exponent, int) and 1 <= exponent <= 4


def refuse_inexact(recorder: Recorder, name: str, result: Any, arguments: Any, kwargs: Any) -> None:
    """Raise `RefusedError` if the op, or the values on the traced prompt, show that floats could get it wrong."""
    operands = tree_leaves((arguments, kwargs))
    returns_integers = _is_integer_tensor(result)
    if returns_integers and (
        name in ("mm", "bmm", "addmm") or (name == "pow" and not _is_small_exponent(arguments[1]))
    ):
        raise RefusedError(f"{name} on integers")
    if returns_integers or (any(map(_is_integer_tensor, operands)) and getattr(result, "dtype", None) == torch.bool):
        numbers = [
            torch.as_tensor(value) for value in (*operands, result) if type(value) is int or _is_integer_tensor(value)
        ]
        if any(values.numel() and values.double().abs().max() > MAX_EXACT_INTEGER for values in numbers):
            raise RefusedError(f"integers larger than {MAX_EXACT_INTEGER:,}")
    is_discontinuous = (
        name in _DISCONTINUOUS.split() or kwargs.get("rounding_mode") or (returns_integers and name == "_to_copy")
    )
    buffers = [buffer for value in operands if (buffer := recorder.buffer_of(value))]
    if (
        is_discontinuous
        and any(buffer.approximate for buffer in buffers)
        and not any(buffer.depends_on_weights for buffer in buffers)
    ):
        raise RefusedError("rounding or comparing a function of the inputs, such as a logarithm, to its last bit")


def guard_integers(recorder: Recorder, name: str, result: Any) -> Any:
    """Return an op's result, with a run-time check of its range if it is a computed integer tensor.

    An integer outside the range of its dtype, or too large for a float, is a fault, which makes every output NaN.
    """
    if not _is_integer_tensor(result) or name in _COPYING.split() or not recorder.buffer_of(result):
        return result
    limits, copy = torch.iinfo(result.dtype), result.clone()
    low, high = max(limits.min, -MAX_EXACT_INTEGER), min(limits.max, MAX_EXACT_INTEGER)
    recorder.write(copy, apply("within", recorder.view(result), low, high))
    return copy
