// One head of causal attention, as in attention.h, with bf16 operands. Scores, the softmax and all sums are in fp32.
//
// The queries, keys, values and outputs are stored in pairs of features. A product that sums over tokens needs pairs of
// tokens, so its operands are regrouped first.
#pragma once
#include "bf16_products.h"
#include "philox.h"

template <int T, int SIZE, class Queries, bool DROPS> struct Bf16AttentionHead {
    // A tile is a band of four queries by four keys. The last band is filled up with copies of the last query.
    static constexpr int Q = Queries::COUNT, BANDS = (Q + 3) / 4, KEYS = round_up(T, 4), PAIRS = SIZE / 2;
    static constexpr int GROUPS = (SIZE + 3) / 4;  // of four features
    static constexpr int position(int q) { return Queries::at(least(q, Q - 1)); }
    static constexpr int tiles_seen(int band) { return position(4 * band + 3) / 4 + 1; }

    template <int TOKENS> using TokenPairs = Bf16Pair[GROUPS][TOKENS / 2][4];
    struct Scratch {
        vec score[KEYS][4];  // of one band
        Bf16Pair by_band[KEYS / 2][4], by_tile[2][2 * BANDS][4];
        Bf16Pair d_out[4 * BANDS][PAIRS];  // divided by the sum of the row's weights
        vec offset[4 * BANDS];             // minus the softmax-weighted mean of a row's gradient
        TokenPairs<KEYS> keys;             // in the forward pass, the values
        TokenPairs<4 * BANDS> queries, d_outs;
        float biases[2 * KEYS];
    };

    // exp(score - the row's maximum), as [tile of keys][band][pair of keys][query]. A weight that dropout removes is
    // stored negated. The backward pass overwrites the weights with the gradients of the scores.
    Bf16Pair weight[KEYS / 4][BANDS][2][4];
    vec inverse_total[4 * BANDS];

    static INLINE Bf16Pair kept(Bf16Pair w) {
        typedef short halves __attribute__((vector_size(4 * LANES)));
        return DROPS ? Bf16Pair{(uvec)((halves)w.bits > 0 ? (halves)w.bits : halves{})} : w;
    }

    template <int PADDED, class X> static INLINE void regroup(Bf16Pair (&to)[GROUPS][PADDED][4], X x, int count) {
        for_tiles<SIZE, 4>([&](auto features, int i) ALWAYS {
            pair_tokens<features()>(to[i / 4], x.from_feature(i / 2), count);
            for (int pair = (count + 1) / 2; pair < PADDED; pair++)
                __builtin_memset(to[i / 4][pair], 0, sizeof to[0][0]);
        });
    }

    // out[r] = factor(r) * sum over p in [begin, end) of left[p][r] . right[p], for the first `rows` of four rows
    template <int PADDED, class Out, class Factor>
    static INLINE void over_tokens(const Bf16Pair (*left)[4], const Bf16Pair (&right)[GROUPS][PADDED][4], int begin,
                                   int end, Out out, int rows, Factor factor) {
        for_tiles<SIZE, 4>([&](auto features, int i) ALWAYS {
            constexpr int C = features();
            vec sum[4][C] = {};
            const Bf16Pair(*group)[4] = right[i / 4];
            multiply(sum, begin, end, [&](int r, int p) ALWAYS { return left[p][r]; },
                     [&](int c, int p) ALWAYS { return group[p][c]; });
            UNROLL for (int r = 0; r < 4; r++) UNROLL for (int c = 0; c < C; c += 2)
                if (r < rows) out[r][(i + c) / 2] = bf16_pair(sum[r][c] * factor(r), sum[r][c + 1] * factor(r));
        });
    }

    // `slope` times the distance from the query to the key is subtracted from each score, as in ALiBi.
    template <class Query, class In, class Out>
    NOINLINE void forward(Query query, In k, In v, Out out, Scratch& s, const Dropout& dropout, int site, int head,
                          float slope) {
        const float to_exponent = LOG2E / __builtin_sqrtf(float(SIZE));
        const bool drops = DROPS && dropout.on_maps;
        for (int ahead = -KEYS; ahead < KEYS; ahead++)
            s.biases[KEYS + ahead] = ahead > 0 ? -INFINITE : slope * __builtin_sqrtf(float(SIZE)) * float(ahead);
        regroup(s.keys, v, T);
        for (int band = 0, q = 0; band < BANDS; band++, q += 4) {
            const int seen = 4 * tiles_seen(band);
            Bf16Pair rows[4][PAIRS];
            const float* bias[4];
            vec top[4], total[4] = {};
            UNROLL for (int r = 0; r < 4; r++) {
                __builtin_memcpy(rows[r], query[least(q + r, Q - 1)], sizeof rows[r]);
                bias[r] = s.biases + KEYS - position(q + r), top[r] = splat(-INFINITE);
            }
            for (int key = 0; key < seen; key += 4) {
                vec sum[4][4];
                const In keys = k.from_token(key);
                auto* left = rows;
                asm("" : "+r"(left));  // stops GCC from copying the rows to the stack again
                for_each(sum, [&](int r, int c, vec& x) ALWAYS { x = splat(bias[r][key + c]); });
                multiply<PAIRS>(sum, [&](int r, int i) ALWAYS { return left[r][i]; },
                                [&](int c, int i) ALWAYS { return keys[c][i]; });
                for_each(sum, [&](int r, int c, vec& x) ALWAYS { top[r] = at_least(s.score[key + c][r] = x, top[r]); });
            }
            UNROLL for (int r = 0; r < 4; r++) top[r] *= to_exponent;
            auto exponential = [&](int key, int r) ALWAYS {
                const vec w = rough_power_of_two(s.score[key][r] * to_exponent - top[r]);
                return total[r] += w, w;
            };
            auto store_weights = [&](auto weight_at) ALWAYS {
                for (int pair = 0; pair < seen / 2; pair++) UNROLL for (int r = 0; r < 4; r++) {
                    const vec first = weight_at(2 * pair, r), second = weight_at(2 * pair + 1, r);
                    s.by_band[pair][r] = kept(weight[pair / 2][band][pair % 2][r] = bf16_pair(first, second));
                }
            };
            if (drops) {
                for (int key = 0; key < seen; key++)
                    UNROLL for (int r = 0; r < 4; r++) s.score[key][r] = exponential(key, r);
                for (int r = 0; r < 4; r++) {
                    const int token = position(q + r);
                    dropout.row(site, head * T + token, T, token + 1, [&](int key, ivec keep) ALWAYS {
                        s.score[key][r] = keep ? s.score[key][r] : -s.score[key][r];
                    });
                }
                store_weights([&](int key, int r) ALWAYS { return s.score[key][r]; });
            } else {
                store_weights(exponential);
            }
            UNROLL for (int r = 0; r < 4; r++)
                total[r] = (inverse_total[q + r] = 1.f / total[r]) * (drops ? dropout.scale : 1.f);
            over_tokens(s.by_band, s.keys, 0, seen / 2, out.from_token(q), Q - q,
                        [&](int r) ALWAYS { return total[r]; });
        }
    }

    // Overwrites the queries, keys and values with their gradients.
    template <class Query, class In, class Out, class DOut>
    NOINLINE void backward(Query query, In k, In v, Out out, DOut d_out, Scratch& s, const Dropout& dropout) {
        const float drop_scale = DROPS ? dropout.scale : 1.f, scale = 1 / __builtin_sqrtf(float(SIZE));
        for (int q = 0; q < 4 * BANDS; q++) {
            vec sum = {};
            for (int i = 0; i < PAIRS; i++) {
                Bf16Pair& scaled = s.d_out[q][i] = Bf16Pair{uvec{}};
                if (q >= Q) continue;
                set_features(scaled, [&](int j) ALWAYS { return feature_of(d_out[q][i], j) * inverse_total[q]; });
                sum += scaled * out[q][i];
            }
            s.offset[q] = -sum;
        }
        regroup(s.keys, k, T), regroup(s.queries, query, Q), regroup(s.d_outs, View<PAIRS, Bf16Pair>{s.d_out[0]}, Q);
        for (int tile = 0, key = 0; key < KEYS; tile++, key += 4) {
            const int first_band = Queries::first_reaching(key) < Q ? Queries::first_reaching(key) / 4 : BANDS;
            for (int band = first_band, q = 4 * band; band < BANDS; band++, q += 4) {
                vec sum[4][4];
                In values = v.from_token(key);
                asm("" : "+r"(values.data));  // stops GCC from copying the values to the stack
                const Bf16Pair(*rows)[PAIRS] = s.d_out + q;
                for_each(sum, [&](int r, int, vec& x) ALWAYS { x = DROPS ? vec{} : s.offset[q + r]; });
                multiply<PAIRS>(sum, [&](int r, int i) ALWAYS { return rows[r][i]; },
                                [&](int c, int i) ALWAYS { return values[c][i]; });
                UNROLL for (int c = 0; c < 4; c += 2) UNROLL for (int r = 0; r < 4; r += 2) {
                    Bf16Pair *stored = weight[tile][band][c / 2] + r, w[2] = {stored[0], stored[1]}, d_score[2];
                    UNROLL for (int row = 0; row < 2; row++) {
                        set_features(d_score[row], [&](int j) ALWAYS {
                            const vec p = feature_of(w[row], j), d = sum[r + row][c + j];
                            const vec offset = s.offset[q + r + row];
                            return p * (!DROPS ? d : p > 0 ? d * drop_scale + offset : -offset);
                        });
                        stored[row] = d_score[row];
                    }
                    UNROLL for (int j = 0; j < 2; j++) {
                        s.by_tile[0][(q + r) / 2][c + j] = kept(regrouped(w[0], w[1], j));
                        s.by_tile[1][(q + r) / 2][c + j] = regrouped(d_score[0], d_score[1], j);
                    }
                }
            }
            over_tokens(s.by_tile[0], s.d_outs, 2 * first_band, 2 * BANDS, v.from_token(key), T - key,
                        [&](int) ALWAYS { return drop_scale; });
            over_tokens(s.by_tile[1], s.queries, 2 * first_band, 2 * BANDS, k.from_token(key), T - key,
                        [&](int) ALWAYS { return scale; });
        }
        for (int band = 0, q = 0; band < BANDS; band++, q += 4) {
            for (int tile = 0; tile < tiles_seen(band); tile++)
                __builtin_memcpy(s.by_band[2 * tile], weight[tile][band], sizeof weight[tile][band]);
            over_tokens(s.by_band, s.keys, 0, 2 * tiles_seen(band), query.from_token(q), Q - q,
                        [&](int) ALWAYS { return scale; });
        }
    }
};
