// Clipping, AdamW, Muon and SGD on one model's flat buffers.
#pragma once
#include "tile.h"

struct Hyper {
    float one_minus_beta1, one_minus_beta2, eps, weight_decay, clip;
    int32_t is_sgd;                                         // if set, SGD replaces AdamW and Muon
};

INLINE float norm_of(const float* values, int64_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) sum += values[i] * values[i];
    return __builtin_sqrtf(sum);
}

struct Update {
    float *params, *exp_avg, *exp_avg_sq;
    const float* grads;
    Hyper hyper;
    float lr, grad_scale;
    int64_t step;       // from 0
    int64_t decay_end;  // parameters from this index on are exempt from weight decay

    float decay_factor(int64_t index) const { return index < decay_end ? 1 - lr * hyper.weight_decay : 1; }

    NOINLINE void adamw(int64_t begin, int64_t end) const {
        if (begin < decay_end && decay_end < end) return adamw(begin, decay_end), adamw(decay_end, end);
        const Update u = *this;  // a local copy, which the stores below cannot alias
        float step_size = float(lr / (1 - __builtin_pow(1.0 - hyper.one_minus_beta1, double(step + 1))));
        float rsqrt_correction2 =
            float(1 / __builtin_sqrt(1 - __builtin_pow(1.0 - hyper.one_minus_beta2, double(step + 1))));
        float decay = decay_factor(begin);
#pragma omp simd
        for (int64_t i = begin; i < end; i++) {
            float g = u.grads[i] * u.grad_scale;
            float m = u.exp_avg[i] += (g - u.exp_avg[i]) * u.hyper.one_minus_beta1;
            float v = u.exp_avg_sq[i] += (g * g - u.exp_avg_sq[i]) * u.hyper.one_minus_beta2;
            u.params[i] = u.params[i] * decay - step_size * m / (__builtin_sqrtf(v) * rsqrt_correction2 + u.hyper.eps);
        }
    }

    NOINLINE void sgd(int64_t count) const {
        const Update u = *this;
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            u.params[i] = u.params[i] * u.decay_factor(i) - u.lr * u.grad_scale * u.grads[i];
    }

    static constexpr int PAD = LANES < 8 ? 8 : LANES;
    static constexpr int64_t muon_floats(int rows, int columns) {
        return 4 * int64_t(round_up(rows, PAD)) * round_up(columns, PAD);
    }

    // out = beta * addend + alpha * left @ right. out, addend and right have `width` columns, and left[r][k] is at r *
    // row_stride + k * k_stride.
    static NOINLINE void small_product(float* out, float beta, const float* addend, float alpha, const float* left,
                                       int row_stride, int k_stride, const float* right, int rows, int inner,
                                       int width) {
        auto band = [&](auto height, auto vectors, ptrdiff_t r0) ALWAYS {
            for (int c0 = 0; c0 < width; c0 += vectors() * LANES) {
                vec sum[height()][vectors()] = {};
                const float* from = left + r0 * row_stride;
                multiply(
                    sum, 0, inner,
                    [&](int r, ptrdiff_t k) ALWAYS { return splat(from[r * row_stride + k * k_stride]); },
                    [&](int c, ptrdiff_t k) ALWAYS { return ((const vec*)(right + k * width + c0))[c]; });
                for_each(sum, [&](int r, int c, vec& s) ALWAYS {
                    ptrdiff_t at = (r0 + r) * width + c0 + c * LANES;
                    *(vec*)(out + at) = beta * *(const vec*)(addend + at) + alpha * s;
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

    // fasticl/optimisers/muon.py defines this update. `work` has room for muon_floats(rows, columns) floats. The matrix
    // is copied into it zero-padded, and transposed if it has more columns than rows.
    NOINLINE void muon(int64_t begin, int rows, int columns, float* work) const {
        const Update u = *this;
        const bool transposed = rows < columns;
        const int tall = round_up(transposed ? columns : rows, PAD), width = round_up(transposed ? rows : columns, PAD);
        const ptrdiff_t size = ptrdiff_t(tall) * width, row_step = transposed ? 1 : width,
                        column_step = transposed ? width : 1;
        float *x = work, *next = x + size, *gram = next + size, *polynomial = gram + ptrdiff_t(width) * width;
        __builtin_memset(x, 0, size * sizeof(float));
        for (int64_t r = 0; r < rows; r++)
#pragma omp simd
            for (int c = 0; c < columns; c++) {
                int64_t i = begin + r * columns + c;
                float g = u.grads[i] * u.grad_scale, m = u.exp_avg[i] += (g - u.exp_avg[i]) * u.hyper.one_minus_beta1;
                x[r * row_step + c * column_step] = m + (g - m) * u.hyper.one_minus_beta1;
            }
        float inverse = 1 / __builtin_fmaxf(norm_of(x, size), 1e-7f);
#pragma omp simd
        for (ptrdiff_t i = 0; i < size; i++) x[i] *= inverse;
        for (int iteration = 0; iteration < 5; iteration++) {
            small_product(gram, 0, x, 1, x, 1, width, x, width, tall, width);
            small_product(polynomial, -4.775f, gram, 2.0315f, gram, width, 1, gram, width, width, width);
            small_product(next, 3.4445f, x, 1, x, width, 1, polynomial, tall, width, width);
            float* previous = x;
            x = next, next = previous;
        }
        float decay = decay_factor(begin), step_size = lr * 0.2f * __builtin_sqrtf(float(transposed ? columns : rows));
        for (int64_t r = 0; r < rows; r++)
#pragma omp simd
            for (int c = 0; c < columns; c++) {
                float& param = u.params[begin + r * columns + c];
                param = param * decay - step_size * x[r * row_step + c * column_step];
            }
    }
};
