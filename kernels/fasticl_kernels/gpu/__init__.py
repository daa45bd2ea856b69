"""The Triton kernels, registered as `torch.ops.fasticl.*`. The public ops check their arguments and then call these."""

from importlib.util import find_spec

if find_spec("triton") is None:
    raise ModuleNotFoundError(
        "This op needs Triton: install fasticl[gpu], or call its `_reference` twin, which is plain PyTorch.",
        name="triton",
    )
