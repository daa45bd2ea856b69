// One head of causal attention for sequences whose attention weights would not fit in the cache. The weights are never
// stored: the forward pass processes the keys in chunks with an online softmax, and the backward pass recomputes the
// weights.
//
// In `Tokens`, a "query" is a run of tokens after a shared prefix (see tokens.h). It attends to the prefix and to
// itself.
#pragma once
#include "tile.h"

// Slope is float_pair if alternate lanes hold two different heads.
template <class Tokens, int SIZE, class Slope = float> struct LongAttentionHead {
    // A tile is a band of BAND rows by COLUMNS keys.
    static constexpr int T = Tokens::COUNT, BAND = 4, COLUMNS = SQUARE_ROWS;
    static constexpr int FORWARD_CHUNK = 48, BACKWARD_CHUNK = 24;            // in keys; a chunk stays in the L1 cache
    // Rows of k and v that are read; those past the last token are ignored.
    static constexpr int KEYS = T + COLUMNS - 1;

    // A row of the attention matrix belongs to one attending token. The rows of the prefix, and those of each query,
    // are padded to a multiple of BAND.
    static constexpr int PREFIX_ROWS = round_up(Tokens::PREFIX, BAND), QUERY_ROWS = round_up(Tokens::LENGTH, BAND);
    static constexpr int ROWS = PREFIX_ROWS + Tokens::QUERIES * QUERY_ROWS;
    static constexpr int row_of(int t) {
        if constexpr (Tokens::QUERIES > 0)
            if (t >= Tokens::PREFIX)
                return t + PREFIX_ROWS - Tokens::PREFIX +
                       (t - Tokens::PREFIX) / Tokens::LENGTH * (QUERY_ROWS - Tokens::LENGTH);
        return t;
    }
    static constexpr int position_of(int row) {
        if constexpr (Tokens::QUERIES > 0)
            if (row >= PREFIX_ROWS) return Tokens::PREFIX + (row - PREFIX_ROWS) % QUERY_ROWS;
        return row;
    }
    static constexpr bool is_padding(int row) {
        return position_of(row) >= (row < PREFIX_ROWS ? Tokens::PREFIX : Tokens::POSITIONS);
    }

    struct Scratch {
        vec query[ROWS][SIZE], d_out[ROWS][SIZE];
        vec sum[ROWS][SIZE];  // accumulates the output, or the gradient of `query`
        vec offset[ROWS];     // minus the softmax-weighted mean of a row's gradient
        Slope biases[Tokens::POSITIONS + 2 * BAND + COLUMNS];
    };
    static constexpr int ZERO_DISTANCE = Tokens::POSITIONS + BAND;  // the index in `biases` for a distance of zero

    vec row_max[ROWS], row_sum[ROWS];  // each row's largest score, and the sum of its weights
    Slope slope;

    // Scores are scaled to base 2, so that a weight is 2^score.
    template <class Query> INLINE void start(Query query, Scratch& s) {
        const float scale = LOG2E / __builtin_sqrtf(float(SIZE));
        for (int t = 0; t < T; t++)
            for (int i = 0, row = row_of(t); i < SIZE; i++) s.query[row][i] = query[t][i] * scale;
        for (int ahead = -ZERO_DISTANCE; ahead < BAND + COLUMNS; ahead++)
            s.biases[ZERO_DISTANCE + ahead] = ahead > 0 ? Slope{} - INFINITE : slope * LOG2E * float(ahead);
        for (int row = 0; row < ROWS; row++)
            for (int i = 0; i < SIZE && is_padding(row); i++) s.query[row][i] = s.d_out[row][i] = s.offset[row] = vec{};
        __builtin_memset(s.sum, 0, sizeof s.sum);
    }

    struct Chunk {
        int first, count, end_row;  // its range of keys, and the end of the rows that attend to them
    };
    template <int CHUNK, class Visit> static INLINE void for_chunks(Visit visit) {
        static_assert(CHUNK % BAND == 0);
        for (int j = -1; j < Tokens::QUERIES; j++) {
            const int begin = j < 0 ? 0 : Tokens::first_of(j), end = Tokens::first_of(j + 1);
            for (int first = begin; first < end; first += CHUNK)
                visit(Chunk{first, least(CHUNK, end - first), j < 0 ? ROWS : row_of(begin) + QUERY_ROWS});
        }
    }

    // For each band of rows that attends to the chunk, calls visit(the band's first row, the number of the chunk's keys
    // that it attends to, a pointer to the bias of the first key for that row).
    template <class Visit> static INLINE void for_bands(Chunk chunk, const Scratch& s, Visit visit) {
        for (int row = row_of(chunk.first); row < chunk.end_row; row += BAND) {
            const int distance = position_of(row) - Tokens::position(chunk.first);
            visit(row, least(chunk.count, distance + BAND), s.biases + ZERO_DISTANCE - distance);
        }
    }

    using Row = vec[SIZE];
    using Column = vec[BAND];  // one key's weights

    // Calls use(r, w[key][r], start(r, key) + rows[r] . keys[key]) for each row of a band. Inlining it would spill
    // registers.
    template <class Keys, class Start, class Use>
    static NOINLINE void pair_products(Column* w, const Row* rows, Keys keys, ptrdiff_t seen, Start start, Use use) {
        for (ptrdiff_t key = 0; key < seen; key += COLUMNS, w += COLUMNS, keys = keys.from_token(COLUMNS)) {
            vec sum[BAND][COLUMNS];
            asm("" : "+r"(rows), "+r"(key));  // stops GCC from keeping operands on the stack between tiles
            for_each(sum, [&](int r, int c, vec& x) ALWAYS { x = start(r, key + c); });
            multiply<SIZE>(
                sum, [&](int r, int i) ALWAYS { return rows[r][i]; }, [&](int c, int i) ALWAYS { return keys[c][i]; });
            for_each(sum, [&](int r, int c, vec& x) ALWAYS { use(r, w[c][r], x); });
        }
    }

    // out[r] <- before(r, out[r]) + sum over keys of w[key][r] * keys[key]
    template <class Keys, class Before>
    static INLINE void over_keys(const Column* w, Keys keys, int seen, Row* out, Before before) {
        for_tiles<SIZE, COLUMNS>([&](auto features, int i) ALWAYS {
            vec sum[BAND][features()];
            View<SIZE> to = {out[0] + i};
            Keys right = keys.from_feature(i);
            for_each(sum, [&](int r, int c, vec& x) ALWAYS { x = before(r, to[r][c]); });
            multiply(
                sum, 0, seen, [&](int r, int key) ALWAYS { return w[key][r]; },
                [&](int c, int key) ALWAYS { return right[key][c]; });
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
                multiply<BAND>(
                    sum, [&](int, int r) ALWAYS { return w[key][r]; }, [&](int c, int r) ALWAYS { return held[r][c]; });
                for_each(sum, [&](int, int c, vec& x) ALWAYS { to[c] = x; });
            }
        });
    }

    // `local_slope` times the distance from the query to the key is subtracted from each score, as in ALiBi.
    template <class In, class Out> NOINLINE void forward(In query, In k, In v, Out out, Scratch& s, Slope local_slope) {
        slope = local_slope;
        start(query, s);
        for (int row = 0; row < ROWS; row++) row_max[row] = splat(-INFINITE), row_sum[row] = vec{};
        for_chunks<FORWARD_CHUNK>([&](Chunk chunk) ALWAYS {
            for_bands(chunk, s, [&](int row, int seen, const Slope* bias) ALWAYS {
                vec weight[round_up(FORWARD_CHUNK, COLUMNS)][BAND], band_max[BAND], rescale[BAND], sum[BAND];
                pair_products(
                    weight, s.query + row, k.from_token(chunk.first), seen,
                    [bias](int r, ptrdiff_t key) ALWAYS { return splat(bias[key - r]); },
                    [](int, vec& w, vec score) ALWAYS { w = score; });
                UNROLL for (int r = 0; r < BAND; r++) band_max[r] = row_max[row + r];
                for (int key = 0; key < seen; key++)
                    UNROLL for (int r = 0; r < BAND; r++) band_max[r] = at_least(weight[key][r], band_max[r]);
                UNROLL for (int r = 0; r < BAND; r++)
                    rescale[r] = power_of_two(row_max[row + r] - band_max[r]), sum[r] = row_sum[row + r] * rescale[r];
                for (int key = 0; key < seen; key++)
                    UNROLL for (int r = 0; r < BAND; r++)
                        sum[r] += weight[key][r] = power_of_two(weight[key][r] - band_max[r]);
                UNROLL for (int r = 0; r < BAND; r++) row_max[row + r] = band_max[r], row_sum[row + r] = sum[r];
                over_keys(weight, v.from_token(chunk.first), seen, s.sum + row,
                          [&](int r, vec x) ALWAYS { return x * rescale[r]; });
            });
        });
        for (int t = 0; t < T; t++) {
            const int row = row_of(t);
            const vec inverse = 1.f / row_sum[row];
            for (int i = 0; i < SIZE; i++) out[t][i] = s.sum[row][i] * inverse;
        }
    }

    // Overwrites the queries, keys and values with their gradients.
    template <class In, class Out, class DOut>
    NOINLINE void backward(In query, In k, In v, Out out, DOut d_out, Scratch& s) {
        start(query, s);
        for (int t = 0; t < T; t++) {
            const int row = row_of(t);
            vec sum = {}, inverse = 1.f / row_sum[row];
            for (int i = 0; i < SIZE; i++) sum += (s.d_out[row][i] = d_out[t][i] * inverse) * out[t][i];
            s.offset[row] = -sum;
        }
        for_chunks<BACKWARD_CHUNK>([&](Chunk chunk) ALWAYS {
            constexpr int PADDED_CHUNK = round_up(BACKWARD_CHUNK, COLUMNS);
            In keys = k.from_token(chunk.first), values = v.from_token(chunk.first);
            vec dk[PADDED_CHUNK][SIZE] = {}, dv[PADDED_CHUNK][SIZE] = {};
            for_bands(chunk, s, [&](int row, int seen, const Slope* bias) ALWAYS {
                vec w[PADDED_CHUNK][BAND];  // the weights, then the scores' gradients
                const vec *band_max = row_max + row, *offset = s.offset + row;
                pair_products(
                    w, s.query + row, keys, seen, [bias](int r, ptrdiff_t key) ALWAYS { return splat(bias[key - r]); },
                    [band_max](int r, vec& w, vec score) ALWAYS { w = power_of_two(score - band_max[r]); });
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
