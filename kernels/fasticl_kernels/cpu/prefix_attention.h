// One head of attention on a prefix and the queries that share it. Each query sees the prefix and itself.
#pragma once
#include "attention.h"

template <class Tokens, int SIZE> struct PrefixAttentionHead {
    static constexpr int PREFIX = Tokens::PREFIX, LENGTH = Tokens::LENGTH, QUERIES = Tokens::QUERIES;
    using OfPrefix = AttentionHead<PREFIX, SIZE, Positions<PREFIX>, false>;
    using OfQuery = AttentionHead<Tokens::PLACES, SIZE, Positions<LENGTH, PREFIX>, false>;
    static constexpr int KEYS = Tokens::COUNT;
    using Prompt = Buffer<OfQuery::KEYS, SIZE>;  // the prefix's rows, then those of the query whose turn it is

    struct Scratch {
        Prompt k, v, dk, dv;
        typename OfPrefix::Scratch of_prefix;
        typename OfQuery::Scratch of_query;
    };

    OfPrefix prefix;
    OfQuery queries[QUERIES];

    template <int ROWS, class From, class To> static INLINE void copy(From from, To to) {
        for (int t = 0; t < ROWS; t++) std::memcpy(to[t], from[t], SIZE * sizeof(vec));
    }

    static INLINE auto own_rows(Prompt& prompt) { return prompt.view().from_token(PREFIX); }

    template <class In, class Out> void forward(In query, In k, In v, Out out, Scratch& s, const Dropout& dropout, float slope) {
        copy<PREFIX>(k, s.k.view()), copy<PREFIX>(v, s.v.view());
        prefix.forward(query, s.k.view(), s.v.view(), out, dropout, 0, 0, slope);
        for (int j = 0; j < QUERIES; j++) {
            const int first = Tokens::first_of(j);
            copy<LENGTH>(k.from_token(first), own_rows(s.k)), copy<LENGTH>(v.from_token(first), own_rows(s.v));
            queries[j].forward(query.from_token(first), s.k.view(), s.v.view(), out.from_token(first), dropout, 0, 0, slope);
        }
    }

    // The gradients of the keys and values take their places, and that of the queries takes the place of `grad`, the output's.
    template <class In, class Out, class Grad> void backward(In query, In k, In v, Out out, Grad grad, Scratch& s, const Dropout& dropout) {
        auto through = [&](auto& head, int first, auto& d_score) ALWAYS {
            Grad d = grad.from_token(first);
            head.template backward<true, false, true>(query.from_token(first), s.k.view(), s.v.view(), out.from_token(first), d,
                                                      s.dv.view(), d, s.dk.view(), d, d_score, dropout);
        };
        copy<PREFIX>(k, s.k.view()), copy<PREFIX>(v, s.v.view());
        s.dk.clear(), s.dv.clear();
        for (int j = 0; j < QUERIES; j++) {
            const int first = Tokens::first_of(j);
            copy<LENGTH>(k.from_token(first), own_rows(s.k)), copy<LENGTH>(v.from_token(first), own_rows(s.v));
            through(queries[j], first, s.of_query);
            copy<LENGTH>(own_rows(s.dk), k.from_token(first)), copy<LENGTH>(own_rows(s.dv), v.from_token(first));
            for (int t = PREFIX; t < Tokens::PLACES; t++)
                for (int i = 0; i < SIZE; i++) s.dk[t][i] = s.dv[t][i] = vec{};
        }
        through(prefix, 0, s.of_prefix);
        copy<PREFIX>(s.dk.view(), k), copy<PREFIX>(s.dv.view(), v);
    }
};
