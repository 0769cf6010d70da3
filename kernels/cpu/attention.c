/* Attention by blocks, with a running softmax. A block of scores has a row for each key and a column for each query, so
 * the softmax runs down the columns and a vector serves several queries. lse, the log-sum-exp, is to base e.
 * Probabilities and their gradients stay in fp32, so only K Qᵀ and V dOᵀ can use bf16 instructions. */
#include <float.h>

#include "base/progress.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

enum {
    QUERIES = 64, /* in a block */
    KEYS = 96,    /* in a block */
    SPAN = 1152,  /* positions that one backward task owns; a multiple of both */
};

/* Positions within one sequence. */
typedef struct {
    int64_t start, length; /* the sequence's rows */
    int64_t first, count;
} Positions;

static Positions whole_sequence(const AttentionArgs *a, int64_t sequence) {
    int64_t start = a->starts[sequence], length = a->starts[sequence + 1] - start;
    return (Positions){start, length, 0, length};
}

/* The part of r in one block, of those of this size that its sequence is cut into. If none, the count is not above 0.
 */
static Positions in_block(Positions r, int64_t size, int64_t block) {
    int64_t first = max64(r.first, block * size), end = min64(r.first + r.count, (block + 1) * size);
    return (Positions){r.start, r.length, first, end - first};
}

static bool overlap(Positions r, Positions s) { return r.first < s.first + s.count && s.first < r.first + r.count; }

static Interval keys_of(const AttentionArgs *a, Positions queries, int64_t i) {
    int64_t query = queries.first + i;
    return a->intervals ? a->intervals[queries.start + query] : (Interval){0, a->causal ? query + 1 : queries.length};
}

/* The keys that any of the queries sees. */
static Positions seen_by(const AttentionArgs *a, Positions queries) {
    int64_t first = keys_of(a, queries, 0).first, end = keys_of(a, queries, queries.count - 1).end;
    return (Positions){queries.start, queries.length, first, end - first};
}

static Matrix head_of(const AttentionArgs *a, const void *tensor, int64_t stride, int64_t head, Positions r) {
    Matrix whole = {.type = a->type, .data = tensor, .stride = stride};
    return part_of(whole, r.start + r.first, r.count, head * a->head_dim, a->head_dim);
}

/* Hides from each query the keys that it does not see. */
WIDE static void mask(const AttentionArgs *a, Matrix scores, Positions keys, Positions queries) {
    Interval seen_by_all = {keys_of(a, queries, queries.count - 1).first, keys_of(a, queries, 0).end};
    if (seen_by_all.first <= keys.first && keys.first + keys.count <= seen_by_all.end) return;
    Interval seen[QUERIES];
    for (int64_t i = 0; i < queries.count; i++) seen[i] = keys_of(a, queries, i);
    for (int64_t j = 0; j < keys.count; j++) {
        float *row = row_of(scores, j);
        int32_t key = keys.first + j;
        EACH(i, queries.count) row[i] = ((seen[i].first <= key) & (key < seen[i].end)) ? row[i] : -INFINITY;
    }
}

/* (keys, queries) */
static Matrix scores_of(const AttentionArgs *a, int64_t kv_head, Positions keys, Transpose q, Positions queries) {
    Matrix scores = times_transpose(head_of(a, a->k, a->qk_stride, kv_head, keys), q, a->scale);
    mask(a, scores, keys, queries);
    return scores;
}

/* The softmax over the keys so far. */
typedef struct {
    Matrix out; /* (queries, head_dim), still to be divided by sum */
    float peak[QUERIES], sum[QUERIES];
} Running;

/* Turns scores into exponentials, and brings what is running to their peak. */
WIDE static void advance_softmax(Running *running, Matrix scores) {
    int64_t n = scores.stride;
    float peak[QUERIES], shrink[QUERIES], sum[QUERIES] = {0};
    memcpy(peak, running->peak, sizeof peak);
    for (int64_t j = 0; j < scores.rows; j++) EACH(i, n) peak[i] = larger(row_of(scores, j)[i], peak[i]);
    for (int64_t j = 0; j < scores.rows; j++) {
        float *row = row_of(scores, j);
        EACH(i, n) {
            row[i] = exponential(row[i] - peak[i]);
            sum[i] += row[i];
        }
    }
    EACH(i, QUERIES) {
        shrink[i] = exponential(running->peak[i] - peak[i]);
        running->peak[i] = peak[i];
        running->sum[i] = fmaf(running->sum[i], shrink[i], sum[i]);
    }
    for (int64_t i = 0; i < scores.columns; i++) scale_by(row_of(running->out, i), shrink[i], running->out.stride);
}

static void attend_to_keys(const AttentionArgs *a, Running *running, Transpose q, int64_t kv_head, Positions keys,
                           Positions queries) {
    int64_t mark = scratch_mark();
    Matrix p = scores_of(a, kv_head, keys, q, queries);
    advance_softmax(running, p);
    small_product(running->out, AT_B, p, copied_matrix(head_of(a, a->v, a->v_stride, kv_head, keys)), 1, true);
    scratch_release(mark);
}

/* One block of one head's queries. The last blocks see most keys, so they go first. */
static void attend(const void *arguments, int64_t index) {
    const AttentionArgs *a = arguments;
    int64_t blocks = ceil_div(a->longest, QUERIES), block = blocks - 1 - index % blocks;
    int64_t head = index / blocks % a->heads, sequence = index / blocks / a->heads;
    Positions queries = in_block(whole_sequence(a, sequence), QUERIES, block);
    if (queries.count <= 0) return;
    Transpose q = transpose_of(head_of(a, a->q, a->qk_stride, head, queries));
    Running running = {.out = zero_matrix(queries.count, a->head_dim)};
    set_to(running.peak, -FLT_MAX, QUERIES); /* finite, since a query may see nothing of the first keys */
    Positions seen = seen_by(a, queries);
    int64_t kv_head = head / (a->heads / a->kv_heads);
    for (int64_t b = seen.first / KEYS; b * KEYS < seen.first + seen.count; b++)
        attend_to_keys(a, &running, q, kv_head, in_block(seen, KEYS, b), queries);
    for (int64_t i = 0; i < queries.count; i++) {
        scale_by(row_of(running.out, i), 1 / running.sum[i], a->head_dim);
        a->lse[head * a->rows + queries.start + queries.first + i] = running.peak[i] + logf(running.sum[i]);
    }
    store_matrix(head_of(a, a->out, a->heads * a->head_dim, head, queries), running.out);
}

KERNEL(attention, AttentionArgs) {
    int64_t blocks = ceil_div(a->longest, QUERIES);
    parallel_for(attend, a, a->sequences * a->heads * blocks, min64(a->longest, QUERIES) * a->longest * 8);
}

/* A backward task owns the gradients of a span of positions for one key head and its query heads, so no two tasks add
 * to one place. The price is that scores between different spans are computed twice, once by each owner. */
typedef struct {
    int64_t kv_head;
    Positions owned;
    Matrix d_k, d_v; /* (owned.count, head_dim) */
} Span;

typedef struct {
    Positions range;
    Matrix q, d_out, d_q; /* (queries, head_dim) */
    Transpose q_transpose, d_out_transpose;
    float lse[QUERIES];
    float mean[QUERIES]; /* of the gradients of a query's probabilities, weighted by them: d_out · out */
} Queries;

static bool owns(const Span *span, Positions r) { return r.first / SPAN == span->owned.first / SPAN; }

/* Turns scores into probabilities, and the gradients of those into the unscaled scores'. */
WIDE static void softmax_gradient(Matrix scores, Matrix gradients, const Queries *queries, float scale) {
    for (int64_t j = 0; j < scores.rows; j++) {
        float *p = row_of(scores, j), *d = row_of(gradients, j);
        EACH(i, scores.stride) {
            p[i] = exponential(p[i] - queries->lse[i]);
            d[i] = p[i] * (d[i] - queries->mean[i]) * scale;
        }
    }
}

static void backward_block(const AttentionArgs *a, const Span *span, const Queries *queries, Positions keys) {
    int64_t mark = scratch_mark();
    Matrix p = scores_of(a, span->kv_head, keys, queries->q_transpose, queries->range);
    Matrix d = times_transpose(head_of(a, a->v, a->v_stride, span->kv_head, keys), queries->d_out_transpose, 1);
    softmax_gradient(p, d, queries, a->scale);
    if (owns(span, queries->range)) {
        Matrix k = copied_matrix(head_of(a, a->k, a->qk_stride, span->kv_head, keys));
        small_product(queries->d_q, AT_B, d, k, 1, true);
    }
    if (owns(span, keys)) {
        int64_t row = keys.first - span->owned.first;
        small_product(part_of(span->d_v, row, keys.count, 0, a->head_dim), A_B, p, queries->d_out, 1, true);
        small_product(part_of(span->d_k, row, keys.count, 0, a->head_dim), A_B, d, queries->q, 1, true);
    }
    scratch_release(mark);
}

static Queries load_queries(const AttentionArgs *a, int64_t head, Positions range) {
    int64_t width = a->heads * a->head_dim;
    Matrix q = head_of(a, a->q, a->qk_stride, head, range), d_out = head_of(a, a->d_out, width, head, range);
    Queries queries = {.range = range,
                       .q = copied_matrix(q),
                       .d_out = copied_matrix(d_out),
                       .d_q = zero_matrix(range.count, a->head_dim),
                       .q_transpose = transpose_of(q),
                       .d_out_transpose = transpose_of(d_out)};
    Matrix out = load_matrix(head_of(a, a->out, width, head, range));
    for (int64_t i = 0; i < range.count; i++) {
        queries.lse[i] = a->lse[head * a->rows + range.start + range.first + i];
        queries.mean[i] = dot(row_of(queries.d_out, i), row_of(out, i), a->head_dim);
    }
    return queries;
}

static void backward_queries(const AttentionArgs *a, const Span *span, int64_t head, Positions range) {
    Positions seen = seen_by(a, range);
    if (!overlap(seen, span->owned)) return;
    int64_t mark = scratch_mark();
    Queries queries = load_queries(a, head, range);
    for (int64_t b = seen.first / KEYS; b * KEYS < seen.first + seen.count; b++) {
        Positions keys = in_block(seen, KEYS, b);
        if (owns(span, range) || owns(span, keys)) backward_block(a, span, &queries, keys);
    }
    if (owns(span, range)) store_matrix(head_of(a, a->d_q, a->d_stride, head, range), queries.d_q);
    scratch_release(mark);
    progress_tick();
}

static void backward_span(const void *arguments, int64_t index) {
    const AttentionArgs *a = arguments;
    int64_t spans = ceil_div(a->longest, SPAN);
    Positions sequence = whole_sequence(a, index / spans / a->kv_heads);
    Span span = {.kv_head = index / spans % a->kv_heads, .owned = in_block(sequence, SPAN, index % spans)};
    if (span.owned.count <= 0) return;
    span.d_k = zero_matrix(span.owned.count, a->head_dim);
    span.d_v = zero_matrix(span.owned.count, a->head_dim);
    int64_t group = a->heads / a->kv_heads;
    for (int64_t head = span.kv_head * group; head < (span.kv_head + 1) * group; head++)
        for (int64_t b = 0; b * QUERIES < sequence.length; b++)
            backward_queries(a, &span, head, in_block(sequence, QUERIES, b));
    store_matrix(head_of(a, a->d_k, a->d_stride, span.kv_head, span.owned), span.d_k);
    store_matrix(head_of(a, a->d_v, a->d_stride, span.kv_head, span.owned), span.d_v);
}

KERNEL(attention_backward, AttentionArgs) {
    int64_t spans = ceil_div(a->longest, SPAN);
    parallel_for(backward_span, a, a->sequences * a->kv_heads * spans, a->longest * a->longest * 16);
}
