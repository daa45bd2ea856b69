// What every architecture shares: the embedding, the read-out and the loss, around a Body.
#pragma once
#include "norm.h"
#include "philox.h"

// With SYMBOLS, inputs are tokens below FEATURES. With CLASSES, targets are classes below OUTPUTS.
// With TABLE, the embedding is a table of the tokens, and otherwise a linear layer.
template <class Body, int T, class Reads, int FEATURES, bool SYMBOLS, int OUTPUTS, bool CLASSES, bool TABLE> struct Network {
    static constexpr int D = Body::WIDTH, R = Reads::COUNT;
    static constexpr int INPUT_SIZE = SYMBOLS ? T : T * FEATURES, TARGET_SIZE = CLASSES ? R : R * OUTPUTS;
    using Input = std::conditional_t<SYMBOLS, int64_t, float>;
    using Target = std::conditional_t<CLASSES, int64_t, float>;
    using Readout = Projection<R, D, OUTPUTS, true, Body::FINAL_NORM>;

    struct Params {  // in the order of the flat buffer
        std::conditional_t<TABLE, Linear<D, FEATURES, false>, Linear<FEATURES, D>> embed;
        typename Body::Params body;
        typename Readout::Params readout;
    };

    Buffer<T, FEATURES> input;  // tokens are one-hot: vocabularies are small, and a product beats a gather
    Buffer<T, D> stream;        // the residual stream, then its gradient
    Buffer<R, D> scratch;
    Buffer<R, OUTPUTS> output;
    Body body;
    Readout readout;
    double forward_seconds;  // of the last gradient

    // Element e of each of `count` sequences; spare lanes repeat the last one.
    template <class Value> static INLINE vec gather(const Value* values, int size, int e, int count) {
        alignas(vec) float lanes[LANES];
        if (count == LANES) {
            UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = float(values[ptrdiff_t(lane) * size + e]);
        } else {
            for (int lane = 0; lane < LANES; lane++) lanes[lane] = float(values[ptrdiff_t(least(lane, count - 1)) * size + e]);
        }
        vec out;
        std::memcpy(&out, lanes, sizeof out);
        return out;
    }

    void prepare(const Params& p) { body.prepare(p.body), readout.prepare(p.readout); }

    NOINLINE void forward(const Params& p, const Input* inputs, int count, const Dropout& dropout) {
        for (int t = 0; t < T; t++) {
            if constexpr (SYMBOLS) {
                vec token = gather(inputs, INPUT_SIZE, t, count);
                for (int f = 0; f < FEATURES; f++) input[t][f] = token == float(f) ? splat(1.f) : vec{};
            } else {
                for (int f = 0; f < FEATURES; f++) input[t][f] = gather(inputs, INPUT_SIZE, t * FEATURES + f, count);
            }
        }
        if constexpr (TABLE) linear_input_grad<STORE, T>(p.embed, input.view(), stream.view());  // the table is [token][D]
        else linear<STORE, T>(p.embed, input.view(), stream.view());
        body.forward(p.body, stream.view(), dropout);
        readout.forward(p.readout, Reads::of(stream.view()), output.view());
    }

    // The sum of each position's loss times its mask and `share`. Leaves the gradient in `output`.
    NOINLINE float loss(const Target* targets, const float* mask, int count, float share) {
        vec total = {}, present;
        for (int lane = 0; lane < LANES; lane++) present[lane] = lane < count ? share : 0;
        for (int r = 0; r < R; r++) {
            vec *out = output[r], weight = mask ? present * gather(mask, R, r, count) : present;
            if constexpr (CLASSES) {
                vec target = gather(targets, TARGET_SIZE, r, count), largest = out[0], sum = {}, chosen = {};
                for (int o = 1; o < OUTPUTS; o++) largest = at_least(out[o], largest);
                for (int o = 0; o < OUTPUTS; o++) {
                    chosen = target == float(o) ? out[o] - largest : chosen;
                    sum += out[o] = power_of_two((out[o] - largest) * LOG2E);
                }
                total += weight * (logarithm(sum) - chosen + (sum - sum));  // sum - sum carries a NaN past the logarithm
                vec factor = weight / sum;
                for (int o = 0; o < OUTPUTS; o++) out[o] = out[o] * factor - (target == float(o) ? weight : vec{});
            } else {
                for (int o = 0; o < OUTPUTS; o++) {
                    vec error = out[o] - gather(targets, TARGET_SIZE, r * OUTPUTS + o, count);
                    total += weight * error * error * (1.f / OUTPUTS);
                    out[o] = weight * error * (2.f / OUTPUTS);
                }
            }
        }
        return lane_sum(total);
    }

    NOINLINE void backward(const Params& p, Params& g, const Dropout& dropout) {
        stream.clear();
        readout.backward(p.readout, g.readout, output.view(), Reads::of(stream.view()), scratch.view());
        body.backward(p.body, g.body, stream.view(), dropout);
        if constexpr (TABLE) linear_weight_grad<T>(g.embed, input.view(), stream.view());
        else linear_weight_grad<T>(g.embed, stream.view(), input.view());
    }

    // The masked mean loss of one batch, with its gradient in g.
    float gradient(const Params& p, Params& g, const Input* inputs, const Target* targets, const float* mask, int batch,
                   Dropout dropout) {
        float counted = mask ? 0 : float(batch) * R, total = 0;
        for (ptrdiff_t e = 0; mask && e < ptrdiff_t(batch) * R; e++) counted += mask[e];
        std::memset(&g, 0, sizeof g);
        prepare(p);
        forward_seconds = 0;
        for (ptrdiff_t first = 0; first < batch; first += LANES) {
            int count = least(LANES, batch - int(first));
            for (int lane = 0; lane < LANES; lane++) dropout.random.index[lane] = uint32_t(first + lane);
            double began = now();
            forward(p, inputs + first * INPUT_SIZE, count, dropout);
            total += loss(targets + first * TARGET_SIZE, mask ? mask + first * R : nullptr, count, counted > 0 ? 1 / counted : 0);
            forward_seconds += now() - began;
            backward(p, g, dropout);
        }
        body.finish(p.body, g.body), readout.finish(p.readout, g.readout);
        return total;
    }

    // outputs is [sequences][R][OUTPUTS].
    void predict(const Params& p, const Input* inputs, int64_t sequences, float* outputs, Dropout dropout) {
        prepare(p);
        for (int64_t first = 0; first < sequences; first += LANES) {
            int count = sequences - first < LANES ? int(sequences - first) : LANES;
            for (int lane = 0; lane < LANES; lane++) dropout.random.index[lane] = uint32_t(first + lane);
            forward(p, inputs + first * INPUT_SIZE, count, dropout);
            for (int lane = 0; lane < count; lane++)
                for (int e = 0; e < R * OUTPUTS; e++) *outputs++ = output[e / OUTPUTS][e % OUTPUTS][lane];
        }
    }
};
