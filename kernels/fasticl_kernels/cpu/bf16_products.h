// The matrix products of products.h, with bf16 operands and fp32 sums. Each view may hold fp32 or bf16, and all sizes
// are even. An operand that is not stored in the order of its sum is converted on the stack, a block at a time.
#pragma once
#include "bf16.h"
#include "products.h"

constexpr int BF16_WIDEST = 2048;  // the most inputs or outputs of a layer, which bounds the use of the stack

// Whether a layer gains from bf16. Otherwise, converting the operands costs more than the product saves.
constexpr bool gains_from_bf16(int tokens, int inputs, int outputs) {
    return BF16 && tokens >= 8 && least(inputs, outputs) >= 16 && inputs <= BF16_WIDEST && outputs <= BF16_WIDEST &&
           inputs % 2 == 0 && outputs % 2 == 0;
}

// y[t][o] <- bias[o] + sum over i of x[t][i] * weight[o * IN + i], or weight[i * OUT + o] if TRANSPOSED
template <Epilogue EPILOGUE, int T, int IN, int OUT, bool TRANSPOSED, bool BIAS, class X, class Y>
NOINLINE void bf16_product(const float* weight, const float* bias, X x, Y y) {
    constexpr int PAIRS = IN / 2, TOKENS = weight_rows(PAIRS), PANEL = least(OUT, 65536 / IN / 12 * 12);
    // The strides of `rounded`, whose rows have room for a whole last vector and take an odd number of cache lines.
    constexpr int ROW = round_up(TRANSPOSED ? PANEL : PAIRS, LANES) | LANES;
    constexpr int OUT_STRIDE = TRANSPOSED ? 1 : ROW, IN_STRIDE = TRANSPOSED ? ROW : 1;
    alignas(CACHE_LINE) uint32_t rounded[(TRANSPOSED ? PAIRS : PANEL) * ROW];
    for_tiles<OUT, PANEL>([&](auto panel, int first) ALWAYS {
        constexpr int OUTPUTS = panel();
        if constexpr (TRANSPOSED) {
            for (int i = 0; i < PAIRS; i++)
                for_tiles<OUTPUTS, LANES>([&](auto count, int o) ALWAYS {
                    const float* w = weight + ptrdiff_t(2 * i) * OUT + first + o;
                    *(uvec*)(rounded + i * ROW + o) = bf16_pair(load<count()>(w), load<count()>(w + OUT)).bits;
                });
        } else {
            for (int o = 0; o < OUTPUTS; o++)
                for_tiles<IN, 2 * LANES>([&](auto count, int i) ALWAYS {
                    constexpr int LOW = least(count(), LANES), HIGH = count() - LOW;
                    const float* w = weight + ptrdiff_t(first + o) * IN + i;
                    *(uvec*)(rounded + o * ROW + i / 2) = round_to_bf16(load<LOW>(w), load<HIGH>(w + LOW));
                });
        }
        for_tiles<T, TOKENS>([&](auto tokens, int t) ALWAYS {
            constexpr int R = tokens();
            Buffer<FEATURES_IN<X> == 2 ? 1 : R, PAIRS, Bf16Pair> converted;
            const auto in = [&]() ALWAYS {
                if constexpr (FEATURES_IN<X> == 2) {
                    return x.from_token(t);
                } else {
                    for (int r = 0; r < R; r++)
                        for (int i = 0; i < IN; i += 2) converted[r][i / 2] = bf16_pair(x[t + r][i], x[t + r][i + 1]);
                    return converted.view();
                }
            }();
            for_tiles<OUTPUTS, weight_columns(PAIRS)>([&](auto outputs, int o) ALWAYS {
                constexpr int C = outputs(), PER = FEATURES_IN<Y>;
                vec sum[R][C];
                const uint32_t* w = rounded + o * OUT_STRIDE;
                for_each(sum, [&](int, int c, vec& s) ALWAYS { s = BIAS ? splat(bias[first + o + c]) : vec{}; });
                multiply(sum, 0, PAIRS, [&](int r, int i) ALWAYS { return in[r][i]; }, [&](int c, int i) ALWAYS {
                    return Bf16Pair{uvec{} + w[c * OUT_STRIDE + ptrdiff_t(i) * IN_STRIDE]};
                });
                const Y out = y.from_token(t).from_feature((first + o) / PER);
                UNROLL for (int r = 0; r < R; r++) UNROLL for (int c = 0; c < C / PER; c++)
                    set_features(out[r][c], [&](int j) ALWAYS {
                        return epilogue<EPILOGUE>(feature_of(out[r][c], j), sum[r][PER * c + j]);
                    });
            });
        });
    });
}

// Rounds C features of `count` tokens, and pairs each token with the next: pairs[t / 2][c] is for tokens t and t + 1.
// Sequences are summed over, so their order within the vector only has to be the same in both operands.
template <int C, int COLUMNS, int STRIDE, class Element>
INLINE void pair_tokens(Bf16Pair (*pairs)[COLUMNS], View<STRIDE, Element> x, int count) {
    auto convert = [&](int t, auto has_next) ALWAYS {
        UNROLL for (int c = 0; c < C; c++) {
            constexpr int PER = FEATURES_IN<Element>;
            const Element a = x[t][c / PER], b = has_next() ? x[t + 1][c / PER] : Element{};
            if constexpr (PER == 2) pairs[t / 2][c] = regrouped(a, b, c % 2);
            else pairs[t / 2][c] = bf16_pair(a, b);
        }
    };
    for (int t = 0; t + 1 < count; t += 2) convert(t, Number<true>{});
    if (count % 2) convert(count - 1, Number<false>{});
}

// weight_grad[o][i] += sum over tokens and lanes of dy[t][o] * x[t][i]; bias_grad[o] likewise, of dy alone.
// A block of x stays in the L2 cache, and is streamed past a panel of dy that stays in the L1 cache.
template <int T, int IN, int OUT, bool BIAS, class DY, class X>
NOINLINE void add_bf16_weight_grad(float* weight_grad, float* bias_grad, DY dy, X x) {
    constexpr int RUNS = (T + 103) / 104, RUN = round_up((T + RUNS - 1) / RUNS, 2), BLOCK = 64, PANEL = 8;
    const Bf16Pair ones = {uvec{} + 0x3F803F80};
    Bf16Pair right[(least(IN, BLOCK) + 3) / 4][RUN / 2][4], left[PANEL / 4][RUN / 2][4];
    for (int begin = 0; begin < T; begin += RUN) {
        const int count = RUNS == 1 ? T : least(RUN, T - begin), pairs = (count + 1) / 2;
        for_tiles<IN, BLOCK>([&](auto block, int first_input) ALWAYS {
            constexpr int INPUTS = block();
            for_tiles<INPUTS, 4>([&](auto inputs, int i) ALWAYS {
                const X from = x.from_token(begin).from_feature((first_input + i) / FEATURES_IN<X>);
                pair_tokens<inputs()>(right[i / 4], from, count);
            });
            for_tiles<OUT, PANEL>([&](auto panel, int first_output) ALWAYS {
                constexpr int OUTPUTS = panel();
                for_tiles<OUTPUTS, 4>([&](auto outputs, int o) ALWAYS {
                    constexpr int R = outputs();
                    const DY from = dy.from_token(begin).from_feature((first_output + o) / FEATURES_IN<DY>);
                    pair_tokens<R>(left[o / 4], from, count);
                    if (!BIAS || first_input) return;
                    vec sum[R] = {};
                    for (int p = 0; p < pairs; p++)
                        UNROLL for (int r = 0; r < R; r++) sum[r] += left[o / 4][p][r] * ones;
                    add_lane_sums(bias_grad + first_output + o, sum);
                });
                for_tiles<INPUTS, 4>([&](auto inputs, int i) ALWAYS {
                    constexpr int C = inputs();
                    for_tiles<OUTPUTS, 4>([&](auto outputs, int o) ALWAYS {
                        constexpr int R = outputs();
                        vec sum[R][C] = {};
                        const Bf16Pair(*a)[4] = left[o / 4], (*b)[4] = right[i / 4];
                        multiply(sum, 0, pairs, [&](int r, int p) ALWAYS { return a[p][r]; },
                                 [&](int c, int p) ALWAYS { return b[p][c]; });
                        float* to = weight_grad + ptrdiff_t(first_output + o) * IN + first_input + i;
                        UNROLL for (int r = 0; r < R; r++) add_lane_sums(to + r * IN, sum[r]);
                    });
                });
            });
        });
    }
}
