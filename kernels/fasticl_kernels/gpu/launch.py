"""Launches kernels and records the launches. On meta or fake tensors, a launch is only recorded."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor


class Launch(NamedTuple):
    """A recorded kernel launch. The byte counts include each tensor once, however often the programs reread it."""

    name: str
    grid: tuple[int]
    bytes_read: int
    bytes_written: int
    kernel: Any
    arguments: tuple[Any, ...]  # with each tensor replaced by its dtype
    constants: dict[str, Any]  # compile-time arguments, num_warps and num_stages

    @property
    def variant(self) -> Hashable:
        """A key that is equal for launches that share one compiled kernel.

        Triton specialises an integer argument on whether it fits in 32 bits and, unless it is in `do_not_specialize`,
        on whether it is 1 and whether 16 divides it.
        """
        options = getattr(self.kernel, "kwargs", vars(self.kernel))  # the interpreter stores them in `kwargs`

        def specialisation(value: Any, name: str) -> Any:
            if not isinstance(value, int):
                return float if isinstance(value, float) else value
            is_general = name in (options["do_not_specialize"] or ())
            return value < 2**31, is_general or (value == 1, value % 16 == 0)

        return self.name, *map(specialisation, self.arguments, self.kernel.arg_names), *self.constants.items()


class Strided(NamedTuple):
    """Marks a view [M, S] that `launch` must not copy. The kernel must take its stride and assume no alignment."""

    view: Tensor


# Not thread-local: autograd runs a GPU's backward pass on its own thread.
_recordings: dict[int, tuple[list[Launch], bool]] = {}


@contextmanager
def record(dry: bool = False) -> Iterator[list[Launch]]:
    """Records the kernel launches made inside a `with` block.

    Args:
        dry: Whether to record the launches without running them. They never run on meta or fake tensors.

    Returns:
        A context manager that yields a list, to which each `Launch` is appended.
    """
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
    """Calls `kernel(*reads, *updates, *writes, *scalars, **constants)` on a one-dimensional grid of `programs`.

    The grid is flat because only its first axis may exceed 65,535. The model is always the slowest-varying part of a
    program's id.
    """
    inputs = [None if tensor is None else _aligned(tensor) for tensor in reads]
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
            "version, or set TRITON_INTERPRET=1 before Triton is imported."
        )
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[(programs,)](*arguments, **constants)


def operator(function: Callable[..., Any], mutates: Sequence[str] = ()) -> Any:
    """Registers `function` as `torch.ops.fasticl.<its name>`.

    The function also serves as its own fake implementation, since `launch` skips fake tensors. Traced and real outputs
    therefore always have the same strides.
    """
    op = torch.library.custom_op(f"fasticl::{function.__name__}", function, mutates_args=mutates)
    op.register_fake(function)
    return op


def blocks(size: int, block: int) -> int:
    """Returns the number of blocks of size `block` that cover `size`."""
    return (size + block - 1) // block


def padded(size: int, minimum: int = 16) -> int:
    """Rounds `size` up to a power of two of at least `minimum`. Each axis of a matrix product must be at least 16."""
    return max(minimum, 1 << (int(size) - 1).bit_length())


def _aligned(tensor: Tensor | Strided) -> Tensor:
    """Returns a contiguous, 16-byte aligned tensor. Triton compiles a slower variant for each unaligned pointer."""
    if isinstance(tensor, Strided):
        return tensor.view
    if tensor.is_contiguous() and tensor.storage_offset() * tensor.element_size() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _bytes(tensors: Sequence[Tensor | None]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor is not None)
