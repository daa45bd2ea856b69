"""The `triton` backend, which trains on the Triton kernels, and the self check of those kernels."""
