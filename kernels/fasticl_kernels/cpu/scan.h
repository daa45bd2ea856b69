// Mamba's selective scan, with the step-size projection before it and the gate after it:
//
//     step[t] = softplus(weight low[t] + bias)
//     h[t] = exp(step[t] A) h[t - 1] + step[t] u[t] B[t],  where A = -exp(a_log)
//     out[t] = (C[t] . h[t] + skip u[t]) silu(z[t])
//
// The state is saved only at the end of each span, and the backward pass recomputes it from there. The innermost loop
// runs over a span's tokens, for one vector of channels and a group of states that fits in the registers. A block of
// channels finishes one group before it starts the next, so that the group's B and C stay in the L1 cache.
#pragma once
#include "activations.h"
#include "channels.h"
#include "linear.h"

// Hides a pointer's value from the compiler. Otherwise GCC keeps an address or a loaded value for each of the pointer's
// uses in a loop, and runs out of registers.
template <class Value> INLINE Value* opaque(Value* pointer) {
    asm("" : "+r"(pointer));
    return pointer;
}

// E channels with N states each. A token's row of `selected` holds RANK features of `low`, then B, then C.
template <class Tokens, int E, int N, int RANK> struct Scan {
    static constexpr int T = Tokens::COUNT, V = vectors(E), B = RANK, C = RANK + N, SELECTED = RANK + 2 * N;
    static constexpr int SPAN = 8, BLOCK = 8, GROUP = least(N, REGISTERS / 4);
    using Order = Spans<Tokens, SPAN>;
    // A small scan also saves its decays, exp(step A).
    static constexpr bool KEEPS_DECAYS = sizeof(vec) * T * V * N <= 512 * 1024;

    struct Params {
        Linear<RANK, E> step;
        float a_log[E][N], skip[E];
    };
    struct Scratch {
        vec d_state[V][N], d_after_prefix[Tokens::QUERIES ? V : 1][N];
        vec d_a[V][N], d_skip[V][1], d_weight[V][RANK], d_bias[V][1];
    };
    // One token's `selected`, with each feature in all the lanes of its sequence, and the gradient of that.
    struct Row {
        vec value[SELECTED], grad[SELECTED];
    };
    struct Saved {
        vec step, step_slope, gate;  // the gate is silu(z)
    };
    struct Gradients {
        vec y;     // before the gate
        vec step;  // a running sum over the groups; after the last, it is the gradient before the softplus
    };
    // Points to one token of one vector of channels. In the backward pass, `out` is the gradient.
    template <class U, class Z> struct Cursor {
        Row* row;
        Saved* saved;
        U u;
        Z z;
        U out;

        INLINE void move(int tokens) {
            row = opaque(row + tokens), saved = opaque(saved + tokens);
            u = {opaque(u[tokens])}, z = {opaque(z[tokens])}, out = {opaque(out[tokens])};
        }
        template <int TOKENS> INLINE Cursor channel(ptrdiff_t v) const {
            return {row, saved + v * TOKENS, u.from_feature(v), z.from_feature(v), out.from_feature(v)};
        }
    };

    ChannelWeights<E, N> a, scaled_a;  // A, and A log2(e)
    ChannelWeights<E, RANK> weight;
    vec states[Order::COUNT + 1][V][N];  // zeros, and then the state at the end of each span
    vec decays[KEEPS_DECAYS ? Order::COUNT : 1][KEEPS_DECAYS ? V : 1][SPAN][N];
    SpanBuffer<Saved, T, V> saved;

    void prepare(const Params& p) {
        a.set([&](int e, int n) { return -__builtin_expf(p.a_log[e][n]); });
        scaled_a.set([&](int e, int n) { return a.values[e / PACK][n][e % PACK] * LOG2E; });
        weight.set([&](int e, int r) { return p.step.weight[e][r]; });
    }

    // z is overwritten with the derivative of `out` with respect to z.
    template <class U, class Z, class S> void forward(const Params& p, U u, Z z, S selected, U out) {
        for (int span = 0; span < Order::COUNT; span++)
            Order::visit(span, [&](auto tokens, int first) ALWAYS {
                forward_span<tokens()>(p, span, first, u, z, selected.from_token(first), out);
            });
    }

    // `grad` holds the gradient of `out` on entry, and that of u on return. z and `selected` are overwritten with their
    // gradients.
    template <class U, class Z, class S>
    void backward(const Params& p, Params& g, U u, Z z, S selected, U grad, Scratch& s) {
        __builtin_memset(s.d_state, 0, sizeof s.d_state);
        __builtin_memset(s.d_after_prefix, 0, sizeof s.d_after_prefix);
        for (int span = Order::COUNT - 1; span >= 0; span--)
            Order::visit(span, [&](auto tokens, int first) ALWAYS {
                if (Tokens::QUERIES && span == Order::IN_PREFIX - 1)
                    __builtin_memcpy(s.d_state, s.d_after_prefix, sizeof s.d_after_prefix);
                backward_span<tokens()>(p, span, first, u, z, selected.from_token(first), grad, s);
                if (Tokens::starts_query(first))
                    for (int v = 0; v < V; v++)
                        for (int n = 0; n < N; n++) s.d_after_prefix[v][n] += s.d_state[v][n], s.d_state[v][n] = vec{};
            });
        for (int v = 0; v < V; v++)
            for (int n = 0; n < N; n++) s.d_a[v][n] *= a(v, n);
        collect_channel_grads(g.a_log[0], s.d_a), collect_channel_grads(g.skip, s.d_skip);
        collect_channel_grads(g.step.weight[0], s.d_weight), collect_channel_grads(g.step.bias, s.d_bias);
    }

    INLINE auto state_before(int span, int first) {
        return states[Tokens::starts_query(first) ? Order::IN_PREFIX : span];
    }

    // Fills `rows`, and returns a cursor at a span's first token and channel.
    template <int TOKENS, class U, class Z, class S>
    INLINE Cursor<U, Z> begin_span(int first, Row (&rows)[TOKENS], S selected, U u, Z z, U out) {
        for (int i = 0; i < TOKENS; i++)
            UNROLL for (int f = 0; f < SELECTED; f++) rows[i].value[f] = spread(selected[i], f);
        return {rows, saved.template span<TOKENS>(first)[0], u.from_token(first), z.from_token(first),
                out.from_token(first)};
    }

    // Calls f(size, is_first, is_last, n0, v) for each group of states, from n0, and each of COUNT vectors from v0. The
    // first three arguments are compile-time constants.
    template <int COUNT, class F> static INLINE void for_groups(ptrdiff_t v0, F f) {
        auto group = [&](auto size, auto is_first, auto is_last, ptrdiff_t n0) ALWAYS {
#pragma GCC unroll 1
            for (ptrdiff_t v = v0; v < v0 + COUNT; v++) f(size, is_first, is_last, n0, v);
        };
        constexpr int LAST = (N - 1) / GROUP * GROUP;
        if constexpr (LAST > 0) group(Number<GROUP>{}, Number<true>{}, Number<false>{}, 0);
        if constexpr (LAST > GROUP)
            for (int n0 = GROUP; n0 < LAST; n0 += GROUP) group(Number<GROUP>{}, Number<false>{}, Number<false>{}, n0);
        group(Number<N - LAST>{}, Number<LAST == 0>{}, Number<true>{}, LAST);
    }

    template <int TOKENS, class U, class Z, class S>
    NOINLINE void forward_span(const Params& p, int span, int first, U u, Z z, S selected, U out) {
        Row rows[TOKENS];
        const auto at = begin_span(first, rows, selected, u, z, out);
        const auto start = state_before(span, first);
        for_tiles<V, BLOCK>([&](auto block, ptrdiff_t v0) ALWAYS {
            constexpr int COUNT = block();
            forward_steps<COUNT>(p, v0, rows, at.saved);
            for_groups<COUNT>(v0, [&](auto size, auto is_first, auto is_last, ptrdiff_t n0, ptrdiff_t v) ALWAYS {
                forward_group<TOKENS, size(), is_first(), is_last()>(p, span, v, n0, start[v] + n0,
                                                                     at.template channel<TOKENS>(v));
            });
        });
    }

    template <int COUNT, int TOKENS>
    NOINLINE void forward_steps(const Params& p, ptrdiff_t v0, const Row (&all_rows)[TOKENS], Saved* in_span) {
        const Row* rows = all_rows;
#pragma GCC unroll 1
        for (ptrdiff_t v = v0; v < v0 + COUNT; v++) {
            rows = opaque(rows);
            Saved* to = opaque(in_span + v * TOKENS);
            vec raw[1][TOKENS];
            UNROLL for (int i = 0; i < TOKENS; i++) raw[0][i] = splat_weights(p.step.bias + v * PACK);
            multiply<RANK>(raw, [&](int, int r) ALWAYS { return weight(v, r); },
                           [&](int i, int r) ALWAYS { return rows[i].value[r]; });
            for_each_softplus(raw[0], [&](int i, Activated step) ALWAYS {
                to[i].step = step.value, to[i].step_slope = step.slope;
            });
        }
    }

    // Advances states [n0, n0 + G) through a span. `out` holds the sum over the groups until the last applies the gate.
    template <int TOKENS, int G, bool FIRST, bool LAST, class At>
    INLINE void forward_group(const Params& p, int span, ptrdiff_t v, ptrdiff_t n0, const vec* start, At at) {
        using Ahead = Prefetcher<T, V, TOKENS, 1>;
        const vec skip = splat_weights(p.skip + v * PACK);
        vec h[G], rate[G];
        UNROLL for (int n = 0; n < G; n++) h[n] = start[n], rate[n] = scaled_a(v, n0 + n);
#pragma GCC unroll 1
        for (ptrdiff_t i = 0; i < TOKENS; i++, at.move(1)) {
            const vec step = at.saved->step, drive = step * *at.u[0];
            const vec sigmoid_of_z = LAST ? in_register(tabled_sigmoid(*at.z[0])) : vec{};
            vec y = FIRST ? skip * *at.u[0] : *at.out[0];
            UNROLL for (int n = 0; n < G; n++) {
                const vec decay = tabled_power_of_two(step * rate[n]);
                if constexpr (KEEPS_DECAYS) decays[span][v][i][n0 + n] = decay;
                h[n] = decay * h[n] + in_register(drive * at.row->value[B + n0 + n]);
                y = in_register(y + h[n] * at.row->value[C + n0 + n]);
            }
            if constexpr (LAST) {
                const Activated gate = silu_with_slope(*at.z[0], sigmoid_of_z);
                *at.z[0] = y * gate.slope, at.saved->gate = gate.value, y *= gate.value;
                Ahead::rows(at.z), Ahead::element(*at.saved);
            }
            if constexpr (FIRST) Ahead::rows(at.u, at.out);
            *at.out[0] = y;
        }
        vec* end = opaque(states[span + 1][v] + n0);
        UNROLL for (int n = 0; n < G; n++) end[n] = h[n], Ahead::template element<N>(end[n]);
    }

    template <int TOKENS, class U, class Z, class S>
    NOINLINE void backward_span(const Params& p, int span, int first, U u, Z z, S selected, U grad, Scratch& s) {
        Row rows[TOKENS];
        for (Row& row : rows) UNROLL for (int f = 0; f < SELECTED; f++) row.grad[f] = in_register(vec{});
        const auto at = begin_span(first, rows, selected, u, z, grad);
        const auto start = state_before(span, first);
        for_tiles<V, BLOCK>([&](auto block, ptrdiff_t v0) ALWAYS {
            constexpr int COUNT = block();
            Gradients d[COUNT][TOKENS];
            for_groups<COUNT>(v0, [&](auto size, auto is_first, auto is_last, ptrdiff_t n0, ptrdiff_t v) ALWAYS {
                backward_group<TOKENS, size(), is_first(), is_last()>(p, span, v, n0, start[v] + n0,
                                                                      at.template channel<TOKENS>(v), d[v - v0], s);
            });
            backward_steps(v0, rows, d, s);
        });
        for (int i = 0; i < TOKENS; i++)
            for (int f = 0; f < SELECTED; f += PACK) {
                const vec* sums = rows[i].grad + f;
                if constexpr (PACK == 1) selected[i][f] = sums[0];
                else selected[i][f / 2] = pair_of_sums(sums[0], f + 1 < SELECTED ? sums[1] : vec{});
            }
    }

    template <int COUNT, int TOKENS>
    NOINLINE void backward_steps(ptrdiff_t v0, Row (&rows)[TOKENS], const Gradients (&d)[COUNT][TOKENS], Scratch& s) {
        for_tiles<RANK, REGISTERS / 16>([&](auto ranks, int r0) ALWAYS {
            constexpr int R = ranks();
            vec d_low[R][TOKENS], d_weight[R][COUNT];
            for_each(d_low, [&](int r, int i, vec& sum) ALWAYS { sum = rows[i].grad[r0 + r]; });
            multiply(d_low, 0, COUNT, [&](int r, int v) ALWAYS { return weight(v0 + v, r0 + r); },
                     [&](int i, int v) ALWAYS { return d[v][i].step; });
            for_each(d_low, [&](int r, int i, vec& sum) ALWAYS { rows[i].grad[r0 + r] = sum; });
            for_each(d_weight, [&](int r, int v, vec& sum) ALWAYS { sum = s.d_weight[v0 + v][r0 + r]; });
            multiply(d_weight, 0, TOKENS, [&](int r, int i) ALWAYS { return rows[i].value[r0 + r]; },
                     [&](int v, int i) ALWAYS { return d[v][i].step; });
            for_each(d_weight, [&](int r, int v, vec& sum) ALWAYS { s.d_weight[v0 + v][r0 + r] = sum; });
        });
    }

    // Recomputes states [n0, n0 + G) through a span, and then takes their gradient back through it.
    template <int TOKENS, int G, bool FIRST, bool LAST, class At>
    INLINE void backward_group(const Params& p, int span, ptrdiff_t v, ptrdiff_t n0, const vec* start, At at,
                               Gradients* d, Scratch& s) {
        using Ahead = Prefetcher<T, V, TOKENS, -1>;
        struct {
            vec decay[G], previous_h[G];
        } recomputed[TOKENS], *kept = recomputed;
        vec h[G], rate[G], d_skip = s.d_skip[v][0];
        start = opaque(start);
        UNROLL for (int n = 0; n < G; n++)
            h[n] = start[n], rate[n] = scaled_a(v, n0 + n), Ahead::template element<N>(start[n]);
#pragma GCC unroll 1
        for (ptrdiff_t i = 0; i < TOKENS; i++, at.move(1), kept = opaque(kept + 1), d = opaque(d + 1)) {
            const vec step = at.saved->step, input = *at.u[0], drive = step * input;
            const vec dy = FIRST ? *at.out[0] * at.saved->gate : d->y;
            if constexpr (FIRST) *at.z[0] *= *at.out[0], d->y = dy, d_skip += dy * input;
            if constexpr (FIRST) Ahead::rows(at.u, at.z, at.out);
            UNROLL for (int n = 0; n < G; n++) {
                const vec decay = KEEPS_DECAYS ? decays[span][v][i][n0 + n] : tabled_power_of_two(step * rate[n]);
                if constexpr (!KEEPS_DECAYS) kept->decay[n] = decay;
                kept->previous_h[n] = h[n];
                h[n] = decay * h[n] + in_register(drive * at.row->value[B + n0 + n]);
                at.row->grad[C + n0 + n] += dy * h[n];
            }
        }
        if constexpr (FIRST) s.d_skip[v][0] = d_skip;

        vec dh[G], d_a[G], d_bias = s.d_bias[v][0];
        vec *all_dh = opaque(s.d_state[v] + n0), *all_d_a = opaque(s.d_a[v] + n0);
        UNROLL for (int n = 0; n < G; n++) dh[n] = all_dh[n], d_a[n] = all_d_a[n];
        const float *a_of_group = a.values[v][n0], *skip = p.skip + v * PACK;
#pragma GCC unroll 1
        for (ptrdiff_t i = TOKENS - 1; i >= 0; i--) {
            at.move(-1), kept = opaque(kept - 1), d = opaque(d - 1);
            if constexpr (4 * G >= REGISTERS) a_of_group = opaque(a_of_group), skip = opaque(skip);  // reload them
            const vec step = in_register(at.saved->step), input = *at.u[0], drive = step * input;
            const vec dy = in_register(d->y);
            vec d_drive = {}, d_step = FIRST ? vec{} : d->step;
            UNROLL for (int n = 0; n < G; n++) {
                const vec total = dh[n] + dy * at.row->value[C + n0 + n];
                at.row->grad[B + n0 + n] += total * drive;
                d_drive = in_register(d_drive + total * at.row->value[B + n0 + n]);
                dh[n] = in_register(total * (KEEPS_DECAYS ? decays[span][v][i][n0 + n] : kept->decay[n]));
                const vec d_exponent = dh[n] * kept->previous_h[n];
                d_a[n] = in_register(d_a[n] + d_exponent * step);
                d_step = in_register(d_step + d_exponent * splat_weights(a_of_group + n * PACK));
            }
            *at.out[0] = (FIRST ? in_register(dy * splat_weights(skip)) : *at.out[0]) + d_drive * step;
            d_step += d_drive * input;
            if constexpr (LAST) d_step = in_register(d_step * at.saved->step_slope), d_bias += d_step;
            if constexpr (FIRST) Ahead::element(*at.saved);
            d->step = d_step;
        }
        if constexpr (LAST) s.d_bias[v][0] = d_bias;
        UNROLL for (int n = 0; n < G; n++) all_dh[n] = dh[n], all_d_a[n] = d_a[n];
    }
};
