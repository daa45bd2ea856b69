"""Compiles a training step with torch.compile, captures it in a CUDA graph, and checks the result."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from fasticl.backends.buffers import Buffers
from fasticl.backends.memory import is_out_of_memory
from fasticl.backends.stack import Engine, Logger
from fasticl.backends.step_check import StepCheck
from fasticl.process import trace_without_values

Step = Callable[[Buffers], object]
# Inductor recomputes a cheap value where it is used, even if a custom op has changed its inputs in place by then.
# A step therefore uses everything that depends on the weights before it updates them. This option keeps that order.
INDUCTOR_OPTIONS: dict[str, Any] = {"reorder_for_locality": False}


def _compiled(step: Step, buffers: Buffers) -> Step:
    """Compile the step. Tracing it first lets torch.compile see through `autograd.grad` without a graph break."""
    compiled = torch.compile(
        trace_without_values(step, buffers), fullgraph=True, dynamic=False, options=INDUCTOR_OPTIONS
    )
    compiled(buffers)
    return compiled


def _captured(step: Step, buffers: Buffers) -> torch.cuda.CUDAGraph:
    """Warm the step up on a side stream, and capture it in a CUDA graph."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(side):  # this also restores the current stream if the capture fails
            for _ in range(2):  # compiling, tuning and first allocations cannot happen under capture
                step(buffers)
            with _forbid_host_sync():  # a synchronisation fails more cleanly here than during capture
                step(buffers)
            with _no_garbage_collection(), torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                step(buffers)
    finally:
        torch.cuda.synchronize()
    return graph


def prepare(
    step: Step, buffers: Buffers, engine: Engine, compiles: bool, logger: Logger, check: StepCheck
) -> Callable[[], object] | None:
    """Return a function that takes one step on `buffers` and has passed `check`, or None if `step` must run eagerly.

    Preparing overwrites the buffers. The result does not refer to `step`, because that would put a CUDA graph in a
    reference cycle with its stack.
    """
    compiled = None
    if compiles:
        logger.log("Compiling the training step.")
        with _optional("torch.compile", logger):
            unchecked = _compiled(step, buffers)
            check.verify(partial(unchecked, buffers), "the compiled step")
            compiled = unchecked
    if engine.device != "cuda":
        return None if compiled is None else partial(compiled, buffers)
    for source in (None,) if compiled is None else (compiled, None):
        replay = None  # frees a wrong graph's memory before the next capture
        with _optional("a CUDA graph", logger):
            replay = partial(_replay, _captured(step if source is None else source, buffers), source)
        if replay is None:
            return None if source is None else partial(source, buffers)
        with _optional("a CUDA graph" if source is None else "torch.compile", logger):
            check.verify(replay, "the captured step")
            return replay
    return None


def _replay(graph: torch.cuda.CUDAGraph, compiled: object) -> None:
    """Replay the graph. `compiled` is passed only to keep alive the kernels whose addresses the graph holds."""
    graph.replay()


@contextmanager
def _optional(what: str, logger: Logger) -> Iterator[None]:
    """Log and suppress a failure of `what`, which only adds speed. A faulty step will raise again when it runs."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or logger.stop.is_set():
            raise
        cause = next(iter(str(error.__cause__ or error).strip().splitlines()), type(error).__name__)
        logger.log(f"Continuing more slowly, without {what}: {cause.rstrip('.')}.")


@contextmanager
def _forbid_host_sync() -> Iterator[None]:
    """Make any op raise that synchronises the host with the GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, since freeing an older graph aborts a capture (pytorch/pytorch#161037)."""
    enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
