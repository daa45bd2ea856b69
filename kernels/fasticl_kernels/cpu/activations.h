// Mamba's elementwise functions. SiLU and softplus come with their derivatives, which the backward pass needs.
#pragma once
#include "tile.h"

#if defined(__AVX512F__) && !defined(HALF_VECTORS)
// power_of_two in fewer instructions. The relative error is below 4e-7, and a large x gives infinity.
//
// Let r be the multiple of 1/32 that is nearest to x. Then 2^(x - r) is close to (y^2 + c) / (SHIFT^2 + c), where
// y = x - r + SHIFT. The factor 2^r / (SHIFT^2 + c) is 2^floor(r - SHIFT) times entry 32 r mod 32 of a table.
INLINE vec tabled_power_of_two(vec x) {
    const vec low = {0.964396596f, 0.985514104f, 1.007094026f, 1.029146552f, 1.051681995f, 1.074710727f,
                     1.098243833f, 1.122292280f, 1.146867275f, 1.171980381f, 1.197643399f, 1.223868370f,
                     1.250667691f, 1.278053761f, 0.653019726f, 0.667319000f};
    const vec high = {0.681931376f, 0.696863711f, 0.712123036f, 0.727716506f, 0.743651450f, 0.759935260f,
                      0.776575685f, 0.793580472f, 0.810957611f, 0.828715324f, 0.846861780f, 0.865405679f,
                      0.884355605f, 0.903720438f, 0.923509359f, 0.943731546f};
    constexpr float SHIFT = 46.f / 32;  // the nearest such multiple to 1 / ln 2
    constexpr float ROUNDER = 0x1.8p18f;  // adding it leaves 32 r in the low bits
    x = in_register(x);  // or the product that gave x would be repeated in two fused multiply-adds
    vec entry = x + ROUNDER;
    const vec lowered = entry - (ROUNDER + SHIFT), y = x - lowered;
    asm("vpermi2ps %2, %1, %0" : "+v"(entry) : "v"(low), "v"(high));
    asm("vscalefps %1, %0, %0" : "+v"(entry) : "v"(lowered));
    return entry * (y * y + 2.08126497f);
}
INLINE vec tabled_sigmoid(vec x) { return 1.f / (1.f + tabled_power_of_two(x * -LOG2E)); }
#else
INLINE vec tabled_power_of_two(vec x) { return power_of_two(x); }
INLINE vec tabled_sigmoid(vec x) { return sigmoid(x); }
#endif

struct Activated {
    vec value, slope;
};

INLINE Activated silu_with_slope(vec x, vec sigmoid_of_x) {
    const vec value = x * sigmoid_of_x;
    return {value, sigmoid_of_x + value * (1.f - sigmoid_of_x)};
}

// Calls finish(k, start(k)) for each k below K. Several calls of `start` come together, because each is a long chain of
// dependent instructions.
template <int K, class Start, class Finish> INLINE void in_two_stages(Start start, Finish finish) {
    for_unrolled_tiles<K, REGISTERS / 4>([&](auto count, int first) ALWAYS {
        constexpr int COUNT = count();
        vec started[COUNT];
        UNROLL for (int k = 0; k < COUNT; k++) started[k] = in_register(start(first + k));
        UNROLL for (int k = 0; k < COUNT; k++) finish(first + k, started[k]);
    });
}

// Calls use(k, silu(x[k])) for each k.
template <int K, class Use> INLINE void for_each_silu(const vec (&x)[K], Use use) {
    in_two_stages<K>([&](int k) ALWAYS { return tabled_sigmoid(x[k]); },
                     [&](int k, vec gate) ALWAYS { use(k, silu_with_slope(x[k], gate)); });
}

// Calls use(k, softplus(x[k])) for each k.
template <int K, class Use> INLINE void for_each_softplus(const vec (&x)[K], Use use) {
    vec slope[K];
    in_two_stages<K>(
        [&](int k) ALWAYS {
            const vec small = tabled_power_of_two((vec)((uvec)x[k] & 0x7FFFFFFF) * -LOG2E);  // exp(-|x|)
            slope[k] = (x[k] > 0 ? splat(1.f) : small) / (1.f + small);
            return small / (2.f + small);
        },
        [&](int k, vec s) ALWAYS {
            const vec z = s * s;  // a shorter fit of log_ratio(s) / s, with an error of 5e-9
            const vec series = 2.f + z * (0.6666641f + z * (0.40021809f + z * (0.27997856f + z * 0.28029334f)));
            use(k, Activated{relu(x[k]) + s * series, slope[k]});
        });
}
