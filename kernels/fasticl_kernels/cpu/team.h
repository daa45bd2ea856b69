// Shares the parts of each step's batch among threads. Any thread may take any part, and a thread may join late or
// never. The parts are summed in a fixed order, so the result does not depend on which thread took which part.
#pragma once
#include "system.h"

struct Atomic {
    int64_t value;
    operator int64_t() const { return __atomic_load_n(&value, __ATOMIC_SEQ_CST); }
    void operator=(int64_t next) { __atomic_store_n(&value, next, __ATOMIC_SEQ_CST); }
    bool advance_from(int64_t seen) { return __sync_bool_compare_and_swap(&value, seen, seen + 1); }
};

// Zeroed by the caller. Part numbers keep increasing from one step to the next.
struct Team {
    Atomic offered, taken, summed, finished;

    // Claims the next available part and returns its number, or returns -1 if there is none.
    int64_t take() {
        for (int64_t part; (part = taken) < offered;)
            if (taken.advance_from(part)) return part;
        return -1;
    }

    void wait_until_summed(int64_t parts) const {
        while (summed < parts) yield();
    }
};
