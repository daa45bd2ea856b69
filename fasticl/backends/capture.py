"""Turns a step into one compiled graph, and that into a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fasticl.backends.stack import Engine
from fasticl.models.base import Model
from fasticl.optimisers.base import State


class Buffers(NamedTuple):
    """All that a step reads and writes."""

    state: State
    settings: dict[str, Tensor]  # the optimiser's
    seeds: Tensor  # [M]
    step: Tensor  # []
    rates: Tensor  # [block, M]
    losses: Tensor  # [block, M]
    data: list[Tensor]  # a block's prompts, or a fused sampler's tensors


def trace(step: Callable[[Buffers], None], buffers: Buffers) -> torch.fx.GraphModule:
    """Data, forward pass, backward pass and optimiser as one flat graph.

    The tensors are fake, so anything that reads a value on the host fails here. Tracing first also lets
    torch.compile see through `autograd.grad`, where it would otherwise break the graph.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda tensors: step(tensors), tracing_mode="fake", _allow_non_fake_inputs=True)(buffers)


def prepare(step: Callable[[Buffers], None], buffers: Buffers, engine: Engine, model: Model) -> Callable[[], object]:
    """A call that takes one step on `buffers`. Making it may overwrite them.

    It does not keep `step`, which would put a CUDA graph in a reference cycle with its stack.
    """
    compiled = torch.compile(trace(step, buffers), fullgraph=True, dynamic=False) if model.compiles else None
    if engine.device != "cuda":
        return partial(trace(step, buffers) if compiled is None else compiled, buffers)

    take, side = step if compiled is None else compiled, torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # compiling, tuning and first allocations cannot happen under capture
        for _ in range(3):
            take(buffers)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with _no_collection(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        take(buffers)
    return partial(_replay, graph, compiled)


def _replay(graph: torch.cuda.CUDAGraph, compiled: object) -> None:
    """The graph holds addresses in the compiled step's kernels, so those are kept alive with it."""
    graph.replay()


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
