"""Calculates the FLOPs, bytes, launches and H100 time of one GPU step, fused and unfused. Nothing is measured.

The real step runs on tensors that hold no data. A launch is charged once for each of its tensors, however often it
reads them from the cache. Each remaining PyTorch op counts as one launch, fused or not, although torch.compile merges
many of them. The column "Launches, compiled" counts the launches in Inductor's generated code instead. `milliseconds`
explains how the time is estimated. Those last two compile for a GPU, but do not need one.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import fasticl
from bench import inductor
from bench.machine import markdown
from bench.speed import cell_of
from fasticl.backends.gpu.triton_stack import TritonStack
from fasticl.backends.stack import Engine
from fasticl.grid.cell import Cell
from fasticl_kernels import attention, blocks, layers
from fasticl_kernels.examples import OPS
from fasticl_kernels.gpu.ahead import Compiled, compile_launch
from fasticl_kernels.gpu.launch import Launch, record

MODELS = 16
ALL_BUT_ATTENTION = ("norm_linear", "linear_residual", "norm_mlp", "dropout", "adamw")

# An H100 SXM, per second. Memory and tensor cores are taken at 85% and 60% of the data sheet's figures.
PROCESSORS = 132
BYTES, INSTRUCTIONS = 0.85 * 3.35e12, PROCESSORS * 128 * 1.755e9
WGMMA_FLOPS, MMA_FLOPS = 0.6 * 989e12, 0.4 * 989e12  # the older instruction reaches two thirds of the newer one's speed
LAUNCH_SECONDS = 2e-6  # inside a CUDA graph
BUSY_WARPS = 16  # the warps that a multiprocessor needs in order to issue an instruction in every cycle


class Work(NamedTuple):
    """A kernel's work per attention score, per element of the residual stream and per hidden unit, padding included.

    Instructions are per thread, counted from the loops of the sm_90 build at the paper's shape with dropout on.
    """

    score_instructions: float = 0
    stream_instructions: float = 0
    hidden_instructions: float = 0
    score_products: int = 0  # each sums over a head
    stream_products: int = 0  # each sums over the width
    hidden_products: int = 0  # likewise


WORK = {
    "attention_mask": Work(score_instructions=15),
    "attention_forward": Work(score_instructions=27, score_products=2),
    "attention_backward": Work(score_instructions=46, score_products=7),
    "norm_linear_forward": Work(stream_instructions=36, stream_products=3),
    "norm_linear_backward": Work(stream_instructions=45, stream_products=3),
    "linear_residual_forward": Work(stream_instructions=35, stream_products=1),
    "linear_residual_backward": Work(stream_instructions=29, stream_products=1),
    "linear_weights": Work(stream_instructions=8, stream_products=1),
    "norm_mlp_forward": Work(stream_instructions=38, hidden_instructions=8, hidden_products=2),
    "norm_mlp_backward": Work(stream_instructions=59, hidden_instructions=11, hidden_products=3),
    "norm_mlp_weights": Work(hidden_instructions=19, hidden_products=4),
    "block_attention_forward": Work(18, 37, score_products=2, stream_products=4),
    "block_attention_backward": Work(17, 44, score_products=5, stream_products=7),
    "block_mlp_forward": Work(stream_instructions=37, hidden_instructions=8, hidden_products=2),
    "block_mlp_backward": Work(stream_instructions=39, hidden_instructions=11, hidden_products=3),
}


class Count(NamedTuple):
    """The Triton launches and the plain PyTorch ops of one step of a whole stack."""

    kernels: list[Launch]
    plain_bytes: int
    plain_launches: int
    inside_ops: int  # how many of the plain launches happen inside fasticl's ops

    @property
    def bytes_each(self) -> float:
        return (self.plain_bytes + sum(launch.bytes_read + launch.bytes_written for launch in self.kernels)) / MODELS

    @property
    def launches(self) -> int:
        return self.plain_launches + len(self.kernels)


class _Traffic(TorchDispatchMode):
    """Counts the launches and bytes of PyTorch's ops, except those that only create views or allocate."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = self.launches = self.inside_ops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "fasticl":  # call the op's Python function, so that the PyTorch ops inside it are counted
            with self:
                before, out = self.launches, OPDEFS[op.name()]._init_fn(*args, **(kwargs or {}))  # noqa: SLF001
            self.inside_ops += self.launches - before
            return out
        out = op(*args, **(kwargs or {}))
        if op.namespace == "aten" and not op.is_view and not any(word in op.name() for word in ("empty", "view")):
            tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs, out)) if isinstance(leaf, Tensor)]
            self.bytes += sum(min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in tensors)
            self.launches += 1
        return out


def _one_op_dropout(x: Tensor, dropout: Any) -> Tensor:
    """Apply PyTorch's dropout. The reference implementation's Philox in int64 ops would flatter the fused step."""
    return x if dropout is None else torch.native_dropout(x, dropout.rate, True)[0]


def count(cell: Cell, unfused: Sequence[str] = (), whole_blocks: bool = True, models: int = MODELS) -> Count:
    """Count the launches and bytes of one step.

    The ops named in `unfused` are replaced by their reference implementations. If there are any, or if `whole_blocks`
    is false, the blocks run layer by layer.
    """
    stack = TritonStack(Engine("triton", "meta", "bf16", compiled=True), cell, models)
    with ExitStack() as patches:
        if unfused or not whole_blocks:
            patches.enter_context(mock.patch.object(blocks, "takes", return_value=False))
        for module in (attention, layers):
            patches.enter_context(mock.patch.object(module, "dropout_reference", _one_op_dropout))
        for name in unfused:
            definition = _one_op_dropout if name == "dropout" else OPS[name][1]
            patches.enter_context(mock.patch(f"{OPS[name][0].__module__}.{name}", definition))
        with record() as launches, _Traffic() as plain:
            stack.step(stack.buffers)
    return Count(launches, plain.bytes, plain.launches, plain.inside_ops)


def compiled_launches(cell: Cell) -> int:
    """Count a step's launches on a GPU: those in torch.compile's generated code, and those of fasticl's ops."""
    counted = count(cell)
    with inductor.pretending(90):
        code = inductor.generated_code(TritonStack(Engine("triton", "cpu", "bf16", compiled=True), cell, 120))
    return len(inductor.launches_in(code)) + len(counted.kernels) + counted.inside_ops


def gflops(cell: Cell, fused: bool, whole_blocks: bool = True) -> float:
    """Return the GFLOP of one model-step, counting only matrix products.

    Fused attention skips the upper triangle, and the fused backward passes recompute parts of the forward pass.
    """
    T, D, hidden = cell.layout.tokens, cell["width"], cell["width"] * cell["mlp_ratio"]
    dense, attending = 3 * T * (4 * D * D + 2 * D * hidden), 6.0 * D * T * T
    if fused:
        dense += 3 * T * D * hidden  # up twice more, and down's gradient once
        dense += 3 * T * D * D if whole_blocks else 0  # qkv once more
        attending = (7 if whole_blocks else 9) * D * T * (T + 1) / 2
    return 2 * cell["batch"] * cell["layers"] * (dense + attending) / 1e9


def _arithmetic(cell: Cell, launch: Launch) -> tuple[float, float]:
    """Return a launch's instructions and tensor-core FLOPs, for the whole stack."""
    work, constants, D, T = WORK.get(launch.name, Work()), launch.constants, cell["width"], cell.layout.tokens
    block, sequences = constants.get("BLOCK", 32), MODELS * cell["batch"]
    tiles = math.ceil(T / block)
    scores = sequences * cell["heads"] * tiles * (tiles + 1) / 2 * block**2
    rows = sequences * (tiles * block if "TILES" in constants else T)
    stream, hidden = rows * (constants["N"] if launch.name == "linear_weights" else D), rows * D * cell["mlp_ratio"]
    instructions = (
        scores * work.score_instructions + stream * work.stream_instructions + hidden * work.hidden_instructions
    )
    products = scores * work.score_products * constants.get("BLOCK_HEAD", 0)
    return instructions, 2 * (products + D * (stream * work.stream_products + hidden * work.hidden_products))


def _seconds(cell: Cell, launch: Launch, compiled: Compiled) -> float:
    """Estimate the time of one launch, as `milliseconds` describes."""
    warps = launch.constants.get("num_warps", 4)
    by_registers = 65_536 // (32 * warps * math.ceil(compiled.registers / 8) * 8)
    resident = min(by_registers, 228 * 1024 // (compiled.shared_bytes + 1024), 64 // warps, 32)
    each = math.ceil(launch.grid[0] / PROCESSORS)  # programs on the busiest multiprocessor
    resident = min(resident, each)
    instructions, flops = _arithmetic(cell, launch)
    times = (
        (launch.bytes_read + launch.bytes_written) / BYTES,
        flops / (WGMMA_FLOPS if "wgmma" in compiled.ptx else MMA_FLOPS),
        instructions / INSTRUCTIONS / min(1, resident * warps / BUSY_WARPS),
    )
    return (max(times) + (sum(times) - max(times)) / resident) * each * PROCESSORS / launch.grid[0]


def milliseconds(
    cell: Cell, counted: Count, compiler: Callable[[Launch, int], Compiled] = compile_launch
) -> dict[str, float]:
    """Estimate one model's share of a step on an H100, by kernel. The estimate serves only to compare designs.

    A kernel has three times: for memory, for the tensor cores, and for other instructions, including exp. The longest
    counts in full. The other two overlap with it only when other programs run on the same multiprocessor, so they are
    divided by the number of programs that its registers and shared memory can hold, and then added. Too few warps slow
    the instructions down, and unused multiprocessors slow the whole kernel down.

    Plain PyTorch's ops cost only their bytes. Every model is assumed to have its own seed, and so its own dropout
    masks.
    """
    seconds = {"plain PyTorch": counted.plain_bytes / BYTES, "launches": counted.launches * LAUNCH_SECONDS}
    builds: dict[str, Compiled] = {}
    for launch in counted.kernels:
        variant = f"{launch.name}{launch.constants}"
        if variant not in builds:
            builds[variant] = compiler(launch, 90)
        seconds[launch.name] = seconds.get(launch.name, 0) + _seconds(cell, launch, builds[variant])
    return {name: 1000 * time / MODELS for name, time in seconds.items()}


def main() -> None:
    cell = cell_of("cap-paper")
    whole, by_layer = count(cell), count(cell, whole_blocks=False)
    times = [milliseconds(cell, counted) for counted in (whole, by_layer)]
    steps = [
        ("Fused, whole blocks", gflops(cell, True), whole, f"{sum(times[0].values()):.2f}"),
        ("Fused, layer by layer", gflops(cell, True, False), by_layer, f"{sum(times[1].values()):.2f}"),
        ("Unfused", gflops(cell, False), count(cell, ["attention", *ALL_BUT_ATTENTION]), ""),
        ("Unfused except attention", gflops(cell, False), count(cell, ALL_BUT_ATTENTION), ""),
    ]
    rows = [
        [
            name,
            f"{flops:.0f}",
            f"{c.bytes_each / 1e6:,.0f}",
            f"{c.launches:,}",
            f"{c.bytes_each / whole.bytes_each:.1f}x",
            ms,
        ]
        for name, flops, c, ms in steps
    ]
    head = [
        "Step",
        "GFLOP per model",
        "MB moved per model",
        "Launches per stack",
        "Bytes, relative to fused",
        "H100 ms per model",
    ]
    print(f"Calculated, not measured: the paper's cap transformer in bf16, in a stack of {MODELS}\n")
    print(markdown(head, rows), end="\n\n")

    names = sorted({name for each in times for name, ms in each.items() if ms >= 0.005})
    rows = [[name, *(f"{each[name]:.3f}" if name in each else "" for each in times)] for name in names]
    print(markdown(["Calculated H100 ms per model", "Whole blocks", "Layer by layer"], rows), end="\n\n")

    rows = []
    for preset in ("laptop", "small"):
        (cell,) = fasticl.Grid(preset=preset).cells
        moved, launches = count(cell).bytes_each, compiled_launches(cell)
        rows.append(
            [preset, f"{moved / 1e6:.1f}", str(launches), str(math.ceil(launches * LAUNCH_SECONDS * BYTES / moved))]
        )
    head = [
        "Preset, with Muon",
        "MB moved per model",
        "Launches, compiled",
        "Stack size at which memory traffic takes longer than launches",
    ]
    print(markdown(head, rows), end="\n\n")

    (user_cell,) = fasticl.Grid(f"{Path(__file__).parents[1]}/docs/examples/my_cap.py:MyCap", preset="laptop").cells
    rows = [[str(models), str(count(user_cell, models=models).launches)] for models in (2, 120, 2000)]
    print(markdown(["Cells of a user-defined task", "Launches per stack"], rows))


if __name__ == "__main__":
    main()
