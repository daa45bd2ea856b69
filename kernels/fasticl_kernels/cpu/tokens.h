// The token layout of a hand-written model: a prefix, followed by QUERIES runs of LENGTH tokens. Each run, or "query",
// continues the prefix independently of the others, so several prompts can share one copy of their prefix. An ordinary
// prompt has only the prefix.
#pragma once

template <int PREFIX_, int LENGTH_ = 0, int QUERIES_ = 0> struct Tokens {
    static constexpr int PREFIX = PREFIX_, LENGTH = LENGTH_, QUERIES = QUERIES_;
    static constexpr int COUNT = PREFIX + QUERIES * LENGTH, POSITIONS = PREFIX + LENGTH;

    static constexpr int first_of(int query) { return PREFIX + query * LENGTH; }

    // The position of token t within its own prompt.
    static constexpr int position(int t) {
        return !QUERIES || t < PREFIX ? t : PREFIX + (t - PREFIX) % (LENGTH ? LENGTH : 1);
    }

    // The token that is `distance` positions before t in its own prompt. The result is negative if there is none.
    static constexpr int before(int t, int distance = 1) {
        return position(t) - distance < PREFIX ? position(t) - distance : t - distance;
    }

    static constexpr bool starts_query(int t) { return QUERIES && position(t) == PREFIX; }
};
