"""Keeps the compiler exact where PyTorch is. It holds whole numbers in floats, and rounds some functions otherwise."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fasticl.backends.compiler.recorder import Recorder, RefusedError
from fasticl.backends.compiler.values import apply

MAX_EXACT_INTEGER = 1 << 23  # up to here a float holds every whole number, and every sum and quotient of two
_STEPS = "floor ceil trunc round sign floor_divide remainder gt ge lt le eq ne argmax argmin"
_ONLY_MOVE = "clone copy cat stack repeat flip gather index index_select embedding where constant_pad_nd"


def _is_whole(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


def _is_small(exponent: Any) -> bool:
    return isinstance(exponent, int) and 1 <= exponent <= 4


def refuse_inexact(recorder: Recorder, name: str, result: Any, arguments: Any, named: Any) -> None:
    """What the traced prompt shows already."""
    given = tree_leaves((arguments, named))
    made_whole = _is_whole(result)
    if made_whole and (name in ("mm", "bmm", "addmm") or (name == "pow" and not _is_small(arguments[1]))):
        raise RefusedError(f"{name} on integers")
    if made_whole or (any(map(_is_whole, given)) and getattr(result, "dtype", None) == torch.bool):
        numbers = [torch.as_tensor(value) for value in (*given, result) if type(value) is int or _is_whole(value)]
        if any(values.numel() and values.double().abs().max() > MAX_EXACT_INTEGER for values in numbers):
            raise RefusedError(f"whole numbers past {MAX_EXACT_INTEGER:,}")
    is_step = name in _STEPS.split() or named.get("rounding_mode") or (made_whole and name == "_to_copy")
    buffers = [buffer for value in given if (buffer := recorder.buffer_of(value))]
    if is_step and any(buffer.rough for buffer in buffers) and not any(buffer.weighted for buffer in buffers):
        raise RefusedError("rounding or comparing a function of the inputs, such as a logarithm, to its last bit")


def guarded(recorder: Recorder, name: str, result: Any) -> Any:
    """A whole number that leaves its range on another prompt is a fault, which makes every output NaN."""
    if not _is_whole(result) or name in _ONLY_MOVE.split() or not recorder.buffer_of(result):
        return result
    limits, copy = torch.iinfo(result.dtype), result.clone()
    low, high = max(limits.min, -MAX_EXACT_INTEGER), min(limits.max, MAX_EXACT_INTEGER)
    recorder.write(copy, apply("within", recorder.view(result), low, high))
    return copy
