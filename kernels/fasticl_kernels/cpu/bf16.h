// The operands of AVX-512's bf16 dot product, which multiplies two pairs of numbers in each lane and adds both products
// to an fp32 sum. The code here is instantiated only in a build that defines BF16_PRODUCTS.
#pragma once
#include "tile.h"

// Rounds two vectors to the nearest bf16, and lays them end to end.
uvec round_to_bf16(vec first, vec second);
// Adds the two products in each lane to `sum`.
vec add_bf16_products(vec sum, uvec a, uvec b);
// 2^x with a relative error of 1e-4, which is far below bf16's rounding.
vec rough_power_of_two(vec x);

#ifndef BF16_PRODUCTS
constexpr bool BF16 = false;
#else
constexpr bool BF16 = true;

INLINE uvec round_to_bf16(vec first, vec second) {
    uvec rounded;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(first), "v"(second));
    return rounded;
}

INLINE vec add_bf16_products(vec sum, uvec a, uvec b) {
#ifdef __clang__
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else  // GCC would keep the sums of an `asm` on the stack
#if __GNUC__ >= 13
    typedef __bf16 halves __attribute__((vector_size(64)));
#else
    typedef short halves __attribute__((vector_size(64)));
#endif
    return __builtin_ia32_dpbf16ps_v16sf(sum, (halves)a, (halves)b);
#endif
}

INLINE vec rough_power_of_two(vec x) {
    vec f, power;
    asm("vreduceps $9, %1, %0" : "=v"(f) : "v"(x));  // x - floor(x)
    const vec near = 1.f + f * (0.695116615f + f * (0.227645011f + f * 0.0770672277f));
    asm("vscalefps %2, %1, %0" : "=v"(power) : "v"(near), "v"(x));
    return power;
}
#endif

// Two bf16 numbers in each lane. In a buffer of activations, they are two neighbouring features.
struct Bf16Pair {
    uvec bits;
};

// The number of features in one element of a buffer, and of the view of a buffer.
template <class Element> constexpr int FEATURES_IN = 1;
template <> inline constexpr int FEATURES_IN<Bf16Pair> = 2;
template <int STRIDE, class Element> constexpr int FEATURES_IN<View<STRIDE, Element>> = FEATURES_IN<Element>;

// Returns feature j of an element, in fp32.
INLINE vec feature_of(vec x, int) { return x; }
INLINE vec feature_of(Bf16Pair x, int j) { return (vec)(j ? x.bits & 0xFFFF0000 : x.bits << 16); }

// 16-bit number i of the result is number pick(i) of a and b, laid end to end.
template <class Pick> INLINE Bf16Pair pick_halves(uvec a, uvec b, Pick pick) {
    typedef unsigned short halves __attribute__((vector_size(4 * LANES)));
    return {(uvec)shuffle((halves)a, (halves)b, pick)};
}

INLINE Bf16Pair bf16_pair(vec first, vec second) {
    const uvec rounded = round_to_bf16(first, second);
    return pick_halves(rounded, rounded, [](int i) { return i / 2 + i % 2 * LANES; });
}

// Returns number j of a, paired with number j of b.
INLINE Bf16Pair regrouped(Bf16Pair a, Bf16Pair b, int j) {
    return j ? pick_halves(a.bits, b.bits, [](int i) { return (i | 1) + i % 2 * 2 * LANES; })
             : pick_halves(a.bits, b.bits, [](int i) { return (i & ~1) + i % 2 * 2 * LANES; });
}

// Sets feature j of an element to feature(j), for each of its features.
template <class Feature> INLINE void set_features(vec& x, Feature feature) { x = feature(0); }
template <class Feature> INLINE void set_features(Bf16Pair& x, Feature feature) {
    x = bf16_pair(feature(0), feature(1));
}

// With these, `multiply` in tile.h takes bf16 operands.
struct Bf16Products {
    Bf16Pair left, right;
};
INLINE Bf16Products operator*(Bf16Pair left, Bf16Pair right) { return {left, right}; }
INLINE void operator+=(vec& sum, Bf16Products products) {
    sum = add_bf16_products(sum, products.left.bits, products.right.bits);
}
INLINE Bf16Pair in_register(Bf16Pair x) { return {(uvec)in_register((vec)x.bits)}; }
