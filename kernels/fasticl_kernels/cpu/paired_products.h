// The matrix products of products.h, for the layout in which a vector holds two features (see pairs.h).
#pragma once
#include "products.h"

// Applies the epilogue to the first FEATURES features of a vector.
template <Epilogue EPILOGUE, int FEATURES> INLINE void finish_pair(vec& out, vec sum) {
    const vec finished = epilogue<EPILOGUE>(out, sum);
    out = FEATURES > 1 ? finished : pair_of(finished, out);
}

// y[t][o] <- bias[o] + sum over i of x[t][i] * weight[o * IN + i]
// The even and odd inputs are summed in separate lanes, which are added at the end.
template <Epilogue EPILOGUE, int T, int IN, int OUT, bool BIAS, class X, class Y>
NOINLINE void paired_product(const float* weight, const float* bias, X x, Y y) {
    for_tiles<T, weight_rows(IN / 2)>([&](auto tokens, int t) ALWAYS {
        for_tiles<OUT, T == 1 ? 8 : weight_columns(IN / 2)>([&](auto outputs, int o) ALWAYS {
            constexpr int R = tokens(), C = outputs();
            vec sum[R][C] = {};
            const X in = x.from_token(t);
            const float* w = weight + ptrdiff_t(o) * IN;
            multiply(sum, 0, IN / 2, [&](int r, int i) ALWAYS { return in[r][i]; },
                     [&](int c, int i) ALWAYS { return splat_weights(w + c * IN + 2 * ptrdiff_t(i)); });
            if constexpr (IN % 2)
                multiply<1>(sum, [&](int r, int) ALWAYS { return pair_of(in[r][IN / 2], vec{}); },
                            [&](int c, int) ALWAYS { return splat(w[c * IN + IN - 1]); });
            const Y out = y.from_token(t).from_feature(o / 2);
            for_unrolled_tiles<C, 2>([&](auto features, int c) ALWAYS {
                constexpr int FEATURES = features();
                UNROLL for (int r = 0; r < R; r++) {
                    vec total = pair_of_sums(sum[r][c], sum[r][c + FEATURES - 1]);
                    if constexpr (BIAS) total += splat_weights<1, FEATURES>(bias + o + c);
                    finish_pair<EPILOGUE, FEATURES>(out[r][c / 2], total);
                }
            });
        });
    });
}

// y[t][o] <- sum over i of x[t][i] * weight[i * OUT + o]
// Here neighbouring weights belong to neighbouring outputs, so each input is spread over its sequence's two lanes.
template <Epilogue EPILOGUE, int T, int IN, int OUT, class X, class Y>
NOINLINE void paired_transposed_product(const float* weight, X x, Y y) {
    for_tiles<T, weight_rows(IN / 2)>([&](auto tokens, int t) ALWAYS {
        for_tiles<OUT, 2 * (T == 1 ? 8 : weight_columns(IN / 2))>([&](auto outputs, int o) ALWAYS {
            constexpr int R = tokens(), C = vectors(outputs()), WHOLE = outputs() / 2;
            vec sum[R][C] = {};
            const X in = x.from_token(t);
            auto add_input = [&](auto parity, ptrdiff_t pair) ALWAYS {
                const float* w = weight + (2 * pair + parity()) * OUT + o;
                multiply<1>(sum, [&](int r, int) ALWAYS { return spread<parity()>(in[r][pair]); },
                            [&](int c, int) ALWAYS { return c < WHOLE ? splat_weights(w + 2 * c) : splat(w[2 * c]); });
            };
#pragma GCC unroll 1
            for (ptrdiff_t pair = 0; pair < IN / 2; pair++) {
                add_input(Number<0>{}, pair);
                asm("" ::: "memory");  // reloading the inputs is cheaper than keeping them in registers
                add_input(Number<1>{}, pair);
            }
            if constexpr (IN % 2) add_input(Number<0>{}, IN / 2);
            const Y out = y.from_token(t).from_feature(o / 2);
            for_each(sum, [&](int r, int c, vec& s) ALWAYS {
                c < WHOLE ? finish_pair<EPILOGUE, 2>(out[r][c], s) : finish_pair<EPILOGUE, 1>(out[r][c], s);
            });
        });
    });
}

// weight_grad[o][i] += sum over tokens and sequences of dy[t][o] * x[t][i]; bias_grad[o] likewise, of dy alone.
template <int T, int IN, int OUT, bool BIAS, class DY, class X>
NOINLINE void add_paired_weight_grad(float* weight_grad, float* bias_grad, DY dy, X x) {
    // Tokens are summed in runs, as in add_weight_grad. A run of x is reread for each tile of outputs. If x is narrow,
    // a short run keeps it in the L1 cache. Otherwise it comes from the L2 cache anyway, and a long run costs less.
    constexpr int LONGEST = IN <= 32 ? 36 : IN <= 64 ? 96 : 48;
    constexpr int RUNS = (T + LONGEST - 1) / LONGEST, RUN = (T + RUNS - 1) / RUNS;
    for (int begin = 0; begin < T; begin += RUN)
        for_tiles<OUT, REGISTERS == 32 ? 6 : 4>([&](auto outputs, int o) ALWAYS {
            constexpr int R = outputs(), VECTORS = vectors(R);
            const int count = least(RUN, T - begin);
            const DY left = dy.from_token(begin).from_feature(o / 2);
            for_tiles<IN, REGISTERS == 32 ? 8 : 4>([&](auto inputs, int i) ALWAYS {
                constexpr int INPUTS = inputs();
                vec sum[R][vectors(INPUTS)] = {};
                const X right = x.from_token(begin).from_feature(i / 2);
                multiply(sum, 0, count, [&](int r, int t) ALWAYS { return spread(left[t], r); },
                         [&](int c, int t) ALWAYS { return right[t][c]; });
                UNROLL for (int r = 0; r < R; r++)
                    add_sequence_sums<INPUTS>(weight_grad + ptrdiff_t(o + r) * IN + i, sum[r]);
            });
            if constexpr (BIAS) {  // while these columns are still in the L1 cache
                vec sum[VECTORS] = {};
                for (int t = 0; t < count; t++) UNROLL for (int c = 0; c < VECTORS; c++) sum[c] += left[t][c];
                add_sequence_sums<R>(bias_grad + o, sum);
            }
        });
}
