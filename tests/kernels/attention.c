/* Attention. As in the model, q and k share one tensor, v lies in a wider one, and the three gradients share a third.
 */
#include "base/memory.h"
#include "tests/kernels/harness.h"

enum { MOST_SEQUENCES = 6 };

typedef struct {
    int64_t heads, kv_heads, head_dim, sequences, lengths[MOST_SEQUENCES];
    bool causal;
    double size;           /* of q and k; larger values make the softmax sharp */
    int64_t window, block; /* with a window there are intervals, and every other block of rows sees all of itself */
    float scale;           /* 0 for 1 / sqrt(head_dim) */
} Shape;

typedef struct {
    AttentionArgs a;
    int32_t starts[MOST_SEQUENCES + 1];
    Interval *intervals; /* (rows), whether or not the kernel is given them */
    Tensor *qk, *v, *out, *lse, *d_out;
} Case;

/* One head of one row, and the rows that it sees. Places are indices into the tensors. */
typedef struct {
    int64_t q, out, k, v; /* k and v are of the first key */
    int64_t keys;
} Query;

static Query query_at(const Case *t, int64_t index) {
    const AttentionArgs *a = &t->a;
    int64_t row = index / a->heads, head = index % a->heads, kv_head = head / (a->heads / a->kv_heads), s = 0;
    while (t->starts[s + 1] <= row) s++;
    int64_t first = t->starts[s] + t->intervals[row].first;
    return (Query){.q = row * a->qk_stride + head * a->head_dim,
                   .out = index * a->head_dim,
                   .k = first * a->qk_stride + (a->heads + kv_head) * a->head_dim,
                   .v = first * a->v_stride + kv_head * a->head_dim,
                   .keys = t->intervals[row].end - t->intervals[row].first};
}

static double dot(const double *x, const double *y, int64_t n) {
    double sum = 0;
    for (int64_t i = 0; i < n; i++) sum += x[i] * y[i];
    return sum;
}

static void add_multiple(double *sum, double factor, const double *x, int64_t n) {
    for (int64_t i = 0; i < n; i++) sum[i] += factor * x[i];
}

static double *probabilities(const Case *t, Query query) {
    double *p = NEW(double, query.keys), sum = 0, *qk = t->qk->in;
    for (int64_t j = 0; j < query.keys; j++) {
        p[j] = exp(dot(qk + query.q, qk + query.k + j * t->a.qk_stride, t->a.head_dim) * t->a.scale);
        sum += p[j];
    }
    for (int64_t j = 0; j < query.keys; j++) p[j] /= sum;
    return p;
}

static void forward(const void *tensors, double *out) {
    const Case *t = tensors;
    memset(out, 0, t->out->count * sizeof *out);
    for (int64_t index = 0; index < t->a.rows * t->a.heads; index++) {
        Query query = query_at(t, index);
        double *p = probabilities(t, query);
        for (int64_t j = 0; j < query.keys; j++)
            add_multiple(out + query.out, p[j], t->v->in + query.v + j * t->a.v_stride, t->a.head_dim);
        free(p);
    }
}

/* Fills d_qk and d_v, which are laid out like qk and v and begin as zeros. */
static void backward(const Case *t, double *d_qk, double *d_v) {
    int64_t d = t->a.head_dim;
    for (int64_t index = 0; index < t->a.rows * t->a.heads; index++) {
        Query query = query_at(t, index);
        const double *d_out = t->d_out->in + query.out, mean = dot(d_out, t->out->in + query.out, d);
        double *p = probabilities(t, query);
        for (int64_t j = 0; j < query.keys; j++) {
            int64_t k = query.k + j * t->a.qk_stride, v = query.v + j * t->a.v_stride;
            double d_score = p[j] * (dot(d_out, t->v->in + v, d) - mean) * t->a.scale;
            add_multiple(d_v + v, p[j], d_out, d);
            add_multiple(d_qk + query.q, d_score, t->qk->in + k, d);
            add_multiple(d_qk + k, d_score, t->qk->in + query.q, d);
        }
        free(p);
    }
}

/* A score's error grows with its size. Tensor cores also round the probabilities and their gradients to bf16. */
static double slack_of(Shape s) { return tested_type() == TYPE_BF16 && !on_cpu() ? 0x1p-8 : 3e-6 * s.size * s.size; }

/* Copies columns of d_qkv to a tensor of their own, for verify_slope. */
static Tensor columns_of(const Tensor *d_qkv, const AttentionArgs *a, const Tensor *like, int64_t first,
                         int64_t width) {
    Tensor part = {.got = NEW(double, like->count), .want = like->want};
    for (int64_t r = 0; r < a->rows; r++)
        memcpy(part.got + r * (like->count / a->rows), d_qkv->got + r * a->d_stride + first, width * sizeof(double));
    return part;
}

/* Returns d_qkv. */
static Tensor *run_backward(Case *t) {
    AttentionArgs *a = &t->a;
    int64_t q_width = a->heads * a->head_dim, v_width = a->kv_heads * a->head_dim, qk_width = q_width + v_width;
    a->d_stride = qk_width + v_width + 8;
    t->d_out = input(a->type, a->rows, q_width, 0);
    Tensor *d_qkv = output(a->type, a->rows * a->d_stride), *d_scratch = bytes(NULL, t->lse->count);
    a->d_out = t->d_out->device;
    a->d_scratch = d_scratch->device;
    a->d_q = d_qkv->device;
    a->d_k = element_at(a->d_q, q_width, a->type);
    a->d_v = element_at(a->d_q, qk_width, a->type);
    RUN(attention_backward, a);
    d_scratch->written = true;
    return d_qkv;
}

static void check_backward(Case *t, Shape s) {
    Tensor *d_qkv = run_backward(t);
    const AttentionArgs *a = &t->a;
    int64_t qk_width = a->qk_stride, v_width = a->kv_heads * a->head_dim;
    double *d_qk = NEW(double, t->qk->count + t->v->count), *d_v = d_qk + t->qk->count;
    backward(t, d_qk, d_v);
    for (int64_t r = 0; r < a->rows; r++) {
        memcpy(d_qkv->want + r * a->d_stride, d_qk + r * a->qk_stride, qk_width * sizeof(double));
        memcpy(d_qkv->want + r * a->d_stride + qk_width, d_v + r * a->v_stride, v_width * sizeof(double));
    }
    free(d_qk);
    d_qkv->slack = slack_of(s);
    verify();
    Tensor got_qk = columns_of(d_qkv, a, t->qk, 0, qk_width), got_v = columns_of(d_qkv, a, t->v, qk_width, v_width);
    verify_slope(forward, t, t->d_out, t->qk, &got_qk, false);
    verify_slope(forward, t, t->d_out, t->v, &got_v, false);
    free(got_qk.got);
    free(got_v.got);
}

static Interval keys_seen(Shape s, int64_t query, int64_t length) {
    if (!s.window) return (Interval){0, s.causal ? query + 1 : length};
    int64_t end = s.block && query / s.block % 2 ? round_up(query + 1, s.block) : query + 1;
    return (Interval){max64(0, query + 1 - s.window), min64(end, length)};
}

static Case make_case(Shape s) {
    Case t = {.a = {.type = tested_type(),
                    .sequences = s.sequences,
                    .heads = s.heads,
                    .kv_heads = s.kv_heads,
                    .causal = s.causal}};
    AttentionArgs *a = &t.a;
    for (int i = 0; i < s.sequences; i++) {
        a->rows += s.lengths[i];
        t.starts[i + 1] = a->rows;
        a->longest = max64(a->longest, s.lengths[i]);
    }
    t.intervals = NEW(Interval, a->rows);
    for (int i = 0; i < s.sequences; i++)
        for (int64_t j = 0; j < s.lengths[i]; j++) t.intervals[t.starts[i] + j] = keys_seen(s, j, s.lengths[i]);
    if (s.window) a->intervals = bytes(t.intervals, a->rows * (int64_t)sizeof(Interval))->device;
    a->head_dim = s.head_dim;
    a->scale = s.scale ? s.scale : 1 / sqrtf((float)s.head_dim);
    a->qk_stride = (s.heads + s.kv_heads) * s.head_dim;
    a->v_stride = a->qk_stride + s.kv_heads * s.head_dim;
    t.qk = input(a->type, a->rows, a->qk_stride, 0);
    t.v = input(a->type, a->rows, s.kv_heads * s.head_dim, a->v_stride);
    multiply_input(t.qk, s.size, 0);
    t.out = output(a->type, a->rows * s.heads * s.head_dim);
    t.lse = bytes(NULL, 4 * s.heads * a->rows);
    a->q = t.qk->device;
    a->k = element_at(a->q, s.heads * s.head_dim, a->type);
    a->v = t.v->device;
    a->out = t.out->device;
    a->lse = t.lse->device;
    a->starts = bytes(t.starts, 4 * (s.sequences + 1))->device;
    return t;
}

static void check_attention(Shape s) {
    Case t = make_case(s);
    RUN(attention, &t.a);
    forward(&t, t.out->want);
    t.out->slack = slack_of(s);
    t.lse->written = true;
    verify();
    check_backward(&t, s);
    free(t.intervals);
}

/* A weight of 0 times a NaN is a NaN, so one in the first value would reach every row if it were only masked. */
static void check_far_keys_are_skipped(Shape s) {
    Case t = make_case(s);
    set(t.v, 0, NAN);
    RUN(attention, &t.a);
    Tensor *d_qkv = run_backward(&t);
    assert_true(isnan(t.out->got[0]) && isnan(d_qkv->got[0]));
    int64_t last = t.a.rows - 1;
    assert_true(isfinite(t.out->got[last * s.head_dim]) && isfinite(d_qkv->got[last * t.a.d_stride]));
    free(t.intervals);
}

KERNEL_TEST(attention) {
    static const Shape shapes[] = {
        {.heads = 2, .kv_heads = 1, .head_dim = 64, .sequences = 2, .lengths = {7, 3}, .causal = true, .size = 1},
        {.heads = 4,
         .kv_heads = 2,
         .head_dim = 64,
         .sequences = 5,
         .lengths = {131, 1, 0, 64, 17},
         .causal = true,
         .size = 1},
        {.heads = 2, .kv_heads = 1, .head_dim = 128, .sequences = 2, .lengths = {65, 129}, .causal = true, .size = 1},
        {.heads = 2, .kv_heads = 2, .head_dim = 64, .sequences = 2, .lengths = {130, 5}, .size = 1},
        {.heads = 1, .kv_heads = 1, .head_dim = 128, .sequences = 2, .lengths = {66, 66}, .size = 1},
        {.heads = 1, .kv_heads = 1, .head_dim = 64, .sequences = 1, .lengths = {140}, .causal = true, .size = 6},
        {.heads = 1, .kv_heads = 1, .head_dim = 128, .sequences = 1, .lengths = {1}, .causal = true, .size = 1},
        {.heads = 1, .kv_heads = 1, .head_dim = 128, .sequences = 2, .lengths = {3, 260}, .causal = true, .size = 2},
        {.heads = 2, .kv_heads = 1, .head_dim = 64, .sequences = 0, .lengths = {0}, .causal = true, .size = 1},
        {.heads = 3, .kv_heads = 1, .head_dim = 5, .sequences = 2, .lengths = {9, 4}, .size = 1},
        {.heads = 2, .kv_heads = 2, .head_dim = 72, .sequences = 2, .lengths = {131, 6}, .size = 1},
        {.heads = 2, .kv_heads = 1, .head_dim = 256, .sequences = 2, .lengths = {70, 3}, .causal = true, .size = 1},
        {.heads = 1,
         .kv_heads = 1,
         .head_dim = 256,
         .sequences = 1,
         .lengths = {99},
         .size = 1,
         .window = 20,
         .block = 9},
        {.heads = 2,
         .kv_heads = 1,
         .head_dim = 64,
         .sequences = 2,
         .lengths = {5, 290},
         .size = 1,
         .window = 110,
         .block = 50,
         .scale = 0.2f},
        {.heads = 1, .kv_heads = 1, .head_dim = 128, .sequences = 1, .lengths = {140}, .size = 1, .window = 2},
    };
    static const Shape long_ones[] = {
        {.heads = 2,
         .kv_heads = 1,
         .head_dim = 4,
         .sequences = 2,
         .lengths = {7, 2400},
         .size = 1,
         .window = 250,
         .block = 100},
        {.heads = 2, .kv_heads = 1, .head_dim = 6, .sequences = 2, .lengths = {3, 1250}, .causal = true, .size = 1},
        {.heads = 1, .kv_heads = 1, .head_dim = 3, .sequences = 1, .lengths = {1201}, .size = 2},
        {.heads = 6, .kv_heads = 2, .head_dim = 80, .sequences = 2, .lengths = {97, 20}, .causal = true, .size = 1},
        {.heads = 2, .kv_heads = 2, .head_dim = 1, .sequences = 1, .lengths = {30}, .causal = true, .size = 1},
    };
    static const Shape windowed = {
        .heads = 1, .kv_heads = 1, .head_dim = 64, .sequences = 1, .lengths = {200}, .size = 1, .window = 5};
    CHECK_SHAPES(check_attention, shapes);
    for (begin_variants(1); next_variant();) check_far_keys_are_skipped(windowed);
    if (on_cpu()) CHECK_SHAPES(check_attention, long_ones);
}
