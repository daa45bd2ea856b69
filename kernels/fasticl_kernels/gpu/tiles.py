"""Device functions on tiles of a matrix.

A matrix is passed as the tuple (pointer, rows, columns, row stride, column stride). Its pointer already includes the
64-bit offset of the model and the tile, so offsets inside it fit in 32 bits. Loads outside the matrix return zero, and
stores outside it are skipped.
"""

import triton
import triton.language as tl


@triton.jit
def split_program(count: tl.tensor) -> tl.tuple:
    """Splits this program's id into (id // count as int64, id % count)."""
    return (tl.program_id(0) // count).to(tl.int64), tl.program_id(0) % count


@triton.jit
def load(matrix: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    inside = (row[:, None] < matrix[1]) & (column[None, :] < matrix[2])
    return tl.load(matrix[0] + row[:, None] * matrix[3] + column[None, :] * matrix[4], mask=inside, other=0.0)


@triton.jit
def store(matrix: tl.tuple, row: tl.tensor, column: tl.tensor, tile: tl.tensor) -> None:
    inside = (row[:, None] < matrix[1]) & (column[None, :] < matrix[2])
    tl.store(matrix[0] + row[:, None] * matrix[3] + column[None, :] * matrix[4], tile, mask=inside)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Returns total + a @ b, accumulated in fp32. Without "ieee", the GPU would round fp32 operands to TF32."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def dot_transposed(
    a: tl.tensor, a_matrix: tl.tuple, a_row: tl.tensor, b: tl.tensor, b_matrix: tl.tuple, b_row: tl.tensor
) -> tl.tensor:
    """Returns a @ b^T in fp32. The tiles a and b hold the whole rows `a_row` and `b_row` of their matrices.

    In 16 bits, the tensor cores multiply the tiles directly. An fp32 product cannot use tensor cores and would hold a
    whole row in each thread's registers, so it reloads both operands 16 columns at a time.
    """
    total = tl.zeros((a.shape[0], b.shape[0]), tl.float32)
    if a.dtype == tl.float32 and a.shape[1] > 16:
        for start in range(0, a_matrix[2], 16):
            column = start + tl.arange(0, 16)
            total = dot(load(a_matrix, a_row, column), tl.trans(load(b_matrix, b_row, column)), total)
    else:
        total = dot(a, tl.trans(b), total)
    return total


@triton.jit
def store_rounded(matrix: tl.tuple, row: tl.tensor, column: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Stores a tile in its matrix's dtype, and returns the rounded tile for use as an operand of `dot_transposed`."""
    rounded = tile.to(matrix[0].dtype.element_ty)
    store(matrix, row, column, rounded)
    if rounded.dtype == tl.float32:
        tl.debug_barrier()  # `dot_transposed` will read what this program's other threads have stored
    return rounded
