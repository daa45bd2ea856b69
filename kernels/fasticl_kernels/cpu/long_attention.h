// One head of causal attention whose weights would outgrow the cache. They are never stored: keys are taken a chunk at
// a time, and the backward pass works the weights out again. Each query of a shared prefix sees the prefix and itself.
#pragma once
#include "tile.h"

template <class Tokens, int SIZE> struct LongAttentionHead {
    static constexpr int T = Tokens::COUNT, BAND = 4, COLUMNS = SQUARE_ROWS;  // a tile is a band of rows by that many keys
    static constexpr int FORWARD_CHUNK = 48, BACKWARD_CHUNK = 24;            // keys, whose data stay in the L1 cache
    static constexpr int KEYS = T + COLUMNS - 1;  // rows of k and v that are read. Those past the last do not count.

    // A row is a token as it attends. The prefix's rows, and each query's, are padded to whole bands.
    static constexpr int PREFIX_ROWS = round_up(Tokens::PREFIX, BAND), QUERY_ROWS = round_up(Tokens::LENGTH, BAND);
    static constexpr int ROWS = PREFIX_ROWS + Tokens::QUERIES * QUERY_ROWS;
    static constexpr int row_of(int t) {
        if constexpr (Tokens::QUERIES > 0)
            if (t >= Tokens::PREFIX) return t + PREFIX_ROWS - Tokens::PREFIX + (t - Tokens::PREFIX) / Tokens::LENGTH * (QUERY_ROWS - Tokens::LENGTH);
        return t;
    }
    static constexpr int place_of(int row) {
        if constexpr (Tokens::QUERIES > 0)
            if (row >= PREFIX_ROWS) return Tokens::PREFIX + (row - PREFIX_ROWS) % QUERY_ROWS;
        return row;
    }
    static constexpr bool is_padding(int row) { return place_of(row) >= (row < PREFIX_ROWS ? Tokens::PREFIX : Tokens::PLACES); }

    struct Scratch {
        vec query[ROWS][SIZE], d_out[ROWS][SIZE];
        vec sum[ROWS][SIZE];  // of the output, or of the query's gradient
        vec offset[ROWS];     // less the softmax-weighted mean of a row's gradient
        float biases[Tokens::PLACES + 2 * BAND + COLUMNS];
    };
    static constexpr int LEVEL = Tokens::PLACES + BAND;  // the bias of a key at its query's own place

    vec largest[ROWS], total[ROWS];  // of a row's scores, and of its weights
    float slope;

    // Scores are in bits, so that a weight is a power of two.
    template <class Query> INLINE void start(Query query, Scratch& s) {
        const float scale = LOG2E / __builtin_sqrtf(float(SIZE));
        for (int t = 0; t < T; t++)
            for (int i = 0, row = row_of(t); i < SIZE; i++) s.query[row][i] = query[t][i] * scale;
        for (int ahead = -LEVEL; ahead < BAND + COLUMNS; ahead++) s.biases[LEVEL + ahead] = ahead > 0 ? -INFINITE : slope * LOG2E * float(ahead);
        for (int row = 0; row < ROWS; row++)
            for (int i = 0; i < SIZE && is_padding(row); i++) s.query[row][i] = s.d_out[row][i] = s.offset[row] = vec{};
        __builtin_memset(s.sum, 0, sizeof s.sum);
    }

    struct Chunk {
        int first, count, end_row;  // its keys, and the end of the rows that see it
    };
    template <int CHUNK, class Visit> static INLINE void for_chunks(Visit visit) {
        static_assert(CHUNK % BAND == 0);
        for (int j = -1; j < Tokens::QUERIES; j++) {
            const int begin = j < 0 ? 0 : Tokens::first_of(j), end = Tokens::first_of(j + 1);
            for (int first = begin; first < end; first += CHUNK)
                visit(Chunk{first, least(CHUNK, end - first), j < 0 ? ROWS : row_of(begin) + QUERY_ROWS});
        }
    }

    // visit(row, how many of the chunk's keys the band sees, the bias of the first of them for that row)
    template <class Visit> static INLINE void for_bands(Chunk chunk, const Scratch& s, Visit visit) {
        for (int row = row_of(chunk.first); row < chunk.end_row; row += BAND) {
            const int behind = place_of(row) - Tokens::place(chunk.first);
            visit(row, least(chunk.count, behind + BAND), s.biases + LEVEL - behind);
        }
    }

    using Row = vec[SIZE];
    using Column = vec[BAND];  // one key's weights

    // use(r, w[key][r], start(r, key) + rows[r] . keys[key]) for each row of a band. Inlined, it would spill.
    template <class Keys, class Start, class Use>
    static NOINLINE void pair_products(Column* w, const Row* rows, Keys keys, ptrdiff_t seen, Start start, Use use) {
        for (ptrdiff_t key = 0; key < seen; key += COLUMNS, w += COLUMNS, keys = keys.from_token(COLUMNS)) {
            vec sum[BAND][COLUMNS];
            asm("" : "+r"(rows), "+r"(key));  // or GCC would carry operands from one tile to the next, on the stack
            for_each(sum, [&](int r, int c, vec& x) ALWAYS { x = start(r, key + c); });
            multiply<SIZE>(sum, [&](int r, int i) ALWAYS { return rows[r][i]; }, [&](int c, int i) ALWAYS { return keys[c][i]; });
            for_each(sum, [&](int r, int c, vec& x) ALWAYS { use(r, w[c][r], x); });
        }
    }

    // out[r] <- before(r, out[r]) + sum over keys of w[key][r] * keys[key]
    template <class Keys, class Before> static INLINE void over_keys(const Column* w, Keys keys, int seen, Row* out, Before before) {
        for_tiles<SIZE, COLUMNS>([&](auto features, int i) ALWAYS {
            vec sum[BAND][features()];
            View<SIZE> to = {out[0] + i};
            Keys right = keys.from_feature(i);
            for_each(sum, [&](int r, int c, vec& x) ALWAYS { x = before(r, to[r][c]); });
            multiply(sum, 0, seen, [&](int r, int key) ALWAYS { return w[key][r]; }, [&](int c, int key) ALWAYS { return right[key][c]; });
            for_each(sum, [&](int r, int c, vec& x) ALWAYS { to[r][c] = x; });
        });
    }

    // out[key] += sum over a band of w[key][r] * rows[r]. Some features of the band's rows stay in registers.
    static INLINE void over_rows(const Column* w, const Row* rows, int seen, Row* out) {
        for_tiles<SIZE, REGISTERS == 32 ? 4 : 2>([&](auto features, int i) ALWAYS {
            vec held[BAND][features()];
            for_each(held, [&](int r, int c, vec& x) ALWAYS { x = (rows[r] + i)[c]; });
            vec* to = out[0] + i;
#pragma GCC unroll 2
            for (int key = 0; key < seen; key++, to += SIZE) {
                vec sum[1][features()];
                for_each(sum, [&](int, int c, vec& x) ALWAYS { x = to[c]; });
                multiply<BAND>(sum, [&](int, int r) ALWAYS { return w[key][r]; }, [&](int c, int r) ALWAYS { return held[r][c]; });
                for_each(sum, [&](int, int c, vec& x) ALWAYS { to[c] = x; });
            }
        });
    }

    // Each score loses `local_slope` times its key's distance from the query.
    template <class In, class Out> NOINLINE void forward(In query, In k, In v, Out out, Scratch& s, float local_slope) {
        slope = local_slope;
        start(query, s);
        for (int row = 0; row < ROWS; row++) largest[row] = splat(-INFINITE), total[row] = vec{};
        for_chunks<FORWARD_CHUNK>([&](Chunk chunk) ALWAYS {
            for_bands(chunk, s, [&](int row, int seen, const float* bias) ALWAYS {
                vec weight[round_up(FORWARD_CHUNK, COLUMNS)][BAND], most[BAND], shrink[BAND], sum[BAND];
                pair_products(weight, s.query + row, k.from_token(chunk.first), seen, [bias](int r, ptrdiff_t key) ALWAYS { return splat(bias[key - r]); },
                              [](int, vec& w, vec score) ALWAYS { w = score; });
                UNROLL for (int r = 0; r < BAND; r++) most[r] = largest[row + r];
                for (int key = 0; key < seen; key++) UNROLL for (int r = 0; r < BAND; r++) most[r] = at_least(weight[key][r], most[r]);
                UNROLL for (int r = 0; r < BAND; r++) shrink[r] = power_of_two(largest[row + r] - most[r]), sum[r] = total[row + r] * shrink[r];
                for (int key = 0; key < seen; key++)
                    UNROLL for (int r = 0; r < BAND; r++) sum[r] += weight[key][r] = power_of_two(weight[key][r] - most[r]);
                UNROLL for (int r = 0; r < BAND; r++) largest[row + r] = most[r], total[row + r] = sum[r];
                over_keys(weight, v.from_token(chunk.first), seen, s.sum + row, [&](int r, vec x) ALWAYS { return x * shrink[r]; });
            });
        });
        for (int t = 0; t < T; t++) {
            const int row = row_of(t);
            const vec inverse = 1.f / total[row];
            for (int i = 0; i < SIZE; i++) out[t][i] = s.sum[row][i] * inverse;
        }
    }

    // The gradients of the queries, keys and values take their places.
    template <class In, class Out, class DOut> NOINLINE void backward(In query, In k, In v, Out out, DOut d_out, Scratch& s) {
        start(query, s);
        for (int t = 0; t < T; t++) {
            const int row = row_of(t);
            vec sum = {}, inverse = 1.f / total[row];
            for (int i = 0; i < SIZE; i++) sum += (s.d_out[row][i] = d_out[t][i] * inverse) * out[t][i];
            s.offset[row] = -sum;
        }
        for_chunks<BACKWARD_CHUNK>([&](Chunk chunk) ALWAYS {
            constexpr int ROOM = round_up(BACKWARD_CHUNK, COLUMNS);
            In keys = k.from_token(chunk.first), values = v.from_token(chunk.first);
            vec dk[ROOM][SIZE] = {}, dv[ROOM][SIZE] = {};
            for_bands(chunk, s, [&](int row, int seen, const float* bias) ALWAYS {
                vec w[ROOM][BAND];  // the weights, then the scores' gradients
                const vec *most = largest + row, *offset = s.offset + row;
                pair_products(w, s.query + row, keys, seen, [bias](int r, ptrdiff_t key) ALWAYS { return splat(bias[key - r]); },
                              [most](int r, vec& w, vec score) ALWAYS { w = power_of_two(score - most[r]); });
                over_rows(w, s.d_out + row, seen, dv);
                pair_products(w, s.d_out + row, values, seen, [offset](int r, ptrdiff_t) ALWAYS { return offset[r]; },
                              [](int, vec& w, vec d_weight) ALWAYS { w *= d_weight; });
                over_rows(w, s.query + row, seen, dk);
                over_keys(w, keys, seen, s.sum + row, [](int, vec x) ALWAYS { return x; });
            });
            for (int key = 0; key < chunk.count; key++)
                for (int i = 0; i < SIZE; i++) keys[key][i] = dk[key][i] * LN2, values[key][i] = dv[key][i];
        });
        const float scale = 1 / __builtin_sqrtf(float(SIZE));
        for (int t = 0; t < T; t++)
            for (int i = 0, row = row_of(t); i < SIZE; i++) query[t][i] = s.sum[row][i] * scale;
    }
};
