"""The FLOPs, bytes and launches of one paper-shape GPU step, fused against unfused. Calculated, not measured.

The real step is run on tensors that hold no data. A launch is charged for each of its tensors once, however often
it reads them from cache. Plain PyTorch's remaining ops count one launch each on both sides, though torch.compile
merges many.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from bench.machine import markdown
from bench.speed import cell_of
from fasticl.cell import Cell
from fasticl.training.engines import Engine
from fasticl.training.torch_stack import TorchStack
from fasticl_kernels import attention, layers
from fasticl_kernels.gpu.launch import record

MODELS = 16


class Count(NamedTuple):
    bytes_each: float  # for one model
    launches: int  # for the whole stack


class _Traffic(TorchDispatchMode):
    """Counts PyTorch's own ops. Those that only view or allocate move nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = self.launches = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        if op.namespace == "aten" and not op.is_view and not any(word in op.name() for word in ("empty", "view")):
            tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs, out)) if isinstance(leaf, Tensor)]
            self.bytes += sum(min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in tensors)
            self.launches += 1
        return out


@contextmanager
def _fused_attention_only() -> Iterator[None]:
    """Stands in for scaled_dot_product_attention, which moves the same tensors as our kernel."""
    with mock.patch.object(attention, "attention_reference", attention.attention):
        yield


def _one_op_dropout(x: Tensor, dropout: Any) -> Tensor:
    """PyTorch's own: the definition's Philox in int64 ops would flatter the fused side."""
    return x if dropout is None else torch.native_dropout(x, dropout.rate, True)[0]


def count(cell: Cell, backend: str, fused_attention: bool = False) -> Count:
    stack = TorchStack(Engine(backend, "cpu", "bf16"), cell, MODELS)
    buffers = [torch.empty_like(buffer, device="meta") for buffer in stack.buffers()]
    with (
        mock.patch.object(attention, "dropout_reference", _one_op_dropout),
        mock.patch.object(layers, "dropout_reference", _one_op_dropout),
        _fused_attention_only() if fused_attention else nullcontext(),
        record() as launches,
        _Traffic() as plain,
    ):
        stack.step(*buffers)
    moved = plain.bytes + sum(launch.bytes_read + launch.bytes_written for launch in launches)
    return Count(moved / MODELS, plain.launches + len(launches))


def gflops(cell: Cell, fused: bool) -> float:
    """Matrix products only. Fused attention skips the upper triangle; both fused backward passes recompute."""
    T, D, hidden = cell.layout.tokens, cell["width"], cell["width"] * cell["mlp_ratio"]
    dense = T * (3 * (4 * D * D + 2 * D * hidden) + fused * 3 * D * hidden)  # up twice more, down's gradient once
    attending = 9 * D * T * (T + 1) / 2 if fused else 6 * D * T * T
    return 2 * cell["batch"] * cell["layers"] * (dense + attending) / 1e9


def main() -> None:
    cell = cell_of("cap-paper")
    fused = count(cell, "triton")
    rows = [
        [name, f"{gflops(cell, is_fused):.0f}", f"{c.bytes_each / 1e6:,.0f}", f"{c.launches:,}",
         f"{c.bytes_each / fused.bytes_each:.1f}x"]
        for name, is_fused, c in (
            ("Fused", True, fused),
            ("Unfused", False, count(cell, "reference")),
            ("Unfused but for attention", False, count(cell, "reference", fused_attention=True)),
        )
    ]  # fmt: skip
    print(f"Calculated, not measured: the paper's cap transformer in bf16, in a stack of {MODELS}\n")
    print(markdown(["Step", "GFLOP a model", "MB moved a model", "Launches a stack", "Bytes over fused"], rows))


if __name__ == "__main__":
    main()
