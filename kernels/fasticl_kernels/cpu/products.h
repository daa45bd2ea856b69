// The matrix products of linear layers. Weights are scalars, which are broadcast to all lanes.
#pragma once
#include "pairs.h"

// What a matrix product does with each finished sum. WHERE_POSITIVE is ReLU's backward pass: it stores the sum where
// the output held a positive value, and zero elsewhere. TIMES multiplies the output by the sum.
enum Epilogue { STORE, ADD, RELU, WHERE_POSITIVE, TIMES };

template <Epilogue EPILOGUE> INLINE vec epilogue(const vec& out, vec sum) {
    if constexpr (EPILOGUE == STORE) return sum;
    if constexpr (EPILOGUE == ADD) return out + sum;
    if constexpr (EPILOGUE == RELU) return relu(sum);
    if constexpr (EPILOGUE == WHERE_POSITIVE) return out > 0 ? sum : vec{};
    if constexpr (EPILOGUE == TIMES) return out * sum;
}

// y[t][o] <- bias[o] + sum over i of x[t][i] * weight[o * OUT_STRIDE + i * IN_STRIDE]
template <Epilogue EPILOGUE, int T, int IN, int OUT, int OUT_STRIDE, int IN_STRIDE, bool BIAS, class X, class Y>
NOINLINE void product(const float* weight, const float* bias, X x, Y y) {
    constexpr int TOKENS = weight_rows(IN), OUTPUTS = T == 1 ? 8 : weight_columns(IN);
    for_tiles<T, TOKENS>([&](auto tokens, int t) ALWAYS {
        for_tiles<OUT, OUTPUTS>([&](auto outputs, int o) ALWAYS {
            vec sum[tokens()][outputs()];
            const vec* in = x[t];
            const float* w = weight + ptrdiff_t(o) * OUT_STRIDE;
            for_each(sum, [&](int, int c, vec& s) ALWAYS { s = BIAS ? splat(bias[o + c]) : vec{}; });
            multiply(sum, 0, IN, [&](int r, int i) ALWAYS { return X{const_cast<vec*>(in)}[r][i]; },
                     [&](int c, int i) ALWAYS { return splat(w[c * OUT_STRIDE + ptrdiff_t(i) * IN_STRIDE]); });
            Y out = y.from_token(t).from_feature(o);
            for_each(sum, [&](int r, int c, vec& s) ALWAYS { out[r][c] = epilogue<EPILOGUE>(out[r][c], s); });
        });
    });
}

// out[c] += sum over tokens and sequences of feature c of dy[t]
template <int T, int C, class DY> INLINE void add_token_sums(float* out, DY dy) {
    constexpr int VECTORS = vectors(C);
    vec sum[VECTORS] = {};
#pragma GCC unroll 2
    for (int t = 0; t < T; t++) UNROLL for (int c = 0; c < VECTORS; c++) sum[c] += dy[t][c];
    add_sequence_sums<C>(out, sum);
}

template <int T, int OUT, class DY> NOINLINE void add_bias_grad(float* bias_grad, DY dy) {
    for_tiles<OUT, 8 * PACK>([&](auto outputs, int o) ALWAYS {
        add_token_sums<T, outputs()>(bias_grad + o, dy.from_feature(o / PACK));
    });
}

// weight_grad[o][i] += sum over tokens and lanes of dy[t][o] * x[t][i]; bias_grad[o] likewise, of dy alone.
template <int T, int IN, int OUT, bool BIAS, class DY, class X>
NOINLINE void add_weight_grad(float* weight_grad, float* bias_grad, DY dy, X x) {
    // Tokens are summed in long runs, to amortise the sum over lanes. A run is still limited in length, because the
    // narrower operand is reread and must stay in the L2 cache.
    constexpr int RUNS = (T + 47) / 48, RUN = (T + RUNS - 1) / RUNS, FIRST = BIAS && REGISTERS == 32 ? least(IN, 4) : 0;
    // A panel of one operand stays in the L1 cache while the other operand is streamed past it.
    constexpr int PANEL = LANES == 16 ? 4 : 12;
    constexpr bool HOLDS_OUTPUTS = IN <= OUT || IN <= 64;
    // If there are no spare registers for the bias gradient, it is summed in a separate loop next to the tiles, while
    // their rows are still in the L1 cache.
    constexpr bool SEPARATE_BIAS = BIAS && !FIRST && RUNS == 1 && HOLDS_OUTPUTS;
    for (int begin = 0; begin < T; begin += RUN) {
        auto tile = [&](auto outputs, int o, auto inputs, int i, auto with_bias) ALWAYS {
            constexpr int R = outputs();
            vec sum[R][inputs()] = {}, bias_sum[R] = {};
            DY left = dy.from_token(begin).from_feature(o);
            X right = x.from_token(begin).from_feature(i);
            // Called once for each (r, t), so it can also sum the bias gradient.
            auto load_left = [&](int r, int t) ALWAYS {
                if constexpr (with_bias()) bias_sum[r] += left[t][r];
                return left[t][r];
            };
            multiply(sum, 0, RUNS == 1 ? T : least(RUN, T - begin), load_left,
                     [&](int c, int t) ALWAYS { return right[t][c]; });
            UNROLL for (int r = 0; r < R; r++) add_lane_sums(weight_grad + ptrdiff_t(o + r) * IN + i, sum[r]);
            if constexpr (with_bias()) add_lane_sums(bias_grad + o, bias_sum);
        };
        auto first_tile = [&](auto outputs, int o) ALWAYS {
            if constexpr (FIRST > 0) tile(outputs, o, Number<FIRST>{}, 0, Number<true>{});
            if constexpr (SEPARATE_BIAS) add_token_sums<T, outputs()>(bias_grad + o, dy.from_feature(o));
        };
        if constexpr (HOLDS_OUTPUTS) {
            for_tiles<OUT, PANEL>([&](auto panel, int first) ALWAYS {
                constexpr int HELD = panel();
                for_tiles<HELD, SQUARE_ROWS>([&](auto outputs, int o) ALWAYS { first_tile(outputs, first + o); });
                for_tiles<IN - FIRST, 4>([&](auto inputs, int i) ALWAYS {
                    for_tiles<HELD, SQUARE_ROWS>([&](auto outputs, int o) ALWAYS {
                        tile(outputs, first + o, inputs, FIRST + i, Number<false>{});
                    });
                });
            });
        } else {
            for_tiles<OUT, SQUARE_ROWS>(first_tile);
            for_tiles<IN - FIRST, PANEL>([&](auto panel, int first) ALWAYS {
                constexpr int HELD = panel();
                for_tiles<OUT, SQUARE_ROWS>([&](auto outputs, int o) ALWAYS {
                    for_tiles<HELD, 4>([&](auto inputs, int i) ALWAYS {
                        tile(outputs, o, inputs, FIRST + first + i, Number<false>{});
                    });
                });
            });
        }
    }
    if constexpr (BIAS && !FIRST && !SEPARATE_BIAS) add_bias_grad<T, OUT>(bias_grad, dy);
}
