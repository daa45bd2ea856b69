// Activation buffers, and the register-blocked matrix product on which every layer is built.
#pragma once
#include "vec.h"

// Activations are [token][feature][lane]; a view may skip tokens or leading features.
template <int STRIDE, class Element = vec> struct View {
    Element* data;
    INLINE Element* operator[](int token) const { return data + ptrdiff_t(token) * STRIDE; }
    INLINE View from_feature(int feature) const { return {data + feature}; }
    INLINE View from_token(int token) const { return {(*this)[token]}; }
};

// padded() gives the stride of a buffer's rows. A stride of an odd number of cache lines spreads a column over all the
// sets of the L1 cache. A stride of one line more than a multiple of the number of sets would map each row to nearly
// the same sets as the previous row, so that stride is skipped.
constexpr int CACHE_LINE = 64, CACHE_SETS = 64;
constexpr int padded(int features) {
    constexpr int PER_LINE = CACHE_LINE / sizeof(vec);
    const int lines = round_up(features, PER_LINE) / PER_LINE | 1;
    return PER_LINE * (lines > 1 && lines % CACHE_SETS == 1 ? lines + 2 : lines);
}

template <int TOKENS, int FEATURES, class Element = vec> struct Buffer {
    alignas(CACHE_LINE) Element data[size_t(TOKENS) * padded(FEATURES)];
    INLINE View<padded(FEATURES), Element> view() { return {data}; }
    INLINE Element* operator[](int token) { return view()[token]; }
    void clear() { __builtin_memset(data, 0, sizeof data); }
};

// COUNT token positions: START, START + STEP, ...
template <int COUNT_, int START = 0, int STEP = 1> struct Positions {
    static constexpr int COUNT = COUNT_;
    static constexpr int at(int i) { return START + i * STEP; }
    static constexpr int first_reaching(int token) { return token <= START ? 0 : (token - START + STEP - 1) / STEP; }
    template <int STRIDE, class Element> static INLINE View<STRIDE * STEP, Element> of(View<STRIDE, Element> all) {
        return {all[START]};
    }
};

template <int N> struct Number {
    constexpr int operator()() const { return N; }
};

// Calls f(size, first) for each full tile of [0, N), and then once for the remainder. `size` is a compile-time
// constant.
template <int N, int TILE, class F> INLINE void for_tiles(F f) {
    if constexpr (N >= TILE) {
#pragma GCC unroll 1
        for (int first = 0; first + TILE <= N; first += TILE) f(Number<TILE>{}, first);
    }
    if constexpr (N % TILE) f(Number<N % TILE>{}, N - N % TILE);
}

// The same, fully unrolled, so that `first` can index an array that stays in registers.
template <int N, int TILE, class F> INLINE void for_unrolled_tiles(F f) {
    UNROLL for (int first = 0; first + TILE <= N; first += TILE) f(Number<TILE>{}, first);
    if constexpr (N % TILE) f(Number<N % TILE>{}, N - N % TILE);
}

// sum[r][c] += left(r, k) * right(c, k) for k in [begin, end). Takes R * C + min(R, C) + 1 registers.
template <int R, int C, class Left, class Right>
INLINE void multiply(vec (&sum)[R][C], int begin, int end, Left left, Right right) {
#pragma GCC unroll 2
    for (int k = begin; k < end; k++) {
        if constexpr (R <= C) {
            decltype(in_register(left(0, k))) held[R];
            UNROLL for (int r = 0; r < R; r++) held[r] = in_register(left(r, k));
            UNROLL for (int c = 0; c < C; c++) {
                auto streamed = in_register(right(c, k));
                UNROLL for (int r = 0; r < R; r++) sum[r][c] += held[r] * streamed;
            }
        } else {
            decltype(in_register(right(0, k))) held[C];
            UNROLL for (int c = 0; c < C; c++) held[c] = in_register(right(c, k));
            UNROLL for (int r = 0; r < R; r++) {
                auto streamed = in_register(left(r, k));
                UNROLL for (int c = 0; c < C; c++) sum[r][c] += streamed * held[c];
            }
        }
    }
}

// The same for k in [0, K). A short sum is fully unrolled, so that all its addresses are constants.
template <int K, int R, int C, class Left, class Right> INLINE void multiply(vec (&sum)[R][C], Left left, Right right) {
    if constexpr (K > 8) multiply(sum, 0, K, left, right);
    else UNROLL for (int k = 0; k < K; k++) multiply(sum, k, k + 1, left, right);
}

template <int R, int C, class F> INLINE void for_each(vec (&sum)[R][C], F f) {
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int c = 0; c < C; c++) f(r, c, sum[r][c]);
}

// The tile height when both operands are vectors loaded from memory. A 4 x 4 tile needs 16 + 5 of 32 registers, and a 3
// x 4 tile needs 12 + 4 of 16.
constexpr int SQUARE_ROWS = REGISTERS == 32 ? 4 : 3;

// The tile shape when one operand is a weight matrix. It needs 24 + 5 of 32 registers, or 12 + 4 of 16. With a long
// inner dimension the tile has fewer rows of activations, so that they stay in the L1 cache.
constexpr int weight_rows(int inner) { return REGISTERS == 16 ? 3 : inner > 64 ? 4 : 6; }
constexpr int weight_columns(int inner) { return REGISTERS == 32 && inner > 64 ? 6 : 4; }

// In each group of four lanes: (a0 + a1, a2 + a3, b0 + b1, b2 + b3).
INLINE vec add_pairs(vec a, vec b) {
    return shuffle(a, b, [](int lane) { return (lane & ~3) + (lane & 1) * 2 + (lane & 2 ? LANES : 0); }) +
           shuffle(a, b, [](int lane) { return (lane & ~3) + (lane & 1) * 2 + (lane & 2 ? LANES : 0) + 1; });
}

typedef float quad __attribute__((vector_size(16)));
typedef float octet __attribute__((vector_size(32)));

template <class Half, class Whole> INLINE void add_halves(Half& sum, const Whole& whole) {
    union { Whole whole; Half half[2]; } parts = {whole};
    sum = parts.half[0] + parts.half[1];
}

// out[c * STRIDE] += the sum of lanes c, c + 4, c + 8 and so on, for each c below C.
template <int C, ptrdiff_t STRIDE = 1> INLINE void add_quad_sums(float* out, vec mixed) {
    static_assert(C <= 4);
    quad total, before;
    if constexpr (LANES == 16) {
        octet half;
        add_halves(half, mixed), add_halves(total, half);
    } else if constexpr (LANES == 8) {
        add_halves(total, mixed);
    } else {
        __builtin_memcpy(&total, &mixed, sizeof total);
    }
    if constexpr (C == 4 && STRIDE == 1) {
        __builtin_memcpy(&before, out, sizeof before);
        total += before;
        __builtin_memcpy(out, &total, sizeof total);
    } else {
        UNROLL for (int c = 0; c < C; c++) out[c * STRIDE] += total[c];
    }
}

// out[c] += the sum over lanes of sums[c]. This adds up different sequences' contributions. Up to four sums are reduced
// together, so that they share their shuffles.
template <int C> INLINE void add_lane_sums(float* out, const vec (&sums)[C]) {
    add_quad_sums<C>(out, add_pairs(add_pairs(sums[0], sums[1 % C]), add_pairs(sums[2 % C], sums[3 % C])));
}
