"""The `cpu` backend, which trains on the C++ kernels."""
