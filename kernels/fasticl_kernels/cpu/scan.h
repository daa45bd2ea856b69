// Mamba's causal convolution and selective scan.
#pragma once
#include "tile.h"

// Calls finish(e, start(e)) for e in [0, N). Four calls of `start` are interleaved, because each is a long chain of
// dependent instructions.
template <int N, class Start, class End> INLINE void four_at_a_time(Start start, End finish) {
    for_tiles<N, 4>([&](auto count, int first) ALWAYS {
        constexpr int COUNT = count();
        vec started[COUNT];
        UNROLL for (int i = 0; i < COUNT; i++) started[i] = start(first + i);
        UNROLL for (int i = 0; i < COUNT; i++) finish(first + i, started[i]);
    });
}

// u = silu(depthwise causal convolution of x)
template <class Tokens, int E, int W> struct Convolution {
    static constexpr int T = Tokens::COUNT;
    struct Params {
        float weight[E][W], bias[E];
    };
    Buffer<T, E> slope;  // the derivative of the SiLU
    vec zeros[E];        // the padding before the first token

    template <class X, class U> NOINLINE void forward(const Params& p, X x, U u) {
        for (int t = 0; t < T; t++) {
            const vec* rows[W];
            for (int w = 0; w < W; w++) {
                const int token = Tokens::before(t, W - 1 - w);
                rows[w] = token < 0 ? zeros : x[token];
            }
            for (int e = 0; e < E; e++) {
                vec sum = splat(p.bias[e]);
                UNROLL for (int w = 0; w < W; w++) sum += p.weight[e][w] * rows[w][e];
                u[t][e] = sum;
            }
            four_at_a_time<E>([&](int e) ALWAYS { return sigmoid(u[t][e]); }, [&](int e, vec gate) ALWAYS {
                vec out = u[t][e] * gate;
                u[t][e] = out, slope[t][e] = gate + out * (1.f - gate);
            });
        }
    }

    // Overwrites x with its gradient.
    template <class X, class U> NOINLINE void backward(const Params& p, Params& g, X x, U du) {
        for (int e = 0; e < E; e++) {
            vec after_prefix[W] = {}, weight_sum[W] = {}, bias_sum = {};
            // later[w] is the gradient at t + W - 1 - w
            auto backward_over = [&](int first, int count, vec (&later)[W]) ALWAYS {
                for (int t = first + count - 1; t >= first; t--) {
                    UNROLL for (int w = 0; w < W - 1; w++) later[w] = later[w + 1];
                    bias_sum += later[W - 1] = du[t][e] * slope[t][e];
                    vec input = x[t][e], dx = {};
                    UNROLL for (int w = 0; w < W; w++)
                        weight_sum[w] += later[w] * input, dx += later[w] * p.weight[e][w];
                    x[t][e] = dx;
                }
            };
            for (int j = 0; j < Tokens::QUERIES; j++) {
                vec later[W] = {};
                backward_over(Tokens::first_of(j), Tokens::LENGTH, later);
                UNROLL for (int w = 0; w < W; w++) after_prefix[w] += later[w];
            }
            backward_over(0, Tokens::PREFIX, after_prefix);
            for (int w = 0; w < W; w++) g.weight[e][w] += lane_sum(weight_sum[w]);
            g.bias[e] += lane_sum(bias_sum);
        }
    }
};

// h[t] = exp(dt[t] A) h[t - 1] + dt[t] u[t] B[t];  out[t] = (C[t] . h[t] + skip u[t]) silu(z[t])
// with dt = softplus(raw) and A = -exp(a_log). The state is saved only every SPAN tokens and recomputed in between,
// so that the backward pass's working set fits in the L1 cache. A small scan also saves its decays, exp(dt A).
template <class Tokens, int E, int N> struct Scan {
    static constexpr int T = Tokens::COUNT, SPAN = 8;
    static constexpr int PREFIX_SPANS = (Tokens::PREFIX + SPAN - 1) / SPAN,
                         QUERY_SPANS = (Tokens::LENGTH + SPAN - 1) / SPAN;
    static constexpr int SPANS = PREFIX_SPANS + Tokens::QUERIES * QUERY_SPANS;

    struct Span {
        int first, count, start;  // its range of tokens, and the index of the saved state that it starts from
    };
    static constexpr Span span_at(int span) {
        if constexpr (Tokens::QUERIES > 0)
            if (span >= PREFIX_SPANS) {
                const int query = (span - PREFIX_SPANS) / QUERY_SPANS,
                          done = (span - PREFIX_SPANS) % QUERY_SPANS * SPAN;
                return {Tokens::first_of(query) + done, least(SPAN, Tokens::LENGTH - done), done ? span : PREFIX_SPANS};
            }
        return {span * SPAN, least(SPAN, Tokens::PREFIX - span * SPAN), span};
    }

    struct Params {
        float a_log[E][N], skip[E];
    };
    float scaled_a[E][N];  // A log2(e)
    vec start[SPANS + 1][E][N];
    static constexpr bool KEEPS_DECAYS = sizeof(vec) * SPANS * E * SPAN * N <= 512 * 1024;
    vec decays[KEEPS_DECAYS ? SPANS : 1][KEEPS_DECAYS ? E : 1][SPAN][N];
    Buffer<T, E> dt, dt_slope, gates;  // gates is silu(z)

    struct Scratch {
        vec d_state[E][N], d_after_prefix[E][N], d_a[E][N], d_skip[E];
    };

    void prepare(const Params& p) {
        for (int e = 0; e < E; e++)
            for (int n = 0; n < N; n++) scaled_a[e][n] = -__builtin_expf(p.a_log[e][n]) * LOG2E;
    }

    // On entry, dt holds the values before the softplus. bc holds B and then C. z is overwritten with the derivative of
    // `out` with respect to z.
    template <class U, class Z, class BC> NOINLINE void forward(const Params& p, U u, Z z, BC bc, U out) {
        for (int t = 0; t < T; t++)
            four_at_a_time<E>([&](int e) ALWAYS { return power_of_two(at_most(dt[t][e], -dt[t][e]) * LOG2E); },
                              [&](int e, vec small) ALWAYS {
                                  vec raw = dt[t][e];
                                  dt[t][e] = relu(raw) + log_ratio(small / (2.f + small));
                                  dt_slope[t][e] = (raw > 0 ? splat(1.f) : small) / (1.f + small);
                              });
        for (int span = 0; span < SPANS; span++) {
            const Span current = span_at(span);
            for (int e = 0; e < E; e++) {
                vec h[N];
                UNROLL for (int n = 0; n < N; n++) h[n] = start[current.start][e][n];  // start[0] stays zero
                for (int i = 0, t = current.first; i < current.count; i++, t++) {
                    vec step = dt[t][e], drive = step * u[t][e], y = p.skip[e] * u[t][e];
                    UNROLL for (int n = 0; n < N; n++) {
                        vec decay = power_of_two(step * scaled_a[e][n]);
                        if constexpr (KEEPS_DECAYS) decays[span][e][i][n] = decay;
                        h[n] = decay * h[n] + drive * bc[t][n];
                        y += h[n] * bc[t][N + n];
                    }
                    out[t][e] = y;
                }
                UNROLL for (int n = 0; n < N; n++) start[span + 1][e][n] = h[n];
            }
        }
        for (int t = 0; t < T; t++)
            four_at_a_time<E>([&](int e) ALWAYS { return sigmoid(z[t][e]); }, [&](int e, vec gate) ALWAYS {
                vec y = out[t][e], silu = z[t][e] * gate;
                out[t][e] = y * silu, gates[t][e] = silu, z[t][e] = y * (gate + silu * (1.f - gate));
            });
    }

    // `grad` holds the gradient of `out` on entry, and that of u on return. z, bc and dt are overwritten with their
    // gradients (for dt, the gradient before the softplus).
    template <class U, class Z, class BC>
    NOINLINE void backward(const Params& p, Params& g, U u, Z z, BC bc, U grad, Scratch& s) {
        for (int t = 0; t < T; t++)
            for (int e = 0; e < E; e++) {
                vec d_out = grad[t][e];
                z[t][e] *= d_out, grad[t][e] = d_out * gates[t][e];
            }
        __builtin_memset(&s, 0, sizeof s);
        for (int span = SPANS - 1; span >= 0; span--) {
            const Span current = span_at(span);
            const int first = current.first, count = current.count;
            if (span == PREFIX_SPANS - 1) __builtin_memcpy(s.d_state, s.d_after_prefix, sizeof s.d_state);
            vec d_bc[SPAN][2 * N] = {}, recomputed[SPAN][N], carried[SPAN][N];
            for (int e = 0; e < E; e++) {
                auto& decay = KEEPS_DECAYS ? decays[span][e] : recomputed;
                vec h[N];
                UNROLL for (int n = 0; n < N; n++) h[n] = start[current.start][e][n];
                for (int i = 0, t = first; i < count; i++, t++) {
                    vec step = dt[t][e], drive = step * u[t][e], dy = grad[t][e];
                    UNROLL for (int n = 0; n < N; n++) {
                        if constexpr (!KEEPS_DECAYS) decay[i][n] = power_of_two(step * scaled_a[e][n]);
                        h[n] = (carried[i][n] = decay[i][n] * h[n]) + drive * bc[t][n];
                        d_bc[i][N + n] += dy * h[n];
                    }
                }
                vec dh[N], d_a[N];
                UNROLL for (int n = 0; n < N; n++) dh[n] = s.d_state[e][n], d_a[n] = s.d_a[e][n];
                for (int i = count - 1, t = first + i; i >= 0; i--, t--) {
                    vec step = dt[t][e], input = u[t][e], drive = step * input, dy = grad[t][e], d_drive = {},
                        d_step = {};
                    UNROLL for (int n = 0; n < N; n++) {
                        vec d = dh[n] + dy * bc[t][N + n], d_exponent = d * carried[i][n];
                        d_bc[i][n] += d * drive, d_drive += d * bc[t][n];
                        d_a[n] += d_exponent * step, d_step += d_exponent * scaled_a[e][n];
                        dh[n] = d * decay[i][n];
                    }
                    s.d_skip[e] += dy * input;
                    grad[t][e] = dy * p.skip[e] + d_drive * step;
                    dt[t][e] = (d_step * LN2 + d_drive * input) * dt_slope[t][e];
                }
                UNROLL for (int n = 0; n < N; n++) s.d_state[e][n] = dh[n], s.d_a[e][n] = d_a[n];
            }
            for (int i = 0; i < count; i++) __builtin_memcpy(bc[first + i], d_bc[i], sizeof d_bc[i]);
            if (Tokens::starts_query(first))
                for (int e = 0; e < E; e++)
                    for (int n = 0; n < N; n++) s.d_after_prefix[e][n] += s.d_state[e][n], s.d_state[e][n] = vec{};
        }
        for (int e = 0; e < E; e++) {
            for (int n = 0; n < N; n++) g.a_log[e][n] += lane_sum(s.d_a[e][n]) * scaled_a[e][n] * LN2;
            g.skip[e] += lane_sum(s.d_skip[e]);
        }
    }
};
