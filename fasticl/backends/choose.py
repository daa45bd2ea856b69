"""Chooses the backend for a cell, groups cells into stacks, and creates the stacks."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import torch

from fasticl.backends import compare
from fasticl.backends.cpu.cpu_stack import CpuStack, compiled_variant
from fasticl.backends.gpu.self_check import WrongKernelError, check_calls
from fasticl.backends.gpu.triton_stack import TritonStack, interpreting
from fasticl.backends.memory import check_memory, halve_on_out_of_memory
from fasticl.backends.plain import PlainStack
from fasticl.backends.reference import ReferenceStack
from fasticl.backends.stack import Engine, Logger, Stack, initial_state
from fasticl.backends.stacked_evaluation import evaluation_key, has_sampler
from fasticl.errors import SettingsError, UserCodeError
from fasticl.grid import machine
from fasticl.grid.cell import Cell
from fasticl.inspection.optimiser_trial import try_optimiser
from fasticl.inspection.user_loss import UserLoss
from fasticl.stacking.model_spec import ModelSpec
from fasticl_kernels.calls import Call

BACKENDS: dict[str, type[Stack]] = {
    "reference": ReferenceStack,
    "cpu": CpuStack,
    "triton": TritonStack,
    "plain": PlainStack,
}


@dataclass(frozen=True)
class _Representative:
    """A cell that represents, as a cache key, all the cells with its model, loss, optimiser and variant."""

    model: ModelSpec
    loss: UserLoss | None
    optimiser: str
    variant: Hashable  # of the C++ that `cpu` compiles for the model
    cell: Cell = field(compare=False)


@lru_cache(maxsize=1024)
def _why_unusable(engine: Engine, representative: _Representative) -> str | None:
    """Return why an engine's general path cannot train a model correctly, or None if it can.

    This may compile the model. `plain` on the CPU is the last resort, so a fault there raises `UserCodeError`.
    """
    cell, backend = representative.cell, BACKENDS[engine.backend]
    if engine.backend == "plain":
        if engine.device != "cpu":
            return compare.why_not_on(engine.device, cell)
        compare.check_repeatable(cell)
        return None
    if reason := representative.model.why_impure or backend.why_unsupported(cell):
        return reason
    differs = compare.before_training(cell, lambda trial: backend(engine, trial, 1), engine.device)
    how = {"cpu": "compiled", "triton": "with the fused kernels"}.get(engine.backend, "under vmap")
    return differs and f"{how}, it differs from PyTorch in {differs}"


def _trial(engine: Engine, cell: Cell) -> str | None:
    """Return `_why_unusable` for the engine's backend, device and precision. A compiled step has its own check."""
    variant = compiled_variant(cell) if engine.backend == "cpu" else None
    representative = _Representative(cell.model, cell.loss, cell["optimiser"], variant, cell)
    key = Engine(engine.backend, engine.device, engine.precision), representative
    return halve_on_out_of_memory(1, lambda _: _why_unusable(*key), lambda _: None)


@lru_cache(maxsize=1024)
def _why_not_stacked(loss: UserLoss, device: str) -> str | None:
    return loss.why_not_stacked(device)


def _why_plain(engine: Engine, cell: Cell) -> str | None:
    """Return why the cell's user-defined loss or optimiser needs the plain loop, or None if it does not."""
    if (optimiser := cell.user_optimiser) and (why := try_optimiser(optimiser, cell.model).why_plain):
        return why
    return _why_not_stacked(loss, engine.device) if (loss := cell.loss) else None


def choose(backend: str, precision: str | None, cell: Cell | None = None) -> Engine:
    """Return the engine for a cell or, if `cell` is None, for the built-in models at their presets.

    A model that `cpu` cannot train correctly falls back to `reference`, and a user-defined one from there to `plain`.
    On a GPU, a user-defined model falls back from `triton` in the same way, and last of all to the CPU.
    """
    engine = _on_this_machine(backend, precision, cell)
    if cell is None:
        return engine
    if engine.backend != "plain" and (why := _why_plain(engine, cell)):
        engine = Engine("plain", engine.device, why=why, fallback=True)
    if engine.device == "cpu":
        return _on_the_cpu(engine, cell)
    if cell.pairing.model.code:
        engine = _on_the_gpu(engine, cell)
    return replace(engine, compiled=cell.model.captures) if engine.compiled else engine


def _on_the_cpu(engine: Engine, cell: Cell) -> Engine:
    """Return `engine`, or the next slower one on the CPU that trains the cell correctly."""
    check_memory(engine, cell)  # before any check below runs the module
    if engine.backend == "cpu" and (CpuStack.why_no_fast_path(cell) or cell.loss) and (why := _trial(engine, cell)):
        engine = Engine("reference", why=why, fallback=True)
    if cell.pairing.model.code and engine.backend != "cpu":
        if engine.backend != "plain" and (why := _trial(Engine("reference"), cell)):
            causes = dict.fromkeys([engine.why, why] if engine.backend == "reference" and engine.fallback else [why])
            engine = Engine("plain", why="; ".join(causes), fallback=True)
        if engine.backend == "plain":
            _trial(engine, cell)
    return replace(engine, compiled=cell.model.captures) if engine.compiled else engine


def _on_the_gpu(engine: Engine, cell: Cell) -> Engine:
    """Return `engine`, or the next slower one that trains a user-defined model correctly.

    The plain loop on the GPU is compared with that on the CPU, and the faster backends are then compared with it.
    """
    check_memory(engine, cell)
    if why := _trial(Engine("plain", engine.device), cell):
        compiles = engine.backend != "plain" and not CpuStack.why_unavailable()
        on_cpu = _on_the_cpu(Engine("cpu" if compiles else "plain"), cell)
        return replace(on_cpu, why=f"{why}, so it trains on the CPU", fallback=True)
    if engine.backend == "triton" and (why := _trial(engine, cell)):
        engine = Engine("reference", engine.device, "fp32", engine.compiled, why, fallback=True)
    if engine.backend == "reference" and (why := _trial(engine, cell)):
        engine = Engine("plain", engine.device, why=why, fallback=True)
    return engine


def _on_this_machine(backend: str, precision: str | None, cell: Cell | None) -> Engine:
    """Return the engine that the options and this machine allow, without running the model."""
    why_no_gpu = machine.why_no_gpu()
    gpu = why_no_gpu is None
    wanted = ("triton" if gpu else "cpu") if backend == "auto" else backend
    why = "as requested" if backend != "auto" else why_no_gpu or "there is a CUDA GPU"
    reason = BACKENDS[wanted].why_unavailable()
    why_general = cell and wanted == "triton" and TritonStack.why_no_fast_path(cell)
    if reason and backend != "auto":
        raise SettingsError(f"--backend {backend} cannot run: {reason}. Use --backend auto.")
    device = "cuda" if gpu and wanted != "cpu" else "cpu"
    if precision == "bf16" and wanted == "cpu" and (why_not := reason or CpuStack.why_no_bf16(cell)):
        raise SettingsError(f"--precision bf16 cannot run: {why_not}. Leave it out, or use fp32.")
    if reason:
        return Engine("reference", device, "fp32", gpu and not machine.why_no_triton_compiler(), reason, fallback=True)
    if wanted == "triton" and not interpreting():
        precision = precision or ("fp32" if cell and cell.pairing.model.code else "bf16")
        return Engine("triton", "cuda", precision, gpu, why_general or why, fallback=bool(why_general))
    if precision == "bf16" and wanted != "cpu":
        raise SettingsError("--precision bf16 needs the cpu backend, or triton on a GPU. Leave it out, or use fp32.")
    has_unused_gpu = backend == "auto" and not gpu and torch.cuda.is_available()
    device = device if wanted in ("reference", "plain") else "cpu"
    return Engine(wanted, device, precision or "fp32", False, why_general or why, bool(why_general) or has_unused_gpu)


def _calls(engine: Engine, cell: Cell, trains: bool) -> list[Call]:
    """Return the cell's kernel calls. Raise `WrongKernelError` if a user-defined module fails in their dry run."""
    try:
        return BACKENDS[engine.backend].calls(engine, cell, trains)
    except UserCodeError as error:  # the module passed its trial, so it needs real values in code that only a GPU runs
        raise WrongKernelError(f"it cannot be traced on the GPU ({compare.summary(error)})") from error


def verify_engine(engine: Engine, cells: Sequence[Cell], logger: Logger, trains: bool = True) -> Engine:
    """Tune, build and check the GPU kernels for cells of one shape. Return `engine`, or a slower one if they fail."""
    if engine.device != "cuda":
        return engine
    if trains:
        BACKENDS[engine.backend].tune(engine, cells[0], logger)
    one_per_sampler = {has_sampler(cell.task) and evaluation_key(cell.task): cell for cell in cells}.values()
    try:
        check_calls([call for cell in one_per_sampler for call in _calls(engine, cell, trains)], engine, logger)
    except WrongKernelError as error:
        if logger.stop.is_set():  # Ctrl-C also kills a running assembler, which looks like a faulty kernel
            raise
        slower = Engine("reference", "cuda", "fp32", engine.compiled and engine.backend == "triton", str(error), True)
        logger.log(f"Using {slower.path}: {error}.")
        return verify_engine(slower, cells, logger, trains)
    return engine


class _WarningLogger(Logger):
    """Issues each message as a Python warning."""

    def log(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)


def stack_for_evaluation(backend: str, precision: str | None, cell: Cell) -> Stack:
    """Return an empty stack for evaluating a stored model. A user-defined model always runs on `plain`."""
    if cell.pairing.model.code:
        engine = Engine("plain", _on_this_machine(backend, precision, None).device)
        engine = Engine("plain") if engine.device != "cpu" and _trial(engine, cell) else engine
    else:
        engine = replace(choose(backend, precision, cell), compiled=False)
    return make_stack(verify_engine(engine, [cell], _WarningLogger(), trains=False), cell, 1)


def choose_each(backend: str, precision: str | None, cells: Sequence[Cell]) -> list[Engine]:
    """Return each cell's engine. Choosing may compile a model, so on a CPU the cells are handled in parallel."""
    if cells and choose(backend, precision).device != "cpu":  # trials on a GPU would compete for its memory
        return [choose(backend, precision, cell) for cell in cells]
    with ThreadPoolExecutor(machine.cores(), "fasticl") as pool:
        return list(pool.map(partial(choose, backend, precision), cells))


def stack_key(cell: Cell) -> Hashable:
    """Return a key that is equal for cells that can be trained in one stack, on any backend."""
    shape = cell.model, cell.loss, cell["batch"], cell["steps"], cell["optimiser"], cell.steps_before, cell.first_step
    return shape, cell.train_prompts, *(backend.key(cell) for backend in BACKENDS.values())


def by_shape(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Split cells into groups that can share a stack."""
    groups: dict[Hashable, list[Cell]] = defaultdict(list)
    for cell in cells:
        groups[stack_key(cell)].append(cell)
    return list(groups.values())


def make_stack(engine: Engine, cell: Cell, size: int) -> Stack:
    """Return an empty stack for up to `size` models with the shape of `cell`."""
    return BACKENDS[engine.backend](engine, cell, size)


def fresh_stack(engine: Engine, cells: Sequence[Cell], logger: Logger | None = None) -> Stack:
    """Return a stack that holds these cells at their initial weights."""
    stack = make_stack(engine, cells[0], len(cells))
    stack.logger = logger or stack.logger
    stack.load(cells, [initial_state(cell.model, cell["seed"]) for cell in cells])
    return stack
