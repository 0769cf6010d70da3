#include "kernels/guard.h"

#include <assert.h>
#include <math.h>

#include "base/progress.h"
#include "base/random.h"
#include "base/text.h"

enum {
    GROUPS = 7,         /* of rows in a trial: sequences, or those of one expert */
    PARTS = GROUPS + 2, /* of a result: a margin, each group's own elements, and all that follows them */
    MARGIN = 1024,      /* elements */
    PADDING = 128,      /* rows of NaN after an input, which a kernel may read but not use */
    PERIOD = 65521,     /* of the drawn values. It is prime, so that it is no multiple of a row. */
    FAST_RUNS = 3,
    BUSY_LAUNCHES = 8, /* beside the last of those, so that blocks start at other times */
};

typedef struct {
    const char *name;
    Type type;
    char *now, *before;       /* from the latest run, and from the one before it */
    int64_t edges[PARTS + 1]; /* in elements */
} Result;

typedef struct Trial {
    Guard *guard;
    Stream *stream, *other_stream;
    const char *group_name;                    /* for messages */
    double (*call)(const struct Trial *trial); /* gives the seconds that the tried kind took */
    union {
        LinearArgs linear;
        AttentionArgs attention;
    };
    double flops, tolerance;

    void *periods[TYPE_BF16 + 1]; /* (PERIOD) pinned, of each type */
    double *squares;              /* (PARTS, 2) pinned: of each part's values, and of its errors */
    double *busy;                 /* what the other stream adds up */
    float *minus_one;
    Result results[3];
    int n_results;
    struct {
        Space space;
        void *start;
    } blocks[20];
    int n_blocks;
} Trial;

static bool going_on(const Trial *t) { return t->guard->verdict == GUARD_PASSED; }

static void *block(Trial *t, Space space, int64_t bytes) {
    void *start = going_on(t) ? t->guard->gpu->allocate(space, bytes) : NULL;
    assert(t->n_blocks < COUNT_OF(t->blocks));
    t->blocks[t->n_blocks].space = space;
    t->blocks[t->n_blocks++].start = start;
    if (start || !going_on(t)) return start;
    t->guard->verdict = GUARD_BROKE;
    error_set(&t->guard->why, "the GPU has no room for another %s, so something else may be using it",
              human_bytes((double)bytes).text);
    return NULL;
}

static void *given(Trial *t, const void *values, int64_t bytes) {
    void *start = block(t, SPACE_DEVICE, bytes);
    if (start) t->guard->gpu->copy(start, values, bytes, t->stream);
    return start;
}

/* Whole numbers from -3 to 3, whose products and sums are exact in fp32. Each tensor starts at another place. */
static void draw(const Trial *t, char *to, Type type, int64_t count, int tensor) {
    const Backend *gpu = t->guard->gpu;
    int64_t size = type_bytes(type), start = 997 * tensor * size, bytes = count * size;
    int64_t done = min64(PERIOD * size, bytes);
    gpu->copy(to, (char *)t->periods[type] + start, done, t->stream);
    for (; done < bytes; done *= 2) gpu->copy(to + done, to, min64(done, bytes - done), t->stream);
}

/* Its last `unused` elements are NaN. */
static void *input(Trial *t, int64_t count, int64_t unused) {
    char *start = block(t, SPACE_DEVICE, count * type_bytes(TYPE_BF16));
    if (!start) return NULL;
    draw(t, start, TYPE_BF16, count, t->n_blocks);
    t->guard->gpu->fill(element_at(start, count - unused, TYPE_BF16), 0xff, unused * type_bytes(TYPE_BF16), t->stream);
    return start;
}

/* A tensor of (rows, width), of which group g has rows starts[g] .. starts[g + 1] - 1. */
static void *result(Trial *t, const char *name, Type type, int64_t rows, int64_t width, const int32_t *starts) {
    Result *r = &t->results[t->n_results++];
    *r = (Result){.name = name, .type = type};
    for (int g = 0; g <= GROUPS; g++) r->edges[g + 1] = MARGIN + starts[g] * width;
    r->edges[PARTS] = MARGIN + rows * width + MARGIN;
    r->now = block(t, SPACE_DEVICE, r->edges[PARTS] * type_bytes(type));
    r->before = block(t, SPACE_DEVICE, r->edges[PARTS] * type_bytes(type));
    return element_at(r->now, MARGIN, type);
}

static Trial trial_begin(Guard *guard) {
    Trial t = {.guard = guard};
    t.stream = guard->gpu->stream_create(false);
    t.other_stream = guard->gpu->stream_create(true);
    t.squares = block(&t, SPACE_PINNED, sizeof(double[PARTS][2]));
    t.minus_one = given(&t, &(float){-1}, sizeof(float));
    t.busy = block(&t, SPACE_DEVICE, sizeof(double));
    float *floats = block(&t, SPACE_PINNED, sizeof(float[2 * PERIOD]));
    uint16_t *halves = block(&t, SPACE_PINNED, sizeof(uint16_t[2 * PERIOD]));
    for (int i = 0; halves && i < 2 * PERIOD; i++) {
        floats[i] = (float)(random_below(0, i % PERIOD, 7) - 3);
        halves[i] = float_to_bf16(floats[i]);
    }
    t.periods[TYPE_F32] = floats;
    t.periods[TYPE_BF16] = halves;
    return t;
}

static double time_when_drained(const Trial *t) {
    for (bool drained = false; !drained && going_on(t);)
        if (!t->guard->gpu->poll(t->stream, &drained, &t->guard->why)) t->guard->verdict = GUARD_BROKE;
    progress_tick();
    return clock_seconds();
}

/* Results start as drawn values, so one that is not written, or wrongly added to, stands out. Returns the seconds. */
static double run(const Trial *t, bool fast, bool beside_other_work) {
    const Backend *gpu = t->guard->gpu;
    Error refusal = {""};
    for (const Result *r = t->results; r < t->results + t->n_results; r++) {
        gpu->copy(r->before, r->now, r->edges[PARTS] * type_bytes(r->type), t->stream);
        draw(t, r->now, r->type, r->edges[PARTS], 0);
    }
    time_when_drained(t);
    SumSquaresArgs other = {
        .type = t->results->type, .out = t->busy, .x = t->results->before, .count = t->results->edges[PARTS]};
    for (int i = 0; beside_other_work && i < BUSY_LAUNCHES; i++) gpu->sum_squares(&other, t->other_stream);
    gpu->fast.use(fast ? 1U << t->guard->kind : 0, &refusal);
    double seconds = t->call(t);
    gpu->fast.use(0, NULL);
    if (refusal.text[0] && going_on(t)) {
        t->guard->verdict = GUARD_REFUSED;
        t->guard->why = refusal;
    }
    return seconds;
}

/* Each group is compared by itself, so that a small one cannot hide. This spoils `before`. */
static void compare(const Trial *t, const Result *r, double tolerance, const char *with_what) {
    const Backend *gpu = t->guard->gpu;
    double(*squares)[2] = memset(t->squares, 0, sizeof(double[PARTS][2]));
    for (int part = 0; part < PARTS; part++) {
        int64_t count = r->edges[part + 1] - r->edges[part];
        void *before = element_at(r->before, r->edges[part], r->type);
        gpu->sum_squares(&(SumSquaresArgs){.type = r->type, .out = &squares[part][0], .x = before, .count = count},
                         t->stream);
        gpu->residual(&(ResidualArgs){.type = r->type,
                                      .sum = before,
                                      .x = before,
                                      .branch = element_at(r->now, r->edges[part], r->type),
                                      .keep = t->minus_one,
                                      .rows = 1,
                                      .width = count,
                                      .rows_per_keep = 1},
                      t->stream);
        gpu->sum_squares(&(SumSquaresArgs){.type = r->type, .out = &squares[part][1], .x = before, .count = count},
                         t->stream);
    }
    time_when_drained(t);
    for (int part = 0; part < PARTS && going_on(t); part++) {
        bool is_margin = part == 0 || part == PARTS - 1;
        if (sqrt(squares[part][1]) <= (is_margin ? 0 : tolerance * sqrt(squares[part][0]))) continue;
        t->guard->verdict = GUARD_DIFFERED;
        if (is_margin)
            error_set(&t->guard->why, "it wrote outside the %s", r->name);
        else
            error_set(&t->guard->why, "the %s of %s %d differed from %s by %.2g of its size", r->name, t->group_name,
                      part - 1, with_what, sqrt(squares[part][1] / squares[part][0]));
    }
}

static void run_and_compare(Trial *t) {
    run(t, false, false); /* a kernel is loaded at its first launch, so that one is not timed */
    double portable_seconds = run(t, false, false), seconds[FAST_RUNS] = {0};
    for (int i = 0; i < FAST_RUNS && going_on(t); i++) {
        seconds[i] = run(t, true, i == FAST_RUNS - 1);
        for (const Result *r = t->results; r < t->results + t->n_results; r++)
            compare(t, r, i == 0 ? t->tolerance : 0, i == 0 ? "the portable kernel's" : "that of the run before");
    }
    if (t->flops <= t->guard->flops) return;
    t->guard->flops = t->flops;
    t->guard->portable_seconds = portable_seconds;
    t->guard->fast_seconds = seconds[1];
}

static void trial_finish(Trial *t) {
    const Backend *gpu = t->guard->gpu;
    if (going_on(t)) run_and_compare(t);
    gpu->stream_destroy(t->stream);
    gpu->stream_destroy(t->other_stream);
    for (int i = 0; i < t->n_blocks; i++) gpu->release(t->blocks[i].space, t->blocks[i].start);
}

/* The experts */

static double call_products(const Trial *t) {
    const Backend *gpu = t->guard->gpu;
    double started = clock_seconds();
    gpu->linear(&t->linear, t->stream);
    gpu->linear_input_grad(&t->linear, t->stream);
    gpu->linear_weight_grad(&t->linear, t->stream);
    return time_when_drained(t) - started;
}

/* The groups are spread over the job's experts. Those between them are empty, as most are in a real window. */
static void try_window(Guard *guard, LinearArgs shape, const int64_t sizes[GROUPS]) {
    enum { FIRST = 5 }; /* places before the window, which the first expert has */
    int64_t experts = max64(shape.routes->experts, GROUPS);
    int32_t offsets[MAX_EXPERTS + 1] = {0}, starts[GROUPS + 1] = {0}, expert_of[GROUPS + 1] = {0};
    for (int g = 0; g < GROUPS; g++) {
        starts[g + 1] = (int32_t)min64(starts[g] + max64(sizes[g], 0), shape.rows);
        expert_of[g + 1] = (int32_t)((g + 1) * experts / GROUPS);
        for (int e = expert_of[g]; e < expert_of[g + 1]; e++) offsets[e + 1] = FIRST + starts[g + 1];
    }
    int64_t unused = shape.rows - starts[GROUPS] + PADDING, rows = shape.rows + PADDING;

    Trial t = trial_begin(guard);
    Routes routes = {.offsets = given(&t, offsets, sizeof offsets), .experts = experts, .first = FIRST};
    t.linear = shape;
    t.linear.routes = &routes;
    t.linear.x = input(&t, rows * shape.in, unused * shape.in);
    t.linear.d_y = input(&t, rows * shape.out, unused * shape.out);
    t.linear.weight = input(&t, experts * shape.expert_stride, 0);
    t.linear.y = result(&t, "output", TYPE_BF16, shape.rows, shape.out, starts);
    t.linear.d_x = result(&t, "input's gradient", TYPE_BF16, shape.rows, shape.in, starts);
    t.linear.d_weight = result(&t, "weight's gradient", TYPE_F32, experts, shape.expert_stride, expert_of);
    t.group_name = "group";
    t.call = call_products;
    t.flops = 6.0 * starts[GROUPS] * (double)shape.expert_stride;
    trial_finish(&t);
}

void guard_experts(Guard *guard, LinearArgs largest, Routes routes) {
    largest.routes = &routes;
    largest.expert_stride = largest.out * largest.in;
    if (guard->verdict != GUARD_PASSED) return;
    if (!guard->gpu->fast.plan_experts(&largest, &guard->why)) guard->verdict = GUARD_REFUSED;
    int64_t rows = largest.rows, even = ceil_div(rows, GROUPS);
    const int64_t windows[][GROUPS] = {
        {even, even, even, even, even, even, even}, {0, 1, 127, 0, 129, rows - 300, 0}, {0, 0, rows}, {0}};
    for (int i = 0; i < COUNT_OF(windows) && guard->verdict == GUARD_PASSED; i++)
        try_window(guard, largest, windows[i]);
}

/* Attention */

/* Both directions run, whichever is tried, since only backward shows that forward left the right lse. */
static double call_attention(const Trial *t) {
    const Backend *gpu = t->guard->gpu;
    double started = clock_seconds();
    gpu->attention(&t->attention, t->stream);
    double between = time_when_drained(t);
    gpu->attention_backward(&t->attention, t->stream);
    double ended = time_when_drained(t);
    return t->guard->kind == FAST_ATTENTION ? between - started : ended - between;
}

/* The drawn values spread by 2. So scores spread by about 4, and the softmax is sharp. */
static void try_sequences(Guard *guard, AttentionArgs largest, const int64_t lengths[GROUPS]) {
    int32_t starts[GROUPS + 1] = {0};
    double scores = 0;
    for (int s = 0; s < GROUPS; s++) {
        int64_t length = min64(min64(lengths[s], largest.longest), largest.rows - starts[s]);
        starts[s + 1] = starts[s] + (int32_t)length;
        scores += (double)length * (double)length / (largest.causal ? 2 : 1);
    }
    int64_t rows = starts[GROUPS], q_width = largest.heads * largest.head_dim;
    int64_t kv_width = largest.kv_heads * largest.head_dim, numbers = largest.heads * rows * (int64_t)sizeof(float);

    Trial t = trial_begin(guard);
    AttentionArgs *a = &t.attention;
    *a = largest;
    a->rows = rows;
    a->sequences = GROUPS;
    a->starts = given(&t, starts, sizeof starts);
    a->q = input(&t, (rows + PADDING) * a->qk_stride, PADDING * a->qk_stride);
    a->k = element_at(a->q, q_width, a->type);
    a->v = input(&t, (rows + PADDING) * a->v_stride, PADDING * a->v_stride);
    a->d_out = input(&t, (rows + PADDING) * q_width, PADDING * q_width);
    a->lse = block(&t, SPACE_DEVICE, numbers);
    a->d_scratch = block(&t, SPACE_DEVICE, numbers);
    a->workspace = input(&t, ceil_div(a->workspace_bytes, 2), ceil_div(a->workspace_bytes, 2));
    a->out = result(&t, "output", TYPE_BF16, rows, q_width, starts);
    a->d_q = result(&t, "gradient", TYPE_BF16, rows, a->d_stride, starts);
    a->d_k = element_at(a->d_q, q_width, a->type);
    a->d_v = element_at(a->d_k, kv_width, a->type);
    t.group_name = "sequence";
    t.call = call_attention;
    t.flops = (guard->kind == FAST_ATTENTION ? 4 : 10) * scores * (double)q_width;
    t.tolerance = 1.0 / 64;
    trial_finish(&t);
}

void guard_attention(Guard *guard, AttentionArgs largest) {
    if (guard->verdict != GUARD_PASSED) return;
    if (!guard->gpu->fast.plan_attention(guard->kind, &largest, &guard->why)) guard->verdict = GUARD_REFUSED;
    int64_t most = largest.longest;
    const int64_t packs[][GROUPS] = {{1, 0, 63, 1025, 0, 2, 0}, {most, most, most, most, most, most, most}};
    for (int i = 0; i < COUNT_OF(packs) && guard->verdict == GUARD_PASSED; i++) try_sequences(guard, largest, packs[i]);
}
