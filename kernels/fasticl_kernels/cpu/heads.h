// Runs the heads of a compiled module's attention. compiler/attention.py chooses between the two structs, and reserves
// their memory. Gradients are passed in the order of values, queries and keys.
#pragma once
#include "attention.h"
#include "halves.h"
#include "long_attention.h"
#include "tokens.h"

// An operand [heads][tokens][head size].
template <ptrdiff_t HEAD_STRIDE, int TOKEN_STRIDE> struct HeadViews {
    element* data;
    INLINE element* row(int head, ptrdiff_t token) const { return data + head * HEAD_STRIDE + token * TOKEN_STRIDE; }
    INLINE View<TOKEN_STRIDE> operator[](int head) const { return {(vec*)row(head, 0)}; }
};

// Each head works directly on the program's buffers, whose elements must be whole vectors.
template <class Head, int HEADS, int SIZE> struct DirectHeads {
    struct Scratch {
        typename Head::Scratch head;
        vec scaled[Head::Q * SIZE];
    };
    Head heads[HEADS];

    template <class Q, class K, class V, class Out>
    INLINE void forward(Scratch&, Q q, K k, V v, Out out, const Dropout& dropout, int site, const float* slopes) {
        for (int h = 0; h < HEADS; h++) heads[h].forward(q[h], k[h], v[h], out[h], dropout, site, h, slopes[h]);
    }

    template <bool ADDS_V, bool ADDS_Q, bool ADDS_K, class Q, class K, class V, class Out, class DOut, class DV,
              class DQ, class DK>
    INLINE void backward(Scratch& s, Q q, K k, V v, Out out, DOut d_out, DV dv, DQ dq, DK dk, const Dropout& dropout) {
        for (int h = 0; h < HEADS; h++)
            heads[h].template backward<ADDS_V, ADDS_Q, ADDS_K>(q[h], k[h], v[h], out[h], d_out[h], dv[h], dq[h], dk[h],
                                                               View<SIZE>{s.scaled}, s.head, dropout);
    }
};

#ifdef HALF_FILLED
using Slope = float_pair;
#else
using Slope = float;
#endif

// Each head works on its own copies of its operands. If the elements are half vectors, two heads share the vectors of
// those copies, in alternate lanes. With dropout, whose masks are drawn for one head at a time, a head has both places.
template <class Head, int HEADS, int Q, int T, int SIZE, bool LONG, bool DROPS> struct PackedHeads {
    static constexpr int TOGETHER = DROPS ? 1 : LANES / ELEMENT_LANES;
    using Rows = View<SIZE>;

    struct Scratch {
        typename Head::Scratch head;
        vec out[Q * SIZE], d_out[Q * SIZE];
    };
    struct Group {
        Head head;
        vec q[Q * SIZE], k[(T + 3) * SIZE], v[(T + 3) * SIZE];  // a head reads up to three rows past the last key
    } groups[(HEADS + TOGETHER - 1) / TOGETHER];

    static INLINE int partner(int head) { return least(head + TOGETHER, HEADS) - 1; }

    template <int ROWS, class From> static INLINE Rows pack(vec* to, From from, int head) {
        for (int t = 0; t < ROWS; t++) {
            const element *first = from.row(head, t), *second = from.row(partner(head), t);
            for (int i = 0; i < SIZE; i++) {
                vec& x = to[t * SIZE + i] = widened(first[i]);
                if constexpr (ELEMENT_LANES < LANES)
                    x = shuffle(x, widened(second[i]), [](int lane) { return lane / 2 + lane % 2 * LANES; });
            }
        }
        return {to};
    }

    template <int ROWS, bool ADDS, class To> static INLINE void unpack(const vec* from, To to, int head) {
        for (int t = 0; t < ROWS; t++) {
            element *first = to.row(head, t), *second = to.row(partner(head), t);
            for (int i = 0; i < SIZE; i++) {
                vec x = from[t * SIZE + i];
#ifdef HALF_FILLED
                x = shuffle(x, x, [](int lane) { return lane % ELEMENT_LANES * 2 + lane / ELEMENT_LANES; });
                if (partner(head) > head) second[i] = ADDS ? second[i] + last_lanes(x) : last_lanes(x);
#endif
                first[i] = ADDS ? first[i] + first_lanes(x) : first_lanes(x);
            }
        }
    }

    template <class Query, class K, class V, class Out>
    INLINE void forward(Scratch& s, Query query, K key, V value, Out out, Dropout dropout, int site,
                        const float* slopes) {
        const uvec sequences = dropout.random.index;
        for (int lane = 0; lane < LANES; lane++) dropout.random.index[lane] = sequences[lane * ELEMENT_LANES / LANES];
        for (int h = 0; h < HEADS; h += TOGETHER) {
            Group& group = groups[h / TOGETHER];
            Rows q = pack<Q>(group.q, query, h), k = pack<T>(group.k, key, h), v = pack<T>(group.v, value, h);
            const float both[] = {slopes[h], slopes[partner(h)]};
            Slope slope;
            __builtin_memcpy(&slope, both, sizeof slope);
            if constexpr (LONG) group.head.forward(q, k, v, Rows{s.out}, s.head, slope);
            else group.head.forward(q, k, v, Rows{s.out}, dropout, site, h, slope);
            unpack<Q, false>(s.out, out, h);
        }
    }

    template <bool ADDS_V, bool ADDS_Q, bool ADDS_K, class Out, class DOut, class DV, class DQ, class DK>
    INLINE void backward(Scratch& s, Out outputs, DOut d_outputs, DV dv, DQ dq, DK dk, const Dropout& dropout) {
        for (int h = 0; h < HEADS; h += TOGETHER) {
            Group& group = groups[h / TOGETHER];
            Rows q = {group.q}, k = {group.k}, v = {group.v};
            Rows out = pack<Q>(s.out, outputs, h), d_out = pack<Q>(s.d_out, d_outputs, h);
            // The gradients overwrite the copies. The short kernel still needs the queries when it writes theirs.
            if constexpr (LONG) group.head.backward(q, k, v, out, d_out, s.head);
            else group.head.template backward<0, 0, 0>(q, k, v, out, d_out, v, out, k, d_out, s.head, dropout);
            unpack<T, ADDS_V>(group.v, dv, h);
            unpack<Q, ADDS_Q>(LONG ? group.q : s.out, dq, h);
            unpack<T, ADDS_K>(group.k, dk, h);
        }
    }
};
