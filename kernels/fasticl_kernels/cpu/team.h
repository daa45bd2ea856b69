// Lets threads share the parts of each step's batch. Any thread may take any part, and may join late or never.
// Parts are summed in their order, so the result does not depend on who took which.
#pragma once
#include <sched.h>

#include <atomic>
#include <cstdint>

// Zeroed by the caller. Parts are numbered on from step to step.
struct Team {
    std::atomic<int64_t> offered, taken, summed, finished;

    // A part that nobody has, or -1.
    int64_t take() {
        int64_t part = taken;
        while (part < offered)
            if (taken.compare_exchange_weak(part, part + 1)) return part;
        return -1;
    }

    void wait_until_summed(int64_t parts) const {
        while (summed < parts) sched_yield();
    }
};
