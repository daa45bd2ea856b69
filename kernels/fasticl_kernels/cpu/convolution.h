// Mamba's depthwise causal convolution, and the SiLU after it.
#pragma once
#include "activations.h"
#include "channels.h"

// sum[o] += the sum over k below K of factor(k) * signal(o + k). The signal is zero from `length` on, and each of its
// other elements is loaded once.
template <int K, int OUT, class Factor, class Signal>
INLINE void correlate(vec (&sum)[OUT], Factor factor, Signal signal, int length = OUT + K) {
    vec window[OUT];
    UNROLL for (int o = 1; o < OUT; o++) window[o] = in_register(signal(o - 1));
    UNROLL for (int k = 0; k < K; k++) {
        UNROLL for (int o = 1; o < OUT; o++) window[o - 1] = window[o];
        window[OUT - 1] = in_register(signal(OUT - 1 + k));
        const vec f = in_register(factor(k));
        UNROLL for (int o = 0; o < OUT; o++)
            if (o + k < length) sum[o] += f * window[o];
    }
}

// u = silu(convolution of x), for E channels with W taps each.
template <class Tokens, int E, int W> struct Convolution {
    static constexpr int T = Tokens::COUNT, V = vectors(E), SPAN = REGISTERS == 32 ? 8 : 6;
    using Order = Spans<Tokens, SPAN>;

    struct Params {
        float weight[E][W], bias[E];
    };
    struct Scratch {
        vec d_weight[V][W], d_bias[V][1];
        Buffer<W, V> d_after_prefix;  // the gradient at each position after the prefix, summed over the queries
    };
    ChannelWeights<E, W> weight;
    SpanBuffer<vec, T, V> slopes;  // the derivative of the SiLU
    vec zeros[V];             // the padding at both ends of a prompt

    void prepare(const Params& p) {
        weight.set([&](int e, int w) { return p.weight[e][w]; });
    }

    template <class X, class U> void forward(const Params& p, X x, U u) {
        for (int span = 0; span < Order::COUNT; span++)
            Order::visit(span, [&](auto tokens, int first) ALWAYS { forward_span<tokens()>(p, first, x, u); });
    }

    // Overwrites x with its gradient, and du with the gradient before the SiLU.
    template <class X, class U> void backward(Params& g, X x, U du, Scratch& s) {
        if constexpr (Tokens::QUERIES > 0) s.d_after_prefix.clear();
        for (int span = Order::COUNT - 1; span >= 0; span--)
            Order::visit(span, [&](auto tokens, int first) ALWAYS {
                // A long filter reaches far past the end of a query, where there is no gradient.
                constexpr bool SKIPS = Tokens::QUERIES > 0 && W > SPAN;
                if (SKIPS && Tokens::position(first) + tokens() == Tokens::POSITIONS)
                    backward_span<tokens(), SKIPS>(first, x, du, s);
                else backward_span<tokens(), false>(first, x, du, s);
                if (Tokens::starts_query(first))
                    for (int i = 0; i < least(W - 1, Tokens::LENGTH); i++)
                        for (int v = 0; v < V; v++) s.d_after_prefix[i][v] += du[first + i][v];
            });
        collect_channel_grads(g.weight[0], s.d_weight), collect_channel_grads(g.bias, s.d_bias);
    }

    template <int TOKENS, class X, class U> NOINLINE void forward_span(const Params& p, int first, X all_x, U all_u) {
        using Ahead = Prefetcher<T, V, TOKENS, 1>;
        const vec* earlier[W];  // the rows of x before the span
        for (int j = 0; j < W - 1; j++) {
            const int token = Tokens::before(first, W - 1 - j);
            earlier[j] = token < 0 ? zeros : all_x[token];
        }
        const auto slope = slopes.template span<TOKENS>(first);
        for (ptrdiff_t v = 0; v < V; v++) {
            const X x = all_x.from_token(first).from_feature(v);
            const U u = all_u.from_token(first).from_feature(v);
            vec sum[TOKENS];
            UNROLL for (int i = 0; i < TOKENS; i++) sum[i] = splat_weights(p.bias + v * PACK);
            correlate<W>(sum, [&](int w) ALWAYS { return weight(v, w); },
                         [&](int j) ALWAYS { return j < W - 1 ? earlier[j][v] : *x[j - (W - 1)]; });
            for_each_silu(sum, [&](int i, Activated silu) ALWAYS {
                *u[i] = silu.value, slope[v][i] = silu.slope;
                Ahead::rows(x.from_token(i), u.from_token(i)), Ahead::element(slope[v][i]);
            });
        }
    }

    template <int TOKENS, bool ENDS_PROMPT, class X, class U>
    NOINLINE void backward_span(int first, X all_x, U all_du, Scratch& s) {
        constexpr int REACH = ENDS_PROMPT ? TOKENS : TOKENS + W - 1;
        using Ahead = Prefetcher<T, V, TOKENS, -1>;
        const vec* later[W];  // the rows of the gradient after the span
        const bool in_prefix = first < Tokens::PREFIX;
        const int left = (in_prefix ? Tokens::PREFIX : Tokens::POSITIONS) - Tokens::position(first) - TOKENS;
        for (int j = 0; j < W - 1; j++)
            later[j] = j < left                       ? all_du[first + TOKENS + j]
                       : in_prefix && Tokens::QUERIES ? s.d_after_prefix[j - left]
                                                      : zeros;
        const auto slope = slopes.template span<TOKENS>(first);
        for (ptrdiff_t v = 0; v < V; v++) {
            const X x = all_x.from_token(first).from_feature(v);
            const U du = all_du.from_token(first).from_feature(v);
            vec d_bias = s.d_bias[v][0];
            UNROLL for (int i = 0; i < TOKENS; i++) {
                d_bias += *du[i] *= slope[v][i];
                Ahead::rows(x.from_token(i)), Ahead::element(slope[v][i]);
            }
            s.d_bias[v][0] = d_bias;
            auto gradient = [&](int j) ALWAYS { return j < TOKENS ? *du[j] : later[j - TOKENS][v]; };
            // Tap W - 1 - lag carries a token's input to the output that is `lag` tokens later.
            for_unrolled_tiles<W, SPAN>([&](auto taps, int lag) ALWAYS {
                constexpr int TAPS = taps();
                vec sum[TAPS], *d_weight = s.d_weight[v] + W - 1 - lag;
                UNROLL for (int k = 0; k < TAPS; k++) sum[k] = d_weight[-k];
                correlate<TOKENS>(sum, [&](int i) ALWAYS { return *x[i]; },
                                  [&](int j) ALWAYS { return gradient(lag + j); }, REACH - lag);
                UNROLL for (int k = 0; k < TAPS; k++) d_weight[-k] = sum[k];
            });
            vec dx[TOKENS] = {};
            correlate<W>(dx, [&](int lag) ALWAYS { return weight(v, W - 1 - lag); }, gradient, REACH);
            UNROLL for (int i = 0; i < TOKENS; i++) *x[i] = dx[i];
        }
    }
};
