// How the hand-written models lay out features in vectors.
//
// Usually a vector holds one feature of LANES sequences, and PACK is 1. A batch that fills only half a vector would
// leave lanes idle. PACK is then 2, and a vector holds two neighbouring features of LANES / 2 sequences:
//
//     lane = 2 * sequence + feature % 2
//
// Two neighbouring weights are then one 64-bit broadcast, and elementwise code is the same in both layouts. Buffers and
// views are always indexed in vectors. The sizes of layers are always in features.
#pragma once
#include "tile.h"

#ifdef HALF_FILLED
constexpr int PACK = 2;
#else
constexpr int PACK = 1;
#endif

// The number of vectors that hold this many features. If the last has a spare half, products do not change that half.
constexpr int vectors(int features) { return (features + PACK - 1) / PACK; }

// One number for each feature of a vector, which all sequences share.
using PerFeature = Conditional<PACK == 2, float_pair, float>;

// Gives each feature of a vector its weight, from weights[0] and weights[STRIDE]. Features past COUNT get zero.
template <ptrdiff_t STRIDE = 1, int COUNT = PACK> INLINE vec splat_weights(const float* weights) {
    if constexpr (PACK == 1) return splat(*weights);
    float_pair pair = {weights[0], COUNT > 1 ? weights[STRIDE] : 0};
    if constexpr (STRIDE == 1 && COUNT > 1) __builtin_memcpy(&pair, weights, sizeof pair);
    return splat(pair);
}

// Returns the feature of x that has this parity, in all the lanes of its sequence.
template <int PARITY> INLINE vec spread(vec x) {
    if constexpr (PACK == 1) return x;
    else return shuffle(x, x, [](int lane) { return lane / 2 * 2 + PARITY; });
}

// The same for any feature of a row of vectors.
INLINE vec spread(const vec* row, int feature) {
    return feature % PACK ? spread<1>(row[feature / PACK]) : spread<0>(row[feature / PACK]);
}

// Returns the sum of a vector's features, in all the lanes of their sequence.
INLINE vec feature_sum(vec x) {
    if constexpr (PACK == 1) return x;
    else return x + shuffle(x, x, [](int lane) { return lane ^ 1; });
}

// The next three functions are for PACK == 2. This one takes its first feature from `even`, and its second from `odd`.
INLINE vec pair_of(vec even, vec odd) {
    return shuffle(even, odd, [](int lane) { return lane + lane % 2 * LANES; });
}

// The first feature of the result is the sum of a's two features, and the second is the sum of b's.
INLINE vec pair_of_sums(vec a, vec b) {
    return pair_of(a, b) + shuffle(a, b, [](int lane) { return (lane ^ 1) + lane % 2 * LANES; });
}

// Joins two features that each have one sequence in each of their first LANES / 2 lanes.
INLINE vec interleaved(vec even, vec odd) {
    return shuffle(even, odd, [](int lane) { return lane / 2 + lane % 2 * LANES; });
}

// Converts one token's COUNT features from one sequence per lane into this layout. `feature(f)` returns feature f.
template <int COUNT, class Feature> INLINE void pack(vec* row, Feature feature) {
    for (int f = 0; f < COUNT; f += PACK) {
        if constexpr (PACK == 1) row[f] = feature(f);
        else row[f / 2] = interleaved(feature(f), f + 1 < COUNT ? feature(f + 1) : vec{});
    }
}

// The inverse of `pack`, in place, for a row that has room for COUNT vectors.
template <int COUNT> INLINE void unpack(vec* row) {
    if constexpr (PACK == 2)
        for (int i = vectors(COUNT) - 1; i >= 0; i--) {
            const vec x = row[i];
            if (2 * i + 1 < COUNT) row[2 * i + 1] = shuffle(x, x, [](int lane) { return 2 * lane % LANES + 1; });
            row[2 * i] = shuffle(x, x, [](int lane) { return 2 * lane % LANES; });
        }
}

// out[f * STRIDE] += the sum over sequences of feature f of `sums`, for each f below COUNT.
template <int COUNT, ptrdiff_t STRIDE = 1> INLINE void add_sequence_sums(float* out, const vec* sums) {
    for_unrolled_tiles<COUNT, 4>([&](auto features, int first) ALWAYS {
        constexpr int FEATURES = features();
        const vec* from = sums + first / PACK;
        vec mixed;
        if constexpr (PACK == 1) {
            const vec low = add_pairs(from[0], from[1 % FEATURES]);
            mixed = add_pairs(low, add_pairs(from[2 % FEATURES], from[3 % FEATURES]));
        } else {
            const vec a = from[0], b = from[FEATURES > 2];
            mixed = shuffle(a, b, [](int lane) { return lane % 4 < 2 ? lane : lane - 2 + LANES; }) +
                    shuffle(a, b, [](int lane) { return lane % 4 < 2 ? lane + 2 : lane + LANES; });
        }
        add_quad_sums<FEATURES, STRIDE>(out + first * STRIDE, mixed);
    });
}
