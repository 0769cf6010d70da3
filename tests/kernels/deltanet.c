/* DeltaNet's convolution, its delta rule and the gates. The rule's reference goes token by token, with no chunks. */
#include "base/memory.h"
#include "tests/kernels/harness.h"

enum { MOST_SEQUENCES = 6 };

typedef struct {
    int64_t key_heads, heads, head_dim, sequences, lengths[MOST_SEQUENCES];
    double length;   /* of the convolution's heads */
    double log_rate; /* is added to a_log */
    double b_size;   /* multiplies the gates, if it is not 0 */
    bool frozen;     /* the parameters get no gradient */
} Shape;

typedef struct {
    int32_t starts[MOST_SEQUENCES + 1];
    int64_t rows;
} Sequences;

static Sequences sequences_of(Shape s) {
    Sequences q = {0};
    for (int i = 0; i < s.sequences; i++) {
        q.rows += s.lengths[i];
        q.starts[i + 1] = q.rows;
    }
    return q;
}

static int64_t start_of(const Sequences *q, int64_t row) {
    int s = 0;
    while (q->starts[s + 1] <= row) s++;
    return q->starts[s];
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double silu_slope(double x) { return sigmoid(x) * (1 + x * (1 - sigmoid(x))); }

static double dot(const double *x, const double *y, int64_t n) {
    double sum = 0;
    for (int64_t i = 0; i < n; i++) sum += x[i] * y[i];
    return sum;
}

/* The convolution */

typedef struct {
    ConvolutionArgs a;
    Sequences sequences;
    Tensor *x, *weight;
} Convolution;

/* One head of one row, before and after SiLU. */
static void convolve(const Convolution *t, int64_t row, int64_t head, double *sum, double *silu) {
    for (int64_t c = 0, channel = head * t->a.head_dim; c < t->a.head_dim; c++, channel++) {
        sum[c] = 0;
        for (int64_t j = 0, source = row - (TAPS - 1); j < TAPS; j++, source++)
            if (source >= start_of(&t->sequences, row))
                sum[c] += t->weight->in[channel * TAPS + j] * t->x->in[source * t->a.stride + channel];
        silu[c] = sum[c] * sigmoid(sum[c]);
    }
}

static void convolution_forward(const void *tensors, double *y) {
    const Convolution *t = tensors;
    int64_t d = t->a.head_dim;
    double *sum = NEW(double, d);
    for (int64_t row = 0; row < t->a.rows; row++)
        for (int64_t head = 0; head < t->a.heads; head++) {
            double *out = y + row * t->a.stride + head * d;
            convolve(t, row, head, sum, out);
            double factor = t->a.length ? t->a.length / sqrt(dot(out, out, d) + 1e-6) : 1;
            for (int64_t c = 0; c < d; c++) out[c] *= factor;
        }
    free(sum);
}

static void convolution_backward(const Convolution *t, const double *d_y, double *d_x, double *d_weight) {
    int64_t d = t->a.head_dim;
    double *sum = NEW(double, 2 * d), *silu = sum + d;
    for (int64_t row = 0; row < t->a.rows; row++)
        for (int64_t head = 0; head < t->a.heads; head++) {
            const double *d_out = d_y + row * t->a.stride + head * d;
            convolve(t, row, head, sum, silu);
            double square = dot(silu, silu, d) + 1e-6, along = dot(silu, d_out, d) / square;
            for (int64_t c = 0, channel = head * d; c < d; c++, channel++) {
                double d_silu = t->a.length ? t->a.length / sqrt(square) * (d_out[c] - along * silu[c]) : d_out[c];
                d_x[row * t->a.stride + channel] = 0;
                for (int64_t j = 0, source = row - (TAPS - 1); j < TAPS; j++, source++) {
                    if (source < start_of(&t->sequences, row)) continue;
                    int64_t at = source * t->a.stride + channel;
                    d_x[at] += d_silu * silu_slope(sum[c]) * t->weight->in[channel * TAPS + j];
                    if (t->a.d_weight) d_weight[channel * TAPS + j] += d_silu * silu_slope(sum[c]) * t->x->in[at];
                }
            }
        }
    free(sum);
}

static void check_convolution(Shape s) {
    Type type = tested_type();
    Convolution t = {.sequences = sequences_of(s)};
    int64_t rows = t.sequences.rows, width = s.heads * s.head_dim, stride = width + 8;
    t.x = input(type, rows, width, stride);
    t.weight = input(type, width, TAPS, 0);
    Tensor *y = output(type, rows * stride), *d_y = input(type, rows, width, stride);
    Tensor *d_x = output(type, rows * stride), *d_weight = input(TYPE_F32, width, TAPS, 0);
    t.a = (ConvolutionArgs){.type = type,
                            .y = y->device,
                            .d_x = d_x->device,
                            .x = t.x->device,
                            .d_y = d_y->device,
                            .weight = t.weight->device,
                            .d_weight = s.frozen ? NULL : d_weight->device,
                            .starts = bytes(t.sequences.starts, 4 * (s.sequences + 1))->device,
                            .rows = rows,
                            .sequences = s.sequences,
                            .heads = s.heads,
                            .head_dim = s.head_dim,
                            .stride = stride,
                            .length = (float)s.length};
    RUN(convolution, &t.a);
    convolution_forward(&t, y->want);
    verify();
    RUN(convolution_backward, &t.a);
    convolution_backward(&t, d_y->in, d_x->want, d_weight->want);
    verify();
    verify_slope(convolution_forward, &t, d_y, t.x, d_x, false);
    if (!s.frozen) verify_slope(convolution_forward, &t, d_y, t.weight, d_weight, true);
}

KERNEL_TEST(convolution) {
    static const Shape shapes[] = {
        {.heads = 2, .head_dim = 128, .sequences = 2, .lengths = {7, 3}, .length = 1},
        {.heads = 1, .head_dim = 128, .sequences = 6, .lengths = {131, 1, 0, 64, 2, 66}, .length = 0.25},
        {.heads = 3, .head_dim = 128, .sequences = 2, .lengths = {65, 20}},
        {.heads = 1, .head_dim = 128, .sequences = 1, .lengths = {1}, .length = 1, .frozen = true},
        {.heads = 1, .head_dim = 128},
    };
    static const Shape any_head[] = {{.heads = 3, .head_dim = 5, .sequences = 2, .lengths = {9, 4}, .length = 1}};
    CHECK_SHAPES(check_convolution, shapes);
    if (on_cpu()) CHECK_SHAPES(check_convolution, any_head);
}

/* The delta rule */

typedef struct {
    DeltaRuleArgs a;
    Sequences sequences;
    Tensor *qkv, *gates, *a_log, *dt_bias;
    Tensor *d_out, *d_qkv, *d_gates, *d_a_log, *d_dt_bias;
} Rule;

/* One value head of one row. Places are indices into the tensors. */
typedef struct {
    int64_t q, k, v, out, b, a;
    double beta, g, slope;
} Token;

static Token token_at(const Rule *t, int64_t row, int64_t head) {
    const DeltaRuleArgs *a = &t->a;
    int64_t d = a->head_dim, first = row * (2 * a->key_heads + a->heads), key_head = head / (a->heads / a->key_heads);
    Token token = {.q = (first + key_head) * d,
                   .k = (first + a->key_heads + key_head) * d,
                   .v = (first + 2 * a->key_heads + head) * d,
                   .out = (row * a->heads + head) * d,
                   .b = 2 * row * a->heads + head,
                   .a = (2 * row + 1) * a->heads + head};
    double step = t->gates->in[token.a] + t->dt_bias->in[head], rate = -exp(t->a_log->in[head]);
    token.beta = sigmoid(t->gates->in[token.b]);
    token.g = rate * log1p(exp(step));
    token.slope = rate * sigmoid(step);
    return token;
}

/* Every row's state, as (rows, value, key), and what the token found missing in it, as (rows, value). */
typedef struct {
    double *states, *missing;
} History;

static History run_head(const Rule *t, int64_t head) {
    int64_t d = t->a.head_dim;
    History h = {NEW(double, t->a.rows *d *d), NEW(double, t->a.rows *d)};
    for (int64_t row = 0; row < t->a.rows; row++) {
        Token token = token_at(t, row, head);
        const double *k = t->qkv->in + token.k, decay = exp(token.g);
        bool is_first = row == start_of(&t->sequences, row);
        for (int64_t value = 0; value < d; value++) {
            double *column = h.states + (row * d + value) * d, *missing = h.missing + row * d + value;
            for (int64_t key = 0; key < d; key++) column[key] = is_first ? 0 : decay * column[key - d * d];
            *missing = t->qkv->in[token.v + value] - dot(k, column, d);
            for (int64_t key = 0; key < d; key++) column[key] += k[key] * token.beta * *missing;
        }
    }
    return h;
}

static void forget(History h) {
    free(h.states);
    free(h.missing);
}

static void rule_forward(const void *tensors, double *out) {
    const Rule *t = tensors;
    for (int64_t head = 0, d = t->a.head_dim; head < t->a.heads; head++) {
        History h = run_head(t, head);
        for (int64_t row = 0; row < t->a.rows; row++) {
            Token token = token_at(t, row, head);
            for (int64_t value = 0; value < d; value++)
                out[token.out + value] = dot(t->qkv->in + token.q, h.states + (row * d + value) * d, d);
        }
        forget(h);
    }
}

/* Turns d_state from the gradient of the row's state, less its own output's share, into that of the row before. */
static void token_backward(const Rule *t, History h, int64_t row, int64_t head, double *d_state) {
    int64_t d = t->a.head_dim;
    Token token = token_at(t, row, head);
    const double *q = t->qkv->in + token.q, *k = t->qkv->in + token.k;
    double *d_qkv = t->d_qkv->want, d_beta = 0, d_g = 0, decay = exp(token.g);
    bool is_first = row == start_of(&t->sequences, row);
    for (int64_t value = 0; value < d; value++) {
        const double *column = h.states + (row * d + value) * d;
        double *d_column = d_state + value * d, missing = h.missing[row * d + value];
        double d_out = t->d_out->in[token.out + value];
        for (int64_t key = 0; key < d; key++) d_column[key] += q[key] * d_out;
        double d_update = dot(k, d_column, d), d_v = token.beta * d_update;
        d_qkv[token.v + value] = d_v;
        d_beta += d_update * missing;
        for (int64_t key = 0; key < d; key++) {
            double decayed = is_first ? 0 : decay * column[key - d * d], d_decayed = d_column[key] - k[key] * d_v;
            d_qkv[token.q + key] += column[key] * d_out;
            d_qkv[token.k + key] += d_column[key] * token.beta * missing - decayed * d_v;
            d_g += is_first ? 0 : d_decayed * decayed;
            d_column[key] = is_first ? 0 : decay * d_decayed;
        }
    }
    t->d_gates->want[token.b] = d_beta * token.beta * (1 - token.beta);
    t->d_gates->want[token.a] = d_g * token.slope;
    if (t->a.d_a_log) t->d_a_log->want[head] += d_g * token.g;
    if (t->a.d_dt_bias) t->d_dt_bias->want[head] += d_g * token.slope;
}

static void rule_backward(const Rule *t) {
    memset(t->d_qkv->want, 0, t->d_qkv->count * sizeof(double));
    for (int64_t head = 0, d = t->a.head_dim; head < t->a.heads; head++) {
        History h = run_head(t, head);
        double *d_state = NEW(double, (d * d));
        for (int64_t row = t->a.rows - 1; row >= 0; row--) token_backward(t, h, row, head, d_state);
        free(d_state);
        forget(h);
    }
}

/* Queries and keys are about 1 long, and alike, so that the tokens' updates bear on each other. */
static Tensor *draw_qkv(const DeltaRuleArgs *a) {
    int64_t d = a->head_dim, width = (2 * a->key_heads + a->heads) * d;
    Tensor *qkv = input(a->type, a->rows, width, 0);
    multiply_input(qkv, 0.85 / sqrt(d), 0.5 / sqrt(d));
    for (int64_t i = 0; i < qkv->count && !poisoned(); i++)
        if (i % width >= 2 * a->key_heads * d) set(qkv, i, 3.4 * uniform() - 1.7);
    return qkv;
}

static Tensor *own_array(int64_t count, Type type) { return bytes(NULL, count * type_bytes(type)); }

/* In bf16 the saved states are rounded, and on tensor cores so is each factor of a product. */
static void allow_rounding(Tensor *t) { t->slack = tested_type() == TYPE_BF16 ? 0x1p-7 : 1e-5; }

/* A head's parameter sums terms of either sign over the rows, so its error goes by their sizes and not by its own. */
static void allow_for_cancelling(const Rule *t, Tensor *sums) {
    double sizes = 0, largest = 1;
    for (int64_t head = 0; head < t->a.heads && t->a.d_a_log; head++) {
        sums->want[head] += 1e-12; /* a sum of 0 may be off too, which `verify` allows only where something is added */
        largest = fmax(largest, fabs(sums->want[head]));
    }
    for (int64_t row = 0; row < t->a.rows; row++) sizes += fabs(t->d_gates->want[token_at(t, row, 0).a]);
    sums->slack *= fmax(1, sizes / largest);
}

static void check_rule_backward(Rule *t, Shape s) {
    DeltaRuleArgs *a = &t->a;
    Tensor *d_states = own_array(delta_states(a->rows, s.heads, s.head_dim), a->type);
    Tensor *d_scratch = own_array(t->gates->count, TYPE_F32);
    t->d_out = input(a->type, a->rows, s.heads * s.head_dim, 0);
    t->d_qkv = output(a->type, t->qkv->count);
    t->d_gates = output(a->type, t->gates->count);
    t->d_a_log = input(TYPE_F32, 1, s.heads, 0);
    t->d_dt_bias = input(TYPE_F32, 1, s.heads, 0);
    a->d_out = t->d_out->device;
    a->d_qkv = t->d_qkv->device;
    a->d_gates = t->d_gates->device;
    a->d_a_log = s.frozen ? NULL : t->d_a_log->device;
    a->d_dt_bias = s.frozen ? NULL : t->d_dt_bias->device;
    a->d_states = d_states->device;
    a->d_scratch = d_scratch->device;
    RUN(delta_rule_backward, a);
    rule_backward(t);
    Tensor *inputs[] = {t->qkv, t->gates, t->a_log, t->dt_bias};
    Tensor *gradients[] = {t->d_qkv, t->d_gates, t->d_a_log, t->d_dt_bias};
    for (int i = 0; i < COUNT_OF(gradients); i++) allow_rounding(gradients[i]);
    allow_for_cancelling(t, t->d_a_log);
    allow_for_cancelling(t, t->d_dt_bias);
    d_states->written = true;
    d_scratch->written = true;
    verify();
    for (int i = 0; i < COUNT_OF(gradients) && a->rows < 80 && !s.frozen; i++)
        verify_slope(rule_forward, t, t->d_out, inputs[i], gradients[i], i >= 2);
}

static void check_delta_rule(Shape s) {
    Rule t = {.sequences = sequences_of(s)};
    DeltaRuleArgs *a = &t.a;
    *a = (DeltaRuleArgs){.type = tested_type(),
                         .starts = bytes(t.sequences.starts, 4 * (s.sequences + 1))->device,
                         .rows = t.sequences.rows,
                         .sequences = s.sequences,
                         .key_heads = s.key_heads,
                         .heads = s.heads,
                         .head_dim = s.head_dim};
    t.qkv = draw_qkv(a);
    t.gates = input(a->type, a->rows, 2 * s.heads, 0);
    t.a_log = input(a->type, 1, s.heads, 0);
    t.dt_bias = input(a->type, 1, s.heads, 0);
    multiply_input(t.a_log, 0.3, s.log_rate);
    for (int64_t i = 0; i < t.gates->count && s.b_size; i++)
        if (i / s.heads % 2 == 0) set(t.gates, i, s.b_size * (2 * uniform() - 1));
    Tensor *out = output(a->type, a->rows * s.heads * s.head_dim);
    Tensor *own[] = {own_array(a->rows * s.heads * 2 * DELTA_CHUNK, a->type), own_array(a->rows * s.heads, TYPE_F32),
                     own_array(delta_states(a->rows, s.heads, s.head_dim), a->type), own_array(out->count, a->type)};
    a->out = out->device;
    a->qkv = t.qkv->device;
    a->gates = t.gates->device;
    a->a_log = t.a_log->device;
    a->dt_bias = t.dt_bias->device;
    a->mixers = own[0]->device;
    a->log_decays = own[1]->device;
    for (int saves = !s.frozen; saves < 2; saves++) { /* a frozen case first runs as if no backward followed */
        a->states = saves ? own[2]->device : NULL;
        a->updates = saves ? own[3]->device : NULL;
        RUN(delta_rule, a);
        rule_forward(&t, out->want);
        allow_rounding(out);
        for (int i = 0; i < (saves ? 4 : 2); i++) own[i]->written = true;
        verify();
        blank_rows(out, 0, 0);
    }
    check_rule_backward(&t, s);
}

KERNEL_TEST(delta_rule) {
    static const Shape shapes[] = {
        {.key_heads = 1, .heads = 2, .head_dim = 128, .sequences = 2, .lengths = {7, 3}, .log_rate = -2},
        {.key_heads = 1, .heads = 2, .head_dim = 128, .sequences = 4, .lengths = {131, 1, 0, 65}, .log_rate = -4},
        {.key_heads = 2, .heads = 2, .head_dim = 128, .sequences = 1, .lengths = {70}, .log_rate = -5, .b_size = 120},
        {.key_heads = 1, .heads = 1, .head_dim = 128, .sequences = 2, .lengths = {64, 128}, .frozen = true},
        {.key_heads = 1, .heads = 1, .head_dim = 128, .sequences = 1, .lengths = {75}, .log_rate = 2}, /* γ < -300 */
        {.key_heads = 1, .heads = 1, .head_dim = 128, .sequences = 1, .lengths = {1}},
        {.key_heads = 1, .heads = 2, .head_dim = 128},
    };
    static const Shape any_head[] = {
        {.key_heads = 2, .heads = 6, .head_dim = 5, .sequences = 2, .lengths = {69, 4}, .log_rate = -3},
        {.key_heads = 1, .heads = 2, .head_dim = 24, .sequences = 2, .lengths = {30, 700}, .log_rate = -6},
    };
    CHECK_SHAPES(check_delta_rule, shapes);
    if (on_cpu()) CHECK_SHAPES(check_delta_rule, any_head);
}

/* The gates */

typedef struct {
    int64_t rows, heads, head_dim;
    bool norm, silu, frozen;
    double size; /* of the gates */
} GateShape;

typedef struct {
    GateArgs a;
    Tensor *x, *gate, *weight;
} Gate;

static double factor_of(const Gate *t, const double *x) {
    return t->a.weight ? 1 / sqrt(dot(x, x, t->a.head_dim) / (double)t->a.head_dim + t->a.epsilon) : 1;
}

static double weight_at(const Gate *t, int64_t c) { return t->a.weight ? t->weight->in[c] : 1; }
static double opened(const Gate *t, double gate) { return sigmoid(gate) * (t->a.silu ? gate : 1); }

static void gate_forward(const void *tensors, double *y) {
    const Gate *t = tensors;
    for (int64_t head = 0, d = t->a.head_dim; head < t->a.rows * t->a.heads; head++) {
        const double *x = t->x->in + head * d, *gate = t->gate->in + head * t->a.gate_head_stride;
        for (int64_t c = 0; c < d; c++) y[head * d + c] = x[c] * factor_of(t, x) * weight_at(t, c) * opened(t, gate[c]);
    }
}

static void gate_backward(const Gate *t, const double *d_y, double *d_x, double *d_gate, double *d_weight) {
    for (int64_t head = 0, d = t->a.head_dim; head < t->a.rows * t->a.heads; head++, d_y += d, d_x += d) {
        int64_t at = head * t->a.gate_head_stride;
        const double *x = t->x->in + head * d, *gate = t->gate->in + at, factor = factor_of(t, x);
        double along = 0;
        for (int64_t c = 0; c < d; c++) {
            double slope = t->a.silu ? silu_slope(gate[c]) : sigmoid(gate[c]) * sigmoid(-gate[c]);
            d_gate[at + c] = d_y[c] * x[c] * factor * weight_at(t, c) * slope;
            if (t->a.d_weight) d_weight[c] += d_y[c] * opened(t, gate[c]) * x[c] * factor;
            d_x[c] = d_y[c] * opened(t, gate[c]) * weight_at(t, c);
            along += d_x[c] * x[c] * factor * factor / (double)d;
        }
        for (int64_t c = 0; c < d && t->a.weight; c++) d_x[c] = factor * (d_x[c] - along * x[c]);
    }
}

/* As in attention, a head's gate lies between other values. With an odd number of rows, d_x is d_y. */
static void check_gate(GateShape s) {
    Type type = tested_type();
    int64_t heads = s.rows * s.heads, d = s.head_dim;
    Gate t = {.x = input(type, heads, d, 0)};
    t.gate = input(type, heads, d, 2 * d);
    t.weight = input(type, 1, d, 0);
    multiply_input(t.gate, s.size, 0);
    Tensor *y = output(type, heads * d), *d_y = input(type, heads, d, 0), *d_weight = input(TYPE_F32, 1, d, 0);
    Tensor *d_x = s.rows % 2 ? d_y : output(type, heads * d), *d_gate = output(type, t.gate->count);
    t.a = (GateArgs){.type = type,
                     .y = y->device,
                     .d_x = d_x->device,
                     .x = t.x->device,
                     .d_y = d_y->device,
                     .gate = t.gate->device,
                     .d_gate = d_gate->device,
                     .weight = s.norm ? t.weight->device : NULL,
                     .d_weight = s.norm && !s.frozen ? d_weight->device : NULL,
                     .rows = s.rows,
                     .heads = s.heads,
                     .head_dim = d,
                     .gate_stride = s.heads * 2 * d,
                     .gate_head_stride = 2 * d,
                     .epsilon = 1e-2f,
                     .silu = s.silu};
    RUN(gate, &t.a);
    gate_forward(&t, y->want);
    verify();
    RUN(gate_backward, &t.a);
    gate_backward(&t, d_y->in, d_x->want, d_gate->want, d_weight->want);
    verify();
    verify_slope(gate_forward, &t, d_y, t.x, d_x, false);
    verify_slope(gate_forward, &t, d_y, t.gate, d_gate, false);
    if (t.a.d_weight) verify_slope(gate_forward, &t, d_y, t.weight, d_weight, true);
}

KERNEL_TEST(gate) {
    static const GateShape shapes[] = {
        {.rows = 5, .heads = 3, .head_dim = 128, .norm = true, .silu = true, .size = 1},
        {.rows = 46, .heads = 2, .head_dim = 128, .norm = true, .silu = true, .size = 4},
        {.rows = 1, .heads = 1, .head_dim = 128, .norm = true, .silu = true, .frozen = true, .size = 80},
        {.rows = 21, .heads = 2, .head_dim = 256, .size = 3},
        {.rows = 4, .heads = 3, .head_dim = 13, .size = 80},
        {.rows = 0, .heads = 2, .head_dim = 128, .norm = true, .silu = true, .size = 1},
    };
    CHECK_SHAPES(check_gate, shapes);
}
