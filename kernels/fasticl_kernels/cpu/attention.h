// One head of causal attention. It has keys at all T positions, and queries only at the positions in Queries.
#pragma once
#include "philox.h"
#include "tile.h"

template <int T, int SIZE, class Queries, bool DROPS> struct AttentionHead {
    static constexpr int Q = Queries::COUNT, KEYS = round_up(T, 4), ROWS = SQUARE_ROWS;
    struct Scores {  // not a Buffer, since the module compiler reserves its memory without knowing LANES
        vec data[size_t(Q) * (KEYS + 1)];
        INLINE View<KEYS + 1> view() { return {data}; }
        INLINE vec* operator[](int query) { return view()[query]; }
    };
    using Scratch = Scores;  // used by the backward pass

    // exp(score - the row's maximum). Entries past the diagonal are zero as far as any tile reads. A weight that
    // dropout removes is stored negated.
    Scores weight;
    vec inverse_total[Q];

    // Keys are processed four at a time, so KEYS rows of k and v are read. Rows past the last token are ignored.
    static INLINE int keys_seen(int query) { return round_up(Queries::at(query) + 1, 4); }
    static INLINE vec kept(vec w) { return DROPS ? relu(w) : w; }

    template <bool ADDS> static INLINE void put(vec& target, vec value) { target = ADDS ? target + value : value; }

    // Calls use(query, key, tile of a[query] . b[key]) for each tile that touches the causal triangle.
    template <class A, class B, class Use> static INLINE void pair_products(A a, B b, Use use) {
        for_tiles<Q, ROWS>([&](auto queries, int q) ALWAYS {
            for (int key = 0; key < keys_seen(q + queries() - 1); key += 4) {
                vec sum[queries()][4] = {};
                A left = a.from_token(q);
                B right = b.from_token(key);
                multiply(sum, 0, SIZE, [&](int r, int i) ALWAYS { return left[r][i]; },
                         [&](int c, int i) ALWAYS { return right[c][i]; });
                use(q, key, sum);
            }
        });
    }

    // out[query] (+)= factor(query) * sum over keys of w[query][key] * b[key]
    template <bool KEPT, bool ADDS, class B, class Out, class Factor>
    static INLINE void over_keys(Scores& w, B b, Out out, Factor factor) {
        for_tiles<Q, ROWS>([&](auto queries, int q) ALWAYS {
            for_tiles<SIZE, 4>([&](auto features, int i) ALWAYS {
                vec sum[queries()][features()] = {};
                auto left = w.view().from_token(q);
                B right = b.from_feature(i);
                multiply(sum, 0, Queries::at(q + queries() - 1) + 1,
                         [&](int r, int key) ALWAYS { return KEPT ? kept(left[r][key]) : left[r][key]; },
                         [&](int c, int key) ALWAYS { return right[key][c]; });
                Out to = out.from_token(q).from_feature(i);
                for_each(sum, [&](int r, int c, vec& s) ALWAYS { put<ADDS>(to[r][c], s * factor(q + r)); });
            });
        });
    }

    // out[key] (+)= factor * sum over queries of w[query][key] * a[query]
    template <bool KEPT, bool ADDS, class A, class Out>
    static INLINE void over_queries(Scores& w, A a, Out out, float factor) {
        for (int key = 0; key < KEYS; key += 4)
            for_tiles<SIZE, REGISTERS == 32 ? 4 : 2>([&](auto features, int i) ALWAYS {
                vec sum[4][features()] = {};
                auto left = w.view().from_feature(key);
                A right = a.from_feature(i);
                multiply(sum, Queries::first_reaching(key), Q,
                         [&](int r, int q) ALWAYS { return KEPT ? kept(left[q][r]) : left[q][r]; },
                         [&](int c, int q) ALWAYS { return right[q][c]; });
                Out to = out.from_token(key).from_feature(i);
                for_each(sum, [&](int r, int c, vec& s) ALWAYS {
                    if (T % 4 == 0 || r < T % 4 || key + 4 < T) put<ADDS>(to[r][c], s * factor);
                });
            });
    }

    // `slope` times the distance from the query to the key is subtracted from each score, as in ALiBi. It is a
    // float_pair if alternate lanes hold two different heads.
    template <class Query, class Key, class Value, class Out, class Slope = float>
    NOINLINE void forward(Query query, Key k, Value v, Out out, const Dropout& dropout, int site, int head,
                          Slope slope = 0) {
        auto score = [&](auto bias) ALWAYS {
            pair_products(query, k, [&](int q, int key, auto& sum) ALWAYS {
                auto to = weight.view().from_token(q).from_feature(key);
                for_each(sum, [&](int r, int c, vec& s) ALWAYS { to[r][c] = bias(s, key + c - Queries::at(q + r)); });
            });
        };
        if (splat(slope)[0] == 0 && splat(slope)[1] == 0) {
            score([](vec s, int) ALWAYS { return s; });
        } else {
            Slope biases[T + KEYS];
            for (int e = 0; e < T + KEYS; e++) biases[e] = slope * __builtin_sqrtf(float(SIZE)) * float(e - T);
            score([&](vec s, int distance) ALWAYS { return s + splat(biases[T + distance]); });
        }
        const float to_exponent = LOG2E / __builtin_sqrtf(float(SIZE));
        for (int q = 0; q < Q; q++) {
            vec* row = weight[q];
            int seen = Queries::at(q) + 1;
            vec row_max = row[0], other = row[seen - 1], total = {};
            for (int key = 1; key + 1 < seen; key += 2)
                row_max = at_least(row[key], row_max), other = at_least(row[key + 1], other);
            row_max = at_least(row_max, other);
            for (int key = 0; key < seen; key++) total += row[key] = power_of_two((row[key] - row_max) * to_exponent);
            for (int key = seen; key < keys_seen(least(q / ROWS * ROWS + ROWS, Q) - 1); key++) row[key] = vec{};
            inverse_total[q] = 1.f / total;
            if (DROPS && dropout.on_maps)
                dropout.row(site, head * T + seen - 1, T, seen,
                            [&](int key, ivec keep) ALWAYS { row[key] = keep ? row[key] : -row[key]; });
        }
        float drop_scale = DROPS && dropout.on_maps ? dropout.scale : 1.f;
        over_keys<true, false>(weight, v, out,
                               [&](int q) ALWAYS { return DROPS ? inverse_total[q] * drop_scale : inverse_total[q]; });
    }

    // Writes or adds dv, dq and dk, in that order. Each may overwrite an input that is no longer needed by then, and
    // the scratch space `scaled` may overwrite d_out.
    template <bool ADDS_V, bool ADDS_Q, bool ADDS_K, class Query, class Key, class Value, class Out, class DOut,
              class DV, class DQ, class DK, class Scaled>
    NOINLINE void backward(Query query, Key k, Value v, Out out, DOut d_out, DV dv, DQ dq, DK dk, Scaled scaled,
                           Scores& d_score, const Dropout& dropout) {
        vec mean_grad[Q];  // the softmax-weighted mean of each row's gradient
        for (int q = 0; q < Q; q++) {
            vec sum = {}, inverse = inverse_total[q];
            for (int i = 0; i < SIZE; i++) sum += (scaled[q][i] = d_out[q][i] * inverse) * out[q][i];
            mean_grad[q] = sum;
        }
        float drop_scale = DROPS ? dropout.scale : 1.f, scale = 1 / __builtin_sqrtf(float(SIZE));
        pair_products(scaled, v, [&](int q, int key, auto& sum) ALWAYS {
            auto from = weight.view().from_token(q).from_feature(key),
                 to = d_score.view().from_token(q).from_feature(key);
            for_each(sum, [&](int r, int c, vec& s) ALWAYS {
                vec w = from[r][c];
                to[r][c] = DROPS ? w * (w > 0 ? s * drop_scale - mean_grad[q + r] : mean_grad[q + r])
                                 : w * (s - mean_grad[q + r]);
            });
        });
        over_queries<true, ADDS_V>(weight, scaled, dv, drop_scale);
        over_keys<false, ADDS_Q>(d_score, k, dq, [&](int) ALWAYS { return scale; });
        over_queries<false, ADDS_K>(d_score, query, dk, scale);
    }
};
