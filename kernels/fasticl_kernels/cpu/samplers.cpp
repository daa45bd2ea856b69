// C++ versions of philox.py, cap.py and hcg.py. Sequence s of a call has index s % batch in step first_step + s /
// batch.
#include "philox.h"

constexpr uint32_t TASK_DRAW = 1 << 16;
constexpr int KNOTS = 2049;
constexpr float LOGIT_LIMIT = 17;

static int lanes_left(int64_t first, int64_t sequences) {
    return sequences - first < LANES ? int(sequences - first) : LANES;
}

static Random sequences_from(int64_t seed, int64_t stream, int64_t first_step, int64_t batch, int64_t first) {
    Random random = {uint32_t(seed), uint32_t(stream), uvec{}, uvec{}};
    int64_t index = first % batch, step = first_step + first / batch;
    for (int lane = 0; lane < LANES; lane++) {
        random.index[lane] = uint32_t(index), random.step[lane] = uint32_t(step);
        if (++index == batch) index = 0, step++;
    }
    return random;
}

// out is [sequences][count]: floats if `normal`, else words as int64.
EXPORT void random_fill(int64_t normal, int64_t seed, int64_t stream, int64_t draw, const int64_t* index,
                        const int64_t* step, int64_t sequences, int64_t count, void* out) {
    for (int64_t first = 0; first < sequences; first += LANES) {
        const int lanes = lanes_left(first, sequences);
        Random random = {uint32_t(seed), uint32_t(stream), uvec{}, uvec{}};
        for (int lane = 0; lane < lanes; lane++)
            random.index[lane] = uint32_t(index[first + lane]), random.step[lane] = uint32_t(step[first + lane]);
        auto into = [&](auto* values) {
            return [=](int e, auto value) {
                for (int lane = 0; lane < lanes; lane++) values[(first + lane) * count + e] = value[lane];
            };
        };
        if (normal) random.normals(uint32_t(draw), int(count), into((float*)out));
        else random.words(uint32_t(draw), int(count), into((int64_t*)out));
    }
}

EXPORT void cap_batch(int64_t seed, int64_t stream, int64_t first_step, int64_t steps, int64_t batch,
                      const float* table, int64_t pool, double noise_std, int64_t examples, int64_t dim, float* tokens,
                      float* labels) {
    const int64_t sequences = steps * batch, size = (2 * examples - 1) * dim;
    vec buffer[dim + examples], *w = buffer, *y = buffer + dim;
    __builtin_memset(tokens, 0, sequences * size * sizeof(float));
    for (int64_t first = 0; first < sequences; first += LANES) {
        const int lanes = lanes_left(first, sequences);
        Random random = sequences_from(seed, stream, first_step, batch, first), task = random;
        if (pool)
            random.words(0, 1, [&](int, uvec word) {
                task = Random{uint32_t(seed), POOL_STREAM, multiply_high(word, uint32_t(pool)), uvec{}};
            });

        vec angle = {}, length = {}, sine;
        task.words(TASK_DRAW, 1, [&](int, uvec word) {
            vec uniform = to_uniform(word);
            vec position = (logarithm(uniform / (1.f - uniform)) + LOGIT_LIMIT) * ((KNOTS - 1) / (2 * LOGIT_LIMIT));
            for (int lane = 0; lane < LANES; lane++) {
                int knot = int(position[lane]);
                angle[lane] = table[knot] + (position[lane] - float(knot)) * (table[knot + 1] - table[knot]);
            }
        });
        sine_cosine(angle * (0.5f / PI), sine, w[0]);
        task.normals(TASK_DRAW + 1, int(dim - 1), [&](int e, vec value) { w[e + 1] = value, length += value * value; });
        for (int i = 1; i < dim; i++) w[i] *= sine / square_root(length);

        __builtin_memset(y, 0, examples * sizeof(vec));
        float* out = tokens + first * size;
        int64_t k = 0, i = 0;
        random.normals(1, int(examples * dim), [&](int, vec x) {
            y[k] += x * w[i];
            for (int lane = 0; lane < lanes; lane++) out[lane * size + 2 * k * dim + i] = x[lane];
            if (++i == dim) i = 0, k++;
        });
        if (noise_std > 0)
            random.normals(2, int(examples), [&](int e, vec noise) { y[e] += float(noise_std) * noise; });
        for (k = 0; k < examples; k++)
            for (int lane = 0; lane < lanes; lane++) {
                labels[(first + lane) * examples + k] = y[k][lane];
                if (k + 1 < examples) out[lane * size + (2 * k + 1) * dim] = y[k][lane];
            }
    }
}

enum Token { LABEL = 0, PAD = 2, COMMA, ARROW, BLANK, INDEX };
constexpr int MAX_KEYS = 128;

// rank[j] is the rank of word j of a draw in a stable sort.
static void draw_ranks(const Random& random, uint32_t draw, int count, ivec* rank) {
    uvec keys[MAX_KEYS];
    random.words(draw, count, [&](int e, uvec word) { keys[e] = word, rank[e] = ivec{}; });
    for (int a = 0; a < count; a++)
        for (int b = 0; b < a; b++) {
            ivec before = keys[b] <= keys[a];  // -1 where true
            rank[a] -= before, rank[b] += 1 + before;
        }
}

// tokens and targets are [sequences][length - 1]. classes and teaching are [class_count][L].
// Each run of `queries` sequences in a batch shares the class and the prefix of the run's first sequence.
EXPORT void hcg_prompts(int64_t seed, int64_t stream, int64_t first_step, int64_t steps, int64_t batch,
                        const int64_t* classes, const int64_t* teaching, int64_t class_count, const int64_t* thresholds,
                        int64_t optimal, int64_t X, int64_t L, int64_t K, int64_t prefix, int64_t named_blanks,
                        int64_t queries, int64_t* tokens, int64_t* targets) {
    const int64_t sequences = steps * batch, row_length = 3 * X + 3, length = prefix * L * row_length + 3 * K + 5;
    int64_t frame[length], blank[row_length];  // the tokens that all prompts share
    for (int64_t& token : frame) token = X + COMMA;
    for (int64_t& token : blank) token = X + COMMA;
    blank[0] = blank[1] = X + PAD, blank[3 * X + 1] = X + ARROW, blank[3 * X + 2] = X + BLANK;
    for (int x = 0; x < X; x++) blank[2 + 3 * x] = x;
    for (int64_t e = 0; e < prefix * L * row_length; e++) frame[e] = blank[e % row_length];
    for (int e = 0; e < 4; e++) frame[length - 3 * K - 5 + e] = X + PAD;
    frame[length - 2] = X + ARROW;

    for (int64_t first = 0; first < sequences; first += LANES) {
        Random random = sequences_from(seed, stream, first_step, batch, first);
        Random prefix_random = random;
        prefix_random.index -= random.index % uint32_t(queries);
        uvec choice[4], shared_choice[4], pick[MAX_KEYS];
        ivec row_of[MAX_KEYS], name_of[MAX_KEYS], slot_of[MAX_KEYS], iid_x[MAX_KEYS];
        random.block(0, 0, choice), prefix_random.block(0, 0, shared_choice);
        if (prefix) draw_ranks(prefix_random, 1, int(L), row_of);
        draw_ranks(prefix_random, 2, int(L), name_of);
        if (optimal) draw_ranks(random, 4, int(K), slot_of);
        random.words(3, int(K), [&](int k, uvec word) {
            pick[k] = word, iid_x[k] = ivec{};
            for (int x = 0; x + 1 < X; x++)
                if (thresholds[x] <= __UINT32_MAX__) iid_x[k] -= word >= uint32_t(thresholds[x]);
        });

        for (int lane = 0; lane < lanes_left(first, sequences); lane++) {
            const int64_t at = to_integer(shared_choice[0][lane], uint32_t(class_count)) * L, *members = classes + at;
            int size = 0;
            for (int j = 0; j < L; j++) size += members[j] >= 0;
            const int true_member = to_integer(choice[1][lane], size);
            int64_t *prompt = tokens + (first + lane) * (length - 1),
                    *shifted = targets + (first + lane) * (length - 1);
            __builtin_memcpy(prompt, frame, (length - 1) * sizeof(int64_t));

            for (int j = 0; prefix && j < L; j++) {
                int64_t* row = prompt + row_of[j][lane] * row_length + 2;
                if (members[j] < 0) {
                    for (int x = 0; x < X; x++) row[3 * x] = row[3 * x + 1] = X + BLANK;
                } else {
                    for (int x = 0; x < X; x++) row[3 * x + 1] = X + LABEL + (members[j] >> x & 1);
                }
                if (members[j] >= 0 || named_blanks) row[3 * X] = X + INDEX + name_of[j][lane];
            }

            int teaching_set[64], teaching_size = 0;
            for (int x = 0; optimal && x < X; x++)
                if (teaching[at + true_member] >> x & 1) teaching_set[teaching_size++] = x;
            int64_t* query = prompt + length - 3 * K - 1;
            for (int k = 0; k < K; k++) {
                int x = iid_x[k][lane], slot = k;
                if (teaching_size)
                    x = teaching_set[k < teaching_size ? k : to_integer(pick[k][lane], teaching_size)],
                    slot = slot_of[k][lane];
                query[3 * slot] = x, query[3 * slot + 1] = X + LABEL + (members[true_member] >> x & 1);
            }
            shifted[length - 2] = X + INDEX + name_of[true_member][lane];
        }
        // The targets are copied last, because a wide load stalls if it directly follows narrow stores to the same
        // memory.
        for (int64_t s = first; s < first + lanes_left(first, sequences); s++)
            __builtin_memcpy(targets + s * (length - 1), tokens + s * (length - 1) + 1, (length - 2) * sizeof(int64_t));
    }
}
