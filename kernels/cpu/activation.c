/* GELU, SwiGLU, dropout and the loss. Each task is one row. */
#include "base/random.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"
#include "kernels/pair_loss.h"

/* GELU(z) = z * cdf(z), for either of two distributions. SiLU is the same with the logistic one. */
typedef struct {
    float cdf, slope; /* slope is the derivative of GELU */
} Gelu;

static inline Gelu erf_gelu(float z) {
    const float density_at_zero = 0.39894228f;
    float bell = exponential(-0.5f * z * z);
    float cdf = normal_cdf(z, bell);
    return (Gelu){cdf, fmaf(z * density_at_zero, bell, cdf)};
}

/* (1 + tanh(u)) / 2 is sigmoid(2u). Taking that from exp(-|2u|) neither overflows nor cancels. */
static inline Gelu tanh_gelu(float z) {
    const float linear = 1.59576912f, cubic = 0.044715f * linear; /* 2u = linear z + cubic z³ */
    float square = z * z < 256 ? z * z : 256; /* from here on `decay` is 0, and must not meet an infinity */
    float decay = exponential(-fabsf(z) * fmaf(cubic, square, linear));
    float above = 1 / (1 + decay), below = decay * above;
    float cdf = z < 0 ? below : above;
    float density = above * below * fmaf(3 * cubic, square, linear);
    return (Gelu){cdf, fmaf(z, density, cdf)};
}

WIDE static void gelu_row(const void *arguments, int64_t row) {
    const GeluArgs *a = arguments;
    int64_t n = a->width;
    const float *x = load(a->type, a->x, row * n, n), *bias = load(a->type, a->bias, 0, n);
    float *y = stage(a->type, a->y, row * n, n);
    if (a->tanh_form) { // NOLINT(bugprone-branch-clone): it cannot see into OpenMP loops
        EACH(c, n) y[c] = (x[c] + bias[c]) * tanh_gelu(x[c] + bias[c]).cdf;
    } else {
        EACH(c, n) y[c] = (x[c] + bias[c]) * erf_gelu(x[c] + bias[c]).cdf;
    }
    store(a->type, a->y, row * n, y, n);
}

WIDE static void gelu_backward_row(const void *arguments, int64_t row, float *d_bias) {
    const GeluArgs *a = arguments;
    int64_t n = a->width;
    const float *x = load(a->type, a->x, row * n, n), *bias = load(a->type, a->bias, 0, n);
    float *d = load(a->type, a->d, row * n, n);
    if (a->tanh_form) { // NOLINT(bugprone-branch-clone): it cannot see into OpenMP loops
        EACH(c, n) d[c] *= tanh_gelu(x[c] + bias[c]).slope;
    } else {
        EACH(c, n) d[c] *= erf_gelu(x[c] + bias[c]).slope;
    }
    add_to(d_bias, d, n);
    store(a->type, a->d, row * n, d, n);
}

KERNEL(gelu, GeluArgs) { parallel_for(gelu_row, a, a->rows, a->width); }
KERNEL(gelu_backward, GeluArgs) { parallel_sum(gelu_backward_row, a, a->rows, a->width, a->width, a->d_bias, NULL); }

static inline Gelu silu(float z) {
    float open = sigmoid(z);
    return (Gelu){open, fmaf(z * open, 1 - open, open)};
}

static float weight_of_row(const SwigluArgs *a, int64_t row) {
    if (a->logits) return sigmoid(load_element(a->logits, row, a->type));
    return a->routes ? a->routes->choices[pair_in_row(a->routes, row)].weight : 1;
}

WIDE static void swiglu_row(const void *arguments, int64_t row) {
    const SwigluArgs *a = arguments;
    int64_t n = a->width;
    const float *gate = load(a->type, a->gate_up, row * 2 * n, 2 * n), *up = gate + n;
    float *y = stage(a->type, a->y, row * n, n), weight = weight_of_row(a, row);
    if (a->tanh_gelu) { // NOLINT(bugprone-branch-clone): it cannot see into OpenMP loops
        EACH(c, n) y[c] = weight * (gate[c] * tanh_gelu(gate[c]).cdf * up[c]);
    } else {
        EACH(c, n) y[c] = weight * (gate[c] * silu(gate[c]).cdf * up[c]);
    }
    store(a->type, a->y, row * n, y, n);
}

/* Element c of a row of n, in which d may be gate_up. Returns its term of the weight's gradient. */
static inline float gate_gradient(float *d, const float *gate_up, int64_t c, int64_t n, Gelu at, float weight,
                                  float d_y) {
    float activated = gate_up[c] * at.cdf, up = gate_up[n + c];
    d[c] = weight * d_y * up * at.slope;
    d[n + c] = weight * d_y * activated;
    return d_y * activated * up;
}

WIDE static void swiglu_backward_row(const void *arguments, int64_t row) {
    const SwigluArgs *a = arguments;
    int64_t n = a->width;
    const float *gate_up = load(a->type, a->gate_up, row * 2 * n, 2 * n), *d_y = load(a->type, a->d_y, row * n, n);
    float *d = stage(a->type, a->d_gate_up, row * 2 * n, 2 * n), *d_weight_terms = scratch(n);
    float weight = weight_of_row(a, row);
    if (a->tanh_gelu) { // NOLINT(bugprone-branch-clone): it cannot see into OpenMP loops
        EACH(c, n) d_weight_terms[c] = gate_gradient(d, gate_up, c, n, tanh_gelu(gate_up[c]), weight, d_y[c]);
    } else {
        EACH(c, n) d_weight_terms[c] = gate_gradient(d, gate_up, c, n, silu(gate_up[c]), weight, d_y[c]);
    }
    store(a->type, a->d_gate_up, row * 2 * n, d, 2 * n);
    if (a->routes && a->d_choices) a->d_choices[pair_in_row(a->routes, row)] = total(d_weight_terms, n);
    if (a->logits) store_element(a->d_logits, row, a->type, total(d_weight_terms, n) * weight * (1 - weight));
}

KERNEL(swiglu, SwigluArgs) { parallel_for(swiglu_row, a, rows_in_use(a->routes, a->rows), 2 * a->width); }
KERNEL(swiglu_backward, SwigluArgs) {
    parallel_for(swiglu_backward_row, a, rows_in_use(a->routes, a->rows), 2 * a->width);
}

WIDE static void dropout_row(const void *arguments, int64_t row) {
    const DropoutArgs *a = arguments;
    int64_t n = a->width;
    int64_t token = a->routes ? pair_in_row(a->routes, row) / a->routes->k : row;
    uint64_t key = random_key(a->keys[token], a->salt);
    const float *x = load(a->type, a->x, row * n, n);
    float *out = scratch(n), rate = a->rate;
    for (int64_t c = 0; c < n; c++) out[c] = random_uniform(key, c);
    EACH(c, n) {
        float scaled = x[c] / (1 - rate);
        out[c] = out[c] >= rate ? scaled : 0;
    }
    if (a->accumulate) add_to(out, load(a->type, a->out, row * n, n), n);
    store(a->type, a->out, row * n, out, n);
}

KERNEL(dropout, DropoutArgs) { parallel_for(dropout_row, a, rows_in_use(a->routes, a->rows), 4 * a->width); }

/* 0 if none is equal, as in a row of NaN. */
static int64_t first_equal(const float *x, int64_t count, float value) {
    for (int64_t i = 0; i < count; i++)
        if (x[i] == value) return i;
    return 0;
}

WIDE static void cross_entropy_row(const void *arguments, int64_t row) {
    const CrossEntropyArgs *a = arguments;
    int64_t n = a->vocabulary, at = row * stride_or(a->stride, n), label = a->labels[row];
    float *logits = load(a->type, a->logits, at, n);
    float *p = a->weights ? logits : scratch(n);
    float peak = largest(logits, n), margin = peak - logits[label];
    if (a->predictions) a->predictions[row] = (int32_t)first_equal(logits, n, peak);
    double sum = 0; /* by blocks, since fp32 loses digits over a whole vocabulary */
    for (int64_t c = 0; c < n; c += BLOCK) sum += exponentials(p + c, logits + c, peak, min64(BLOCK, n - c));
    a->losses[row] = (float)(log(sum) + margin);
    if (!a->weights) return;
    float at_label = (float)(a->weights[row] * (p[label] / sum - 1));
    scale_by(p, (float)(a->weights[row] / sum), n);
    p[label] = at_label;
    store(a->type, a->logits, at, p, n);
}

KERNEL(cross_entropy, CrossEntropyArgs) { parallel_for(cross_entropy_row, a, a->rows, a->vocabulary); }

KERNEL(pair_weights, PairWeightsArgs) {
    for (int64_t pair = 0; pair < a->pairs; pair++) {
        PairOutcome outcome = pair_loss(&a->loss, pair_score(a, pair));
        const int32_t *first = a->first_label + PAIR * pair;
        for (int i = 0; i < PAIR; i++)
            for (int32_t label = first[i]; label < first[i + 1]; label++)
                a->weights[label] = (float)-outcome.d_log_p[i];
    }
}
