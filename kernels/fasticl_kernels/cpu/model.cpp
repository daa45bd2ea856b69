// The entry points for one model shape. `Shape.source` in model.py defines `Form` (a Layout) and `Core` before it
// includes this file.
#include "optimiser.h"
#include "team.h"

using Model = Batched<Form, Core>;
using Params = Model::Params;
constexpr int64_t PARAMETERS = sizeof(Params) / sizeof(float);
constexpr int SEQUENCES = Model::SEQUENCES;

struct Workspace {  // zeroed by the caller, and followed by the workspace of any user-defined loss
    Model model;
    Params grads, part_grads;
};

// Mirrored by `_Steps` in model.py.
struct Steps {
    float *params, *exp_avg, *exp_avg_sq;
    const Model::Input* inputs;    // [count][batch]...
    const char* targets;           // of type Model::Target, or the floats that a user-defined loss reads
    const float *mask, *lr;        // mask may be null; lr is [count]
    float* losses;                 // [count]
    const int64_t* matrices;       // [matrix_count][offset, rows, columns]: Muon's matrices, sorted by offset
    float* muon_work;
    double* seconds;               // accumulates the time in [forward, backward, optimiser]
    // The last `no_decay` parameters are exempt from weight decay.
    int64_t first, count, batch, parts, matrix_count, no_decay, seed, drop_threshold;
    UserLoss user_loss;
    Hyper hyper;
    float drop_scale;
    Team team;
};

static Dropout dropout_of(const Steps& s, int64_t i, bool training) {
    Random random = {uint32_t(s.seed), DROPOUT_STREAM, uvec{}, uvec{} + uint32_t(s.first + i)};
    return {random, int32_t(s.drop_threshold), s.drop_scale, training, training || s.drop_threshold > 0};
}

// Processes parts until none is left. Adds each part's loss to the step's loss, and its gradient to `total`.
static void take_parts(Workspace& work, Params& total, Steps& s) {
    const int64_t vectors = (s.batch + SEQUENCES - 1) / SEQUENCES;
    for (int64_t number; (number = s.team.take()) >= 0; s.team.summed = number + 1) {
        const int64_t i = number / s.parts, part = number % s.parts, at = i * s.batch;
        const int batch = int(s.batch), begin = int(vectors * part / s.parts) * SEQUENCES,
                  end = least(int(vectors * (part + 1) / s.parts) * SEQUENCES, batch);
        float loss = work.model.gradient(
            *(const Params*)s.params, part ? work.part_grads : total, s.inputs + at * Model::INPUT_SIZE,
            s.targets + at * Model::target_bytes(s.user_loss), s.mask ? s.mask + at * Model::R : nullptr, batch, begin,
            end, dropout_of(s, i, true), s.user_loss, &work + 1);
        s.team.wait_until_summed(number);
        s.losses[i] = part ? s.losses[i] + loss : loss;
        if (!part) continue;
#pragma omp simd
        for (int64_t e = 0; e < PARAMETERS; e++) ((float*)&total)[e] += ((const float*)&work.part_grads)[e];
    }
}

// Sets losses[i] and work.grads.
static void gradient(Workspace& work, Steps& s, int64_t i) {
    work.model.forward_seconds = 0;
    s.team.offered = (i + 1) * s.parts;
    take_parts(work, work.grads, s);
    s.team.wait_until_summed((i + 1) * s.parts);
}

EXPORT int64_t sequences_per_vector() { return SEQUENCES; }
EXPORT int64_t parameter_count() { return PARAMETERS; }
EXPORT int64_t workspace_bytes() { return sizeof(Workspace); }
EXPORT int64_t muon_floats(int64_t rows, int64_t columns) { return Update::muon_floats(int(rows), int(columns)); }

// If the dropout threshold is above 0, attention dropout stays on.
EXPORT void predict(Workspace* work, const Steps* steps, float* outputs) {
    [[maybe_unused]] FlushDenormals flush;
    work->model.predict(*(const Params*)steps->params, steps->inputs, steps->batch, outputs,
                        dropout_of(*steps, 0, false));
}

EXPORT void gradients(Workspace* work, Steps* steps, float* grads) {
    [[maybe_unused]] FlushDenormals flush;
    gradient(*work, *steps, 0);
    __builtin_memcpy(grads, &work->grads, sizeof(Params));
}

// Runs on a helper thread, with its own workspace, and processes parts until `finish` is called.
EXPORT void help(Workspace* work, Workspace* trainer, Steps* steps) {
    [[maybe_unused]] FlushDenormals flush;
    for (; !steps->team.finished; yield()) take_parts(*work, trainer->grads, *steps);
}

EXPORT void finish(Steps* steps) { steps->team.finished = 1; }

// Runs s.count steps. If a step's gradient is not finite, training stops, and the losses from that step on are NaN.
EXPORT void train(Workspace* work, Steps* steps) {
    [[maybe_unused]] FlushDenormals flush;
    Steps& s = *steps;
    const float* grads = (const float*)&work->grads;
    for (int64_t i = 0; i < s.count; i++) s.losses[i] = NOT_A_NUMBER;
    for (int64_t i = 0; i < s.count; i++) {
        double began = now();
        gradient(*work, s, i);
        double between = now();
        float norm = norm_of(grads, PARAMETERS);
        if (!__builtin_isfinite(s.losses[i] + norm)) {
            s.losses[i] = NOT_A_NUMBER;
            return;
        }
        float scale = s.hyper.clip > 0 && s.hyper.clip < norm + 1e-6f ? s.hyper.clip / (norm + 1e-6f) : 1.f;
        Update update = {s.params, s.exp_avg, s.exp_avg_sq, grads, s.hyper, s.lr[i], scale,
                         s.first + i, PARAMETERS - s.no_decay};
        int64_t done = 0;
        for (const int64_t* m = s.matrices; m < s.matrices + 3 * s.matrix_count; m += 3) {
            update.adamw(done, m[0]);
            update.muon(m[0], int(m[1]), int(m[2]), s.muon_work);
            done = m[0] + m[1] * m[2];
        }
        if (s.hyper.rule == SGD) update.sgd(PARAMETERS);
        else if (s.hyper.rule == KEEP_GRADIENT) update.keep_gradient(PARAMETERS);
        else update.adamw(done, PARAMETERS);
        s.seconds[0] += work->model.forward_seconds;
        s.seconds[1] += between - began - work->model.forward_seconds;
        s.seconds[2] += now() - between;
    }
}
