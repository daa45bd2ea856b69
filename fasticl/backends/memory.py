"""How much memory a cell needs, and so how many models go in a stack."""

import psutil
import torch

from fasticl.backends.stack import Engine, block_steps, step_numbers
from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.tasks.prompts import LARGEST_ONE_HOT

SMALLER = "Lower --width, --layers, --examples or --batch."
# A stack whose residual stream has this many numbers keeps a GPU busy. A larger one only slows its checkpoints.
_GPU_STREAM = 1 << 25
_CPU_STACK_BYTES = 1 << 28


def _ends(engine: Engine, cell: Cell) -> int:
    """The numbers at a model's two ends, for one sequence."""
    layout = cell.layout
    features = layout.features if not layout.symbols or layout.features <= LARGEST_ONE_HOT else 1
    return layout.tokens * features + (len(layout.reads) if engine.backend == "cpu" else layout.tokens) * layout.outputs


def model_bytes(engine: Engine, cell: Cell) -> int:
    """An estimate, on the high side, of one model's memory in training."""
    kept = cell.model.activations + 3 * _ends(engine, cell)
    # The CPU kernel works on 16 sequences at a time. Fused kernels keep under half of what plain PyTorch does.
    sequences = {"cpu": 8.0, "triton": cell["batch"] / 2}.get(engine.backend, cell["batch"])
    data = (block_steps(engine, cell) + 2) * step_numbers(cell)  # the prompts that are drawn ahead, and their making
    return int(4 * (kept * sequences + data + 10 * cell.model.size + 2 * cell["steps"]))


def test_bytes(cell: Cell) -> int:
    """A test holds one chunk of prompts at a time, and a few numbers for each prompt."""
    chunk = min(cell["test_prompts"], cell.layout.test_chunk)
    return 32 * chunk * cell.layout.numbers + 48 * cell["test_prompts"]


def free_bytes(engine: Engine) -> int:
    if engine.device == "cpu":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()


def stack_size(engine: Engine, cell: Cell, cells: int) -> int:
    """Models in a stack, evened out so that the last stack is as full as it can be."""
    if engine.backend in ("cpu", "plain"):
        return 1  # a thread takes a whole model
    each = model_bytes(engine, cell)
    width = dict(cell.model.settings).get("width")
    busy = _GPU_STREAM // (cell["batch"] * cell.layout.tokens * (width if isinstance(width, int) and width else 32))
    most = min(int(0.7 * free_bytes(engine)) // each, busy if engine.device == "cuda" else _CPU_STACK_BYTES // each)
    stacks = -(-cells // max(most, 1))
    return -(-cells // stacks)


def check_memory(engine: Engine, cell: Cell) -> None:
    needed, free = model_bytes(engine, cell), free_bytes(engine)
    if needed > 2 * free:  # the estimate is rough, so only a clear miss is refused
        raise SettingsError(
            f"One model needs about {needed / 1e9:,.0f} GB, and {free / 1e9:,.0f} GB are free. {SMALLER}"
        )
