"""The backends, which train and evaluate a stack: `reference`, `cpu`, `triton` and `plain`.

`stack.py` defines their interface, and `choose.py` picks one for a cell. No other package of the library uses the C++
and Triton kernels.
"""
