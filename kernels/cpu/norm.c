/* Residual sums, norms and RoPE. Each task is one row. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

static float keep_of(const ResidualArgs *a, int64_t row) { return a->keep ? a->keep[row / a->rows_per_keep] : 1; }

WIDE static void residual_row(const void *arguments, int64_t row) {
    const ResidualArgs *a = arguments;
    int64_t n = a->width, at = row * n;
    const float *x = load(a->type, a->x, at, n), *branch = load(a->type, a->branch, at, n);
    const float *scale = a->scale ? load(a->type, a->scale, 0, n) : scratch_filled(n, 1);
    float *sum = stage(a->type, a->sum, at, n), keep = keep_of(a, row);
    EACH(c, n) sum[c] = fmaf(keep * scale[c], branch[c], x[c]);
    store(a->type, a->sum, at, sum, n);
}

WIDE static void residual_backward_row(const void *arguments, int64_t row, float *d_scale) {
    const ResidualArgs *a = arguments;
    int64_t n = a->width, at = row * n;
    const float *d_sum = load(a->type, a->d_sum, at, n);
    const float *scale = a->scale ? load(a->type, a->scale, 0, n) : scratch_filled(n, 1);
    float *d_branch = stage(a->type, a->d_branch, at, n), keep = keep_of(a, row);
    if (a->d_scale) {
        const float *branch = load(a->type, a->branch, at, n);
        EACH(c, n) d_scale[c] = fmaf(keep * branch[c], d_sum[c], d_scale[c]);
    }
    EACH(c, n) d_branch[c] = keep * scale[c] * d_sum[c];
    store(a->type, a->d_branch, at, d_branch, n);
}

KERNEL(residual, ResidualArgs) { parallel_for(residual_row, a, a->rows, a->width); }

KERNEL(residual_backward, ResidualArgs) {
    parallel_sum(residual_backward_row, a, a->rows, a->width, a->width, a->d_scale, NULL);
}

/* Sets unit to x, centred unless `rms`, and scaled to a mean square of 1. Returns the factor. */
static inline float standardize(float *unit, const float *x, int64_t n, float epsilon, bool rms) {
    if (!rms) {
        float mean = total(x, n) / (float)n;
        EACH(c, n) unit[c] = x[c] - mean;
        x = unit;
    }
    float factor = 1 / sqrtf(dot(x, x, n) / (float)n + epsilon);
    EACH(c, n) unit[c] = x[c] * factor;
    return factor;
}

/* The gradient of standardize(x) ⊙ weight. `unit` is scratch, and d_x may be d_y. */
static inline void norm_gradient(float *d_x, float *d_weight, float *unit, const float *d_y, const float *x,
                                 const float *weight, int64_t n, float epsilon, bool rms) {
    float factor = standardize(unit, x, n, epsilon, rms);
    EACH(c, n) {
        d_weight[c] = fmaf(d_y[c], unit[c], d_weight[c]);
        d_x[c] = d_y[c] * weight[c];
    }
    float mean = rms ? 0 : total(d_x, n) / (float)n, along = dot(d_x, unit, n) / (float)n;
    EACH(c, n) d_x[c] = factor * fmaf(-along, unit[c], d_x[c] - mean);
}

static const float *load_gain(Type type, const void *weight, float offset, int64_t n) {
    const float *stored = load(type, weight, 0, n);
    if (offset == 0) return stored;
    float *gain = scratch(n);
    EACH(c, n) gain[c] = stored[c] + offset;
    return gain;
}

WIDE static void norm_row(const void *arguments, int64_t row) {
    const NormArgs *a = arguments;
    int64_t n = a->width, at = row * stride_or(a->stride, n);
    if (a->first) residual_row(a->first, row);
    const float *x = a->first ? load(a->type, a->first->sum, row * n, n) : load(a->type, a->x, at, n);
    const float *weight = load_gain(a->type, a->weight, a->weight_offset, n);
    float *y = stage(a->type, a->y, at, n);
    standardize(y, x, n, a->epsilon, a->rms);
    EACH(c, n) y[c] *= weight[c];
    if (a->bias) add_to(y, load(a->type, a->bias, 0, n), n);
    store(a->type, a->y, at, y, n);
}

WIDE static void norm_backward_row(const void *arguments, int64_t row, float *sums) {
    const NormArgs *a = arguments;
    int64_t n = a->width, at = row * stride_or(a->stride, n);
    const float *d_y = load(a->type, a->d_y, at, n), *x = load(a->type, a->x, at, n);
    if (a->d_bias) add_to(sums + n, d_y, n);
    float *d_x = a->accumulate ? scratch(n) : stage(a->type, a->d_x, at, n);
    norm_gradient(d_x, sums, scratch(n), d_y, x, load_gain(a->type, a->weight, a->weight_offset, n), n, a->epsilon,
                  a->rms);
    if (a->accumulate) add_to(d_x, load(a->type, a->d_x, at, n), n);
    store(a->type, a->d_x, at, d_x, n);
}

KERNEL(norm, NormArgs) { parallel_for(norm_row, a, a->rows, a->width); }

KERNEL(norm_backward, NormArgs) {
    parallel_sum(norm_backward_row, a, a->rows, a->width, a->width, a->d_weight, a->d_bias);
}

/* Turns a head in place, forward (direction 1) or back (-1). */
static inline void turn(const RopeArgs *a, float *x, int64_t row, float direction) {
    const float *cos_sin = a->cos_sin + (a->positions ? a->positions[row] : row) * a->rotary_dim;
    int64_t half = a->rotary_dim / 2;
    EACH(j, half) {
        float cosine = cos_sin[j], sine = direction * cos_sin[half + j], low = x[j], high = x[half + j];
        x[j] = fmaf(low, cosine, -high * sine);
        x[half + j] = fmaf(high, cosine, low * sine);
    }
}

/* The heads of k are numbered on from those of q. */
static int64_t place_in_qkv(const RopeArgs *a, int64_t row, int64_t head) {
    int64_t gates = a->gated ? a->heads : 0;
    return (row * (a->heads + gates + 2 * a->kv_heads) + head + min64(head, gates)) * a->head_dim;
}

WIDE static void rope_row(const void *arguments, int64_t row) {
    const RopeArgs *a = arguments;
    int64_t d = a->head_dim, n = (a->heads + a->kv_heads) * d;
    const float *q_weight = a->q_weight ? load_gain(a->type, a->q_weight, a->weight_offset, d) : NULL;
    const float *k_weight = a->k_weight ? load_gain(a->type, a->k_weight, a->weight_offset, d) : NULL;
    float *qk = stage(a->type, a->qk, row * n, n);
    for (int64_t head = 0; head < a->heads + a->kv_heads; head++) {
        const float *x = load(a->type, a->qkv, place_in_qkv(a, row, head), d);
        const float *weight = head < a->heads ? q_weight : k_weight;
        float *y = qk + head * d;
        if (weight) {
            standardize(y, x, d, a->epsilon, true);
            EACH(c, d) y[c] *= weight[c];
        } else {
            memcpy(y, x, d * sizeof *y);
        }
        turn(a, y, row, 1);
    }
    store(a->type, a->qk, row * n, qk, n);
}

WIDE static void rope_backward_row(const void *arguments, int64_t row, float *sums) {
    const RopeArgs *a = arguments;
    int64_t d = a->head_dim;
    const float *q_weight = a->q_weight ? load_gain(a->type, a->q_weight, a->weight_offset, d) : NULL;
    const float *k_weight = a->k_weight ? load_gain(a->type, a->k_weight, a->weight_offset, d) : NULL;
    float *gradient = scratch(d), *unit = scratch(d);
    for (int64_t head = 0; head < a->heads + a->kv_heads; head++) {
        bool is_key = head >= a->heads;
        int64_t at = place_in_qkv(a, row, head);
        const float *given = a->gated && !is_key ? load(a->type, a->d_q, place_in_qkv(a, row, 0) + head * d, d)
                                                 : load(a->type, a->d_qkv, at, d);
        memcpy(gradient, given, d * sizeof *given);
        turn(a, gradient, row, -1);
        if (a->q_weight)
            norm_gradient(gradient, is_key ? sums + d : sums, unit, gradient, load(a->type, a->qkv, at, d),
                          is_key ? k_weight : q_weight, d, a->epsilon, true);
        store(a->type, a->d_qkv, at, gradient, d);
    }
}

KERNEL(rope, RopeArgs) { parallel_for(rope_row, a, a->rows, (a->heads + a->kv_heads) * a->head_dim); }

KERNEL(rope_backward, RopeArgs) {
    parallel_sum(rope_backward_row, a, a->rows, (a->heads + a->kv_heads) * a->head_dim, a->head_dim, a->d_q_weight,
                 a->d_k_weight);
}
