"""The fused CPU kernels: C++ that is built at first use, and its bindings."""
