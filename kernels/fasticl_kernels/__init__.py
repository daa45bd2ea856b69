"""The ops of fasticl: each has a plain PyTorch definition, and fused kernels for CPUs and GPUs."""
