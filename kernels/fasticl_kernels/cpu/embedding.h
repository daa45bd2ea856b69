// The embedding of a hand-written model, for inputs that are vectors and for those that are token ids.
#pragma once
#include "batch.h"
#include "lookup.h"
#include "norm.h"

// A linear layer on vectors.
template <class Form, class Body, bool SYMBOLS = Form::SYMBOLS> struct Embedding {
    static constexpr int T = Form::T, FEATURES = Form::FEATURES;
    Buffer<T, vectors(FEATURES)> input;

    template <class Params> void prepare(const Params&, Body&) {}
    template <class Params> void finish(const Params&, Params&) {}

    template <class Params, class X> void forward(const Params& p, const float* inputs, int count, X x, Body&) {
        for (int t = 0; t < T; t++)
            pack<FEATURES>(input[t],
                           [&](int f) ALWAYS { return gather(inputs, T * FEATURES, t * FEATURES + f, count); });
        linear<STORE, T>(p.embed, input.view(), x);
    }

    template <class Params, class DX> void backward(Params& g, DX dx, Body&) {
        linear_weight_grad<T>(g.embed, dx, input.view());
    }
};

// If a body starts by projecting each token by itself, then that projection's output depends only on the token's id.
// With a small vocabulary, it is cheaper to project each symbol once, and to look the tokens up in the results.
//
// A body opts in by specialising this with the number of outputs of its first projection. It must then have
// - First<T>, the type of that projection for T tokens, and first_params(params);
// - first_output(), the view in which it expects the outputs, and in which it leaves their gradient;
// - first_is_tabulated, a flag that makes it skip the projection.
template <class Body> constexpr int FIRST_OUTPUTS = 0;

template <class Form, class Body> struct ProjectedSymbols {
    static constexpr int SYMBOLS = Form::FEATURES, D = Body::WIDTH, OUT = FIRST_OUTPUTS<Body>, SEQUENCES = LANES / PACK;
    // The symbols pass through the projection as if they were a batch of short sequences.
    static constexpr int ROWS = (SYMBOLS + SEQUENCES - 1) / SEQUENCES;

    typename Body::template First<ROWS> projection;
    Buffer<ROWS, vectors(D)> embedded, scratch;
    Buffer<ROWS, vectors(OUT)> projected;
    Lookup<Form::T, SYMBOLS, OUT> lookup;

    // Calls f(element of the table, the same element of the buffer).
    template <class Value, int FEATURES, class Rows, class F>
    static INLINE void for_elements(Value (&table)[SYMBOLS][FEATURES], Rows& rows, F f) {
        for (int symbol = 0; symbol < SYMBOLS; symbol++) {
            float* lanes = (float*)rows[symbol / SEQUENCES] + symbol % SEQUENCES * PACK;
            for (unsigned i = 0; i < FEATURES; i++) f(table[symbol][i], lanes[i / PACK * LANES + i % PACK]);
        }
    }

    void prepare(const typename Body::Params& p, const float (&embeddings)[SYMBOLS][D]) {
        embedded.clear();
        for_elements(embeddings, embedded, [](float from, float& to) { to = from; });
        projection.prepare(Body::first_params(p));
        projection.forward(Body::first_params(p), embedded.view(), projected.view());
        for_elements(lookup.table, projected, [](float& to, float from) { to = from; });
    }

    void finish(const typename Body::Params& p, typename Body::Params& g, float (&d_embeddings)[SYMBOLS][D]) {
        lookup.finish(), projected.clear(), embedded.clear();
        for_elements(lookup.table, projected, [](float from, float& to) { to = from; });
        projection.backward(Body::first_params(p), Body::first_params(g), projected.view(), embedded.view(),
                            scratch.view());
        projection.finish(Body::first_params(p), Body::first_params(g));
        for_elements(d_embeddings, embedded, [](float& to, float from) { to += from; });
    }
};

// A look-up of token ids. Its parameters are a table [symbol][D], or a linear layer with a bias on one-hot vectors.
template <class Form, class Body> struct Embedding<Form, Body, true> {
    static constexpr int T = Form::T, SYMBOLS = Form::FEATURES, D = Body::WIDTH;
    static constexpr bool PROJECTS = FIRST_OUTPUTS<Body> > 0 && SYMBOLS <= D && SYMBOLS <= 2 * T;
    TokenIds<T, SYMBOLS> ids;
    Lookup<T, SYMBOLS, D> lookup;
    Conditional<PROJECTS, ProjectedSymbols<Form, Body>, char> first;

    static float entry(const Linear<D, SYMBOLS, false>& p, int symbol, int i) { return p.weight[symbol][i]; }
    static float entry(const Linear<SYMBOLS, D>& p, int symbol, int i) { return p.weight[i][symbol] + p.bias[i]; }
    static void add(Linear<D, SYMBOLS, false>& g, int symbol, int i, float x) { g.weight[symbol][i] += x; }
    static void add(Linear<SYMBOLS, D>& g, int symbol, int i, float x) { g.weight[i][symbol] += x, g.bias[i] += x; }

    template <class Params> void prepare(const Params& p, Body& body) {
        for (int symbol = 0; symbol < SYMBOLS; symbol++)
            for (int i = 0; i < D; i++) lookup.table[symbol][i] = entry(p.embed, symbol, i);
        if constexpr (PROJECTS) body.first_is_tabulated = true, first.prepare(p.body, lookup.table);
    }

    template <class Params> void finish(const Params& p, Params& g) {
        lookup.finish();
        if constexpr (PROJECTS) first.finish(p.body, g.body, lookup.table);
        for (int symbol = 0; symbol < SYMBOLS; symbol++)
            for (int i = 0; i < D; i++) add(g.embed, symbol, i, lookup.table[symbol][i]);
    }

    template <class Params, class X> void forward(const Params&, const int64_t* inputs, int count, X x, Body& body) {
        ids.load(inputs, count), lookup.forward(ids, x);
        if constexpr (PROJECTS) first.lookup.forward(ids, body.first_output());
    }

    template <class Params, class DX> void backward(Params&, DX dx, Body& body) {
        lookup.backward(ids, dx);
        if constexpr (PROJECTS) first.lookup.backward(ids, body.first_output());
    }
};
