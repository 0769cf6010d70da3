/* DeltaNet's short convolution. A task walks one head of one sequence. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

typedef struct {
    const ConvolutionArgs *a;
    int64_t start, length, column;
    Matrix taps;  /* (TAPS, head_dim) */
    float *zeros; /* (head_dim) */
} Walk;

static Walk begin_walk(const ConvolutionArgs *a, int64_t index) {
    int64_t sequence = index / a->heads, d = a->head_dim;
    Walk w = {.a = a,
              .start = a->starts[sequence],
              .length = a->starts[sequence + 1] - a->starts[sequence],
              .column = index % a->heads * d,
              .taps = scratch_matrix(TAPS, d),
              .zeros = scratch_filled(d, 0)};
    const float *weight = load(a->type, a->weight, w.column * TAPS, d * TAPS);
    for (int j = 0; j < TAPS; j++) EACH(c, d) row_of(w.taps, j)[c] = weight[c * TAPS + j];
    return w;
}

static int64_t place_of(const Walk *w, int64_t t) { return (w->start + t) * w->a->stride + w->column; }

/* One row before SiLU, and the rows of x that it came from. */
static float *convolve(const Walk *w, int64_t t, const float *x[TAPS]) {
    const ConvolutionArgs *a = w->a;
    float *sum = scratch_filled(a->head_dim, 0);
    for (int j = 0; j < TAPS; j++) {
        int64_t source = t - (TAPS - 1) + j;
        x[j] = source < 0 ? w->zeros : load(a->type, a->x, place_of(w, source), a->head_dim);
        add_products(sum, row_of(w->taps, j), x[j], a->head_dim);
    }
    return sum;
}

static float inverse_length(const float *x, int64_t n) { return 1 / sqrtf(dot(x, x, n) + L2_EPSILON); }

static void walk_forward(const void *arguments, int64_t index) {
    const ConvolutionArgs *a = arguments;
    Walk w = begin_walk(a, index);
    int64_t d = a->head_dim, mark = scratch_mark();
    for (int64_t t = 0; t < w.length; t++) {
        const float *x[TAPS], *sum = convolve(&w, t, x);
        float *y = stage(a->type, a->y, place_of(&w, t), d);
        EACH(c, d) y[c] = sum[c] * sigmoid(sum[c]);
        if (a->length) scale_by(y, a->length * inverse_length(y, d), d);
        store(a->type, a->y, place_of(&w, t), y, d);
        scratch_release(mark);
    }
}

static void gradient_of_sum(const ConvolutionArgs *a, float *d_sum, const float *sum, const float *d_y) {
    int64_t d = a->head_dim;
    float *open = scratch(d), *silu = scratch(d), factor = 1, along = 0;
    EACH(c, d) {
        open[c] = sigmoid(sum[c]);
        silu[c] = sum[c] * open[c];
    }
    if (a->length) {
        float inverse = inverse_length(silu, d);
        factor = a->length * inverse;
        along = dot(silu, d_y, d) * inverse * inverse;
    }
    EACH(c, d) d_sum[c] = factor * fmaf(-along, silu[c], d_y[c]) * fmaf(silu[c], 1 - open[c], open[c]);
}

/* From the last row to the first, since a row of x gets its gradient from the sums of TAPS rows from its own on. */
static void walk_backward(const void *arguments, int64_t index, float *d_weight) {
    const ConvolutionArgs *a = arguments;
    Walk w = begin_walk(a, index);
    int64_t d = a->head_dim;
    Matrix d_sums = zero_matrix(TAPS, d), d_taps = zero_matrix(TAPS, d); /* row t is at t % TAPS of d_sums */
    int64_t mark = scratch_mark();
    for (int64_t t = w.length - 1; t >= 0; t--) {
        const float *x[TAPS], *sum = convolve(&w, t, x);
        float *d_sum = row_of(d_sums, t % TAPS), *d_x = scratch_filled(d, 0);
        gradient_of_sum(a, d_sum, sum, load(a->type, a->d_y, place_of(&w, t), d));
        for (int j = 0; j < TAPS; j++) {
            add_products(d_x, row_of(w.taps, j), row_of(d_sums, (t + TAPS - 1 - j) % TAPS), d);
            add_products(row_of(d_taps, j), d_sum, x[j], d);
        }
        store(a->type, a->d_x, place_of(&w, t), d_x, d);
        scratch_release(mark);
    }
    for (int j = 0; j < TAPS; j++) EACH(c, d) d_weight[(w.column + c) * TAPS + j] += row_of(d_taps, j)[c];
}

static int64_t task_cost(const ConvolutionArgs *a) { return a->rows / max64(a->sequences, 1) * a->head_dim * TAPS; }

KERNEL(convolution, ConvolutionArgs) { parallel_for(walk_forward, a, a->sequences * a->heads, task_cost(a)); }

KERNEL(convolution_backward, ConvolutionArgs) {
    parallel_sum(walk_backward, a, a->sequences * a->heads, task_cost(a), a->heads * a->head_dim * TAPS, a->d_weight,
                 NULL);
}
