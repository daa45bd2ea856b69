"""How much memory a cell needs, and so how many models go in a stack."""

import gc
from collections.abc import Callable
from typing import TypeVar

import psutil
import torch

from fasticl.backends.stack import Engine, block_steps, step_numbers
from fasticl.errors import BackendError, SettingsError
from fasticl.grid.cell import Cell
from fasticl.stacking.model_spec import ModelSpec
from fasticl.tasks.prompts import MAX_ONE_HOT
from fasticl.tasks.training_set import set_numbers

T = TypeVar("T")
SMALLER = "Lower --width, --layers, --examples or --batch."
# A stack whose residual stream has this many numbers keeps a GPU busy. A larger one only slows its checkpoints.
_GPU_STREAM = 1 << 25
_CPU_STACK_BYTES = 1 << 28
_TEST_PIECE_NUMBERS = 1 << 22  # that a stack's test may make at a time for each model, if its batch is smaller


def _ends(engine: Engine, cell: Cell) -> int:
    """The numbers at a model's two ends, for one sequence."""
    layout = cell.layout
    features = layout.features if not layout.symbols or layout.features <= MAX_ONE_HOT else 1
    return layout.tokens * features + (len(layout.reads) if engine.backend == "cpu" else layout.tokens) * layout.outputs


def model_bytes(engine: Engine, cell: Cell) -> int:
    """An estimate, on the high side, of one model's memory in training."""
    kept = cell.model.info.activations + 3 * _ends(engine, cell)
    # The CPU kernel works on 16 sequences at a time. Fused kernels keep under half of what plain PyTorch does.
    sequences = {"cpu": 8.0, "triton": cell["batch"] / 2}.get(engine.backend, cell["batch"])
    data = (block_steps(cell) + 2) * step_numbers(cell)  # the prompts that are drawn ahead, and their making
    data += 2 * set_numbers(cell.layout, cell.train_prompts or 0)
    return int(4 * (kept * sequences + data + 10 * cell.model.size + 2 * cell["steps"]))


def evaluation_bytes(cell: Cell) -> int:
    """A test holds one chunk of prompts at a time, and a few numbers for each prompt."""
    chunk = min(cell["test_prompts"], cell.layout.test_chunk)
    return 32 * chunk * cell.layout.numbers + 48 * cell["test_prompts"]


def evaluation_piece_size(model: ModelSpec, batch: int) -> int:
    """How many prompts a test of a whole stack gives each model at a time."""
    return max(batch, _TEST_PIECE_NUMBERS // model.info.activations)


def free_bytes(engine: Engine) -> int:
    if engine.device == "cpu":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()


def stacked_evaluation_bytes(cell: Cell) -> int:
    """What each model adds to a test of a whole stack. Small tests are joined, up to a chunk."""
    return evaluation_bytes(cell) + 12 * cell.layout.test_chunk * cell.layout.numbers + _TEST_PIECE_NUMBERS


def stack_size(engine: Engine, cell: Cell, cells: int) -> int:
    """Models in a stack, evened out so that the last stack is as full as it can be."""
    if engine.backend in ("cpu", "plain"):
        return 1  # a thread takes a whole model
    each = model_bytes(engine, cell)
    width = dict(cell.model.settings).get("width")
    busy = _GPU_STREAM // (cell["batch"] * cell.layout.tokens * (width if isinstance(width, int) and width else 32))
    fit = int(0.7 * free_bytes(engine)) // (each + stacked_evaluation_bytes(cell))
    most = min(fit, busy if engine.device == "cuda" else _CPU_STACK_BYTES // each)
    stacks = -(-cells // max(most, 1))
    return -(-cells // stacks)


def check_memory(engine: Engine, cell: Cell) -> None:
    needed, free = model_bytes(engine, cell), free_bytes(engine)
    if needed > 2 * free:  # the estimate is rough, so only a clear miss is refused
        raise SettingsError(
            f"One model needs about {needed / 1e9:,.0f} GB, and {free / 1e9:,.0f} GB are free. {SMALLER}"
        )


def is_out_of_memory(error: BaseException | None) -> bool:
    """The compiler wraps what it meets while tuning, so the whole chain of causes is searched."""
    if error is None:
        return False
    plain = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
    return plain or is_out_of_memory(error.__cause__ or error.__context__)


def halve_on_out_of_memory(size: int, work: Callable[[int], T], log: Callable[[str], None]) -> T:
    """Calls `work` with a size of stack, and again with half of it for as long as that runs out of memory."""
    while True:
        try:
            return work(size)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep the old stack's tensors alive.
        if size == 1:
            raise BackendError(f"Even one model does not fit in memory. {SMALLER}")
        size //= 2
        gc.collect()
        torch.cuda.empty_cache()
        log(f"Out of memory: going on from the last checkpoints with stacks of {size}.")
