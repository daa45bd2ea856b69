"""Picks the back end for a cell, and makes its stack."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import torch

from fasticl.backends import compare
from fasticl.backends.cpu.cpu_stack import CpuStack
from fasticl.backends.gpu.self_check import WrongKernelError, check_calls
from fasticl.backends.gpu.triton_stack import TritonStack, interpreting
from fasticl.backends.memory import check_memory
from fasticl.backends.plain import PlainStack
from fasticl.backends.reference import ReferenceStack
from fasticl.backends.stack import Engine, Logger, Stack, initial_state
from fasticl.backends.stacked_evaluation import has_sampler, kind_of
from fasticl.errors import SettingsError
from fasticl.grid import machine
from fasticl.grid.cell import Cell
from fasticl.stacking.model_spec import ModelSpec

BACKENDS: dict[str, type[Stack]] = {
    "reference": ReferenceStack,
    "cpu": CpuStack,
    "triton": TritonStack,
    "plain": PlainStack,
}


@dataclass(frozen=True)
class _Sample:
    """A cell that stands for all those with its model and optimiser."""

    model: ModelSpec
    optimiser: str
    cell: Cell = field(compare=False)


@lru_cache(maxsize=1024)
def _trouble(backend: str, sample: _Sample) -> str | None:
    """Why a back end's general path cannot take a model. Finding out may take a build. For `plain`, it raises."""
    if backend == "plain":
        compare.check_repeatable(sample.cell)
        return None
    if obstacle := sample.model.why_impure or BACKENDS[backend].refusal(sample.cell):
        return obstacle
    differs = compare.before_training(sample.cell, lambda cell: BACKENDS[backend](Engine(backend), cell, 1))
    return differs and f"{'compiled' if backend == 'cpu' else 'under vmap'}, it differs from PyTorch in {differs}"


def choose(backend: str, precision: str | None, cell: Cell | None = None) -> Engine:
    """The engine for a cell; with None, for the built-in models at their presets."""
    engine = _on_this_machine(backend, precision, cell)
    if cell is None:
        return engine
    sample = _Sample(cell.model, cell["optimiser"], cell)
    if engine.device == "cpu":
        check_memory(engine, cell)  # before the module is run
    if engine.backend == "cpu" and CpuStack.why_no_fast_path(cell) and (why := _trouble("cpu", sample)):
        engine = Engine("reference", why=why, fallback=True)
    if cell.pairing.model.code and engine.backend != "cpu":
        if engine.backend != "plain" and (why := _trouble("reference", sample)):
            causes = dict.fromkeys([engine.why, why] if engine.backend == "reference" and engine.fallback else [why])
            engine = Engine("plain", engine.device, why="; ".join(causes), fallback=True)
        if engine.backend == "plain":
            _trouble("plain", sample)
    return replace(engine, compiled=cell.model.captures) if engine.compiled else engine


def _on_this_machine(backend: str, precision: str | None, cell: Cell | None) -> Engine:
    no_card = machine.why_no_gpu()
    gpu = no_card is None
    wanted = ("triton" if gpu else "cpu") if backend == "auto" else backend
    why = "as asked" if backend != "auto" else no_card or "there is a CUDA GPU"
    obstacle = BACKENDS[wanted].why_unavailable()
    general = cell and wanted == "triton" and TritonStack.why_no_fast_path(cell)
    if obstacle and backend != "auto":
        raise SettingsError(f"--backend {backend} cannot run: {obstacle}. Use --backend auto.")
    device = "cuda" if gpu and wanted != "cpu" else "cpu"
    if obstacle:
        return Engine(
            "reference", device, "fp32", gpu and not machine.why_no_triton_compiler(), obstacle, fallback=True
        )
    if wanted == "triton" and not interpreting():
        precision = precision or ("fp32" if cell and cell.pairing.model.code else "bf16")
        return Engine("triton", "cuda", precision, gpu, general or why, fallback=bool(general))
    if precision == "bf16":
        raise SettingsError("--precision bf16 needs the triton back end on a GPU. Leave it out, or use fp32.")
    idle_card = backend == "auto" and not gpu and torch.cuda.is_available()
    device = device if wanted in ("reference", "plain") else "cpu"
    return Engine(wanted, device, why=general or why, fallback=bool(general) or idle_card)


def verify_engine(engine: Engine, cells: Sequence[Cell], logger: Logger, trains: bool = True) -> Engine:
    """For cells of one shape: the engine once its kernels are tuned, built and found right, or else a slower one."""
    if engine.device != "cuda":
        return engine
    backend = BACKENDS[engine.backend]
    if trains:
        backend.tune(engine, cells[0], logger)
    kinds = {has_sampler(cell.task) and kind_of(cell.task): cell for cell in cells}.values()
    try:
        check_calls([call for cell in kinds for call in backend.calls(engine, cell, trains)], engine, logger)
    except WrongKernelError as error:
        if logger.stop.is_set():  # Ctrl-C reaches a running assembler too
            raise
        slower = Engine("reference", "cuda", "fp32", engine.compiled and engine.backend == "triton", str(error), True)
        logger.log(f"Using {slower.path}: {error}.")
        return verify_engine(slower, cells, logger, trains)
    return engine


class _Warning(Logger):
    def log(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)


def stack_for_evaluation(backend: str, precision: str | None, cell: Cell) -> Stack:
    """For stored models. A user's module answers for itself, in a plain loop."""
    engine = _on_this_machine(backend, precision, None) if cell.pairing.model.code else choose(backend, precision, cell)
    engine = Engine("plain", engine.device) if cell.pairing.model.code else replace(engine, compiled=False)
    return make_stack(verify_engine(engine, [cell], _Warning(), trains=False), cell, 1)


def choose_each(backend: str, precision: str | None, cells: Sequence[Cell]) -> list[Engine]:
    """Choosing may take a build, so each core takes a cell."""
    with ThreadPoolExecutor(machine.cores(), "fasticl") as pool:
        return list(pool.map(partial(choose, backend, precision), cells))


def stack_key(cell: Cell) -> Hashable:
    """Cells with equal keys can be trained in one stack, on any back end."""
    shape = cell.model, cell["batch"], cell["steps"], cell["optimiser"], cell.steps_before, cell.first_step
    return shape, cell.train_prompts, *(backend.key(cell) for backend in BACKENDS.values())


def by_shape(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Groups of cells that can share a stack."""
    groups: dict[Hashable, list[Cell]] = defaultdict(list)
    for cell in cells:
        groups[stack_key(cell)].append(cell)
    return list(groups.values())


def make_stack(engine: Engine, cell: Cell, size: int) -> Stack:
    return BACKENDS[engine.backend](engine, cell, size)


def fresh_stack(engine: Engine, cells: Sequence[Cell], logger: Logger | None = None) -> Stack:
    """These cells before their first step."""
    stack = make_stack(engine, cells[0], len(cells))
    stack.logger = logger or stack.logger
    stack.load(cells, [initial_state(cell.model, cell["seed"]) for cell in cells])
    return stack
