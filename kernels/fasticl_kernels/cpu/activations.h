// Mamba's elementwise functions. SiLU and softplus come with their derivatives, which the backward pass needs.
#pragma once
#include "tile.h"

#if defined(__AVX512F__) && !defined(HALF_VECTORS)
// power_of_two with fewer multiplications, which are what limits the scan. The relative error is 2e-7, and a
// large x gives infinity.
//
// With r the nearest multiple of 1/32, 2^x = 2^floor(r) 2^(r - floor(r)) 2^(x - r). The second factor comes from a
// table, and a quadratic is enough for the third. The table also holds the quadratic's leading coefficient.
INLINE vec tabled_power_of_two(vec x) {
    const vec low = {0.240227312f, 0.245487601f, 0.250863075f, 0.256356269f, 0.261969745f, 0.267706126f,
                     0.273568124f, 0.279558480f, 0.285680026f, 0.291935593f, 0.298328161f, 0.304860711f,
                     0.311536282f, 0.318358034f, 0.325329155f, 0.332452953f};
    const vec high = {0.339732736f, 0.347171903f, 0.354773968f, 0.362542510f, 0.370481163f, 0.378593653f,
                      0.386883765f, 0.395355403f, 0.404012561f, 0.412859291f, 0.421899736f, 0.431138128f,
                      0.440578818f, 0.450226247f, 0.460084915f, 0.470159471f};
    constexpr float ROUNDER = 0x1.8p18f;  // adding it leaves 32 r in the low bits
    x = in_register(x);
    vec entry = x + ROUNDER;
    const vec r = entry - ROUNDER, rest = x - r;
    asm("vpermi2ps %2, %1, %0" : "+v"(entry) : "v"(low), "v"(high));
    asm("vscalefps %1, %0, %0" : "+v"(entry) : "v"(r));
    return in_register(entry * (4.16272402f + rest * (2.88542271f + rest)));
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
