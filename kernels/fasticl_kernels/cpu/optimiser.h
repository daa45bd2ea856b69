// Clipping, AdamW, Muon and SGD on one model's flat buffers.
#pragma once
#include "newton_schulz.h"

// Mirrored by `Rule` in model.py. ADAMW includes Muon, for the matrices that a call lists.
enum Rule : int32_t { ADAMW, SGD, KEEP_GRADIENT };

struct Hyper {
    float one_minus_beta1, one_minus_beta2, eps, weight_decay, clip;
    Rule rule;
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

    // Leaves the weights alone, and the clipped gradient in exp_avg, for an optimiser that runs in Python.
    void keep_gradient(int64_t count) const {
        const Update u = *this;
#pragma omp simd
        for (int64_t i = 0; i < count; i++) u.exp_avg[i] = u.grad_scale * u.grads[i];
    }

    static constexpr int64_t muon_floats(int rows, int columns) {
        return 4 * int64_t(round_up(rows, MATRIX_PAD)) * round_up(columns, MATRIX_PAD);
    }

    // fasticl/optimisers/muon.py defines this update. `work` has room for muon_floats(rows, columns) floats.
    NOINLINE void muon(int64_t begin, int rows, int columns, float* work) const {
        const Update u = *this;
        const ptrdiff_t stride = round_up(columns, MATRIX_PAD), size = round_up(rows, MATRIX_PAD) * stride;
        __builtin_memset(work, 0, size * sizeof(float));
        for (int64_t r = 0; r < rows; r++)
#pragma omp simd
            for (int c = 0; c < columns; c++) {
                int64_t i = begin + r * columns + c;
                float g = u.grads[i] * u.grad_scale, m = u.exp_avg[i] += (g - u.exp_avg[i]) * u.hyper.one_minus_beta1;
                work[r * stride + c] = m + (g - m) * u.hyper.one_minus_beta1;
            }
        float inverse = 1 / __builtin_fmaxf(norm_of(work, size), 1e-7f);
#pragma omp simd
        for (ptrdiff_t i = 0; i < size; i++) work[i] *= inverse;
        const float* direction = orthogonalise(work, rows, columns);
        const float decay = decay_factor(begin);
        const float step_size = lr * 0.2f * __builtin_sqrtf(float(rows < columns ? columns : rows));
        for (int64_t r = 0; r < rows; r++)
#pragma omp simd
            for (int c = 0; c < columns; c++) {
                float& param = u.params[begin + r * columns + c];
                param = param * decay - step_size * direction[r * stride + c];
            }
    }
};
