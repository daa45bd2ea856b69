// Muon's Newton-Schulz iteration. Here a vector holds neighbouring elements of a matrix's row.
#pragma once
#include "tile.h"

constexpr int MATRIX_PAD = LANES < 8 ? 8 : LANES;  // both sides of a matrix are padded to a multiple of this

// Transposes one block of LANES x LANES elements. The strides are in floats.
INLINE void transpose_block(float* to, ptrdiff_t to_stride, const float* from, ptrdiff_t from_stride) {
    vec rows[LANES], mixed[LANES];
    UNROLL for (int r = 0; r < LANES; r++) rows[r] = *(const vec*)(from + r * from_stride);
    UNROLL for (int round = 0; round < (LANES == 16 ? 4 : LANES == 8 ? 3 : 2); round++) {
        UNROLL for (int r = 0; r < LANES / 2; r++) {
            const vec a = rows[r], b = rows[r + LANES / 2];
            mixed[2 * r] = shuffle(a, b, [](int lane) { return lane / 2 + lane % 2 * LANES; });
            mixed[2 * r + 1] = shuffle(a, b, [](int lane) { return (LANES + lane) / 2 + lane % 2 * LANES; });
        }
        UNROLL for (int r = 0; r < LANES; r++) rows[r] = mixed[r];
    }
    UNROLL for (int r = 0; r < LANES; r++) *(vec*)(to + r * to_stride) = rows[r];
}

// Transposes a block of `rows` x `columns` elements. Both are multiples of LANES.
NOINLINE static void transpose(float* to, ptrdiff_t to_stride, const float* from, ptrdiff_t from_stride, int rows,
                               int columns) {
    for (int r = 0; r < rows; r += LANES)
        for (int c = 0; c < columns; c += LANES)
            transpose_block(to + c * to_stride + r, to_stride, from + r * from_stride + c, from_stride);
}

// out = beta * addend + alpha * left @ right. out, addend and right have `width` columns, and left[r][k] is at
// r * row_stride + k * k_stride. The addend may be null.
struct SmallProduct {
    float *out, beta;
    const float* addend;
    float alpha;
    const float* left;
    int row_stride, k_stride;
    const float* right;
    int inner, width;

    template <int HEIGHT, int VECTORS> INLINE void tile(ptrdiff_t r0, ptrdiff_t c0) const {
        vec sum[HEIGHT][VECTORS] = {};
        const float* from = left + r0 * row_stride;
        multiply(sum, 0, inner, [&](int r, ptrdiff_t k) ALWAYS { return splat(from[r * row_stride + k * k_stride]); },
                 [&](int c, ptrdiff_t k) ALWAYS { return ((const vec*)(right + k * width + c0))[c]; });
        for_each(sum, [&](int r, int c, vec& s) ALWAYS {
            const ptrdiff_t at = (r0 + r) * width + c0 + c * LANES;
            *(vec*)(out + at) = addend ? beta * *(const vec*)(addend + at) + alpha * s : alpha * s;
        });
    }

    // Computes rows [begin, end), from one column on. The number of rows is a multiple of 4.
    NOINLINE void compute(int begin, int end, int first_column) const {
        const SmallProduct p = *this;  // a local copy, which the stores cannot alias
        const int last_column = width - (width - first_column) % (2 * LANES);
        for (int r = begin; r < end;) {
            const int height = end - r == 4 || end - r == 8 ? 4 : 6;
            for (int c = first_column; c < last_column; c += 2 * LANES)
                height == 4 ? p.tile<4, 2>(r, c) : p.tile<6, 2>(r, c);
            r += height;
        }
        for (int r = begin; last_column < width && r < end; r += 8)
            end - r == 4 ? p.tile<4, 1>(r, last_column) : p.tile<8, 1>(r, last_column);
    }

    // Computes the first `rows` rows of a symmetric result. The blocks below the diagonal are copied from those above.
    void compute_symmetric(int rows) const {
        constexpr int BLOCK = 16;
        for (int r = 0; r < rows; r += BLOCK) {
            compute(r, least(r + BLOCK, rows), r);
            transpose(out + ptrdiff_t(r) * width, width, out + r, width, r, least(BLOCK, width - r));
        }
    }
};

// Orthogonalises the zero-padded matrix at the start of `work`, which has room for four such matrices. Returns the
// result, which lies in `work` and has the same layout.
inline const float* orthogonalise(float* work, int rows, int columns) {
    const bool transposed = rows < columns;  // the iteration takes a tall matrix
    const int longer = transposed ? columns : rows, shorter = transposed ? rows : columns;
    const int height = round_up(longer, MATRIX_PAD), width = round_up(shorter, MATRIX_PAD);
    float *x = work, *next = x + ptrdiff_t(height) * width, *gram = next + ptrdiff_t(height) * width;
    float* polynomial = gram + ptrdiff_t(width) * width;
    if (transposed) transpose(next, width, x, height, width, height), swap(x, next);
    for (int iteration = 0; iteration < 5; iteration++) {
        SmallProduct{gram, 0, nullptr, 1, x, 1, width, x, longer, width}.compute_symmetric(round_up(shorter, 4));
        SmallProduct{polynomial, -4.775f, gram, 2.0315f, gram, width, 1, gram, shorter, width}.compute_symmetric(
            round_up(shorter, 4));
        SmallProduct{next, 3.4445f, x, 1, x, width, 1, polynomial, shorter, width}.compute(0, round_up(longer, 4), 0);
        swap(x, next);
    }
    if (transposed) transpose(next, height, x, width, height, width), swap(x, next);
    return x;
}
