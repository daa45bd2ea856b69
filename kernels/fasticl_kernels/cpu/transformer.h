// A pre-norm, GPT-2-style transformer body with learned position embeddings. The last block computes its outputs only
// at the positions that the loss reads.
//
// If a vector holds two features (see pairs.h), attention runs two heads at once, in alternate lanes. With bf16
// products (see bf16.h), the inputs of linear layers and of attention are stored in bf16, and the stream stays in fp32.
#pragma once
#include "attention.h"
#include "bf16_attention.h"
#include "long_attention.h"
#include "norm.h"

template <class Tokens, class Reads, int D, int LAYERS, int HEADS, int F, bool QKV_BIAS, bool DROPS,
          bool DROPS_EMBEDDING, bool GELU, int LOCAL_LAYERS>
struct Transformer {
    static constexpr int T = Tokens::COUNT, WIDTH = D, SIZE = D / HEADS, V = vectors(D);
    static constexpr bool FINAL_NORM = true, SHARED_PREFIX = Tokens::QUERIES > 0;
    static_assert(!SHARED_PREFIX || (!DROPS && Reads::COUNT == T));
    static_assert(PACK == 1 || (!DROPS && HEADS % 2 == 0 && SIZE % 2 == 0 && F % 2 == 0));
    using Stream = View<padded(V)>;

    struct BlockParams {
        NormLinear<D, 3 * D, QKV_BIAS> qkv;
        Linear<D, D> mix;
        NormLinear<D, F, true> up;
        Linear<F, D> down;
    };
    struct Params {
        float position[Tokens::POSITIONS][D];
        BlockParams blocks[LAYERS];
    };

    struct Scratch {
        Buffer<T, V> grad;
        Buffer<DROPS ? T : 1, V> branch;
    };

    // Must match `local_slopes` in fasticl/models/transformer.py.
    static float local_slope(int layer, int head) {
        return layer >= LOCAL_LAYERS || (head && head == HEADS - 1) ? 0.f : __builtin_powf(0.25f, float(head));
    }

    // The slopes of the heads that share vectors with this one, which is the first of them.
    static PerFeature local_slopes(int layer, int head) {
        float slopes[2] = {local_slope(layer, head), local_slope(layer, head + 1)};
        return *(const PerFeature*)slopes;
    }

    // Calls exchange(a, b) for features of COUNT heads, so that each vector then has one feature from each of two
    // neighbouring heads. Doing this again restores the order.
    template <int COUNT, class Exchange> static INLINE void interleave_heads(Exchange exchange) {
        for (int first = 0; PACK == 2 && first < COUNT * SIZE; first += 2 * SIZE)
            for (int i = first; i < first + SIZE; i += 2) exchange(i + 1, i + SIZE);
    }

    static void interleave_outputs(Linear<D, 3 * D>& qkv) {
        interleave_heads<3 * HEADS>([&](int a, int b) {
            swap(qkv.bias[a], qkv.bias[b]);
#pragma omp simd
            for (int i = 0; i < D; i++) swap(qkv.weight[a][i], qkv.weight[b][i]);
        });
    }

    static void interleave_inputs(Linear<D, D>& mix) {
        for (float* row : mix.weight) interleave_heads<HEADS>([&](int a, int b) { swap(row[a], row[b]); });
    }

    // Stores dropout(from) in `to`, or adds it if ADDS, at the token positions in At.
    template <class At, bool ADDS, class From, class To>
    static NOINLINE void drop(From from, To to, const Dropout& dropout, int site) {
        for (int t = 0; t < At::COUNT; t++)
            dropout.row(site, At::at(t), D, D, [&](int i, ivec keep) ALWAYS {
                to[t][i] = (ADDS ? to[t][i] : vec{}) + (keep ? from[t][i] * dropout.scale : vec{});
            });
    }

    // One block, which computes its outputs at the token positions in At.
    template <class At> struct Block {
        static constexpr int Q = At::COUNT;
        // Recomputing an attention weight is cheaper than loading it from memory only if the head is narrow.
        static constexpr bool LONG = SHARED_PREFIX || (!DROPS && Q == T && T > 128 && SIZE <= 16);
        static constexpr bool ROUNDS_HEADS = !LONG && SIZE % 2 == 0 && gains_from_bf16(T, D, 3 * D);
        using Head = Conditional<
            LONG, LongAttentionHead<Tokens, SIZE, PerFeature>,
            Conditional<ROUNDS_HEADS, Bf16AttentionHead<T, SIZE, At, DROPS>, AttentionHead<T, SIZE, At, DROPS>>>;
        // The types in which attention and the MLP store features, and how many of them one token takes.
        using HeadElement = Conditional<ROUNDS_HEADS, Bf16Pair, vec>;
        using HiddenElement = Conditional<gains_from_bf16(Q, D, F), Bf16Pair, vec>;
        static constexpr int ALL_HEADS = V / FEATURES_IN<HeadElement>, ONE_HEAD = SIZE / FEATURES_IN<HeadElement>;
        static constexpr int HIDDEN = vectors(F) / FEATURES_IN<HiddenElement>;

        Folded<D, 3 * D> project;
        Normed<T, D, 3 * D> normed;
        Buffer<Head::KEYS, 3 * ALL_HEADS, HeadElement> qkv;
        Head heads[HEADS / PACK];
        Buffer<Q, ALL_HEADS, HeadElement> attended;
        Linear<D, D> mix;  // only if PACK is 2: a copy, whose inputs are in the order of `attended`
        Projection<Q, D, F, true, true> up;
        Buffer<Q, HIDDEN, HiddenElement> hidden;
        Buffer<GELU ? Q : 1, HIDDEN, HiddenElement> gelu_slope;  // the derivative of GELU at each unit

        // GPT-2's tanh approximation, written as x * sigmoid(a x + b x^3), in place.
        NOINLINE void gelu() {
            constexpr float a = 1.59576912161f, b = a * 0.044715f;
            for (int t = 0; t < Q; t++)
                for (int i = 0; i < HIDDEN; i++) {
                    vec slope[2];
                    set_features(hidden[t][i], [&](int j) ALWAYS {
                        const vec x = feature_of(hidden[t][i], j), gate = sigmoid(x * (a + b * x * x));
                        slope[j] = gate + x * gate * (1.f - gate) * (a + 3 * b * x * x);
                        return x * gate;
                    });
                    set_features(gelu_slope[t][i], [&](int j) ALWAYS { return slope[j]; });
                }
        }

        const Linear<D, D>& mix_of(const BlockParams& p) const { return PACK == 2 ? mix : p.mix; }

        void prepare(const BlockParams& p) {
            project.fold(p.qkv), up.prepare(p.up);
            if constexpr (PACK == 2) interleave_outputs(project.layer), interleave_inputs(mix = p.mix);
        }

        void finish(const BlockParams& p, BlockParams& g) {
            if constexpr (PACK == 2) interleave_outputs(project.grad), interleave_inputs(g.mix);
            project.unfold(p.qkv, g.qkv), up.finish(p.up, g.up);
        }

        template <int IN, class In>
        static INLINE void add_branch(const Linear<IN, D>& layer, In in, Stream x, Scratch& scratch,
                                      const Dropout& dropout, int site) {
            if (DROPS && dropout.active) {
                linear<STORE, Q>(layer, in, scratch.branch.view());
                drop<At, true>(scratch.branch.view(), At::of(x), dropout, site);
            } else {
                linear<ADD, Q>(layer, in, At::of(x));
            }
        }

        static INLINE auto branch_grad(Stream dx, Scratch& scratch, const Dropout& dropout, int site) {
            if constexpr (DROPS) {
                drop<At, false>(At::of(dx), scratch.branch.view(), dropout, site);
                return scratch.branch.view();
            } else {
                return At::of(dx);
            }
        }

        // Dropout uses `site` for the attention weights, site + 1 for attention's output, and site + 2 for the MLP's
        // output.
        void forward(const BlockParams& p, Stream x, Scratch& scratch, typename Head::Scratch& head_scratch,
                     const Dropout& dropout, int layer) {
            const int site = 1 + 3 * layer;
            auto all = qkv.view();
            normed.forward(x);
            if constexpr (Q == T) {
                linear<STORE, T>(project.layer, normed.value.view(), all);
            } else {
                linear<STORE, Q, 0, D>(project.layer, At::of(normed.value.view()), At::of(all));
                linear<STORE, T, D, 2 * D>(project.layer, normed.value.view(), all.from_feature(ALL_HEADS));
            }
            for (int h = 0, i = 0; h < HEADS / PACK; h++, i += ONE_HEAD) {
                auto query = At::of(all).from_feature(i);
                auto k = all.from_feature(ALL_HEADS + i), v = all.from_feature(2 * ALL_HEADS + i);
                auto out = attended.view().from_feature(i);
                const PerFeature slope = local_slopes(layer, PACK * h);
                if constexpr (LONG) heads[h].forward(query, k, v, out, head_scratch, slope);
                else if constexpr (ROUNDS_HEADS)
                    heads[h].forward(query, k, v, out, head_scratch, dropout, site, h, slope);
                else heads[h].forward(query, k, v, out, dropout, site, h, slope);
            }
            add_branch(mix_of(p), attended.view(), x, scratch, dropout, site + 1);
            up.template forward<GELU ? STORE : RELU>(p.up, At::of(x), hidden.view());
            if constexpr (GELU) gelu();
            add_branch(p.down, hidden.view(), x, scratch, dropout, site + 2);
        }

        // Gradients overwrite the activations that they belong to, which keeps a small model within the L2 cache.
        void backward(const BlockParams& p, BlockParams& g, Stream dx, Scratch& scratch,
                      typename Head::Scratch& head_scratch, const Dropout& dropout, int layer) {
            const int site = 1 + 3 * layer;
            auto all = qkv.view();
            auto grad = scratch.grad.view();
            auto dy = branch_grad(dx, scratch, dropout, site + 2);
            linear_weight_grad<Q>(g.down, dy, hidden.view());
            auto d_hidden = GELU ? gelu_slope.view() : hidden.view();
            linear_input_grad<GELU ? TIMES : WHERE_POSITIVE, Q>(p.down, dy, d_hidden);
            up.backward(p.up, g.up, d_hidden, At::of(dx), grad);

            dy = branch_grad(dx, scratch, dropout, site + 1);
            linear_weight_grad<Q>(g.mix, dy, attended.view());
            const decltype(attended.view()) d_attended = {(HeadElement*)grad.data};
            linear_input_grad<STORE, Q>(mix_of(p), dy, d_attended);
            for (int h = 0, i = 0; h < HEADS / PACK; h++, i += ONE_HEAD) {
                auto query = At::of(all).from_feature(i);
                auto k = all.from_feature(ALL_HEADS + i), v = all.from_feature(2 * ALL_HEADS + i);
                auto d = d_attended.from_feature(i);  // the gradient of the head's output, then of its queries
                auto out = attended.view().from_feature(i);
                if constexpr (LONG) {
                    heads[h].backward(query, k, v, out, d, head_scratch);
                } else if constexpr (ROUNDS_HEADS) {
                    heads[h].backward(query, k, v, out, d, head_scratch, dropout);
                } else {
                    heads[h].template backward<false, false, false>(query, k, v, out, d, v, d, k, d, head_scratch,
                                                                    dropout);
                    for (int q = 0; q < Q; q++) __builtin_memcpy(query[q], d[q], SIZE * sizeof(vec));
                }
            }
            if constexpr (Q == T) {
                linear_weight_grad<T>(project.grad, all, normed.value.view());
                linear_input_grad<STORE, T>(project.layer, all, grad);
            } else {
                linear_weight_grad<T, D, 2 * D>(project.grad, all.from_feature(ALL_HEADS), normed.value.view());
                linear_input_grad<STORE, T, D, 2 * D>(project.layer, all.from_feature(ALL_HEADS), grad);
                linear_weight_grad<Q, 0, D>(project.grad, At::of(all), At::of(normed.value.view()));
                linear_input_grad<ADD, Q, 0, D>(project.layer, At::of(all), At::of(grad));
            }
            normed.backward(grad, dx);
        }
    };

    using AllPositions = Positions<T>;
    Block<AllPositions> early[LAYERS - 1];
    Block<Reads> last;
    Scratch scratch;
    union {
        typename Block<AllPositions>::Head::Scratch early_head_scratch;
        typename Block<Reads>::Head::Scratch last_head_scratch;
    };

    void prepare(const Params& p) {
        for (int l = 0; l < LAYERS - 1; l++) early[l].prepare(p.blocks[l]);
        last.prepare(p.blocks[LAYERS - 1]);
    }

    void finish(const Params& p, Params& g) {
        for (int l = 0; l < LAYERS - 1; l++) early[l].finish(p.blocks[l], g.blocks[l]);
        last.finish(p.blocks[LAYERS - 1], g.blocks[LAYERS - 1]);
    }

    void forward(const Params& p, Stream x, const Dropout& dropout) {
        for (int t = 0; t < T; t++)
            for (int i = 0; i < V; i++) x[t][i] += splat_weights(p.position[Tokens::position(t)] + PACK * i);
        if (DROPS && DROPS_EMBEDDING && dropout.active) drop<AllPositions, false>(x, x, dropout, 0);
        if constexpr (LAYERS > 1)
            for (int l = 0; l < LAYERS - 1; l++)
                early[l].forward(p.blocks[l], x, scratch, early_head_scratch, dropout, l);
        last.forward(p.blocks[LAYERS - 1], x, scratch, last_head_scratch, dropout, LAYERS - 1);
    }

    void backward(const Params& p, Params& g, Stream dx, const Dropout& dropout) {
        last.backward(p.blocks[LAYERS - 1], g.blocks[LAYERS - 1], dx, scratch, last_head_scratch, dropout, LAYERS - 1);
        if constexpr (LAYERS > 1)
            for (int l = LAYERS - 2; l >= 0; l--)
                early[l].backward(p.blocks[l], g.blocks[l], dx, scratch, early_head_scratch, dropout, l);
        if constexpr (DROPS && DROPS_EMBEDDING) drop<AllPositions, false>(dx, dx, dropout, 0);
        for (int t = 0; t < T; t++) add_bias_grad<1, D>(g.position[Tokens::position(t)], dx.from_token(t));
    }
};
