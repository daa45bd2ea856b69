// The entry points of a user-defined loss. Before this file is included, the compiler's code defines `run`, the Program
// `training`, and these constants:
//
//   READS, OUTPUTS               the shape of one sequence's outputs
//   DATA                         the number of floats that the loss reads from one prompt
//   ELEMENTS, FLOATS, CONSTANTS  the sizes of its memory, as in `Compiled`
//   OUTPUTS_AT, GRADIENT_AT      the offsets of the model's outputs, and of their gradient
//
// The program's input is the prompt's data, and its output is the loss at each read position.

struct Workspace {
    float constants[CONSTANTS + 1];  // must come first: model.py copies them to the start of the workspace
    float shared[FLOATS + 1];
    vec lanes[ELEMENTS];
};

EXPORT int64_t workspace_bytes() { return sizeof(Workspace); }

EXPORT float loss(void* workspace, const Predictions* predictions) {
    const Predictions at = *predictions;
    Workspace& work = *(Workspace*)workspace;
    ivec fault = {}, is_used;
    for (int lane = 0; lane < LANES; lane++) is_used[lane] = lane < at.count ? -1 : 0;
    const Buffers buffers = {work.lanes, work.shared, work.constants, nullptr, nullptr, &fault};

    for (int e = 0; e < DATA; e++) work.lanes[training.input + e] = gather((const float*)at.targets, DATA, e, at.count);
    for (int r = 0; r < READS; r++)
        for (int o = 0; o < OUTPUTS; o++) work.lanes[OUTPUTS_AT + r * OUTPUTS + o] = at.outputs[r * at.stride + o];
    run(training.prepare, buffers, Dropout{});
    run(training.forward, buffers, Dropout{});
    vec total = {};
    for (int r = 0; r < READS; r++) {
        const vec weight = at.weight(READS, r);
        total += weight != 0 ? weight * work.lanes[training.output + r] : vec{};
        work.lanes[training.d_output + r] = weight;
    }
    run(training.backward, buffers, Dropout{});
    for (int r = 0; r < READS; r++)
        for (int o = 0; o < OUTPUTS; o++)
            at.gradient[r * at.stride + o] = is_used ? work.lanes[GRADIENT_AT + r * OUTPUTS + o] : vec{};
    return lane_sum(mask_to_float((fault & is_used) != 0)) > 0 ? NOT_A_NUMBER : lane_sum(total);
}
