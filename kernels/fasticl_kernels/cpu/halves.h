// The elements of a compiled module's buffers. An element is a vector, or half of one if the batch fills only half.
// Arithmetic is always on whole vectors, whose halves are then two iterations of a loop (see compiler/pair.py).
// DISTANCE is the number of elements from the first iteration's operand to the second's.
#pragma once
#include "tile.h"

#ifndef HALF_FILLED
constexpr int ELEMENT_LANES = LANES;
using element = vec;
INLINE vec widened(element x) { return x; }
INLINE element first_lanes(vec x) { return x; }
#else
constexpr int ELEMENT_LANES = LANES / 2;
typedef float element __attribute__((vector_size(2 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(2 * LANES)));

// GCC would move the halves through general shuffles, or through the stack.
#if defined(__AVX__) && !defined(__clang__)
#ifdef __AVX512F__
#define ON_HALVES(instruction) instruction "f64x4 "
#else
#define ON_HALVES(instruction) instruction "f128 "
#endif
INLINE vec widened(const element& x) {
    vec both;
    asm(ON_HALVES("vbroadcast") "%1, %0" : "=v"(both) : "m"(x));
    return both;
}
INLINE vec join_halves(const element& first, const element& second) {
    vec both;
    asm(ON_HALVES("vinsert") "$1, %2, %1, %0" : "=v"(both) : "v"(widened(first)), "vm"(second));
    return both;
}
INLINE element last_lanes(vec x) {
    element last;
    asm(ON_HALVES("vextract") "$1, %1, %0" : "=vm"(last) : "v"(x));
    return last;
}
#undef ON_HALVES
#else
template <int... LANE> INLINE vec join_halves(element first, element second) {
    if constexpr (sizeof...(LANE) < LANES) return join_halves<LANE..., sizeof...(LANE)>(first, second);
    else return vec{(LANE < ELEMENT_LANES ? first : second)[LANE % ELEMENT_LANES]...};
}
INLINE vec widened(element x) { return join_halves(x, x); }
INLINE element last_lanes(vec x) {
    union { vec whole; element half[2]; } parts = {x};
    return parts.half[1];
}
#endif

INLINE element first_lanes(vec x) {
    union { vec whole; element half[2]; } parts = {x};
    return parts.half[0];
}

INLINE vec swap_halves(vec x) { return shuffle(x, x, [](int lane) { return lane ^ ELEMENT_LANES; }); }

template <ptrdiff_t DISTANCE> INLINE vec load_halves(const element* from) {
    if constexpr (DISTANCE == 0) return widened(*from);
    else if constexpr (DISTANCE == 1) return *(const unaligned_vec*)from;
    else return join_halves(from[0], from[DISTANCE]);
}

template <ptrdiff_t DISTANCE> INLINE vec load_halves(const float* from) {
    if constexpr (DISTANCE == 0) return splat(*from);
    return shuffle(splat(*from), splat(from[DISTANCE]), [](int lane) { return lane + lane / ELEMENT_LANES * LANES; });
}

// With a DISTANCE of 0, both halves hold the same result.
template <ptrdiff_t DISTANCE, bool ADDS> INLINE void store_halves(element* to, vec x) {
    if constexpr (ADDS) x += load_halves<DISTANCE>(to);
    if constexpr (DISTANCE == 1) *(unaligned_vec*)to = x;
    else to[0] = first_lanes(x);
    if constexpr (DISTANCE > 1) to[DISTANCE] = last_lanes(x);
}

// Adds the sum of the first half of sums[c] to out[c * STRIDE], and that of the second half DISTANCE further on. With a
// DISTANCE of 0, the second half is a copy of the first, and is left out.
template <ptrdiff_t STRIDE, ptrdiff_t DISTANCE, int C> INLINE void add_half_sums(float* out, const vec (&sums)[C]) {
    vec totals;  // of the first halves in lanes 0 to 3, and of the second halves from lane ELEMENT_LANES on
    if constexpr (LANES > 4) totals = add_pairs(add_pairs(sums[0], sums[1 % C]), add_pairs(sums[2 % C], sums[3 % C]));
    if constexpr (LANES > 8) totals += shuffle(totals, totals, [](int lane) { return lane ^ 4 % LANES; });
    if constexpr (LANES > 4 && C == 4 && STRIDE == 2 && DISTANCE == 1) {
        totals = shuffle(totals, totals, [](int lane) { return lane / 2 % ELEMENT_LANES + lane % 2 * ELEMENT_LANES; });
        octet before, added;
        __builtin_memcpy(&before, out, sizeof before), __builtin_memcpy(&added, &totals, sizeof added);
        added += before;
        __builtin_memcpy(out, &added, sizeof added);
    } else {
        UNROLL for (int half = 0; half <= (DISTANCE > 0); half++)
            UNROLL for (int c = 0; c < C; c++)
                out[c * STRIDE + half * DISTANCE] +=
                    LANES > 4 ? totals[half * ELEMENT_LANES + c] : sums[c][2 * half] + sums[c][2 * half + 1];
    }
}
#endif
