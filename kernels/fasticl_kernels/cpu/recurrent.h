// LSTM (GATES = 4) and GRU (GATES = 3) bodies, with torch.nn's order of gates.
#pragma once
#include "linear.h"
#include "philox.h"

template <class Tokens, class Reads, int WIDTH_, int LAYERS, int GATES> struct Recurrent {
    static constexpr int T = Tokens::COUNT, WIDTH = WIDTH_;
    static constexpr int D = vectors(WIDTH), G = GATES * D;  // the vectors in a state, and in all its gates
    static_assert(WIDTH % PACK == 0);
    static constexpr bool FINAL_NORM = false, LSTM = GATES == 4;
    using Stream = View<padded(D)>;

    struct LayerParams {
        Linear<WIDTH, GATES * WIDTH> from_input, from_state;
    };
    struct Params {
        LayerParams layers[LAYERS];
    };

    struct Layer {
        Buffer<T, G> gates;       // the gates after activation; later the gradient of from_input's output
        Buffer<T + 1, D> state;   // row t + 1 is the state after token t; row 0 stays zero
        Buffer<T + 1, D> cell;    // the LSTM's cell state, indexed in the same way
        Buffer<T, LSTM ? D : G> extra;  // LSTM: tanh(cell). GRU: from_state's output, then its gradient

        void forward(const LayerParams& p, Stream input) {
            linear<STORE, T>(p.from_input, input, gates.view());
            for (int t = 0; t < T; t++) {
                vec *g = gates[t], *e = extra[t];
                const int from = Tokens::before(t) + 1;
                if constexpr (LSTM) {
                    linear<ADD, 1>(p.from_state, state.view().from_token(from), gates.view().from_token(t));
                    for (int i = 0; i < G; i++) g[i] = i / D == 2 ? hyperbolic_tangent(g[i]) : sigmoid(g[i]);
                    for (int i = 0; i < D; i++) {
                        e[i] = hyperbolic_tangent(cell[t + 1][i] = g[D + i] * cell[from][i] + g[i] * g[2 * D + i]);
                        state[t + 1][i] = g[3 * D + i] * e[i];
                    }
                } else {
                    linear<STORE, 1>(p.from_state, state.view().from_token(from), extra.view().from_token(t));
                    for (int i = 0; i < 2 * D; i++) g[i] = sigmoid(g[i] + e[i]);
                    for (int i = 0; i < D; i++) {
                        vec new_gate = g[2 * D + i] = hyperbolic_tangent(g[2 * D + i] + g[i] * e[2 * D + i]);
                        state[t + 1][i] = new_gate + g[D + i] * (state[from][i] - new_gate);
                    }
                }
            }
        }

        // dx is the output's gradient on entry and the input's on return.
        void backward(const LayerParams& p, LayerParams& grad, Stream input, Stream dx) {
            auto d_from_state = [&] {
                if constexpr (LSTM) return gates.view();
                else return extra.view();
            }();
            // The backward pass does not read the outputs, so row t can be overwritten with the state that token t
            // started from.
            for (int j = 1; j < Tokens::QUERIES; j++)
                __builtin_memcpy(state[Tokens::first_of(j)], state[Tokens::PREFIX], D * sizeof(vec));
            vec d_cell[D] = {}, d_cell_after_prefix[D] = {};
            for (int t = T - 1; t >= 0; t--) {
                vec *g = gates[t], *e = extra[t];
                const int before = Tokens::before(t);
                if (t == Tokens::PREFIX - 1) __builtin_memcpy(d_cell, d_cell_after_prefix, sizeof d_cell);
                for (int i = 0; i < D; i++) {
                    vec dh = dx[t][i];
                    if constexpr (LSTM) {
                        vec input_gate = g[i], forget_gate = g[D + i], cell_gate = g[2 * D + i],
                            output_gate = g[3 * D + i];
                        vec dc = d_cell[i] + dh * output_gate * (1.f - e[i] * e[i]);
                        g[i] = dc * cell_gate * input_gate * (1.f - input_gate);
                        g[D + i] = dc * cell[before + 1][i] * forget_gate * (1.f - forget_gate);
                        g[2 * D + i] = dc * input_gate * (1.f - cell_gate * cell_gate);
                        g[3 * D + i] = dh * e[i] * output_gate * (1.f - output_gate);
                        d_cell[i] = dc * forget_gate;
                    } else {
                        vec reset_gate = g[i], update_gate = g[D + i], new_gate = g[2 * D + i];
                        vec d_new_gate = g[2 * D + i] = dh * (1.f - update_gate) * (1.f - new_gate * new_gate);
                        e[i] = g[i] = d_new_gate * e[2 * D + i] * reset_gate * (1.f - reset_gate);
                        e[D + i] = g[D + i] = dh * (state[t][i] - new_gate) * update_gate * (1.f - update_gate);
                        e[2 * D + i] = d_new_gate * reset_gate;
                        if (t) dx[before][i] += dh * update_gate;
                    }
                }
                if (t) linear_input_grad<ADD, 1>(p.from_state, d_from_state.from_token(t), dx.from_token(before));
                if (Tokens::starts_query(t))
                    for (int i = 0; i < D; i++) d_cell_after_prefix[i] += d_cell[i], d_cell[i] = vec{};
            }
            linear_weight_grad<T>(grad.from_state, d_from_state, state.view());
            linear_weight_grad<T>(grad.from_input, gates.view(), input);
            linear_input_grad<STORE, T>(p.from_input, gates.view(), dx);
        }
    } layers[LAYERS];
    Buffer<T, D> embedded;

    Stream input_of(int layer) { return layer ? layers[layer - 1].state.view().from_token(1) : embedded.view(); }
    void prepare(const Params&) {}
    void finish(const Params&, Params&) {}

    void forward(const Params& p, Stream x, const Dropout&) {
        __builtin_memcpy(embedded[0], x[0], sizeof embedded);
        for (int l = 0; l < LAYERS; l++) layers[l].forward(p.layers[l], input_of(l));
        __builtin_memcpy(x[0], input_of(LAYERS)[0], sizeof embedded);
    }

    void backward(const Params& p, Params& g, Stream dx, const Dropout&) {
        for (int l = LAYERS - 1; l >= 0; l--) layers[l].backward(p.layers[l], g.layers[l], input_of(l), dx);
    }
};
