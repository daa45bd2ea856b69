"""What runs a stack: `reference`, `cpu` and `triton`. Only these use the fused kernels."""
