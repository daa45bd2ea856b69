"""Produces the code that torch.compile would generate for a GPU step, on a machine without a GPU.

Triton's interpreter must be off (`TRITON_INTERPRET=0`).
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from fasticl.backends.cuda_graph import INDUCTOR_OPTIONS
from fasticl.backends.gpu.triton_stack import TritonStack
from fasticl.backends.reference import ReferenceStack
from fasticl.process import trace_without_values
from fasticl.tasks.random import Random

_CONFIG = INDUCTOR_OPTIONS | {
    "fx_graph_cache": False,
    "compile_threads": 1,  # or workers would compile each kernel again, in every configuration
    "shape_padding": False,  # would time matrix products on the GPU
    "joint_graph_constant_folding": False,  # would create real tensors on the GPU
}


class _GeneratedError(Exception):
    """Stops Inductor before it loads the generated code, and carries that code as its message."""


def _generate(graph: GraphLowering, *_: Any) -> None:
    raise _GeneratedError(graph.codegen()[0].value)


@contextmanager
def pretending(capability: int) -> Iterator[None]:
    """Patch PyTorch so that it sees a GPU of the given compute capability, such as 90 for an H100."""
    gpu = SimpleNamespace(
        name="a GPU", major=capability // 10, minor=capability % 10, multi_processor_count=132, total_memory=1 << 34,
        regs_per_multiprocessor=65536, max_threads_per_multi_processor=1024, max_threads_per_block=1024, warp_size=32,
        shared_memory_per_multiprocessor=65536, shared_memory_per_block_optin=65536, L2_cache_size=1 << 22,
        gcnArchName="",
    )  # fmt: skip
    patches: list[Any] = [
        mock.patch("torch.cuda.get_device_capability", lambda *_: (gpu.major, gpu.minor)),
        mock.patch("torch.cuda.is_bf16_supported", lambda *_, **__: capability >= 80),
        mock.patch("torch.utils._triton.has_triton", lambda: True),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "0"),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        mock.patch.object(GraphLowering, "compile_to_module", _generate),
        mock.patch.object(TritonStack, "source", Random),  # data from outside the step is really drawn
        torch._inductor.config.patch(_CONFIG),  # noqa: SLF001
    ]
    for target in (torch.cuda, CudaInterface, CudaInterface.Worker):
        patches.append(mock.patch.object(target, "get_device_properties", lambda *_: gpu, create=True))
        patches.append(mock.patch.object(target, "current_device", lambda: 0))
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def _move_to_gpu(graph: torch.fx.GraphModule, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Rewrite a graph that was traced on the CPU so that it runs on a GPU, and return fake GPU inputs for it.

    The graph's constants become further inputs.
    """
    graph.graph.set_codegen(torch.fx.graph.CodeGen())
    last = [node for node in graph.graph.nodes if node.op == "placeholder"][-1]
    for node in list(graph.graph.nodes):
        node.meta = {}
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cuda", 0))
        if node.op == "get_attr":
            tensors.append(getattr(graph, node.target))
            with graph.graph.inserting_after(last):
                last = graph.graph.placeholder(f"constant_{len(tensors)}")
            node.replace_all_uses_with(last)
            graph.graph.erase_node(node)
        if node.op == "output":
            node.args = ((),)
    graph.recompile()
    with FakeTensorMode():
        return [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda:0") for t in tensors]


def generated_code(stack: ReferenceStack) -> str:
    """Return Inductor's GPU code for the step of a stack that is on the CPU. Call this inside `pretending`."""
    graph = trace_without_values(stack.step, stack.buffers)
    try:
        compile_fx(graph, _move_to_gpu(graph, tree_leaves(stack.buffers)))
    except Exception as failure:
        error: BaseException | None = failure
        while error and not isinstance(error, _GeneratedError):
            error = error.__cause__ or error.__context__
        if error is None:
            raise
        return str(error)
    raise AssertionError("Inductor loaded its code")


def launches_in(code: str) -> list[str]:
    """List the launches in generated code: Inductor's kernels and the ops left to PyTorch, but not fasticl's ops."""
    return re.findall(
        r"^ +(?:\w+ = )?(\w+\.run|\w+\.copy_|extern_kernels\.\w+|(?:torch\.ops\.)?aten\.[\w.]+)\(", code, re.M
    )
