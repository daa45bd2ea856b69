// The SIMD vector type and its arithmetic. Each lane holds a different sequence of the batch, so layer code reads like
// scalar code and needs no shuffles. Only GCC/Clang vector extensions are used, except for a few instructions here and
// in philox.h.
#pragma once
#include "system.h"

#if defined(__AVX512VL__) && defined(HALF_VECTORS)  // halves the memory when a batch cannot fill 16 lanes
constexpr int LANES = 8, REGISTERS = 32;
#elif defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")  // GCC ignores it if the loop's condition has a call

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float float_pair __attribute__((vector_size(8)));

constexpr float LOG2E = 1.44269504089f, LN2 = 0.69314718056f, PI = 3.14159265359f;
constexpr int least(int a, int b) { return a < b ? a : b; }
template <class T> INLINE void swap(T& a, T& b) { const T held = a; a = b, b = held; }
constexpr int round_up(int n, int multiple) { return (n + multiple - 1) / multiple * multiple; }

INLINE vec splat(float x) { return x - vec{}; }
INLINE vec splat(float_pair x) {  // in alternate lanes
    typedef uint64_t pairs __attribute__((vector_size(4 * LANES)));
    return (vec)(pairs{} + (uint64_t)x);
}
template <int COUNT> INLINE vec load(const float* from) {  // zeros past COUNT
    vec x = {};
    __builtin_memcpy(&x, from, COUNT * sizeof(float));
    return x;
}
// Lane i of the result is lane pick(i) of a and b, laid end to end.
template <int... LANE, class Vector, class Pick> INLINE Vector shuffle(Vector a, Vector b, Pick pick) {
    if constexpr (sizeof...(LANE) < sizeof a / sizeof a[0]) return shuffle<LANE..., sizeof...(LANE)>(a, b, pick);
#ifdef __clang__
    else return __builtin_shufflevector(a, b, pick(LANE)...);
#else
    else return __builtin_shuffle(a, b, decltype(a < b){pick(LANE)...});
#endif
}
// Keeps x in a register. Without this, GCC often reloads an operand for each use.
INLINE vec in_register(vec x) {
#if defined(__AVX__) && !defined(__clang__)
    asm("" : "+v"(x));
#endif
    return x;
}
INLINE vec to_float(ivec x) { return __builtin_convertvector(x, vec); }

// These three propagate a NaN in x, so that a model's divergence is not hidden.
#if defined(__AVX__) && !defined(__clang__)  // against a constant, GCC would compare and then blend
INLINE vec at_least(vec x, vec low) { asm("vmaxps %2, %1, %0" : "=v"(x) : "v"(low), "v"(x)); return x; }
INLINE vec at_most(vec x, vec high) { asm("vminps %2, %1, %0" : "=v"(x) : "v"(high), "v"(x)); return x; }
#else
INLINE vec at_least(vec x, vec low) { return low > x ? low : x; }
INLINE vec at_most(vec x, vec high) { return high < x ? high : x; }
#endif
INLINE vec relu(vec x) { return at_least(x, vec{}); }

INLINE float lane_sum(vec x) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int lane = 0; lane < LANES; lane++) total += x[lane];
    return total;
}

INLINE vec square_root(vec x) {
    alignas(vec) float lanes[LANES];
    __builtin_memcpy(lanes, &x, sizeof x);
#pragma omp simd simdlen(LANES)
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = __builtin_sqrtf(lanes[lane]);
    __builtin_memcpy(&x, lanes, sizeof x);
    return x;
}

// 2^f for f in [-1/2, 1/2], with a relative error of 2e-7.
INLINE vec near_power_of_two(vec f) {
    return 1.f +
           f * (0.693146978f + f * (0.240222420f + f * (0.0555073376f + f * (0.00967151800f + f * 0.00132647425f))));
}

// 2^x for x below 127. For x below -100, the result is some value from 0 to 2^-100.
INLINE vec power_of_two(vec x) {
#ifdef __AVX512DQ__
    vec fraction, power;
    asm("vreduceps $8, %1, %0" : "=v"(fraction) : "v"(x));  // x - round(x)
    asm("vscalefps %2, %1, %0" : "=v"(power) : "v"(near_power_of_two(fraction)), "v"(x - fraction));
    return power;
#else
    x = at_least(x, splat(-100.f));
    constexpr float ROUNDER = 12582912.f + 127;  // adding it leaves round(x) + 127 in the low bits
    vec shifted = x + ROUNDER;
    return near_power_of_two(x - (shifted - ROUNDER)) * (vec)((uvec)shifted << 23);
#endif
}

// log((1 + s) / (1 - s)) for |s| up to 1/3.
INLINE vec log_ratio(vec s) {
    vec z = s * s;
    return s * (2.f + z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9 + z * (2.f / 11 + z * (2.f / 13)))))));
}

// The natural logarithm of a positive, finite x.
INLINE vec logarithm(vec x) {
    ivec exponent = ((ivec)x - 0x3f3504f3) >> 23;  // leaves a mantissa in [1/sqrt 2, sqrt 2)
    vec mantissa = (vec)((uvec)x - ((uvec)exponent << 23));
    return to_float(exponent) * LN2 + log_ratio((mantissa - 1.f) / (mantissa + 1.f));
}

INLINE vec sigmoid(vec x) { return 1.f / (1.f + power_of_two(at_most(x * -LOG2E, splat(100.f)))); }
INLINE vec hyperbolic_tangent(vec x) { return 2.f * sigmoid(2.f * x) - 1.f; }

// The sine and cosine of an angle in turns, from 0 to 1. Both keep their relative precision near their zeros.
INLINE void sine_cosine(vec turns, vec& sine, vec& cosine) {
    ivec quarter = __builtin_convertvector(turns * 4.f + 0.5f, ivec);
    vec a = (turns - to_float(quarter) * 0.25f) * (2 * PI), z = a * a;
    vec s = a * (1.f + z * (-1.f / 6 + z * (1.f / 120 + z * (-1.f / 5040 + z * (1.f / 362880)))));
    vec c = 1.f + z * (-0.5f + z * (1.f / 24 + z * (-1.f / 720 + z * (1.f / 40320))));
    sine = (quarter & 1) != 0 ? c : s, cosine = (quarter & 1) != 0 ? -s : c;
    sine = (quarter & 2) != 0 ? -sine : sine, cosine = (quarter & 2) != 0 ? -cosine : cosine;
}

// Flushes denormals to zero while it is in scope. They cost a hundred cycles each on some processors, and attention
// weights often underflow.
struct FlushDenormals {
#ifdef __SSE__
    unsigned saved = __builtin_ia32_stmxcsr();
    FlushDenormals() { __builtin_ia32_ldmxcsr(saved | 0x8040); }
    ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved); }
#endif
};
