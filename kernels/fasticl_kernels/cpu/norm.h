// Layer norm. Its gain and shift are folded into the following linear layer once per step, so they cost nothing per
// token.
#pragma once
#include "linear.h"

// The result is stored in bf16 if the layer that reads it, which has OUT outputs, is in bf16.
template <int T, int D, int OUT> struct Normed {
    static_assert(D % PACK == 0);
    using Element = Conditional<gains_from_bf16(T, D, OUT), Bf16Pair, vec>;
    static constexpr int V = vectors(D), PER = FEATURES_IN<Element>;
    Buffer<T, V / PER, Element> value;  // zero mean, unit variance
    vec scale[T];                       // 1 / standard deviation

    template <class X> NOINLINE void forward(X x) {
        for_tiles<T, 4>([&](auto tokens, int t) ALWAYS {  // four tokens at once hide the latency of the sums
            constexpr int R = tokens();
            vec mean[R] = {}, variance[R] = {};
#pragma GCC unroll 2
            for (int i = 0; i < V; i++) UNROLL for (int r = 0; r < R; r++) mean[r] += x[t + r][i];
            UNROLL for (int r = 0; r < R; r++) mean[r] = feature_sum(mean[r]) * (1.f / D);
#pragma GCC unroll 2
            for (int i = 0; i < V; i++) UNROLL for (int r = 0; r < R; r++) {
                vec centred = x[t + r][i] - mean[r];
                variance[r] += centred * centred;
            }
            UNROLL for (int r = 0; r < R; r++)
                scale[t + r] = variance[r] = 1.f / square_root(feature_sum(variance[r]) * (1.f / D) + 1e-5f);
#pragma GCC unroll 2
            for (int i = 0; i < V; i += PER) UNROLL for (int r = 0; r < R; r++)
                set_features(value[t + r][i / PER],
                             [&](int j) ALWAYS { return (x[t + r][i + j] - mean[r]) * variance[r]; });
        });
    }

    // dx += the gradient through the norm. dy already has zero mean over the features: see Folded.
    template <class DY, class DX> NOINLINE void backward(DY dy, DX dx) {
        for_tiles<T, 4>([&](auto tokens, int t) ALWAYS {
            constexpr int R = tokens();
            vec mean_product[R] = {}, factor[R];
#pragma GCC unroll 2
            for (int i = 0; i < V; i += PER) UNROLL for (int j = 0; j < PER; j++) UNROLL for (int r = 0; r < R; r++)
                mean_product[r] += dy[t + r][i + j] * feature_of(value[t + r][i / PER], j);
            UNROLL for (int r = 0; r < R; r++)
                mean_product[r] = feature_sum(mean_product[r]) * (1.f / D), factor[r] = scale[t + r];
#pragma GCC unroll 2
            for (int i = 0; i < V; i += PER) UNROLL for (int j = 0; j < PER; j++) UNROLL for (int r = 0; r < R; r++)
                dx[t + r][i + j] +=
                    (dy[t + r][i + j] - mean_product[r] * feature_of(value[t + r][i / PER], j)) * factor[r];
        });
    }
};

// The parameters of a norm and the linear layer after it.
template <int IN, int OUT, bool BIAS> struct NormLinear {
    float gain[IN], shift[IN];
    Linear<IN, OUT, BIAS> linear;
};

// A NormLinear folded into one linear layer on normalised inputs. Each row of weights is centred. This changes no
// output, because the inputs have zero mean, and it gives the input gradient the zero mean that the norm's backward
// pass needs.
template <int IN, int OUT> struct Folded {
    Linear<IN, OUT> layer, grad;

    template <bool BIAS> NOINLINE void fold(const NormLinear<IN, OUT, BIAS>& p) {
        for_tiles<OUT, 4>([&](auto outputs, int first) ALWAYS {
            constexpr int C = outputs();
            vec shifted[C] = {}, gained[C] = {};
            float bias[C] = {}, mean[C] = {};
            for_tiles<IN, LANES>([&](auto inputs, int i) ALWAYS {
                UNROLL for (int c = 0; c < C; c++) {
                    vec weight = load<inputs()>(p.linear.weight[first + c] + i);
                    shifted[c] += weight * load<inputs()>(p.shift + i),
                    gained[c] += weight * load<inputs()>(p.gain + i);
                }
            });
            add_lane_sums(bias, shifted), add_lane_sums(mean, gained);
            UNROLL for (int c = 0; c < C; c++) {
                const int o = first + c;
#pragma omp simd
                for (int i = 0; i < IN; i++)
                    layer.weight[o][i] = p.linear.weight[o][i] * p.gain[i] - mean[c] * (1.f / IN);
                layer.bias[o] = BIAS ? bias[c] + p.linear.bias[o] : bias[c];
            }
        });
        __builtin_memset(&grad, 0, sizeof grad);
    }

    template <bool BIAS> NOINLINE void unfold(const NormLinear<IN, OUT, BIAS>& p, NormLinear<IN, OUT, BIAS>& g) const {
        for (int o = 0; o < OUT; o++) {
#pragma omp simd
            for (int i = 0; i < IN; i++) {
                g.linear.weight[o][i] = grad.weight[o][i] * p.gain[i] + grad.bias[o] * p.shift[i];
                g.gain[i] += grad.weight[o][i] * p.linear.weight[o][i];
                g.shift[i] += grad.bias[o] * p.linear.weight[o][i];
            }
            if constexpr (BIAS) g.linear.bias[o] = grad.bias[o];
        }
    }
};

// A linear layer on T tokens of the residual stream, with a layer norm before it if NORM is true.
template <int T, int IN, int OUT, bool BIAS, bool NORM> struct Projection {
    using Params = NormLinear<IN, OUT, BIAS>;
    Folded<IN, OUT> folded;
    Normed<T, IN, OUT> normed;

    void prepare(const Params& p) { folded.fold(p); }
    void finish(const Params& p, Params& g) { folded.unfold(p, g); }

    template <Epilogue EPILOGUE = STORE, class X, class Y> void forward(const Params&, X x, Y y) {
        normed.forward(x);
        linear<EPILOGUE, T>(folded.layer, normed.value.view(), y);
    }

    // Adds to dx.
    template <class DY, class DX>
    void backward(const Params&, Params&, DY dy, DX dx, View<padded(vectors(IN))> scratch) {
        linear_weight_grad<T>(folded.grad, dy, normed.value.view());
        linear_input_grad<STORE, T>(folded.layer, dy, scratch);
        normed.backward(scratch, dx);
    }
};

template <int T, int IN, int OUT, bool BIAS> struct Projection<T, IN, OUT, BIAS, false> {
    using Params = Linear<IN, OUT, BIAS>;
    Buffer<T, vectors(IN)> input;

    void prepare(const Params&) {}
    void finish(const Params&, Params&) {}

    template <Epilogue EPILOGUE = STORE, class X, class Y> void forward(const Params& p, X x, Y y) {
        for (int t = 0; t < T; t++) __builtin_memcpy(input[t], x[t], vectors(IN) * sizeof(vec));
        linear<EPILOGUE, T>(p, input.view(), y);
    }

    template <class DY, class DX> void backward(const Params& p, Params& g, DY dy, DX dx, View<padded(vectors(IN))>) {
        linear_weight_grad<T>(g, dy, input.view());
        linear_input_grad<ADD, T>(p, dy, dx);
    }
};
