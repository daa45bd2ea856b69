// Philox 4x32-10, with one sequence in each lane. philox.py is the reference implementation.
#pragma once
#include "vec.h"

enum Stream : uint32_t { POOL_STREAM = 1, DROPOUT_STREAM = 4 };

// Every second lane, widened to 64 bits. The word is in the low half, and the high half is ignored.
typedef uint64_t wide __attribute__((vector_size(4 * LANES)));

INLINE wide multiply_wide(wide a, uint32_t b) {
#ifdef __AVX2__  // GCC would multiply all 64 bits, in three steps
    asm("vpmuludq %2, %1, %0" : "=v"(a) : "v"(a), "v"(wide{} + b));
    return a;
#else
    for (int lane = 0; lane < LANES / 2; lane++) a[lane] = uint64_t(uint32_t(a[lane])) * b;
    return a;
#endif
}

INLINE uvec interleave(wide even, wide odd) { return (uvec)((even & 0xFFFFFFFF) | odd << 32); }
INLINE uvec multiply_high(uvec a, uint32_t b) {
    return interleave(multiply_wide((wide)a, b) >> 32, multiply_wide((wide)a >> 32, b) >> 32);
}

INLINE vec to_uniform(uvec word) { return (to_float((ivec)(word >> 9)) + 0.5f) * 0x1p-23f; }
INLINE uint32_t to_integer(uint32_t word, uint32_t bound) { return uint32_t(uint64_t(word) * bound >> 32); }

struct Random {
    uint32_t seed, stream;
    uvec index, step;

    NOINLINE void block(uint32_t draw, uint32_t number, uvec (&words)[4]) const {
        const wide first = (wide)(uvec{} + number), second = (wide)(uvec{} + draw);
        wide halves[2][4] = {{first, second, (wide)index, (wide)step},
                             {first, second, (wide)index >> 32, (wide)step >> 32}};
        uvec k0 = uvec{} + seed, k1 = uvec{} + stream;
        UNROLL for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
            UNROLL for (int half = 0; half < 2; half++) {
                wide* c = halves[half];
                wide product0 = multiply_wide(c[0], 0xD2511F53), product2 = multiply_wide(c[2], 0xCD9E8D57);
                c[0] = product2 >> 32 ^ (c[1] ^ (wide)k0), c[1] = product2;
                c[2] = product0 >> 32 ^ (c[3] ^ (wide)k1), c[3] = product0;
            }
        }
        UNROLL for (int word = 0; word < 4; word++) words[word] = interleave(halves[0][word], halves[1][word]);
    }

    // `words` and `normals` call use(e, value) for each element e of one draw.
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
    bool on_maps;  // for attention dropout, which may stay on in evaluation

    Dropout at(int32_t new_threshold, float new_scale) const { return {random, new_threshold, new_scale, true, true}; }

    // Calls use(column, keep) for the first `count` columns of a row that has `columns` in all.
    template <class Use> INLINE void row(int site, int row, int columns, int count, Use use) const {
        uvec four[4];
        const ivec min_kept = ivec{} + threshold;
        for (int first = 0; first < count; first += 8) {
            random.block(site, row * ((columns + 7) / 8) + first / 8, four);
            UNROLL for (int e = 0; e < 8; e++)
                if (first + e < count)
                    use(first + e, (ivec)(e % 2 ? four[e / 2] >> 16 : four[e / 2] & 0xFFFF) >= min_kept);
        }
    }
};
