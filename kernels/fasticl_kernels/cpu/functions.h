// Functions for compiled modules. Unlike those of vec.h, they take any number, and keep their relative precision near 0.
#pragma once
#include "vec.h"

INLINE vec truth(ivec holds) { return holds ? splat(1.f) : vec{}; }
INLINE vec magnitude(vec x) { return (vec)((ivec)x & 0x7FFFFFFF); }
INLINE vec with_sign_of(vec x, vec size) { return (vec)((uvec)size ^ ((uvec)x & 0x80000000u)); }
INLINE vec larger(vec a, vec b) { return b != b ? b : at_least(a, b); }

INLINE vec round_down(vec x) {
    ivec small = magnitude(x) < 0x1p23f;
    vec whole = to_float(__builtin_convertvector(small ? x : vec{}, ivec));
    return small ? whole - truth(whole > x) : x;
}

INLINE vec round_to_even(vec x) {
    vec size = magnitude(x);
    return size < 0x1p23f ? with_sign_of(x, (size + 0x1p23f) - 0x1p23f) : x;
}

// In doubles, since a float's quotient can round up to a whole number.
INLINE vec floor_quotient(vec a, vec b) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = float(__builtin_floor(double(a[lane]) / b[lane]));
    return a;
}

INLINE vec remainder_of(vec a, vec b) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = float(a[lane] - b[lane] * __builtin_floor(double(a[lane]) / b[lane]));
    return a;
}

// Over all of fp32's normal numbers. 2^n for the n at either end is no such number, so half of the power is applied last.
INLINE vec exponential(vec x) {
    vec exponent = at_most(at_least(x * LOG2E, splat(-150.f)), splat(129.f));
    vec shifted = exponent + ROUNDER;
    ivec whole = (ivec)shifted - (ivec)splat(ROUNDER), half = whole >> 1;
    return near_power_of_two(exponent - (shifted - ROUNDER)) * (vec)((uvec)(half + 127) << 23) * (vec)((uvec)(whole - half + 127) << 23);
}

INLINE vec exponential_minus_one(vec x) {
    vec series = x * (1.f + x * (1.f / 2 + x * (1.f / 6 + x * (1.f / 24 + x * (1.f / 120 + x * (1.f / 720 + x * (1.f / 5040)))))));
    return magnitude(x) < 0.4f ? series : exponential(x) - 1.f;
}

INLINE vec any_logarithm(vec x) {
    vec edge = x == 0 ? splat(-INFINITY) : x < 0 ? splat(NAN) : x;
    return (x > 0) & (x < INFINITY) ? logarithm(magnitude(x)) : edge;
}

INLINE vec logarithm_of_one_plus(vec x) { return magnitude(x) < 0.5f ? log_ratio(x / (2.f + x)) : any_logarithm(1.f + x); }

INLINE vec power(vec x, vec exponent) {
    vec y = exponent == 0 ? splat(1.f) : exponential(exponent * any_logarithm(magnitude(x)));
    vec odd = exponent - 2.f * round_down(0.5f * exponent);
    return x < 0 ? (odd == 0 ? y : odd == 1 ? -y : splat(NAN)) : y;
}

INLINE vec softplus(vec x) {
    vec small = exponential(-magnitude(x));
    return relu(x) + log_ratio(small / (2.f + small));
}

INLINE vec exact_tangent(vec x) {  // the hyperbolic one
    vec z = x * x, series = x * (1.f + z * (-1.f / 3 + z * (2.f / 15 + z * (-17.f / 315 + z * (62.f / 2835)))));
    return z < 0.09f ? series : hyperbolic_tangent(x);
}

// Away from 0, Abramowitz and Stegun's 7.1.26.
INLINE vec error_function(vec x) {
    vec z = x * x, t = 1.f / (1.f + 0.3275911f * magnitude(x));
    vec tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    vec series = x * (1.128379167f + z * (-0.376126389f + z * (0.112837917f + z * -0.026866171f)));
    return z < 0.06f ? series : with_sign_of(x, 1.f - tail * power_of_two(z * -LOG2E));
}

// Of |x|. Whole turns are taken off in two parts, the first of them exact.
INLINE void sine_cosine_of_size(vec x, vec& sine, vec& cosine) {
    vec size = magnitude(x), whole = round_down(size * (0.5f / PI));
    vec turns = (size - whole * 6.28125f - whole * 1.9353071796e-3f) * (0.5f / PI);
    sine_cosine(magnitude(turns) < 2.f ? turns : vec{}, sine, cosine);
    sine += x - x, cosine += x - x;  // NaN, unless x is finite
}

INLINE vec sine(vec x) {
    vec s, c;
    return sine_cosine_of_size(x, s, c), with_sign_of(x, s);
}

INLINE vec cosine(vec x) {
    vec s, c;
    return sine_cosine_of_size(x, s, c), c;
}
