/* Residual sums, norms and RoPE. */
#include "tests/kernels/harness.h"

typedef struct {
    int64_t rows, width, rows_per_keep; /* 0 keeps all */
    bool scale, in_place;
} ResidualShape;

typedef struct {
    ResidualArgs a;
    Tensor *x, *branch, *scale, *keep, *sum;
} ResidualCase;

static ResidualCase make_residual(ResidualShape s) {
    ResidualCase t = {.a = {.type = tested_type(), .rows = s.rows, .width = s.width, .rows_per_keep = s.rows_per_keep}};
    t.x = input(t.a.type, s.rows, s.width, 0);
    t.branch = input(t.a.type, s.rows, s.width, 0);
    t.scale = input(t.a.type, 1, s.width, 0);
    t.keep = input(TYPE_F32, 1, s.rows_per_keep ? s.rows / s.rows_per_keep : 0, 0);
    if (t.keep->count > 1) set(t.keep, t.keep->count - 1, 0);
    t.sum = s.in_place ? t.x : output(t.a.type, s.rows * s.width);
    t.a.x = t.x->device;
    t.a.branch = t.branch->device;
    t.a.sum = t.sum->device;
    t.a.scale = s.scale ? t.scale->device : NULL;
    t.a.keep = s.rows_per_keep ? t.keep->device : NULL;
    return t;
}

static double keep_at(const ResidualCase *t, int64_t i) {
    return t->a.keep ? t->keep->in[i / t->a.width / t->a.rows_per_keep] : 1;
}

static double scale_at(const ResidualCase *t, int64_t i) { return t->a.scale ? t->scale->in[i % t->a.width] : 1; }

static void residual_forward(const void *tensors, double *sum) {
    const ResidualCase *t = tensors;
    for (int64_t i = 0; i < t->x->count; i++) sum[i] = t->x->in[i] + keep_at(t, i) * scale_at(t, i) * t->branch->in[i];
}

static void check_residual(ResidualShape s) {
    ResidualCase t = make_residual(s);
    RUN(residual, &t.a);
    residual_forward(&t, t.sum->want);
    verify();
    Tensor *d_sum = input(t.a.type, s.rows, s.width, 0), *d_branch = output(t.a.type, s.rows * s.width);
    Tensor *d_scale = input(TYPE_F32, 1, s.width, 0);
    t.a.d_sum = d_sum->device;
    t.a.d_branch = d_branch->device;
    t.a.d_scale = s.scale ? d_scale->device : NULL;
    RUN(residual_backward, &t.a);
    for (int64_t i = 0; i < d_sum->count; i++) {
        d_branch->want[i] = keep_at(&t, i) * scale_at(&t, i) * d_sum->in[i];
        if (s.scale) d_scale->want[i % s.width] += keep_at(&t, i) * t.branch->in[i] * d_sum->in[i];
    }
    verify();
    verify_slope(residual_forward, &t, d_sum, t.branch, d_branch, false);
    verify_slope(residual_forward, &t, d_sum, t.scale, d_scale, true);
}

KERNEL_TEST(residual) {
    static const ResidualShape shapes[] = {
        {.rows = 9, .width = 13, .rows_per_keep = 3, .scale = true},
        {.rows = 260, .width = 136, .rows_per_keep = 65, .scale = true, .in_place = true},
        {.rows = 7, .width = 64, .rows_per_keep = 0, .in_place = true},
        {.rows = 1, .width = 1, .rows_per_keep = 1},
        {.rows = 0, .width = 8, .rows_per_keep = 1, .scale = true},
    };
    CHECK_SHAPES(check_residual, shapes);
}

typedef struct {
    double mean, factor;
} Statistics;

static Statistics statistics_of(const double *x, int64_t n, double epsilon, bool rms) {
    double mean = 0, variance = 0;
    for (int64_t c = 0; c < n && !rms; c++) mean += x[c] / (double)n;
    for (int64_t c = 0; c < n; c++) variance += (x[c] - mean) * (x[c] - mean) / (double)n;
    return (Statistics){mean, 1 / sqrt(variance + epsilon)};
}

/* One row's gradient: adds to d_x and to d_weight. */
static void norm_gradient(double *d_x, double *d_weight, const double *d_y, const double *x, const double *weight,
                          double offset, int64_t n, double epsilon, bool rms) {
    Statistics s = statistics_of(x, n, epsilon, rms);
    double mean = 0, along = 0;
    for (int64_t c = 0; c < n; c++) {
        mean += rms ? 0 : d_y[c] * (weight[c] + offset) / (double)n;
        along += d_y[c] * (weight[c] + offset) * (x[c] - s.mean) * s.factor / (double)n;
    }
    for (int64_t c = 0; c < n; c++) {
        double unit = (x[c] - s.mean) * s.factor;
        if (d_weight) d_weight[c] += d_y[c] * unit;
        d_x[c] += s.factor * (d_y[c] * (weight[c] + offset) - mean - unit * along);
    }
}

typedef struct {
    NormArgs a;
    bool fused, in_place, frozen;
    double offset; /* of x, which a variance taken in one pass would not survive */
} NormShape;

typedef struct {
    NormArgs a;
    int64_t stride;
    Tensor *x, *weight, *bias;
    const double *x_values;
} NormCase;

static void norm_forward(const void *tensors, double *y) {
    const NormCase *t = tensors;
    for (int64_t at = 0; at < t->a.rows * t->stride; at += t->stride) {
        Statistics s = statistics_of(t->x_values + at, t->a.width, t->a.epsilon, t->a.rms);
        for (int64_t c = 0; c < t->a.width; c++)
            y[at + c] = (t->x_values[at + c] - s.mean) * s.factor * (t->weight->in[c] + t->a.weight_offset) +
                        (t->a.rms ? 0 : t->bias->in[c]);
    }
}

static void check_norm_backward(NormCase *t, NormShape s) {
    NormArgs *a = &t->a;
    Tensor *d_y = input(a->type, a->rows, a->width, a->stride);
    Tensor *d_x = s.in_place ? d_y : input_or_output(a->accumulate, a->type, a->rows, a->width, a->stride);
    Tensor *d_weight = input(TYPE_F32, 1, a->width, 0), *d_bias = input(TYPE_F32, 1, a->width, 0);
    a->first = NULL;
    a->d_y = d_y->device;
    a->d_x = d_x->device;
    t->x_values = t->x->in;
    a->d_weight = s.frozen ? NULL : d_weight->device;
    a->d_bias = s.frozen || a->rms ? NULL : d_bias->device;
    RUN(norm_backward, a);
    for (int64_t at = 0; at < a->rows * t->stride; at += t->stride) {
        if (!a->accumulate) memset(d_x->want + at, 0, a->width * sizeof(double));
        norm_gradient(d_x->want + at, s.frozen ? NULL : d_weight->want, d_y->in + at, t->x->in + at, t->weight->in,
                      a->weight_offset, a->width, a->epsilon, a->rms);
        for (int64_t c = 0; c < a->width && a->d_bias; c++) d_bias->want[c] += d_y->in[at + c];
    }
    verify();
    verify_slope(norm_forward, t, d_y, t->x, d_x, a->accumulate);
    if (a->d_weight) verify_slope(norm_forward, t, d_y, t->weight, d_weight, true);
    if (a->d_bias) verify_slope(norm_forward, t, d_y, t->bias, d_bias, true);
}

static void check_norm(NormShape s) {
    NormCase t = {.a = s.a, .stride = s.a.stride ? s.a.stride : s.a.width};
    NormArgs *a = &t.a;
    ResidualCase first = make_residual((ResidualShape){.rows = s.fused ? a->rows : 0,
                                                       .width = a->width,
                                                       .rows_per_keep = !a->rms,
                                                       .scale = !a->rms,
                                                       .in_place = a->rms});
    a->type = tested_type();
    a->epsilon = 1e-3f;
    a->first = s.fused ? &first.a : NULL;
    t.x = s.fused ? first.sum : input(a->type, a->rows, a->width, a->stride);
    if (s.offset) multiply_input(t.x, 1, s.offset);
    t.weight = input(a->type, 1, a->width, 0);
    t.bias = input(a->type, 1, a->width, 0);
    Tensor *y = output(a->type, a->rows * t.stride);
    a->x = t.x->device;
    a->y = y->device;
    a->weight = t.weight->device;
    a->bias = a->rms ? NULL : t.bias->device;
    RUN(norm, a);
    residual_forward(&first, first.sum->want);
    t.x_values = t.x->got; /* the norm is of the rounded sum, as backward will see it */
    norm_forward(&t, y->want);
    verify();
    check_norm_backward(&t, s);
}

KERNEL_TEST(norm) {
    static const NormShape shapes[] = {
        {.a = {.rows = 5, .width = 37, .stride = 41, .accumulate = true}},
        {.a = {.rows = 270, .width = 136, .rms = true, .accumulate = true}, .fused = true},
        {.a = {.rows = 33, .width = 64}, .fused = true, .in_place = true},
        {.a = {.rows = 9, .width = 48, .stride = 144, .rms = true}, .in_place = true},
        {.a = {.rows = 3, .width = 3200, .rms = true}, .frozen = true},
        {.a = {.rows = 6, .width = 75, .weight_offset = 1, .rms = true}, .fused = true},
        {.a = {.rows = 2, .width = 12800}},
        {.a = {.rows = 4, .width = 256}, .offset = 12},
        {.a = {.rows = 1, .width = 3}, .fused = true},
        {.a = {.rows = 0, .width = 8}, .fused = true},
    };
    CHECK_SHAPES(check_norm, shapes);
}

typedef struct {
    RopeArgs a;
    bool normed, frozen, in_order;
} RopeShape;

enum { POSITIONS = 11, MOST_ROPE_ROWS = 160, WIDEST_HEAD = 256 };

typedef struct {
    RopeArgs a;
    int64_t qk_stride; /* of the reference's result */
    int64_t gates;     /* heads of them in a row of qkv */
    Tensor *qkv, *weights[2], *cos_sin;
    int32_t positions[MOST_ROPE_ROWS];
} RopeCase;

static void turn(const RopeCase *t, double *y, const double *x, int64_t row, double direction) {
    int64_t half = t->a.rotary_dim / 2;
    const double *cosines = t->cos_sin->in + t->positions[row] * t->a.rotary_dim, *sines = cosines + half;
    memcpy(y, x, t->a.head_dim * sizeof *x);
    for (int64_t j = 0; j < half; j++) {
        y[j] = x[j] * cosines[j] - direction * x[j + half] * sines[j];
        y[j + half] = x[j + half] * cosines[j] + direction * x[j] * sines[j];
    }
}

static int64_t head_in_qkv(const RopeCase *t, int64_t row, int64_t head) {
    int64_t before = head < t->gates ? 2 * head : t->gates + head;
    return (row * (t->a.heads + t->gates + 2 * t->a.kv_heads) + before) * t->a.head_dim;
}

static void rope_forward(const void *tensors, double *qk) {
    const RopeCase *t = tensors;
    int64_t d = t->a.head_dim;
    for (int64_t r = 0; r < t->a.rows; r++)
        for (int64_t head = 0; head < t->a.heads + t->a.kv_heads; head++) {
            const double *x = t->qkv->in + head_in_qkv(t, r, head);
            double normed[WIDEST_HEAD] = {0}, factor = statistics_of(x, d, t->a.epsilon, true).factor;
            for (int64_t c = 0; c < d; c++)
                normed[c] = x[c] * factor * (t->weights[head >= t->a.heads]->in[c] + t->a.weight_offset);
            turn(t, qk + r * t->qk_stride + head * d, t->a.q_weight ? normed : x, r, 1);
        }
}

static void check_rope_backward(RopeCase *t, bool frozen) {
    RopeArgs *a = &t->a;
    int64_t d = a->head_dim, used = (a->heads + t->gates + a->kv_heads) * d, width = used + a->kv_heads * d;
    Tensor *d_qkv = input(a->type, a->rows, used, width);
    Tensor *d_weights[] = {input(TYPE_F32, 1, d, 0), input(TYPE_F32, 1, d, 0)};
    Tensor *d_q = input(a->type, a->rows, t->gates * d, width);
    a->d_qkv = d_qkv->device;
    a->d_q = d_q->device;
    t->qk_stride = width;
    if (a->q_weight && !frozen) {
        a->d_q_weight = d_weights[0]->device;
        a->d_k_weight = d_weights[1]->device;
    }
    RUN(rope_backward, a);
    for (int64_t r = 0; r < a->rows; r++)
        for (int64_t head = 0; head < a->heads + a->kv_heads; head++) {
            int64_t at = head_in_qkv(t, r, head);
            const double *given = head < t->gates ? d_q->in + r * width + head * d : d_qkv->in + at;
            double turned[WIDEST_HEAD] = {0};
            bool key = head >= a->heads;
            memset(d_qkv->want + at, 0, d * sizeof(double));
            turn(t, a->q_weight ? turned : d_qkv->want + at, given, r, -1);
            if (a->q_weight)
                norm_gradient(d_qkv->want + at, frozen ? NULL : d_weights[key]->want, turned, t->qkv->in + at,
                              t->weights[key]->in, a->weight_offset, d, a->epsilon, true);
        }
    verify();
    if (a->gated) return; /* the slopes need the result's gradient in one tensor */
    verify_slope(rope_forward, t, d_qkv, t->qkv, d_qkv, false);
    for (int i = 0; i < 2 && !frozen; i++) verify_slope(rope_forward, t, d_qkv, t->weights[i], d_weights[i], true);
}

static void check_rope(RopeShape s) {
    RopeCase t = {.a = s.a, .qk_stride = (s.a.heads + s.a.kv_heads) * s.a.head_dim};
    RopeArgs *a = &t.a;
    a->type = tested_type();
    a->epsilon = 1e-3f;
    if (!a->rotary_dim) a->rotary_dim = a->head_dim;
    t.gates = a->gated ? a->heads : 0;
    t.qkv = input(a->type, a->rows, t.qk_stride + (t.gates + a->kv_heads) * a->head_dim, 0);
    for (int i = 0; i < 2; i++) t.weights[i] = input(a->type, 1, a->head_dim, 0);
    t.cos_sin = input(TYPE_F32, POSITIONS, a->rotary_dim, 0);
    for (int64_t r = 0; r < a->rows; r++) t.positions[r] = s.in_order ? r : below(POSITIONS);
    Tensor *qk = output(a->type, a->rows * t.qk_stride);
    a->qk = qk->device;
    a->qkv = t.qkv->device;
    a->cos_sin = t.cos_sin->device;
    if (!s.in_order) a->positions = bytes(t.positions, 4 * a->rows)->device;
    if (s.normed) {
        a->q_weight = t.weights[0]->device;
        a->k_weight = t.weights[1]->device;
    }
    RUN(rope, a);
    rope_forward(&t, qk->want);
    verify();
    check_rope_backward(&t, s.frozen);
}

KERNEL_TEST(rope) {
    static const RopeShape shapes[] = {
        {.a = {.rows = 5, .heads = 3, .kv_heads = 1, .head_dim = 10}, .normed = true},
        {.a = {.rows = 131, .heads = 4, .kv_heads = 2, .head_dim = 64}, .normed = true},
        {.a = {.rows = 9, .heads = 2, .kv_heads = 2, .head_dim = 128}, .normed = true, .frozen = true},
        {.a = {.rows = 21, .heads = 2, .kv_heads = 1, .head_dim = 256, .weight_offset = 1}, .normed = true},
        {.a = {.rows = 19, .heads = 4, .kv_heads = 2, .head_dim = 256, .rotary_dim = 64, .gated = true},
         .normed = true},
        {.a = {.rows = 6, .heads = 2, .kv_heads = 1, .head_dim = 40, .rotary_dim = 10}, .normed = true},
        {.a = {.rows = 9, .heads = 7, .kv_heads = 1, .head_dim = 64}},
        {.a = {.rows = POSITIONS, .heads = 2, .kv_heads = 2, .head_dim = 72}, .in_order = true},
        {.a = {.rows = 1, .heads = 1, .kv_heads = 1, .head_dim = 2}},
        {.a = {.rows = 0, .heads = 2, .kv_heads = 1, .head_dim = 64}, .normed = true},
    };
    CHECK_SHAPES(check_rope, shapes);
}
