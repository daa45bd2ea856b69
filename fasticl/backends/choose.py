"""Picks the back end for a cell, and makes its stack."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from fasticl.backends.cpu import CpuStack
from fasticl.backends.memory import check_memory
from fasticl.backends.reference import ReferenceStack
from fasticl.backends.stack import Engine, Stack, initial_state
from fasticl.backends.triton import TritonStack, interpreting
from fasticl.errors import SettingsError
from fasticl.grid import machine
from fasticl.grid.cell import Cell

BACKENDS: dict[str, type[Stack]] = {"reference": ReferenceStack, "cpu": CpuStack, "triton": TritonStack}


def choose(backend: str, precision: str | None, cell: Cell | None = None) -> Engine:
    """The engine for a cell; with None, for the built-in models at their presets."""
    no_card = machine.card_obstacle()
    gpu = no_card is None
    wanted = ("triton" if gpu else "cpu") if backend == "auto" else backend
    why = "as asked" if backend != "auto" else no_card or "there is a CUDA GPU"
    obstacle, general = BACKENDS[wanted].obstacle(), cell and BACKENDS[wanted].no_fast_path(cell)
    if obstacle and backend != "auto":
        raise SettingsError(f"--backend {backend} cannot run: {obstacle}. Use --backend auto.")
    device = "cuda" if gpu and wanted != "cpu" else "cpu"
    captured = device == "cuda" and (cell is None or cell.model.captures)
    if cell and general and wanted == "cpu" and not obstacle:
        check_memory(Engine(wanted), cell)  # before the module is run
        obstacle, general = BACKENDS[wanted].refusal(cell), None
    if obstacle:
        return Engine(
            "reference", device, "fp32", captured and not machine.compiler_obstacle(), obstacle, fallback=True
        )
    if wanted == "triton" and not interpreting():
        precision = precision or ("fp32" if cell and cell.pairing.model.code else "bf16")
        return Engine("triton", "cuda", precision, captured, general or why, fallback=bool(general))
    if precision == "bf16":
        raise SettingsError("--precision bf16 needs the triton back end on a GPU. Leave it out, or use fp32.")
    idle_card = backend == "auto" and not gpu and torch.cuda.is_available()
    device = device if wanted == "reference" else "cpu"
    return Engine(wanted, device, why=general or why, fallback=bool(general) or idle_card)


def choose_each(backend: str, precision: str | None, cells: Sequence[Cell]) -> list[Engine]:
    """Choosing may take a build, so each core takes a cell."""
    with ThreadPoolExecutor(machine.cores(), "fasticl") as pool:
        return list(pool.map(partial(choose, backend, precision), cells))


def stack_key(cell: Cell) -> Hashable:
    """Cells with equal keys can be trained in one stack, on any back end."""
    shape = cell.model, cell["batch"], cell["steps"], cell["optimiser"], cell.steps_before, cell.first_step
    return shape, *(backend.key(cell) for backend in BACKENDS.values())


def by_shape(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Groups of cells that can share a stack."""
    groups: dict[Hashable, list[Cell]] = defaultdict(list)
    for cell in cells:
        groups[stack_key(cell)].append(cell)
    return list(groups.values())


def make_stack(engine: Engine, cell: Cell, size: int) -> Stack:
    return BACKENDS[engine.backend](engine, cell, size)


def fresh_stack(engine: Engine, cells: Sequence[Cell]) -> Stack:
    """These cells before their first step."""
    stack = make_stack(engine, cells[0], len(cells))
    stack.load(cells, [initial_state(cell.model, cell["seed"]) for cell in cells])
    return stack
