// The Core of the hand-written models: an embedding, a Body (transformer.h, mamba.h or recurrent.h) and a read-out.
#pragma once
#include "batch.h"
#include "embedding.h"
#include "norm.h"
#include "tokens.h"

// The embedding is a look-up table if TABLE is true, and a linear layer otherwise.
template <class Form, class Body, bool TABLE> struct Network {
    static constexpr int D = Body::WIDTH, T = Form::T, R = Form::R, FEATURES = Form::FEATURES, OUTPUTS = Form::OUTPUTS;
    static constexpr int SEQUENCES = LANES / PACK;
    static constexpr bool HAS_PENALTY = false;
    using Reads = typename Form::Reads;
    using Readout = Projection<R, D, OUTPUTS, true, Body::FINAL_NORM>;

    struct Params {  // in the order of the flat buffer
        Conditional<TABLE, Linear<D, FEATURES, false>, Linear<FEATURES, D>> embed;
        typename Body::Params body;
        typename Readout::Params readout;
    };

    Buffer<T, vectors(D)> stream;  // the residual stream, then its gradient
    Buffer<R, vectors(D)> scratch;
    Buffer<R, OUTPUTS> outputs;  // the outputs, then their gradient
    Embedding<Form, Body> embedding;
    Body body;
    Readout readout;

    auto output() { return outputs.view(); }
    auto d_output() { return outputs.view(); }
    void prepare(const Params& p, bool) {
        embedding.prepare(p, body), body.prepare(p.body), readout.prepare(p.readout);
    }
    void finish(const Params& p, Params& g) {
        embedding.finish(p, g), body.finish(p.body, g.body), readout.finish(p.readout, g.readout);
    }

    NOINLINE void forward(const Params& p, const typename Form::Input* inputs, int count, const Dropout& dropout) {
        embedding.forward(p, inputs, count, stream.view(), body);
        body.forward(p.body, stream.view(), dropout);
        readout.forward(p.readout, Reads::of(stream.view()), output());
        for (int r = 0; r < R; r++) unpack<OUTPUTS>(outputs[r]);
    }

    NOINLINE void backward(const Params& p, Params& g, const Dropout& dropout) {
        for (int r = 0; r < R && PACK > 1; r++) pack<OUTPUTS>(outputs[r], [&](int o) ALWAYS { return outputs[r][o]; });
        stream.clear();
        readout.backward(p.readout, g.readout, d_output(), Reads::of(stream.view()), scratch.view());
        body.backward(p.body, g.body, stream.view(), dropout);
        embedding.backward(g, stream.view(), body);
    }
};
