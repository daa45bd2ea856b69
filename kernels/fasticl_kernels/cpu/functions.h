// Elementwise functions for the code that fasticl/backends/compiler generates. Unlike those of vec.h, they accept any
// input, and they keep their relative precision near 0.
#pragma once
#include "vec.h"

INLINE vec mask_to_float(ivec holds) { return holds ? splat(1.f) : vec{}; }
INLINE vec magnitude(vec x) { return (vec)((ivec)x & 0x7FFFFFFF); }
INLINE vec with_sign_of(vec x, vec size) { return (vec)((uvec)size ^ ((uvec)x & 0x80000000u)); }
INLINE vec larger(vec a, vec b) { return b != b ? b : at_least(a, b); }

INLINE vec round_down(vec x) {
    ivec small = magnitude(x) < 0x1p23f;
    vec integer = to_float(__builtin_convertvector(small ? x : vec{}, ivec));
    return small ? integer - mask_to_float(integer > x) : x;
}

INLINE vec round_to_even(vec x) {
    vec size = magnitude(x);
    return size < 0x1p23f ? with_sign_of(x, (size + 0x1p23f) - 0x1p23f) : x;
}

// Computed in double precision, because a float quotient can round up to an integer.
INLINE vec floor_quotient(vec a, vec b) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = float(__builtin_floor(double(a[lane]) / b[lane]));
    return a;
}

INLINE vec remainder_of(vec a, vec b) {
    for (int lane = 0; lane < LANES; lane++)
        a[lane] = float(a[lane] - b[lane] * __builtin_floor(double(a[lane]) / b[lane]));
    return a;
}

// e^x over fp32's whole normal range. The integer part of the power of two is added to the exponent bits.
INLINE vec exponential(vec x) {
    constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    vec exponent = at_most(at_least(x * LOG2E, splat(-127.f)), splat(128.f)), shifted = exponent + ROUNDER;
    return (vec)((uvec)near_power_of_two(exponent - (shifted - ROUNDER)) + ((uvec)shifted << 23));
}

INLINE vec exponential_minus_one(vec x) {
    vec series = x * (1.f + x * (1.f / 2 + x * (1.f / 6 + x * (1.f / 24 +
                 x * (1.f / 120 + x * (1.f / 720 + x * (1.f / 5040)))))));
    return magnitude(x) < 0.4f ? series : exponential(x) - 1.f;
}

INLINE vec any_logarithm(vec x) {
    vec edge = x == 0 ? splat(-INFINITE) : x < 0 ? splat(NOT_A_NUMBER) : x;
    return (x > 0) & (x < INFINITE) ? logarithm(magnitude(x)) : edge;
}

INLINE vec logarithm_of_one_plus(vec x) {
    return magnitude(x) < 0.5f ? log_ratio(x / (2.f + x)) : any_logarithm(1.f + x);
}

INLINE vec power(vec x, vec exponent) {
    vec y = exponent == 0 ? splat(1.f) : exponential(exponent * any_logarithm(magnitude(x)));
    vec odd = exponent - 2.f * round_down(0.5f * exponent);
    return x < 0 ? (odd == 0 ? y : odd == 1 ? -y : splat(NOT_A_NUMBER)) : y;
}

INLINE vec softplus(vec x) {
    vec small = exponential(-magnitude(x));
    return relu(x) + log_ratio(small / (2.f + small));
}

INLINE vec clamp_symmetric(vec x, float limit) { return at_most(at_least(x, splat(-limit)), splat(limit)); }

// tanh and erf are rational approximations, fitted for the least relative error over the range in which they differ
// from 1 in fp32. That error is 4e-7.
INLINE vec exact_tanh(vec x) {
    x = clamp_symmetric(x, 9.f);
    vec z = x * x;
    vec numerator = 1.f + z * (0.133810241f + z * (0.00349558642f + z * (2.06090566e-5f + z * 1.33546297e-8f)));
    vec denominator = 1.f + z * (0.467143397f + z * (0.0258769756f + z * (0.000328563214f + z * 7.7765445e-7f)));
    return clamp_symmetric(x * numerator / denominator, 1.f);
}

INLINE vec error_function(vec x) {
    x = clamp_symmetric(x, 3.92f);
    vec z = x * x;
    vec numerator =
        1.12837915f +
        z * (0.190407434f + z * (0.0527488558f + z * (0.00376565998f + z * (0.000284883959f + z * 2.05008316e-6f))));
    vec denominator =
        1.f + z * (0.502076935f + z * (0.114109516f + z * (0.0149693022f + z * (0.00116254646f + z * 3.80917373e-5f))));
    return clamp_symmetric(x * numerator / denominator, 1.f);
}

// The sine and cosine of |x|. Multiples of 2 pi are subtracted in two parts, the first of which is exact.
INLINE void sine_cosine_of_abs(vec x, vec& sine, vec& cosine) {
    vec size = magnitude(x), integer = round_down(size * (0.5f / PI));
    vec turns = (size - integer * 6.28125f - integer * 1.9353071796e-3f) * (0.5f / PI);
    sine_cosine(magnitude(turns) < 2.f ? turns : vec{}, sine, cosine);
    sine += x - x, cosine += x - x;  // NaN, unless x is finite
}

INLINE vec sine(vec x) {
    vec s, c;
    return sine_cosine_of_abs(x, s, c), with_sign_of(x, s);
}

INLINE vec cosine(vec x) {
    vec s, c;
    return sine_cosine_of_abs(x, s, c), c;
}
