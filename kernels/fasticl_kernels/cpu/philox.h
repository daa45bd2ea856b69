// Philox 4x32-10 with one sequence in each lane. philox.py defines these bits.
#pragma once
#include "vec.h"

enum Stream : uint32_t { POOL_STREAM = 1, DROPOUT_STREAM = 4 };

INLINE uvec multiply_high(uvec a, uint32_t b) {
    alignas(uvec) uint32_t lanes[LANES];
    std::memcpy(lanes, &a, sizeof a);
#pragma omp simd simdlen(LANES)
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = uint32_t(uint64_t(lanes[lane]) * b >> 32);
    std::memcpy(&a, lanes, sizeof a);
    return a;
}

INLINE vec to_uniform(uvec word) { return (to_float((ivec)(word >> 9)) + 0.5f) * 0x1p-23f; }
INLINE uint32_t to_integer(uint32_t word, uint32_t bound) { return uint32_t(uint64_t(word) * bound >> 32); }

struct Random {
    uint32_t seed, stream;
    uvec index, step;

    NOINLINE void block(uint32_t draw, uint32_t number, uvec (&words)[4]) const {
        uvec c0 = uvec{} + number, c1 = uvec{} + draw, c2 = index, c3 = step;
        uint32_t k0 = seed, k1 = stream;
        for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
            uvec next0 = multiply_high(c2, 0xCD9E8D57) ^ c1 ^ k0, next2 = multiply_high(c0, 0xD2511F53) ^ c3 ^ k1;
            c1 = c2 * 0xCD9E8D57, c3 = c0 * 0xD2511F53, c0 = next0, c2 = next2;
        }
        words[0] = c0, words[1] = c1, words[2] = c2, words[3] = c3;
    }

    // Each calls use(e, value) for the elements e of one draw.
    template <class Use> INLINE void words(uint32_t draw, int count, Use use) const {
        uvec four[4];
        for (int e = 0; e < count; e++) {
            if (e % 4 == 0) block(draw, e / 4, four);
            use(e, four[e % 4]);
        }
    }

    template <class Use> INLINE void normals(uint32_t draw, int count, Use use) const {
        uvec four[4];
        for (int e = 0; e < count; e += 2) {
            if (e % 4 == 0) block(draw, e / 4, four);
            vec radius = square_root(-2.f * logarithm(to_uniform(four[e % 4]))), sine, cosine;
            sine_cosine(to_uniform(four[e % 4 + 1]), sine, cosine);
            use(e, radius * cosine);
            if (e + 1 < count) use(e + 1, radius * sine);
        }
    }
};

struct Dropout {
    Random random;
    int32_t threshold;
    float scale;
    bool active;   // false in evaluation
    bool on_maps;  // of attention, where it may stay on in evaluation

    Dropout at(int32_t own_threshold, float own_scale) const { return {random, own_threshold, own_scale, true, true}; }

    // Calls use(column, keep) for the first `count` of a row's `columns`.
    template <class Use> INLINE void row(int site, int row, int columns, int count, Use use) const {
        uvec four[4];
        for (int column = 0; column < count; column++) {
            if (column % 8 == 0) random.block(site, row * ((columns + 7) / 8) + column / 8, four);
            use(column, (ivec)(four[column % 8 / 2] >> (column % 2 * 16) & 0xFFFF) >= threshold);
        }
    }
};
