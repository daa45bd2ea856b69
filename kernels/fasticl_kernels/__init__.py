"""The ops of fasticl. Each has a reference implementation in plain PyTorch, and fused kernels for CPUs and GPUs.

The modules of this package hold the public ops, which check their arguments and launch the Triton kernels in `gpu`.
`cpu` holds the C++ kernels, which train a whole model. docs/kernels.md describes the ops.

Axes: M models, B sequences, T tokens, D width, H heads, F hidden units, P parameters.
"""
