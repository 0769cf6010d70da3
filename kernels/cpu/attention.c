/* Attention by blocks of queries and keys, with a running softmax. log_sums are natural logarithms. */
#include "base/progress.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

enum {
    QUERIES = 96, /* in a block */
    KEYS = 384,   /* in a block */
    SPAN = 1152,  /* positions that one backward task owns; a multiple of both */
};

/* Positions within one sequence. */
typedef struct {
    int64_t start; /* the sequence's first row */
    int64_t first, count;
} Range;

static Range range_from(int64_t start, int64_t first, int64_t most, int64_t end) {
    return (Range){start, first, min64(most, end - first)};
}

static Matrix head_of(const Attention *a, const void *tensor, int64_t stride, int64_t head, Range r) {
    return part_of((Matrix){a->type, tensor, .stride = stride}, r.start + r.first, r.count, head * a->head_dim,
                   a->head_dim);
}

static float score_scale(const Attention *a) { return (float)(1 / sqrt((double)a->head_dim)); }

/* Hides the keys that come after a query. Returns how many scores are worth working on, in whole vectors. */
static int64_t mask(const Attention *a, float *scores, int64_t query, Range keys) {
    int64_t seen = a->causal ? min64(keys.count, query + 1 - keys.first) : keys.count, padded = round_up(seen, LANES);
    for (int64_t j = seen; j < padded; j++) scores[j] = -INFINITY;
    if (padded < keys.count) set_to(scores + padded, 0, keys.count - padded);
    return padded;
}

/* Softmax over the keys so far: out is still to be divided by sum. */
typedef struct {
    Matrix out;
    float peak[QUERIES], sum[QUERIES];
} Running;

static void attend_to_block(const Attention *a, Running *running, Matrix q, int64_t kv_head, Range queries,
                            Range keys) {
    int64_t mark = scratch_mark();
    Matrix p = scratch_matrix(queries.count, keys.count);
    multiply(p, A_BT, q, load_matrix(head_of(a, a->k, a->qk_stride, kv_head, keys)), score_scale(a), false);
    for (int64_t i = 0; i < queries.count; i++) {
        float *scores = row_of(p, i);
        int64_t count = mask(a, scores, queries.first + i, keys);
        float peak = largest(scores, count), kept = 0;
        if (keys.first > 0) {
            peak = larger(peak, running->peak[i]);
            float shrink = exponential(running->peak[i] - peak);
            scale_by(row_of(running->out, i), shrink, a->head_dim);
            kept = running->sum[i] * shrink;
        }
        running->peak[i] = peak;
        running->sum[i] = kept + exponentials(scores, scores, peak, count);
    }
    multiply(running->out, A_B, p, load_matrix(head_of(a, a->v, a->v_stride, kv_head, keys)), 1, keys.first > 0);
    scratch_release(mark);
    progress_tick();
}

/* One block of one head's queries. The last blocks see most keys, so they go first. */
static void attend(const void *arguments, int64_t index) {
    const Attention *a = arguments;
    int64_t blocks = ceil_div(a->longest, QUERIES), block = blocks - 1 - index % blocks;
    int64_t head = index / blocks % a->heads, sequence = index / blocks / a->heads;
    int64_t start = a->starts[sequence], length = a->starts[sequence + 1] - start;
    Range queries = range_from(start, block * QUERIES, QUERIES, length);
    if (queries.count <= 0) return;
    Matrix q = load_matrix(head_of(a, a->q, a->qk_stride, head, queries));
    Running running = {.out = scratch_matrix(queries.count, a->head_dim)};
    int64_t end = a->causal ? queries.first + queries.count : length;
    for (int64_t key = 0; key < end; key += KEYS)
        attend_to_block(a, &running, q, head / (a->heads / a->kv_heads), queries, range_from(start, key, KEYS, end));
    for (int64_t i = 0; i < queries.count; i++) {
        scale_by(row_of(running.out, i), 1 / running.sum[i], a->head_dim);
        a->log_sums[head * a->rows + start + queries.first + i] = running.peak[i] + logf(running.sum[i]);
    }
    store_matrix(head_of(a, a->out, a->heads * a->head_dim, head, queries), running.out);
}

KERNEL(attention, Attention) {
    int64_t blocks = ceil_div(a->longest, QUERIES);
    parallel_for(attend, a, a->sequences * a->heads * blocks, min64(a->longest, QUERIES) * a->longest * 8);
}

/* A backward task owns the gradients of a span of positions for one key head and its query heads, so no two tasks add
 * to one place. The price is that scores between different spans are computed twice, once by each owner. */
typedef struct {
    int64_t kv_head, length;
    Range owned;
    Matrix d_k, d_v; /* (owned.count, head_dim) */
} Span;

typedef struct {
    Range range;
    Matrix q, d_out, d_q;
    const float *log_sums;
    float mean_gradient[QUERIES]; /* of a query's probabilities, weighted by them: d_out · out */
} Queries;

static bool owns(const Span *span, Range r) { return r.first / SPAN == span->owned.first / SPAN; }

static void backward_block(const Attention *a, const Span *span, const Queries *queries, Range keys) {
    int64_t mark = scratch_mark(), rows = queries->range.count;
    Matrix k = load_matrix(head_of(a, a->k, a->qk_stride, span->kv_head, keys));
    Matrix p = scratch_matrix(rows, keys.count), d_scores = scratch_matrix(rows, keys.count);
    multiply(p, A_BT, queries->q, k, score_scale(a), false);
    multiply(d_scores, A_BT, queries->d_out, load_matrix(head_of(a, a->v, a->v_stride, span->kv_head, keys)), 1, false);
    for (int64_t i = 0; i < rows; i++) {
        float *scores = row_of(p, i), *d = row_of(d_scores, i);
        float log_sum = queries->log_sums[i], mean = queries->mean_gradient[i];
        int64_t count = mask(a, scores, queries->range.first + i, keys);
        EACH(j, count) {
            scores[j] = exponential(scores[j] - log_sum);
            d[j] = scores[j] * (d[j] - mean);
        }
        if (count < keys.count) set_to(d + count, 0, keys.count - count);
    }
    if (owns(span, queries->range)) multiply(queries->d_q, A_B, d_scores, k, score_scale(a), keys.first > 0);
    if (owns(span, keys)) {
        int64_t row = keys.first - span->owned.first;
        multiply(part_of(span->d_v, row, keys.count, 0, a->head_dim), AT_B, p, queries->d_out, 1, true);
        multiply(part_of(span->d_k, row, keys.count, 0, a->head_dim), AT_B, d_scores, queries->q, score_scale(a), true);
    }
    scratch_release(mark);
    progress_tick();
}

static void backward_queries(const Attention *a, const Span *span, int64_t head, Range range) {
    int64_t mark = scratch_mark(), width = a->heads * a->head_dim;
    Queries queries = {.range = range, .log_sums = a->log_sums + head * a->rows + range.start + range.first};
    queries.q = load_matrix(head_of(a, a->q, a->qk_stride, head, range));
    queries.d_out = load_matrix(head_of(a, a->d_out, width, head, range));
    queries.d_q = scratch_matrix(range.count, a->head_dim);
    Matrix out = load_matrix(head_of(a, a->out, width, head, range));
    for (int64_t i = 0; i < range.count; i++)
        queries.mean_gradient[i] = dot(row_of(queries.d_out, i), row_of(out, i), a->head_dim);
    int64_t end = a->causal ? range.first + range.count : span->length;
    for (int64_t key = 0; key < end; key += KEYS) {
        Range keys = range_from(range.start, key, KEYS, end);
        if (owns(span, range) || owns(span, keys)) backward_block(a, span, &queries, keys);
    }
    if (owns(span, range)) store_matrix(head_of(a, a->d_q, a->d_stride, head, range), queries.d_q);
    scratch_release(mark);
}

static void backward_span(const void *arguments, int64_t index) {
    const Attention *a = arguments;
    int64_t spans = ceil_div(a->longest, SPAN), sequence = index / spans / a->kv_heads, start = a->starts[sequence];
    Span span = {.kv_head = index / spans % a->kv_heads, .length = a->starts[sequence + 1] - start};
    span.owned = range_from(start, index % spans * SPAN, SPAN, span.length);
    if (span.owned.count <= 0) return;
    span.d_k = scratch_matrix(span.owned.count, a->head_dim), span.d_v = scratch_matrix(span.owned.count, a->head_dim);
    set_to(row_of(span.d_k, 0), 0, span.d_k.rows * span.d_k.stride);
    set_to(row_of(span.d_v, 0), 0, span.d_v.rows * span.d_v.stride);
    int64_t group = a->heads / a->kv_heads;
    for (int64_t head = span.kv_head * group; head < (span.kv_head + 1) * group; head++)
        for (int64_t query = a->causal ? span.owned.first : 0; query < span.length; query += QUERIES)
            backward_queries(a, &span, head, range_from(start, query, QUERIES, span.length));
    store_matrix(head_of(a, a->d_k, a->d_stride, span.kv_head, span.owned), span.d_k);
    store_matrix(head_of(a, a->d_v, a->d_stride, span.kv_head, span.owned), span.d_v);
}

KERNEL(attention_backward, Attention) {
    parallel_for(backward_span, a, a->sequences * a->kv_heads * ceil_div(a->longest, SPAN),
                 a->longest * a->longest * 16);
}
