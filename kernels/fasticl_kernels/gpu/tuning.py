"""Default tile sizes. They, and so the order of every sum, depend on one model's shape and never on the stack's size.

The defaults come from the compiler's report: they are the largest tiles that fit in sm_89's 99 KB of shared memory and
spill no register at width 128. An fp32 product runs without tensor cores and keeps its operands in registers, so it
gets smaller tiles. On a GPU, `autotune` may replace the defaults.

After changing them, run `python -m tests.kernels.gpu.compile_report`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from fasticl_kernels.gpu.launch import blocks, padded

Tiles = dict[str, Any]
tuned: dict[str, Tiles] = {}  # the tiles that `autotune` adopted, keyed by the tile function's name and arguments
_recordings: dict[int, dict[str, Tiles]] = {}

# Maps a padded width to (BLOCK_ROWS, BLOCK_N, warps, stages). Widths below 64 use the entry for 64.
_Table = dict[int, tuple[int, int, int, int]]
_FP32: _Table = {64: (32, 16, 4, 2), 128: (32, 16, 8, 2), 256: (16, 16, 8, 2), 512: (16, 16, 8, 1)}
_HALF: dict[str, _Table] = {
    "linear": {64: (64, 32, 4, 2), 128: (64, 64, 8, 3), 256: (64, 32, 8, 3), 512: (16, 32, 8, 2)},
    "mlp": {64: (64, 32, 4, 2), 128: (128, 32, 8, 3), 256: (64, 32, 8, 2), 512: (16, 16, 8, 2)},
    "mlp_backward": {64: (64, 32, 4, 2), 128: (128, 32, 8, 3), 256: (64, 32, 8, 2), 512: (16, 16, 8, 1)},
    "block_mlp": {64: (64, 32, 4, 2), 128: (128, 32, 8, 3)},
    "block_mlp_backward": {64: (64, 32, 4, 2), 128: (128, 32, 8, 3), 256: (64, 32, 8, 2)},
    "mlp_weights": {64: (32, 64, 4, 2), 128: (32, 64, 4, 3), 256: (32, 32, 8, 2), 512: (16, 16, 8, 1)},
}
SPANS = 8
_ALL_REGISTERS = {"maxnreg": 255}  # by default, ptxas spills in some kernels to fit more programs on a multiprocessor


@contextmanager
def record_choices() -> Iterator[dict[str, Tiles]]:
    """Yields a dict that collects each call of a tile function inside the `with` block, with its default tiles."""
    defaults: dict[str, Tiles] = {}
    _recordings[id(defaults)] = defaults
    try:
        yield defaults
    finally:
        del _recordings[id(defaults)]


def _tunable(default: Callable[..., Tiles]) -> Callable[..., Tiles]:
    @wraps(default)
    def choose(*sizes: Any) -> Tiles:
        choice, tiles = f"{default.__name__}{sizes}", default(*sizes)
        for defaults in _recordings.values():
            defaults[choice] = tiles
        return tuned.get(choice, tiles)

    return choose


@_tunable
def layer_tiles(kind: str, width: int, dtype: torch.dtype, gelu: bool = False) -> Tiles:
    """Launch constants of a kernel whose tiles hold whole rows of the residual stream."""
    block_d = padded(width)
    rows, block_n, warps, stages = (_FP32 if dtype == torch.float32 else _HALF[kind])[max(block_d, 64)]
    # GELU's derivative needs more registers, so it uses the smaller tiles of the next width.
    if gelu and block_d == 128 and dtype != torch.float32:
        rows, block_n, warps, stages = _HALF[kind][256]
    if dtype == torch.float32 and kind == "mlp_weights":
        rows = 16  # this kernel's two weight-gradient products sum over the rows
    tiles = {"BLOCK_ROWS": rows, "BLOCK_N": block_n, "BLOCK_D": block_d, "num_warps": warps, "num_stages": stages}
    return tiles | _ALL_REGISTERS if block_d > 128 else tiles


@_tunable
def weight_tiles(outputs: int, inputs: int, dtype: torch.dtype) -> Tiles:
    """Launch constants of the kernel that sums a weight's gradient over rows."""
    rows, max_block = (16, 64) if dtype == torch.float32 else (32, 128)
    block_n, block_k = min(padded(outputs), max_block), min(padded(inputs), max_block)
    warps = 8 if block_n == block_k == max_block else 4
    return {"BLOCK_ROWS": rows, "BLOCK_N": block_n, "BLOCK_K": block_k, "num_warps": warps, "num_stages": 3}


def span_rows(rows: int, spans: int = SPANS) -> int:
    """Returns the size of a span: the rows over which one program sums a weight's gradient.

    There are few spans, because each one writes a whole fp32 matrix of partial sums.
    """
    return max(256, blocks(rows, spans * 64) * 64)


@_tunable
def sequence_tiles(direction: str, length: int, width: int, head_size: int, dtype: torch.dtype) -> Tiles:
    """Launch constants of the kernels in which a program owns a whole sequence.

    The smallest matrix product on an H100 takes 64 tokens on 4 warps.
    """
    block, warps = (32, 4) if dtype == torch.float32 else (32, 2) if length <= 32 else (64, 4)
    # The backward pass has no spare registers for prefetching the next head's weights.
    block_n, stages = (64, 1) if direction == "backward" else (32, 2)
    tiles = {"BLOCK": block, "BLOCK_ROWS": 32, "BLOCK_N": min(padded(width), block_n)}
    sizes = {"BLOCK_HEAD": padded(head_size), "BLOCK_D": padded(width)}
    return tiles | sizes | {"num_warps": warps, "num_stages": stages}


@_tunable
def attention_tiles(head_size: int, dtype: torch.dtype) -> Tiles:
    """Launch constants of attention.

    With small heads the softmax is the bottleneck, and small tiles waste less of it above the diagonal.
    """
    block_head = padded(head_size)  # BLOCK must divide 32, the keys in one word of the dropout mask
    if dtype == torch.float32:
        block, warps, stages = (32, 4, 1) if block_head <= 16 else (16, 8, 1)
    elif block_head <= 32:
        block, warps, stages = 32, 2, 2
    else:
        block, warps, stages = {64: (32, 2, 2), 128: (32, 4, 2), 256: (16, 4, 1)}[block_head]
    tiles = {"BLOCK": block, "BLOCK_HEAD": block_head, "num_warps": warps, "num_stages": stages}
    return tiles | _ALL_REGISTERS if dtype == torch.float32 and block_head <= 16 else tiles
