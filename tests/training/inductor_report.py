"""Generates the CUDA code that torch.compile would for a step, with no card, and compiles it.

    python -m tests.training.inductor_report CAPABILITY MODEL...

It is a program of its own because it stubs PyTorch's view of the card, and because Triton must not be interpreting.
"""

import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch._inductor.config
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from fasticl.backends import capture
from fasticl.backends.choose import make_stack
from fasticl.backends.stack import Engine
from tests.helpers import ROOT, tiny

OWN = f"{ROOT}/docs/examples/my_models.py:Transformer"
CASES = {
    "transformer": dict(dropout=0.1),
    "rope": dict(dropout=0.1, positions="rope", optimiser="muon", task="garg"),
    "mamba": dict(model="mamba", task="hcg", prefix=False),
    "mamba2": dict(model="mamba2", heads=2, state=4),
    "deltanet": dict(model="deltanet"),
    "lstm": dict(model="lstm"),
    "gru": dict(model="gru"),
    "own": dict(model=OWN, dropout=0.1, task=f"{ROOT}/docs/examples/my_cap.py:MyCap"),
}


class GeneratedError(Exception):
    """Carries the code out, before Inductor would load it."""


def pretend(capability):
    card = SimpleNamespace(
        name="a card", major=capability // 10, minor=capability % 10, multi_processor_count=40, total_memory=1 << 34,
        regs_per_multiprocessor=65536, max_threads_per_multi_processor=1024, max_threads_per_block=1024, warp_size=32,
        shared_memory_per_multiprocessor=65536, shared_memory_per_block_optin=65536, L2_cache_size=1 << 22,
        gcnArchName="",
    )  # fmt: skip
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor.graph import GraphLowering

    def generate(graph, *_):
        raise GeneratedError(graph.codegen()[0].value)

    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        mock.patch.object(owner, "get_device_properties", lambda *_: card, create=True).start()
        mock.patch.object(owner, "current_device", lambda: 0).start()
    mock.patch("torch.cuda.get_device_capability", lambda *_: (card.major, card.minor)).start()
    mock.patch("torch.cuda.is_bf16_supported", lambda *_, **__: capability >= 80).start()
    mock.patch("torch.utils._triton.has_triton", lambda: True).start()
    mock.patch("torch._inductor.scheduler.has_triton", lambda: True).start()
    mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "0").start()
    mock.patch.object(GraphLowering, "compile_to_module", generate).start()
    mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu").start()


def on_the_card(graph, tensors):
    """A graph that was traced on the CPU, and fake inputs on a GPU. Its constants become inputs too."""
    tensors = list(tensors)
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


def generated(name, capability):
    from torch._inductor.compile_fx import compile_fx

    (cell,) = tiny(layers=1, batch=2, examples=2, **CASES[name]).cells  # few tokens, since a recurrence is unrolled
    engine = Engine("triton", "cpu", "bf16", True) if capability >= 80 else Engine("reference", compiled=True)
    stack = make_stack(engine, cell, 2)
    graph = capture.trace(stack.step, stack.buffers)
    ops = sum(node.op == "call_function" for node in graph.graph.nodes)
    inputs = on_the_card(graph, tree_leaves(stack.buffers))
    try:
        compile_fx(graph, inputs)
    except Exception as error:
        while error and not isinstance(error, GeneratedError):
            failure, error = error, error.__cause__ or error.__context__
        if error is None:
            raise failure from None
        return ops, str(error)


def compile_kernels(code):
    from torch._inductor.codecache import PyCodeCache

    kernels = re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", code, re.DOTALL)
    for name, source in kernels:
        kernel = getattr(PyCodeCache.load(source), name)
        if not kernel.compile_results:  # an earlier case may have had the same
            kernel.configs = kernel.configs[:1]
            kernel.precompile(warm_cache_only=True)
        assert kernel.compile_results, name
    return len(kernels)


def main():
    capability = int(sys.argv[1])
    torch.set_num_threads(1)
    torch._inductor.config.fx_graph_cache = False
    torch._inductor.config.compile_threads = 1  # or workers would compile each kernel again, in every configuration
    torch._inductor.config.shape_padding = False  # it times products on the card
    torch._inductor.config.joint_graph_constant_folding = False  # it makes real tensors on the card
    pretend(capability)
    for name in sys.argv[2:] or CASES:
        ops, code = generated(name, capability)
        own = sorted(set(re.findall(r"torch\.ops\.fasticl\.(\w+)", code)))
        print(json.dumps({"case": name, "ops": ops, "kernels": compile_kernels(code), "own": own}), flush=True)


if __name__ == "__main__":
    main()
