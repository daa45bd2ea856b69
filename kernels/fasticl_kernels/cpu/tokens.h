// The tokens that a hand-written body works on: a prefix, then QUERIES runs of LENGTH tokens that each follow it alone.
// An ordinary prompt is all prefix.
#pragma once

template <int PREFIX_, int LENGTH_ = 0, int QUERIES_ = 0> struct Tokens {
    static constexpr int PREFIX = PREFIX_, LENGTH = LENGTH_, QUERIES = QUERIES_;
    static constexpr int COUNT = PREFIX + QUERIES * LENGTH, PLACES = PREFIX + LENGTH;

    static constexpr int first_of(int query) { return PREFIX + query * LENGTH; }

    // Where token t stands in its own prompt.
    static constexpr int place(int t) { return !QUERIES || t < PREFIX ? t : PREFIX + (t - PREFIX) % (LENGTH ? LENGTH : 1); }

    // The token that many before t in its own prompt, which is negative if there is none.
    static constexpr int before(int t, int distance = 1) { return place(t) - distance < PREFIX ? place(t) - distance : t - distance; }

    static constexpr bool starts_query(int t) { return QUERIES && place(t) == PREFIX; }
};
