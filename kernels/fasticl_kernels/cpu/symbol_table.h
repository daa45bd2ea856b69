// If the inputs are token ids, and a body starts by projecting each token by itself, then that projection's output
// depends only on the id. With a small vocabulary, it is cheaper to project each symbol once, and to look the tokens up
// in the table of results. Like the embedding, the look-up is a product with the one-hot input.
#pragma once
#include "norm.h"

// A body opts in by specialising this with the number of outputs of its first projection. It must then have
// - First<T>, the type of that projection for T tokens, and first_params(params);
// - first_output(), the view in which it expects the outputs, and in which it leaves their gradient;
// - first_is_tabulated, a flag that makes it skip the projection.
template <class Body> constexpr int FIRST_OUTPUTS = 0;

template <class Form, class Body>
constexpr bool GAINS_FROM_TABLE =
    FIRST_OUTPUTS<Body> > 0 && Form::SYMBOLS && Form::FEATURES <= Body::WIDTH && Form::FEATURES <= 2 * Form::T;

template <class Form, class Body, bool USED = GAINS_FROM_TABLE<Form, Body>> struct SymbolTable {
    static constexpr int SYMBOLS = Form::FEATURES, D = Body::WIDTH, OUT = FIRST_OUTPUTS<Body>, SEQUENCES = LANES / PACK;
    // The symbols pass through the projection as if they were a batch of short sequences.
    static constexpr int ROWS = (SYMBOLS + SEQUENCES - 1) / SEQUENCES;

    typename Body::template First<ROWS> projection;
    Buffer<ROWS, vectors(D)> embedded, scratch;
    Buffer<ROWS, vectors(OUT)> projected;
    Linear<SYMBOLS, OUT, false> table, table_grad;

    // Calls f(symbol, feature, element of the buffer).
    template <int FEATURES, class Rows, class F> static INLINE void for_elements(Rows& rows, F f) {
        for (int symbol = 0; symbol < SYMBOLS; symbol++) {
            float* lanes = (float*)rows[symbol / SEQUENCES] + symbol % SEQUENCES * PACK;
            for (unsigned i = 0; i < FEATURES; i++) f(symbol, i, lanes[i / PACK * LANES + i % PACK]);
        }
    }

    // An embedding is a table [symbol][D], or a linear layer with a bias.
    static float embedding(const Linear<D, SYMBOLS, false>& p, int symbol, int i) { return p.weight[symbol][i]; }
    static float embedding(const Linear<SYMBOLS, D>& p, int symbol, int i) { return p.weight[i][symbol] + p.bias[i]; }
    static void add(Linear<D, SYMBOLS, false>& g, int symbol, int i, float x) { g.weight[symbol][i] += x; }
    static void add(Linear<SYMBOLS, D>& g, int symbol, int i, float x) { g.weight[i][symbol] += x, g.bias[i] += x; }

    template <class Params> void prepare(const Params& p, Body& body) {
        body.first_is_tabulated = true;
        embedded.clear();
        for_elements<D>(embedded, [&](int symbol, int i, float& x) { x = embedding(p.embed, symbol, i); });
        projection.prepare(Body::first_params(p.body));
        projection.forward(Body::first_params(p.body), embedded.view(), projected.view());
        for_elements<OUT>(projected, [&](int symbol, int o, float& x) { table.weight[o][symbol] = x; });
        __builtin_memset(&table_grad, 0, sizeof table_grad);
    }

    template <class X> void forward(X one_hot, Body& body) {
        linear<STORE, Form::T>(table, one_hot, body.first_output());
    }

    template <class X> void backward(X one_hot, Body& body) {
        linear_weight_grad<Form::T>(table_grad, body.first_output(), one_hot);
    }

    template <class Params> void finish(const Params& p, Params& g) {
        projected.clear(), embedded.clear();
        for_elements<OUT>(projected, [&](int symbol, int o, float& x) { x = table_grad.weight[o][symbol]; });
        projection.backward(Body::first_params(p.body), Body::first_params(g.body), projected.view(), embedded.view(),
                            scratch.view());
        projection.finish(Body::first_params(p.body), Body::first_params(g.body));
        for_elements<D>(embedded, [&](int symbol, int i, float& x) { add(g.embed, symbol, i, x); });
    }
};

template <class Form, class Body> struct SymbolTable<Form, Body, false> {
    template <class Params> void prepare(const Params&, Body&) {}
    template <class X> void forward(X, Body&) {}
    template <class X> void backward(X, Body&) {}
    template <class Params> void finish(const Params&, Params&) {}
};
