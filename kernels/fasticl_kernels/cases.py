"""Turns recorded op calls into small test cases that launch the same compiled kernel variants."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import torch

from fasticl_kernels.calls import Call
from fasticl_kernels.examples import OPS, Shape
from fasticl_kernels.philox import Dropout

_MAX_TOKENS = 131  # spans several tiles, the last one partial; for kernels that are not compiled per length
_MAX_SCAN_TOKENS = 16  # the scan's reference implementation is a slow Python loop
_MAX_PARAMETERS = 8192


class Case(NamedTuple):
    """The arguments of `examples.example`, except the device."""

    name: str
    shape: Shape
    dtype: torch.dtype

    def encode(self) -> str:
        return json.dumps([self.name, self.shape._asdict(), str(self.dtype).removeprefix("torch.")])

    @classmethod
    def decode(cls, text: str) -> "Case | None":
        """Reverses `encode`. Returns None if the text is damaged or names no op."""
        try:
            name, sizes, dtype = json.loads(text)
            known = {field: sizes[field] for field in Shape._fields if field in sizes}
            shape = Shape(**known)._replace(drops=tuple(sizes["drops"]))
            return cls(name, shape, getattr(torch, dtype)) if name in OPS else None
        except (ValueError, LookupError, TypeError, AttributeError):
            return None


def cases_like(calls: Iterable[Call], batch: int) -> list[Case]:
    """Returns one case for each distinct kind of call. Each case has two models with `batch` sequences each."""
    cases = dict.fromkeys(_case_like(call, Shape(batch=batch)) for call in calls)
    return [case for case in cases if case.name != "dropout" or case.shape.dropout]


def _reduce_size(size: int, limit: int) -> int:
    """Reduces `size` to about `limit`, which must be a multiple of 16.

    The remainder modulo 16 is kept, because Triton specialises a kernel on whether 16 divides a size.
    """
    return min(size, limit + size % 16)


def _case_like(call: Call, shape: Shape) -> Case:
    name, (first, *rest) = call
    if not any(isinstance(value, Dropout) for value in rest):
        shape = shape._replace(dropout=0)
    if getattr(first, "ndim", 0) == 4:
        shape = shape._replace(length=min(first.shape[2], _MAX_TOKENS), width=first.shape[3])
    match name:
        case "attention":
            return Case(name, shape._replace(width=first.shape[3] // 3, heads=rest[0]), first.dtype)
        case "norm_linear":
            return Case(name, shape, rest[2].dtype)
        case "linear_residual":
            return Case(name, shape, rest[0].dtype)
        case "norm_mlp":
            return Case(name, shape._replace(hidden=rest[2].shape[1], activation=rest[7]), rest[2].dtype)
        case "dropout":
            return Case(name, shape, first.dtype)
        case "flat_blocks":
            heads, hidden, activation, dtype, map_dropout, dropout, _, span = rest
            shape = shape._replace(heads=heads, hidden=hidden, activation=activation, bias=span.qkv_bias)
            return Case(name, shape._replace(drops=(map_dropout is not None, dropout is not None)), dtype)
        case "causal_conv":
            return Case(name, shape._replace(channels=first.shape[3], taps=rest[0].shape[2]), first.dtype)
        case "selective_scan":
            sizes = {
                "length": _reduce_size(first.shape[2], _MAX_SCAN_TOKENS),
                "channels": first.shape[3],
                "states": rest[1].shape[2],
            }
            return Case(name, shape._replace(**sizes), first.dtype)
        case "adamw":
            shape = shape._replace(
                parameters=_reduce_size(first.shape[1], _MAX_PARAMETERS), only_decay=rest[6] is not None
            )
        case "muon":
            shape = shape._replace(width=rest[6])
        case "cap_batch":
            shape = shape._replace(examples=min(rest[5], _MAX_TOKENS), dim=rest[6])
        case "hcg_batch":
            tables, _, examples, prefix = rest[1:5]
            shape = shape._replace(inputs=tables.thresholds.shape[1], rows=tables.classes.shape[2])
            shape = shape._replace(examples=examples, prefix=prefix)
    return Case(name, shape, torch.float32)
