"""Turns a step into one compiled graph, and that into a CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl.backends.memory import is_out_of_memory
from fasticl.backends.stack import Engine, Logger
from fasticl.optimisers.base import TrainingState
from fasticl.process import trace_without_values


class Buffers(NamedTuple):
    """All that a step reads and writes."""

    state: TrainingState
    settings: dict[str, Tensor]  # the optimiser's, with its tables
    seeds: Tensor  # [M]
    step: Tensor  # []
    learning_rates: Tensor  # [block, M]
    losses: Tensor  # [block, M]
    data: list[Tensor]  # a block's prompts, or a fused sampler's tensors


Step = Callable[[Buffers], object]
# Inductor works a cheap value out where it is used, even if a custom op has changed its inputs in place by then.
# So a step uses all that it makes from the weights before it updates them, and that order is kept.
INDUCTOR_OPTIONS: dict[str, Any] = {"reorder_for_locality": False}


def _compiled(step: Step, buffers: Buffers) -> Step:
    """Tracing first lets torch.compile see through `autograd.grad`, where it would otherwise break the graph."""
    compiled = torch.compile(
        trace_without_values(step, buffers), fullgraph=True, dynamic=False, options=INDUCTOR_OPTIONS
    )
    compiled(buffers)
    return compiled


def _captured(step: Step, buffers: Buffers) -> torch.cuda.CUDAGraph:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(side):  # which also brings the stream back from a capture that fails
            for _ in range(2):  # compiling, tuning and first allocations cannot happen under capture
                step(buffers)
            with _refusing_to_wait():  # this is found more cleanly here than by a capture that it spoils
                step(buffers)
            with _no_collection(), torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                step(buffers)
    finally:
        torch.cuda.synchronize()
    return graph


def prepare(
    step: Step, buffers: Buffers, engine: Engine, compiles: bool, logger: Logger
) -> Callable[[], object] | None:
    """A call that takes one step on `buffers`, or None if `step` must run as it is. Making it overwrites them.

    It does not keep `step`, which would put a CUDA graph in a reference cycle with its stack.
    """
    compiled = None
    if compiles:
        logger.log("Compiling the training step.")
        with _doing_without("torch.compile", logger):
            compiled = _compiled(step, buffers)
    if engine.device == "cuda":
        with _doing_without("a CUDA graph", logger):
            return partial(_replay, _captured(step if compiled is None else compiled, buffers), compiled)
    return None if compiled is None else partial(compiled, buffers)


def _replay(graph: torch.cuda.CUDAGraph, compiled: object) -> None:
    """The graph holds addresses in the compiled step's kernels, so those are kept alive with it."""
    graph.replay()


@contextmanager
def _doing_without(what: str, logger: Logger) -> Iterator[None]:
    """It only adds speed. If the step itself is at fault, it will raise again without it."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or logger.stop.is_set():
            raise
        cause = next(iter(str(error.__cause__ or error).strip().splitlines()), type(error).__name__)
        logger.log(f"Going on more slowly, without {what}: {cause.rstrip('.')}.")


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an older graph during a capture aborts it (pytorch/pytorch#161037)."""
    enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
