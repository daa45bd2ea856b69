"""Turns a step into one compiled graph, and that into a CUDA graph."""

from collections.abc import Callable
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
    """A call that takes one step on `buffers`. Making it may overwrite them."""
    if engine.compiled and model.compiles:
        step = torch.compile(trace(step, buffers), fullgraph=True, dynamic=False)
    if not (engine.compiled and engine.device == "cuda"):
        return lambda: step(buffers)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # compiling, tuning and first allocations cannot happen under capture
        for _ in range(3):
            step(buffers)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step(buffers)

    def replay(keep: object = step) -> None:  # the graph holds addresses in the compiled step's kernels
        graph.replay()

    return replay
