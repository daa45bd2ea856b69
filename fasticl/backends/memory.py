"""Estimates how much memory a cell needs, and from that how many models go in a stack."""

import gc
from collections.abc import Callable
from typing import TypeVar

import psutil
import torch

from fasticl.backends.cpu.shared_prefix import first_sharing
from fasticl.backends.stack import Engine, block_steps, floats_per_step
from fasticl.errors import BackendError, SettingsError
from fasticl.grid.cell import Cell
from fasticl.stacking.model_spec import ModelSpec
from fasticl.tasks.prompts import MAX_ONE_HOT
from fasticl.tasks.training_set import set_numbers

T = TypeVar("T")
ADVICE = "Lower --width, --layers, --examples or --batch."
# A stack whose residual stream has this many numbers keeps a GPU busy. A larger one only slows its checkpoints.
_GPU_STREAM = 1 << 25
_CPU_STACK_BYTES = 1 << 28
_PIECE_ACTIVATIONS = 1 << 22  # per model in one piece of an evaluation, unless a single batch has more


def _input_and_output_floats(engine: Engine, cell: Cell) -> int:
    """Return the number of floats in a model's inputs and outputs for one sequence."""
    layout = cell.layout
    features = layout.features if not layout.symbols or layout.features <= MAX_ONE_HOT else 1
    return layout.tokens * features + (len(layout.reads) if engine.backend == "cpu" else layout.tokens) * layout.outputs


def model_bytes(engine: Engine, cell: Cell) -> int:
    """Return a generous estimate of the memory that one model needs in training."""
    activations = cell.model.info.activations + 3 * _input_and_output_floats(engine, cell)
    # The CPU kernel works on 16 sequences at a time. Fused kernels keep under half of what plain PyTorch does.
    sequences = {"cpu": 8.0, "triton": cell["batch"] / 2}.get(engine.backend, cell["batch"])
    if engine.backend == "cpu" and (sharing := first_sharing(cell)):  # a sequence holds a prefix and all its queries
        sequences *= sharing.tokens / cell.layout.tokens
    data = (block_steps(cell) + 2) * floats_per_step(cell)  # a block's prompts, and temporaries to draw them
    data += 2 * set_numbers(cell.layout, cell.train_prompts or 0)
    return int(4 * (activations * sequences + data + 10 * cell.model.size + 2 * cell["steps"]))


def evaluation_bytes(cell: Cell) -> int:
    """Estimate an evaluation's memory. It holds one chunk of prompts at a time, and a few numbers for each prompt."""
    chunk = min(cell["test_prompts"], cell.layout.test_chunk)
    return 32 * chunk * cell.layout.numbers + 48 * cell["test_prompts"]


def evaluation_piece_size(model: ModelSpec, batch: int) -> int:
    """Return how many prompts each model takes at a time when a whole stack is evaluated."""
    return max(batch, _PIECE_ACTIVATIONS // model.info.activations)


def free_bytes(engine: Engine) -> int:
    """Return the memory available on the engine's device, including what PyTorch has already reserved on a GPU."""
    if engine.device == "cpu":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()


def stacked_evaluation_bytes(cell: Cell) -> int:
    """Estimate the memory that each model adds to a stack's evaluation, which joins small conditions up to a chunk."""
    return evaluation_bytes(cell) + 12 * cell.layout.test_chunk * cell.layout.numbers + _PIECE_ACTIVATIONS


def stack_size(engine: Engine, cell: Cell, cells: int) -> int:
    """Return the number of models per stack for `cells` cells, evened out so that the last stack is nearly full."""
    if engine.backend in ("cpu", "plain"):
        return 1  # a thread takes a whole model
    per_model = model_bytes(engine, cell)
    width = dict(cell.model.settings).get("width")
    busy = _GPU_STREAM // (cell["batch"] * cell.layout.tokens * (width if isinstance(width, int) and width else 32))
    fit = int(0.7 * free_bytes(engine)) // (per_model + stacked_evaluation_bytes(cell))
    most = min(fit, busy if engine.device == "cuda" else _CPU_STACK_BYTES // per_model)
    stacks = -(-cells // max(most, 1))
    return -(-cells // stacks)


def check_memory(engine: Engine, cell: Cell) -> None:
    """Raise `SettingsError` if one model is clearly too large for the device."""
    needed, free = model_bytes(engine, cell), free_bytes(engine)
    if needed > 2 * free:  # the estimate is rough, so only a clear miss is refused
        raise SettingsError(
            f"One model needs about {needed / 1e9:,.0f} GB, and {free / 1e9:,.0f} GB are free. {ADVICE}"
        )


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether the error or any of its causes is a lack of memory. torch.compile wraps errors while it tunes."""
    if error is None:
        return False
    is_direct = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
    return is_direct or is_out_of_memory(error.__cause__ or error.__context__)


def halve_on_out_of_memory(size: int, work: Callable[[int], T], log: Callable[[str], None]) -> T:
    """Return `work(size)`, halving the stack size and retrying each time that it runs out of memory."""
    while True:
        try:
            return work(size)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # This is outside the handler, whose traceback would keep the old stack's tensors alive.
        if size == 1:
            raise BackendError(f"Even one model does not fit in memory. {ADVICE}")
        size //= 2
        gc.collect()
        torch.cuda.empty_cache()
        log(f"Out of memory: resuming from the last checkpoints with stacks of {size}.")
