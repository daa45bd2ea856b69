// The code that all models share. A batch passes through the model and the loss one vector of sequences at a time.
//
// The model is a `Core`: `Network` in network.h for hand-written models, or `Compiled` in compiled.h for generated
// ones. `prepare` runs before a range of sequences, `forward` and `backward` run for each vector of sequences, and
// `finish` completes the parameters' gradients. A vector has Core::SEQUENCES sequences, which is LANES or LANES / 2.
// Either way, they lie in the first lanes of the core's output and of its gradient. If Core::HAS_PENALTY, one more
// vector follows the output, with a penalty for each sequence.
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

// One vector of sequences, as a loss receives it. The loss returns the sum over the read positions of its value times
// the mask and `scale`, and writes the gradient of that sum. The gradient may be the same buffer as the outputs.
struct Predictions {
    vec *outputs, *gradient;  // [reads][stride]
    ptrdiff_t stride;
    const void* targets;
    const float* mask;  // may be null
    int count;
    float scale;

    INLINE vec weight(int reads, int read) const {
        vec of_lanes;
        for (int lane = 0; lane < LANES; lane++) of_lanes[lane] = lane < count ? scale : 0;
        return mask ? of_lanes * gather(mask, reads, read, count) : of_lanes;
    }
};

// A user-defined loss, which is a library of its own (see loss.cpp). Mirrored by `_UserLoss` in model.py.
struct UserLoss {
    float (*function)(void* workspace, const Predictions*);  // null for the built-in loss
    int64_t floats;                                          // what it reads for each sequence, in place of targets
};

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

    static ptrdiff_t target_bytes(UserLoss user) {
        return user.function ? user.floats * sizeof(float) : TARGET_SIZE * sizeof(Target);
    }

    // The cross-entropy or the mean squared error. It may overwrite the outputs.
    NOINLINE float built_in_loss(const Predictions at) {
        const Target* targets = (const Target*)at.targets;
        const int count = at.count;
        vec total = {};
        for (int r = 0; r < R; r++) {
            vec *out = core.output()[r], *grad = core.d_output()[r], weight = at.weight(R, r);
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

    // Returns the contribution of `count` sequences to the batch's mean penalty, and writes its gradient.
    float penalty(int count, int batch) {
        const vec weight = Predictions{nullptr, nullptr, 0, nullptr, nullptr, count, 1.f / batch}.weight(1, 0);
        const float total = lane_sum(weight * *core.output()[R]);
        *core.d_output()[R] = weight;
        return total;
    }

    // Returns the contribution of sequences [begin, end) to their batch's training loss, and writes its gradient to g.
    float gradient(const Params& p, Params& g, const Input* inputs, const char* targets, const float* mask, int batch,
                   int begin, int end, Dropout dropout, UserLoss user, void* user_workspace) {
        float mask_sum = mask ? 0 : float(batch) * R, total = 0;
        for (ptrdiff_t e = 0; mask && e < ptrdiff_t(batch) * R; e++) mask_sum += mask[e];
        __builtin_memset(&g, 0, sizeof g);
        core.prepare(p, true);
        for (ptrdiff_t first = begin; first < end; first += SEQUENCES) {
            int count = least(SEQUENCES, end - int(first));
            for (int lane = 0; lane < LANES; lane++) dropout.random.index[lane] = uint32_t(first + lane);
            double began = now();
            core.forward(p, inputs + first * INPUT_SIZE, count, dropout);
            const Predictions at = {core.output()[0], core.d_output()[0], core.output()[1] - core.output()[0],
                                    targets + first * target_bytes(user), mask ? mask + first * R : nullptr, count,
                                    mask_sum > 0 ? 1 / mask_sum : 0};
            total += user.function ? user.function(user_workspace, &at) : built_in_loss(at);
            if constexpr (Core::HAS_PENALTY) total += penalty(count, batch);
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
