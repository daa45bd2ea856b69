// What Mamba's convolution and scan have in common. Both treat each channel separately, with weights of its own. They
// take the tokens in short spans, and go through all the channels of one span before the next.
#pragma once
#include "pairs.h"

// K weights for each of E channels, arranged so that those of a vector's channels are one broadcast.
template <int E, int K> struct ChannelWeights {
    static_assert(E % PACK == 0);
    float values[vectors(E)][K][PACK];

    template <class Weight> INLINE void set(Weight weight) {
        for (int e = 0; e < E; e++)
            for (int k = 0; k < K; k++) values[e / PACK][k][e % PACK] = weight(e, k);
    }
    INLINE vec operator()(ptrdiff_t v, ptrdiff_t k = 0) const { return splat_weights(values[v][k]); }
};

// grads[e][k] += the sum over sequences of channel e in sums[.][k]. Clears the sums.
template <int V, int K> NOINLINE void collect_channel_grads(float* grads, vec (&sums)[V][K]) {
    for_tiles<V, 4 / PACK>([&](auto count, int v) ALWAYS {
        constexpr int COUNT = count();
        for (int k = 0; k < K; k++) {
            vec group[COUNT];
            UNROLL for (int c = 0; c < COUNT; c++) group[c] = sums[v + c][k], sums[v + c][k] = vec{};
            add_sequence_sums<COUNT * PACK, K>(grads + ptrdiff_t(v) * PACK * K + k, group);
        }
    });
}

// Cuts the prefix and each query into spans of at most SPAN tokens.
template <class Tokens, int SPAN> struct Spans {
    static constexpr int IN_PREFIX = (Tokens::PREFIX + SPAN - 1) / SPAN, IN_QUERY = (Tokens::LENGTH + SPAN - 1) / SPAN;
    static constexpr int COUNT = IN_PREFIX + Tokens::QUERIES * IN_QUERY;

    // Calls f(tokens, first) for one span. `tokens` is a compile-time constant.
    template <class F> static INLINE void visit(int span, F f) {
        int first = span * SPAN, left = Tokens::PREFIX - first;
        if constexpr (Tokens::QUERIES > 0)
            if (span >= IN_PREFIX) {
                const int done = (span - IN_PREFIX) % IN_QUERY * SPAN;
                first = Tokens::first_of((span - IN_PREFIX) / IN_QUERY) + done, left = Tokens::LENGTH - done;
            }
        if constexpr (Tokens::PREFIX % SPAN)
            if (left == Tokens::PREFIX % SPAN) return f(Number<Tokens::PREFIX % SPAN>{}, first);
        if constexpr (Tokens::LENGTH % SPAN)
            if (left == Tokens::LENGTH % SPAN) return f(Number<Tokens::LENGTH % SPAN>{}, first);
        if constexpr (Tokens::PREFIX >= SPAN || Tokens::LENGTH >= SPAN) f(Number<SPAN>{}, first);
    }
};

// One Value for each token and each of V vectors of channels, in the order in which the spans use them.
template <class Value, int T, int V> struct SpanBuffer {
    Value data[size_t(T) * V];
    template <int TOKENS> INLINE auto span(int first) { return (Value(*)[TOKENS])(data + ptrdiff_t(first) * V); }
};

// Prefetches what a pass over spans of TOKENS tokens is about to need. DIRECTION is 1 or -1, as the spans go. The
// processor's own prefetcher cannot follow so many rows at once, and a long prompt's activations outgrow the caches.
template <int T, int V, int TOKENS, int DIRECTION> struct Prefetcher {
    static constexpr bool NEEDED = sizeof(vec) * T * V > 256 * 1024;
    // If two spans fit in the L2 cache, it fetches the same channel of the next span, and otherwise a later channel.
    static constexpr bool NEXT_SPAN = V <= 64;
    static constexpr int CHANNELS_AHEAD = 8;

    static INLINE void fetch(const void* address, ptrdiff_t offset) {
        if constexpr (NEEDED) __builtin_prefetch((const char*)address + offset, 0, 2);
    }
    // For views that start at the present token and channel. In the forward pass, the previous layer has just used
    // them, so short rows are still in a cache.
    template <int... STRIDE> static INLINE void rows(View<STRIDE>... x) {
        if constexpr (NEXT_SPAN && DIRECTION > 0) return;
        (fetch(x.data, ptrdiff_t(sizeof(vec)) * (NEXT_SPAN ? DIRECTION * TOKENS * STRIDE : CHANNELS_AHEAD)), ...);
    }
    // For an element of an array [span][V][PER_CHANNEL].
    template <int PER_CHANNEL = TOKENS, class Value> static INLINE void element(const Value& x) {
        constexpr ptrdiff_t SIZE = sizeof x, OFFSET = SIZE * PER_CHANNEL * (NEXT_SPAN ? DIRECTION * V : CHANNELS_AHEAD);
        UNROLL for (ptrdiff_t byte = 0; byte < SIZE; byte += CACHE_LINE) fetch(&x, OFFSET + byte);
    }
};
