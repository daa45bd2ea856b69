"""Launching a kernel, or only recording the launch when its tensors hold no data."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor


class Launch(NamedTuple):
    """One launch. The byte counts take each tensor once, however often the programs read it from cache."""

    name: str
    grid: tuple[int]
    bytes_read: int
    bytes_written: int
    kernel: Any
    arguments: tuple[Any, ...]  # with each tensor replaced by its dtype
    constants: dict[str, Any]  # compile-time arguments, num_warps and num_stages

    @property
    def variant(self) -> Hashable:
        """Equal for launches that Triton serves with one build, which knows whole numbers only as it says here."""
        options = getattr(self.kernel, "kwargs", vars(self.kernel))  # the interpreter keeps them apart

        def known(value: Any, name: str) -> Any:
            if not isinstance(value, int):
                return float if isinstance(value, float) else value
            is_general = name in (options["do_not_specialize"] or ())
            return value < 2**31, is_general or (value == 1, value % 16 == 0)

        return self.name, *map(known, self.arguments, self.kernel.arg_names), *self.constants.items()


class Strided(NamedTuple):
    """A view [M, S] that a kernel reads where it lies. The kernel must take its stride, and assume no alignment."""

    view: Tensor


# Not thread-local: autograd runs a GPU's backward pass on its own thread.
_recordings: dict[int, tuple[list[Launch], bool]] = {}


@contextmanager
def record(dry: bool = False) -> Iterator[list[Launch]]:
    """Collect the launches made inside the block. If `dry`, or on meta or fake tensors, none of them runs."""
    launches: list[Launch] = []
    _recordings[id(launches)] = launches, dry
    try:
        yield launches
    finally:
        del _recordings[id(launches)]


def launch(
    kernel: Any, programs: int, reads: Sequence[Tensor | Strided | None], writes: Sequence[Tensor],
    *scalars: float, updates: Sequence[Tensor] = (), **constants: Any,
) -> None:  # fmt: skip
    """Call `kernel(*reads, *updates, *writes, *scalars, **constants)` on a flat grid.

    Only a grid's first axis may pass 65,535. The model is always the slowest part of a program's number.
    """
    inputs = [None if tensor is None else _packed(tensor) for tensor in reads]
    outputs = [*updates, *writes]
    constants["enable_fp_fusion"] = True  # Triton's default differs between versions
    arguments = (*inputs, *outputs, *scalars)
    for launches, _ in _recordings.values():
        types = tuple(value.dtype if isinstance(value, Tensor) else value for value in arguments)
        moved = _bytes([*inputs, *updates]), _bytes(outputs)
        launches.append(Launch(kernel.__name__.lstrip("_"), (programs,), *moved, kernel, types, constants))

    device = outputs[0].device
    has_no_data = outputs[0].untyped_storage().device.type == "meta"  # true of fake tensors too
    if has_no_data or any(dry for _, dry in _recordings.values()):
        return
    if not isinstance(kernel, triton.JITFunction):
        if any(isinstance(value, Tensor) and value.dtype == torch.bfloat16 for value in arguments):
            raise ValueError("Triton's interpreter has no bfloat16. Use float32 or float16 under TRITON_INTERPRET=1.")
    elif device.type != "cuda":
        raise ValueError(
            f"Triton kernels take CUDA tensors, and these are on {device}. Move them, call the op's `_reference` "
            "twin, or set TRITON_INTERPRET=1 before Triton is imported."
        )
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[(programs,)](*arguments, **constants)


def operator(function: Callable[..., Any], mutates: Sequence[str] = ()) -> Any:
    """Register `function` as `torch.ops.fasticl.<its name>`.

    It is its own fake implementation, since `launch` skips fake tensors: traced and real strides cannot differ.
    """
    op = torch.library.custom_op(f"fasticl::{function.__name__}", function, mutates_args=mutates)
    op.register_fake(function)
    return op


def blocks(size: int, block: int) -> int:
    """How many blocks cover `size`."""
    return (size + block - 1) // block


def padded(size: int, least: int = 16) -> int:
    """The power of two that holds `size`. A matrix product needs each axis to be at least 16."""
    return max(least, 1 << (int(size) - 1).bit_length())


def _packed(tensor: Tensor | Strided) -> Tensor:
    """Contiguous and 16-byte aligned. Triton compiles a slower variant for each pointer that is not aligned."""
    if isinstance(tensor, Strided):
        return tensor.view
    if tensor.is_contiguous() and tensor.storage_offset() * tensor.element_size() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _bytes(tensors: Sequence[Tensor | None]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor is not None)
