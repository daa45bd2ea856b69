"""The fused CPU kernels: C++ that is compiled at first use, and its Python bindings.

One model is compiled at a time, with its sizes as template arguments. Each lane of a SIMD vector holds a different
sequence of the batch. To read the C++, start with vec.h and tile.h, and then batch.h and model.cpp.
"""
