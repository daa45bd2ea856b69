"""The FLOPs, bytes and launches of one paper-shape GPU step, fused against unfused. Calculated, not measured.

The real step is run on tensors that hold no data. A launch is charged for each of its tensors once, however often
it reads them from cache. Plain PyTorch's remaining ops count one launch each on both sides, though torch.compile
merges many.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from bench.machine import markdown
from bench.speed import cell_of
from fasticl.backends.stack import Engine
from fasticl.backends.triton import TritonStack
from fasticl.grid.cell import Cell
from fasticl_kernels import attention, layers
from fasticl_kernels.examples import OPS
from fasticl_kernels.gpu.launch import record

MODELS = 16
ALL_BUT_ATTENTION = ("norm_linear", "linear_residual", "norm_mlp", "dropout", "adamw")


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


def _one_op_dropout(x: Tensor, dropout: Any) -> Tensor:
    """PyTorch's own: the definition's Philox in int64 ops would flatter the fused side."""
    return x if dropout is None else torch.native_dropout(x, dropout.rate, True)[0]


def count(cell: Cell, unfused: Sequence[str] = ()) -> Count:
    """With the ops in `unfused` replaced by their definitions."""
    stack = TritonStack(Engine("triton", "meta", "bf16"), cell, MODELS)
    with ExitStack() as patches:
        for module in (attention, layers):
            patches.enter_context(mock.patch.object(module, "dropout_reference", _one_op_dropout))
        for name in unfused:
            definition = _one_op_dropout if name == "dropout" else OPS[name][1]
            patches.enter_context(mock.patch(f"{OPS[name][0].__module__}.{name}", definition))
        with record() as launches, _Traffic() as plain:
            stack.step(stack.buffers)
    moved = plain.bytes + sum(launch.bytes_read + launch.bytes_written for launch in launches)
    return Count(moved / MODELS, plain.launches + len(launches))


def gflops(cell: Cell, fused: bool) -> float:
    """Matrix products only. Fused attention skips the upper triangle; both fused backward passes recompute."""
    T, D, hidden = cell.layout.tokens, cell["width"], cell["width"] * cell["mlp_ratio"]
    dense = T * (
        3 * (4 * D * D + 2 * D * hidden) + (3 * D * hidden if fused else 0)
    )  # up twice more, down's gradient once
    attending = 9 * D * T * (T + 1) / 2 if fused else 6 * D * T * T
    return 2 * cell["batch"] * cell["layers"] * (dense + attending) / 1e9


def main() -> None:
    cell = cell_of("cap-paper")
    fused = count(cell)
    rows = [
        [name, f"{gflops(cell, is_fused):.0f}", f"{c.bytes_each / 1e6:,.0f}", f"{c.launches:,}",
         f"{c.bytes_each / fused.bytes_each:.1f}x"]
        for name, is_fused, c in (
            ("Fused", True, fused),
            ("Unfused", False, count(cell, ["attention", *ALL_BUT_ATTENTION])),
            ("Unfused but for attention", False, count(cell, ALL_BUT_ATTENTION)),
        )
    ]  # fmt: skip
    print(f"Calculated, not measured: the paper's cap transformer in bf16, in a stack of {MODELS}\n")
    print(markdown(["Step", "GFLOP a model", "MB moved a model", "Launches a stack", "Bytes over fused"], rows))


if __name__ == "__main__":
    main()
