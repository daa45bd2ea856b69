"""The Triton kernels, registered as `torch.ops.fasticl.*`. The public ops check their arguments and then call these.

A "program" is one instance of a kernel in Triton's launch grid. It "owns" the outputs that it alone writes. `parts` are
partial sums: each program writes its own, and `sums.sum_parts` adds them up, so no kernel needs atomics.
"""

from importlib.util import find_spec

if find_spec("triton") is None:
    raise ModuleNotFoundError(
        "This op needs Triton: install fasticl[gpu], or call the op's plain PyTorch `_reference` version.",
        name="triton",
    )
