"""Generates and compiles the CUDA code that torch.compile would produce for a training step, without a GPU.

    python -m tests.training.inductor_report CAPABILITY MODEL...

It runs in a separate process because it mocks PyTorch's view of the GPU, and Triton's interpreter must be off.
"""

import json
import re
import sys

import torch

from bench.inductor import generated_code, pretending
from fasticl.backends.choose import make_stack
from fasticl.backends.stack import Engine
from tests.helpers import ROOT, tiny

USER_MODEL = f"{ROOT}/docs/examples/my_models.py:Transformer"
CASES = {
    "transformer": dict(dropout=0.1),
    "rope": dict(dropout=0.1, positions="rope", optimiser="muon", task="garg"),
    "mamba": dict(model="mamba", task="hcg", prefix=False),
    "mamba2": dict(model="mamba2", heads=2, state=4),
    "deltanet": dict(model="deltanet"),
    "lstm": dict(model="lstm"),
    "gru": dict(model="gru"),
    "hybrid": dict(model="hybrid", blocks="attention", train_prompts=7),
    "linear-attention": dict(model="linear-attention", joint_tokens=True, spectrum="power:1", optimiser="sgd"),
    "mlp": dict(model="mlp"),
    "user-defined": dict(model=USER_MODEL, dropout=0.1, task=f"{ROOT}/docs/examples/my_cap.py:MyCap"),
}


def generated(name, capability):
    (cell,) = tiny(layers=1, batch=2, examples=2, **CASES[name]).cells  # few tokens, since a recurrence is unrolled
    engine = Engine("triton", "cpu", "bf16", True) if capability >= 80 else Engine("reference", compiled=True)
    return generated_code(make_stack(engine, cell, 2))


def compile_kernels(code):
    from torch._inductor.codecache import PyCodeCache

    kernels = re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", code, re.DOTALL)
    for name, source in kernels:
        kernel = getattr(PyCodeCache.load(source), name)
        if not kernel.compile_results:  # an earlier case may have compiled the same kernel
            kernel.configs = kernel.configs[:1]
            kernel.precompile(warm_cache_only=True)
        assert kernel.compile_results, name
    return len(kernels)


def main():
    capability = int(sys.argv[1])
    torch.set_num_threads(1)
    with pretending(capability):
        for name in sys.argv[2:] or CASES:
            code = generated(name, capability)
            custom_ops = sorted(set(re.findall(r"torch\.ops\.fasticl\.(\w+)", code)))
            print(json.dumps({"case": name, "kernels": compile_kernels(code), "ops": custom_ops}), flush=True)


if __name__ == "__main__":
    main()
