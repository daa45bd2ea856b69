// Looks up token ids in a table, with one sequence in each lane. For each token, it visits the symbols that any lane
// has there, and keeps each symbol's row in that symbol's lanes. At most positions of a prompt, those symbols are few.
#pragma once
#include "linear.h"

template <int T, int SYMBOLS> struct TokenIds {
    struct Token {
        ivec ids;
        int distinct, symbols[LANES / PACK];
    } tokens[T];

    // `inputs` is [count][T]. Unused lanes repeat the last sequence.
    NOINLINE void load(const int64_t* inputs, int count) {
        int last_seen[SYMBOLS] = {};  // one more than the last token that had each symbol
        for (int t = 0; t < T; t++) {
            Token& token = tokens[t];
            int distinct = 0;
            UNROLL for (int sequence = 0; sequence < LANES / PACK; sequence++) {
                const uint64_t given = inputs[ptrdiff_t(least(sequence, count - 1)) * T + t];
                const int symbol = given < SYMBOLS ? int(given) : 0;  // only to protect memory: tasks check ids
                UNROLL for (int lane = 0; lane < PACK; lane++) ((int32_t*)&token.ids)[PACK * sequence + lane] = symbol;
                token.symbols[distinct] = symbol;
                distinct += last_seen[symbol] <= t, last_seen[symbol] = t + 1;
            }
            token.distinct = distinct;
        }
    }
};

template <int T, int SYMBOLS, int OUT> struct Lookup {
    static_assert(OUT % PACK == 0);
    static constexpr int V = vectors(OUT);
    float table[SYMBOLS][OUT];
    Buffer<SYMBOLS, V> d_table;  // not yet summed over sequences

    template <class Y> NOINLINE void forward(const TokenIds<T, SYMBOLS>& ids, Y y) const {
        for (int t = 0; t < T; t++)
            for_tiles<V, REGISTERS / 2>([&](auto size, int first) ALWAYS {
                constexpr int COUNT = size();
                const auto& token = ids.tokens[t];
                vec out[COUNT];
                const float* row = table[token.symbols[0]] + PACK * first;
                UNROLL for (int v = 0; v < COUNT; v++) out[v] = splat_weights(row + PACK * v);
                for (int k = 1; k < token.distinct; k++) {
                    row = table[token.symbols[k]] + PACK * first;
                    UNROLL for (int v = 0; v < COUNT; v++)
                        out[v] = token.ids == token.symbols[k] ? splat_weights(row + PACK * v) : out[v];
                }
                UNROLL for (int v = 0; v < COUNT; v++) y[t][first + v] = out[v];
            });
    }

    template <class DY> NOINLINE void backward(const TokenIds<T, SYMBOLS>& ids, DY dy) {
        for (int t = 0; t < T; t++) {
            const auto& token = ids.tokens[t];
            for (int k = 0; k < token.distinct; k++) {
                const vec is_symbol = token.ids == token.symbols[k] ? splat(1.f) : vec{}, *from = dy[t];
                vec* to = d_table[token.symbols[k]];
                UNROLL for (int v = 0; v < V; v++) to[v] += is_symbol * from[v];
            }
        }
    }

    // Replaces the table by its gradient, and clears the sums for the next step.
    NOINLINE void finish() {
        __builtin_memset(table, 0, sizeof table);
        for (int symbol = 0; symbol < SYMBOLS; symbol++)
            for_tiles<OUT, 4>([&](auto count, int first) ALWAYS {
                add_sequence_sums<count()>(table[symbol] + first, d_table[symbol] + first / PACK);
            });
        d_table.clear();
    }
};
