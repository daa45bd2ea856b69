// The code that all models share. A batch passes through the model and the loss one vector of sequences at a time.
//
// The model is a `Core`: `Network` in network.h for hand-written models, or `Compiled` in compiled.h for generated
// ones. `prepare` runs before a range of sequences, `forward` and `backward` run for each vector of sequences, and
// `finish` completes the parameters' gradients. A vector has Core::SEQUENCES sequences, which is LANES or LANES / 2.
// Either way, they lie in the first lanes of the core's output and of its gradient.
#pragma once
#include "philox.h"
#include "tile.h"

// The layout of the data: T tokens, with outputs read at the R positions in Reads. With SYMBOLS, the inputs are token
// ids below FEATURES. With CLASSES, the targets are class indices below OUTPUTS. Otherwise they are vectors of those
// sizes.
template <int T_, class Reads_, int FEATURES_, bool SYMBOLS_, int OUTPUTS_, bool CLASSES_> struct Layout {
    using Reads = Reads_;
    static constexpr int T = T_, R = Reads::COUNT, FEATURES = FEATURES_, OUTPUTS = OUTPUTS_;
    static constexpr bool SYMBOLS = SYMBOLS_, CLASSES = CLASSES_;
    static constexpr int INPUT_SIZE = SYMBOLS ? T : T * FEATURES, TARGET_SIZE = CLASSES ? R : R * OUTPUTS;
    using Input = Conditional<SYMBOLS, int64_t, float>;
    using Target = Conditional<CLASSES, int64_t, float>;
};

// Loads element e of `count` consecutive sequences, one per lane. Unused lanes repeat the last sequence.
template <class Value> INLINE vec gather(const Value* values, int size, int e, int count) {
    alignas(vec) float lanes[LANES];
    if (count == LANES) {
        UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = float(values[ptrdiff_t(lane) * size + e]);
    } else if (count == LANES / 2) {
        UNROLL for (int lane = 0; lane < LANES; lane++)
            lanes[lane] = float(values[ptrdiff_t(least(lane, LANES / 2 - 1)) * size + e]);
    } else {
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] = float(values[ptrdiff_t(least(lane, count - 1)) * size + e]);
    }
    vec out;
    __builtin_memcpy(&out, lanes, sizeof out);
    return out;
}

template <class Form, class Core> struct Batched {
    static constexpr int R = Form::R, OUTPUTS = Form::OUTPUTS, INPUT_SIZE = Form::INPUT_SIZE,
                         TARGET_SIZE = Form::TARGET_SIZE;
    static constexpr int SEQUENCES = Core::SEQUENCES;
    static constexpr bool CLASSES = Form::CLASSES;
    using Input = typename Form::Input;
    using Target = typename Form::Target;
    using Params = typename Core::Params;

    Core core;
    double forward_seconds;  // since it was last cleared

    // Returns the sum of each position's loss times its mask and `scale`, and writes the gradient to core.d_output().
    // The core's output may be overwritten, and may be the same buffer as that gradient.
    NOINLINE float loss(const Target* targets, const float* mask, int count, float scale) {
        vec total = {}, lane_weight;
        for (int lane = 0; lane < LANES; lane++) lane_weight[lane] = lane < count ? scale : 0;
        for (int r = 0; r < R; r++) {
            vec *out = core.output()[r], *grad = core.d_output()[r],
                weight = mask ? lane_weight * gather(mask, R, r, count) : lane_weight;
            if constexpr (CLASSES) {
                vec target = gather(targets, TARGET_SIZE, r, count), largest = out[0], sum = {}, chosen = {};
                for (int o = 1; o < OUTPUTS; o++) largest = at_least(out[o], largest);
                for (int o = 0; o < OUTPUTS; o++) {
                    chosen = target == float(o) ? out[o] - largest : chosen;
                    sum += out[o] = power_of_two((out[o] - largest) * LOG2E);
                }
                chosen = weight != 0 ? chosen : vec{};  // a class that is ruled out has a logit of minus infinity
                // sum - sum propagates a NaN, which `logarithm` would lose.
                total += weight * (logarithm(sum) - chosen + (sum - sum));
                vec factor = weight / sum;
                for (int o = 0; o < OUTPUTS; o++) grad[o] = out[o] * factor - (target == float(o) ? weight : vec{});
            } else {
                for (int o = 0; o < OUTPUTS; o++) {
                    vec error = out[o] - gather(targets, TARGET_SIZE, r * OUTPUTS + o, count);
                    total += weight * error * error * (1.f / OUTPUTS);
                    grad[o] = weight * error * (2.f / OUTPUTS);
                }
            }
        }
        return lane_sum(total);
    }

    // Returns the contribution of sequences [begin, end) to their batch's masked mean loss, and writes its gradient to
    // g.
    float gradient(const Params& p, Params& g, const Input* inputs, const Target* targets, const float* mask, int batch,
                   int begin, int end, Dropout dropout) {
        float mask_sum = mask ? 0 : float(batch) * R, total = 0;
        for (ptrdiff_t e = 0; mask && e < ptrdiff_t(batch) * R; e++) mask_sum += mask[e];
        __builtin_memset(&g, 0, sizeof g);
        core.prepare(p, true);
        for (ptrdiff_t first = begin; first < end; first += SEQUENCES) {
            int count = least(SEQUENCES, end - int(first));
            for (int lane = 0; lane < LANES; lane++) dropout.random.index[lane] = uint32_t(first + lane);
            double began = now();
            core.forward(p, inputs + first * INPUT_SIZE, count, dropout);
            total += loss(targets + first * TARGET_SIZE, mask ? mask + first * R : nullptr, count,
                          mask_sum > 0 ? 1 / mask_sum : 0);
            forward_seconds += now() - began;
            core.backward(p, g, dropout);
        }
        core.finish(p, g);
        return total;
    }

    // outputs is [sequences][R][OUTPUTS].
    void predict(const Params& p, const Input* inputs, int64_t sequences, float* outputs, Dropout dropout) {
        core.prepare(p, false);
        for (int64_t first = 0; first < sequences; first += SEQUENCES) {
            int count = sequences - first < SEQUENCES ? int(sequences - first) : SEQUENCES;
            for (int lane = 0; lane < LANES; lane++) dropout.random.index[lane] = uint32_t(first + lane);
            core.forward(p, inputs + first * INPUT_SIZE, count, dropout);
            for (int lane = 0; lane < count; lane++)
                for (int e = 0; e < R * OUTPUTS; e++) *outputs++ = core.output()[e / OUTPUTS][e % OUTPUTS][lane];
        }
    }
};
