// Clipping, AdamW, Muon and SGD on one model's flat buffers.
#pragma once
#include "tile.h"

struct Hyper {
    float mean_rate, square_rate, eps, weight_decay, clip;  // the rates are 1 - beta
    int32_t is_sgd;                                         // in place of AdamW and Muon
};

INLINE float norm_of(const float* values, int64_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) sum += values[i] * values[i];
    return __builtin_sqrtf(sum);
}

struct Update {
    float *params, *mean, *square;
    const float* grads;
    Hyper hyper;
    float lr, grad_scale;
    int64_t step;       // from 0
    int64_t decay_end;  // the weights from here on do not decay

    float kept_share(int64_t place) const { return place < decay_end ? 1 - lr * hyper.weight_decay : 1; }

    NOINLINE void adamw(int64_t begin, int64_t end) const {
        if (begin < decay_end && decay_end < end) return adamw(begin, decay_end), adamw(decay_end, end);
        const Update u = *this;  // a local copy, which the stores below cannot alias
        float stride = float(lr / (1 - __builtin_pow(1.0 - hyper.mean_rate, double(step + 1))));
        float unbias = float(1 / __builtin_sqrt(1 - __builtin_pow(1.0 - hyper.square_rate, double(step + 1))));
        float keep = kept_share(begin);
#pragma omp simd
        for (int64_t i = begin; i < end; i++) {
            float g = u.grads[i] * u.grad_scale;
            float m = u.mean[i] += (g - u.mean[i]) * u.hyper.mean_rate;
            float v = u.square[i] += (g * g - u.square[i]) * u.hyper.square_rate;
            u.params[i] = u.params[i] * keep - stride * m / (__builtin_sqrtf(v) * unbias + u.hyper.eps);
        }
    }

    NOINLINE void sgd(int64_t count) const {
        const Update u = *this;
#pragma omp simd
        for (int64_t i = 0; i < count; i++) u.params[i] = u.params[i] * u.kept_share(i) - u.lr * u.grad_scale * u.grads[i];
    }

    static constexpr int PAD = LANES < 8 ? 8 : LANES;
    static constexpr int64_t muon_floats(int rows, int columns) { return 4 * int64_t(round_up(rows, PAD)) * round_up(columns, PAD); }

    // out = own_factor * own + factor * left @ right, all `width` wide; left[r][k] is at r * row_stride + k * k_stride.
    static NOINLINE void small_product(float* out, float own_factor, const float* own, float factor, const float* left,
                                       int row_stride, int k_stride, const float* right, int rows, int inner, int width) {
        auto band = [&](auto height, auto vectors, ptrdiff_t r0) ALWAYS {
            for (int c0 = 0; c0 < width; c0 += vectors() * LANES) {
                vec sum[height()][vectors()] = {};
                const float* from = left + r0 * row_stride;
                multiply(sum, 0, inner, [&](int r, ptrdiff_t k) ALWAYS { return splat(from[r * row_stride + k * k_stride]); },
                         [&](int c, ptrdiff_t k) ALWAYS { return ((const vec*)(right + k * width + c0))[c]; });
                for_each(sum, [&](int r, int c, vec& s) ALWAYS {
                    ptrdiff_t at = (r0 + r) * width + c0 + c * LANES;
                    *(vec*)(out + at) = own_factor * *(const vec*)(own + at) + factor * s;
                });
            }
            return height();
        };
        for (int r0 = 0; r0 < rows;) {  // rows is a multiple of 8
            if (width % (2 * LANES)) r0 += band(Number<8>{}, Number<1>{}, r0);
            else if (rows - r0 == 4 || rows - r0 == 8) r0 += band(Number<4>{}, Number<2>{}, r0);
            else r0 += band(Number<6>{}, Number<2>{}, r0);
        }
    }

    // fasticl/optimisers/muon.py defines this step. `work` holds muon_floats(rows, columns); the matrix goes into it upright, zero-padded.
    NOINLINE void muon(int64_t begin, int rows, int columns, float* work) const {
        const Update u = *this;
        const bool flip = rows < columns;
        const int tall = round_up(flip ? columns : rows, PAD), width = round_up(flip ? rows : columns, PAD);
        const ptrdiff_t size = ptrdiff_t(tall) * width, row_step = flip ? 1 : width, column_step = flip ? width : 1;
        float *x = work, *next = x + size, *gram = next + size, *polynomial = gram + ptrdiff_t(width) * width;
        __builtin_memset(x, 0, size * sizeof(float));
        for (int64_t r = 0; r < rows; r++)
#pragma omp simd
            for (int c = 0; c < columns; c++) {
                int64_t i = begin + r * columns + c;
                float g = u.grads[i] * u.grad_scale, m = u.mean[i] += (g - u.mean[i]) * u.hyper.mean_rate;
                x[r * row_step + c * column_step] = m + (g - m) * u.hyper.mean_rate;
            }
        float inverse = 1 / __builtin_fmaxf(norm_of(x, size), 1e-7f);
#pragma omp simd
        for (ptrdiff_t i = 0; i < size; i++) x[i] *= inverse;
        for (int iteration = 0; iteration < 5; iteration++) {
            small_product(gram, 0, x, 1, x, 1, width, x, width, tall, width);
            small_product(polynomial, -4.775f, gram, 2.0315f, gram, width, 1, gram, width, width, width);
            small_product(next, 3.4445f, x, 1, x, width, 1, polynomial, tall, width, width);
            float* older = x;
            x = next, next = older;
        }
        float keep = kept_share(begin), stride = lr * 0.2f * __builtin_sqrtf(float(flip ? columns : rows));
        for (int64_t r = 0; r < rows; r++)
#pragma omp simd
            for (int c = 0; c < columns; c++) {
                float& param = u.params[begin + r * columns + c];
                param = param * keep - stride * x[r * row_step + c * column_step];
            }
    }
};
