// Support for the code that fasticl/backends/compiler generates from a PyTorch module, and the Core that runs it.
#pragma once
#include "batch.h"
#include "functions.h"
#include "heads.h"

#define ONCE _Pragma("GCC unroll 1")

// A fault is a value for which PyTorch would raise an error or give a different result, such as an index out of range.
// After a fault every output is NaN, however the value is used. `within` returns x, and records a fault if x is outside
// [low, high].
INLINE vec within(vec x, vec low, vec high, ivec& fault) { return fault |= ~((x >= low) & (x <= high)), x; }

// Converts an index as PyTorch does, counting from the end if it is negative. An index out of range is a fault.
INLINE ptrdiff_t checked_index(float index, ptrdiff_t size, ivec& fault) {
    if (index >= -size && index < size) return ptrdiff_t(index) + (index < 0 ? size : 0);
    return fault |= 1, 0;
}

template <ptrdiff_t STRIDE, int C> INLINE void add_lane_sums_apart(float* out, const vec (&sums)[C]) {
    if constexpr (STRIDE == 1) return add_lane_sums(out, sums);
    float totals[C] = {};
    add_lane_sums(totals, sums);
    UNROLL for (int c = 0; c < C; c++) out[c * STRIDE] += totals[c];
}

template <class Rows, int COLUMNS, ptrdiff_t ACROSS, ptrdiff_t ALONG>
void fill_mask(element* out, const Dropout& dropout, int site) {
    const vec scale = splat(dropout.scale);
    for (int row = 0; row < Rows::COUNT; row++)
        dropout.row(site, Rows::at(row), COLUMNS, COLUMNS, [&](int column, ivec keep) ALWAYS {
            out[row * ACROSS + column * ALONG] = first_lanes(keep ? scale : vec{});
        });
}

// The base address of each kind of buffer. `lanes` holds values that differ between sequences, and `shared` holds those
// that do not.
struct Buffers {
    element* lanes;
    float *shared, *constants, *params, *grads;
    ivec* fault;
};

struct Program {
    const int64_t *prepare, *forward, *backward, *finish;  // tables of calls
    int64_t input, output, d_output;                       // offsets into `lanes`
};

template <class Form, bool PENALTY, int64_t PARAMETERS, int64_t ELEMENTS, int64_t FLOATS, int64_t CONSTANTS,
          void RUN(const int64_t*, const Buffers&, const Dropout&), const Program& TRAINING, const Program& EVALUATION>
struct Compiled {
    static constexpr int SEQUENCES = ELEMENT_LANES, RESULTS = Form::R * Form::OUTPUTS + PENALTY;
    static constexpr bool HALVES = SEQUENCES < LANES, HAS_PENALTY = PENALTY;
    struct Params {
        float values[PARAMETERS];
    };

    float constants[CONSTANTS + 1];  // must come first: model.py copies them to the start of the workspace
    float shared[FLOATS + 1];
    const Program* program;
    ivec fault;
    alignas(vec) element lanes[ELEMENTS];
    vec whole[HALVES ? RESULTS : 1];  // the loss takes whole vectors: the outputs, and then their gradient

    void run(const int64_t* calls, const Params& p, Params* g, const Dropout& dropout) {
        RUN(calls, {lanes, shared, constants, (float*)&p, (float*)g, &fault}, dropout);
    }

    View<Form::OUTPUTS> output() { return {HALVES ? whole : (vec*)(lanes + program->output)}; }
    View<Form::OUTPUTS> d_output() { return {HALVES ? whole : (vec*)(lanes + program->d_output)}; }

    void prepare(const Params& p, bool training) {
        program = training ? &TRAINING : &EVALUATION;
        fault = ivec{};
        run(program->prepare, p, nullptr, Dropout{});
    }

    NOINLINE void forward(const Params& p, const typename Form::Input* inputs, int count, const Dropout& dropout) {
        for (int e = 0; e < Form::INPUT_SIZE; e++)
            lanes[program->input + e] = first_lanes(gather(inputs, Form::INPUT_SIZE, e, count));
        run(program->forward, p, nullptr, dropout);
        for (int e = 0; HALVES && e < RESULTS; e++) whole[e] = widened(lanes[program->output + e]);
        if (lane_sum(mask_to_float(fault != 0)) > 0)
            for (int e = 0; e < RESULTS; e++) output().data[e] = splat(NOT_A_NUMBER);
    }

    void backward(const Params& p, Params& g, const Dropout& dropout) {
        for (int e = 0; HALVES && e < RESULTS; e++) lanes[program->d_output + e] = first_lanes(whole[e]);
        run(program->backward, p, &g, dropout);
    }

    void finish(const Params& p, Params& g) { run(program->finish, p, &g, Dropout{}); }
};
