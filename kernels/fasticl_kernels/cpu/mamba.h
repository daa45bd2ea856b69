// A Mamba body: a sequence of mixers, each in a pre-norm residual block if RESIDUAL is true. E is the number of
// channels, N of states per channel and W of convolution taps, and RANK is the rank of the step-size projection.
#pragma once
#include "convolution.h"
#include "embedding.h"
#include "norm.h"
#include "philox.h"
#include "scan.h"

template <class Tokens, class Reads, int D, int LAYERS, int E, int N, int W, int RANK, bool RESIDUAL> struct Mamba {
    static constexpr int T = Tokens::COUNT, WIDTH = D, V = vectors(E);
    static constexpr bool FINAL_NORM = RESIDUAL;
    using Stream = View<padded(vectors(D))>;
    template <int TOKENS> using First = Projection<TOKENS, D, 2 * E, false, RESIDUAL>;
    using Expand = First<T>;
    using Convolve = Convolution<Tokens, E, W>;
    using Recur = Scan<Tokens, E, N, RANK>;

    struct BlockParams {
        typename Expand::Params expand;
        typename Convolve::Params convolution;
        Linear<E, RANK + 2 * N, false> select;
        typename Recur::Params scan;
        Linear<E, D, false> contract;
    };
    struct Params {
        BlockParams blocks[LAYERS];
    };

    struct Block {
        Expand expand;
        Buffer<T, 2 * V> xz;
        Convolve convolution;
        Buffer<T, V> u, gated;
        Buffer<T, vectors(RANK + 2 * N)> selected;  // the low-rank step size, then B, then C
        Recur scan;
    } blocks[LAYERS];
    typename Convolve::Scratch convolution_scratch;
    typename Recur::Scratch scan_scratch;
    Buffer<T, vectors(D)> scratch;

    // The first block's expansion may come from a table: see embedding.h.
    bool first_is_tabulated;
    template <class Whole> static auto& first_params(Whole& p) { return p.blocks[0].expand; }
    auto first_output() { return blocks[0].xz.view(); }
    bool expands(int layer) const { return layer > 0 || !first_is_tabulated; }

    void prepare(const Params& p) {
        for (int l = 0; l < LAYERS; l++) {
            if (expands(l)) blocks[l].expand.prepare(p.blocks[l].expand);
            blocks[l].convolution.prepare(p.blocks[l].convolution);
            blocks[l].scan.prepare(p.blocks[l].scan);
        }
    }

    void finish(const Params& p, Params& g) {
        for (int l = 0; l < LAYERS; l++)
            if (expands(l)) blocks[l].expand.finish(p.blocks[l].expand, g.blocks[l].expand);
    }

    void forward(const Params& params, Stream x, const Dropout&) {
        for (int l = 0; l < LAYERS; l++) {
            Block& b = blocks[l];
            const BlockParams& p = params.blocks[l];
            if (expands(l)) b.expand.forward(p.expand, x, b.xz.view());
            b.convolution.forward(p.convolution, b.xz.view(), b.u.view());
            linear<STORE, T>(p.select, b.u.view(), b.selected.view());
            b.scan.forward(p.scan, b.u.view(), b.xz.view().from_feature(V), b.selected.view(), b.gated.view());
            linear<RESIDUAL ? ADD : STORE, T>(p.contract, b.gated.view(), x);
        }
    }

    void backward(const Params& params, Params& grads, Stream dx, const Dropout&) {
        for (int l = LAYERS - 1; l >= 0; l--) {
            Block& b = blocks[l];
            const BlockParams& p = params.blocks[l];
            BlockParams& g = grads.blocks[l];
            auto du = b.gated.view();
            linear_weight_grad<T>(g.contract, dx, b.gated.view());
            linear_input_grad<STORE, T>(p.contract, dx, du);
            b.scan.backward(p.scan, g.scan, b.u.view(), b.xz.view().from_feature(V), b.selected.view(), du,
                            scan_scratch);
            linear_weight_grad<T>(g.select, b.selected.view(), b.u.view());
            linear_input_grad<ADD, T>(p.select, b.selected.view(), du);
            b.convolution.backward(g.convolution, b.xz.view(), du, convolution_scratch);
            if constexpr (!RESIDUAL) __builtin_memset(dx[0], 0, sizeof scratch);
            if (expands(l)) b.expand.backward(p.expand, g.expand, b.xz.view(), dx, scratch.view());
        }
    }
};

template <class Tokens, class Reads, int D, int LAYERS, int E, int N, int W, int RANK, bool RESIDUAL>
constexpr int FIRST_OUTPUTS<Mamba<Tokens, Reads, D, LAYERS, E, N, W, RANK, RESIDUAL>> = 2 * E;
