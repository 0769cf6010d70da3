/* The gates on the heads that attention and DeltaNet give out. Each task is one row. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

static int64_t place_of_gate(const GateArgs *a, int64_t row, int64_t head) {
    return row * a->gate_stride + head * a->gate_head_stride;
}

/* What the norm multiplies a head by, before its weight. */
static float factor_of(const GateArgs *a, const float *x) {
    return a->weight ? 1 / sqrtf(dot(x, x, a->head_dim) / (float)a->head_dim + a->epsilon) : 1;
}

static const float *weight_or_ones(const GateArgs *a) {
    return a->weight ? load(a->type, a->weight, 0, a->head_dim) : scratch_filled(a->head_dim, 1);
}

static void gate_row(const void *arguments, int64_t row) {
    const GateArgs *a = arguments;
    const float *weight = weight_or_ones(a);
    for (int64_t head = 0; head < a->heads; head++) {
        int64_t n = a->head_dim, at = (row * a->heads + head) * n;
        const float *x = load(a->type, a->x, at, n), *gate = load(a->type, a->gate, place_of_gate(a, row, head), n);
        float *y = stage(a->type, a->y, at, n), factor = factor_of(a, x);
        EACH(c, n) y[c] = x[c] * factor * weight[c] * sigmoid(gate[c]);
        if (a->silu) EACH(c, n) y[c] *= gate[c];
        store(a->type, a->y, at, y, n);
    }
}

static void gate_backward_row(const void *arguments, int64_t row, float *d_weight) {
    const GateArgs *a = arguments;
    int64_t n = a->head_dim;
    const float *weight = weight_or_ones(a);
    float *open = scratch(n), *slope = scratch(n);
    for (int64_t head = 0; head < a->heads; head++) {
        int64_t at = (row * a->heads + head) * n, gate_at = place_of_gate(a, row, head);
        const float *x = load(a->type, a->x, at, n), *gate = load(a->type, a->gate, gate_at, n);
        const float *d_y = load(a->type, a->d_y, at, n);
        float *d_x = stage(a->type, a->d_x, at, n), *d_gate = stage(a->type, a->d_gate, gate_at, n);
        EACH(c, n) {
            open[c] = sigmoid(gate[c]);
            slope[c] = open[c] * (1 - open[c]);
        }
        if (a->silu) EACH(c, n) {
                slope[c] = fmaf(slope[c], gate[c], open[c]);
                open[c] *= gate[c];
            }
        float factor = factor_of(a, x);
        EACH(c, n) {
            float d_normed = d_y[c] * open[c];
            d_gate[c] = d_y[c] * x[c] * factor * weight[c] * slope[c];
            d_weight[c] = fmaf(d_normed, x[c] * factor, d_weight[c]);
            d_x[c] = d_normed * weight[c];
        }
        if (a->weight) {
            float along = dot(d_x, x, n) * factor * factor / (float)n;
            EACH(c, n) d_x[c] = factor * fmaf(-along, x[c], d_x[c]);
        }
        store(a->type, a->d_x, at, d_x, n);
        store(a->type, a->d_gate, gate_at, d_gate, n);
    }
}

KERNEL(gate, GateArgs) { parallel_for(gate_row, a, a->rows, a->heads * a->head_dim); }

KERNEL(gate_backward, GateArgs) {
    parallel_sum(gate_backward_row, a, a->rows, a->heads * a->head_dim, a->head_dim, a->d_weight, NULL);
}
