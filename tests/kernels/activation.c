/* GELU, SwiGLU, dropout and the loss. */
#include "base/random.h"
#include "tests/kernels/harness.h"

typedef struct {
    int64_t rows, width;
    double size;        /* of the inputs */
    WindowShape window; /* no experts: no routes */
    bool tanh_gelu, has_logits;
} Shape;

typedef struct {
    Shape shape;
    Window window;
    Tensor *x, *logits;
} Case;

static Case make_case(Shape s, int64_t x_width) {
    Case t = {.shape = s, .window = s.window.experts ? make_window(s.window, s.rows) : (Window){.used = s.rows}};
    t.x = input(tested_type(), s.rows, x_width, 0);
    multiply_input(t.x, s.size, 0);
    blank_rows(t.x, t.window.used, x_width);
    return t;
}

static const Routes *routes_of(const Case *t) { return t->shape.window.experts ? &t->window.device : NULL; }

typedef struct {
    int64_t rows, width;
    double size; /* of the inputs */
    bool tanh_form;
} GeluShape;

typedef struct {
    GeluShape shape;
    Tensor *x, *bias;
} GeluCase;

static double gelu_input(const GeluCase *t, int64_t i) { return t->x->in[i] + t->bias->in[i % t->shape.width]; }
static double tanh_term(double z) { return tanh(sqrt(2 / M_PI) * (z + 0.044715 * z * z * z)); }

static double gelu_of(double z, bool tanh_form) { return z / 2 * (1 + (tanh_form ? tanh_term(z) : erf(z / sqrt(2)))); }

static double gelu_slope(double z, bool tanh_form) {
    if (!tanh_form) return (1 + erf(z / sqrt(2))) / 2 + z * exp(-z * z / 2) / sqrt(2 * M_PI);
    double t = tanh_term(z);
    return (1 + t) / 2 + z / 2 * (1 - t * t) * sqrt(2 / M_PI) * (1 + 3 * 0.044715 * z * z);
}

static void gelu_forward(const void *tensors, double *y) {
    const GeluCase *t = tensors;
    for (int64_t i = 0; i < t->x->count; i++) y[i] = gelu_of(gelu_input(t, i), t->shape.tanh_form);
}

static void check_gelu(GeluShape s) {
    Type type = tested_type();
    GeluCase t = {.shape = s, .x = input(type, s.rows, s.width, 0)};
    multiply_input(t.x, s.size, 0);
    t.bias = input(type, 1, s.width, 0);
    Tensor *y = output(type, t.x->count), *d = input(type, s.rows, s.width, 0);
    Tensor *d_bias = input(TYPE_F32, 1, s.width, 0);
    GeluArgs a = {.type = type,
                  .y = y->device,
                  .d = d->device,
                  .x = t.x->device,
                  .bias = t.bias->device,
                  .d_bias = s.rows == 1 ? NULL : d_bias->device,
                  .rows = s.rows,
                  .width = s.width,
                  .tanh_form = s.tanh_form};
    RUN(gelu, &a);
    gelu_forward(&t, y->want);
    y->slack = 3e-7;
    d->slack = 3e-7;
    verify();
    RUN(gelu_backward, &a);
    for (int64_t i = 0; i < d->count; i++) {
        d->want[i] = d->in[i] * gelu_slope(gelu_input(&t, i), s.tanh_form);
        if (a.d_bias) d_bias->want[i % s.width] += d->want[i];
    }
    verify();
    if (s.size > 100) return; /* a small step would be lost in these inputs */
    verify_slope(gelu_forward, &t, d, t.x, d, false);
    if (a.d_bias) verify_slope(gelu_forward, &t, d, t.bias, d_bias, true);
}

static void check_gelu_shapes(bool tanh_form) {
    const GeluShape shapes[] = {
        {.rows = 5, .width = 13, .size = 1, .tanh_form = tanh_form},
        {.rows = 270, .width = 136, .size = 3, .tanh_form = tanh_form},
        {.rows = 9, .width = 64, .size = 10, .tanh_form = tanh_form},
        {.rows = 3, .width = 64, .size = 100, .tanh_form = tanh_form},
        {.rows = 3, .width = 21, .size = 1e38, .tanh_form = tanh_form}, /* whose squares are beyond fp32 */
        {.rows = 1, .width = 1, .size = 1, .tanh_form = tanh_form},
        {.rows = 0, .width = 8, .size = 1, .tanh_form = tanh_form},
    };
    CHECK_SHAPES(check_gelu, shapes);
}

KERNEL_TEST(gelu) { check_gelu_shapes(false); }
KERNEL_TEST(tanh_gelu) { check_gelu_shapes(true); }

static const Shape routed_shapes[] = {
    {.rows = 20, .width = 13, .size = 1, .window = {.tokens = 12, .k = 2, .all_experts = 4, .experts = 4}},
    {.rows = 150, .width = 136, .size = 4},
    {.rows = 7, .width = 4200, .size = 1, .window = {.tokens = 4, .k = 2, .all_experts = 4, .experts = 4, .first = 1}},
    {.rows = 200,
     .width = 96,
     .size = 2,
     .window = {.tokens = 90, .k = 3, .all_experts = 8, .first_expert = 2, .experts = 5, .first = 30}},
    {.rows = 16, .width = 8, .size = 1, .window = {.tokens = 4, .k = 2, .all_experts = 4, .experts = 4, .first = 16}},
    {.rows = 3, .width = 40, .size = 80},
    {.rows = 9, .width = 530, .size = 1, .has_logits = true},
    {.rows = 1, .width = 1, .size = 1},
    {.rows = 0, .width = 8, .size = 1},
};

static double weight_of(const Case *t, int64_t row) {
    if (t->logits) return 1 / (1 + exp(-t->logits->in[row]));
    const Choice *choices = t->window.host.choices;
    return choices ? choices[pair_of(&t->window, row)].weight : 1;
}

static double activated(const Case *t, double z) { return t->shape.tanh_gelu ? gelu_of(z, true) : z / (1 + exp(-z)); }

static double activation_slope(const Case *t, double z) {
    double open = 1 / (1 + exp(-z));
    return t->shape.tanh_gelu ? gelu_slope(z, true) : open * (1 + z * (1 - open));
}

static void swiglu_forward(const void *tensors, double *y) {
    const Case *t = tensors;
    for (int64_t r = 0, n = t->shape.width; r < t->window.used; r++)
        for (int64_t c = 0; c < n; c++) {
            double gate = t->x->in[2 * r * n + c], up = t->x->in[(2 * r + 1) * n + c];
            y[r * n + c] = weight_of(t, r) * activated(t, gate) * up;
        }
}

static void swiglu_backward(const Case *t, const double *d_y, double *d_gate_up, double *d_choices) {
    for (int64_t r = 0, n = t->shape.width; r < t->window.used; r++) {
        double d_weight = 0;
        for (int64_t c = 0, at = 2 * r * n; c < n; c++, at++) {
            double gate = t->x->in[at], up = t->x->in[at + n], d = d_y[r * n + c];
            d_gate_up[at] = weight_of(t, r) * d * up * activation_slope(t, gate);
            d_gate_up[at + n] = weight_of(t, r) * d * activated(t, gate);
            d_weight += d * activated(t, gate) * up;
        }
        if (routes_of(t)) d_choices[pair_of(&t->window, r)] = d_weight;
        if (t->logits) t->logits->want[r] = d_weight * weight_of(t, r) * (1 - weight_of(t, r));
    }
}

static void check_swiglu(Shape s) {
    Case t = make_case(s, 2 * s.width);
    Tensor *y = output(t.x->type, s.rows * s.width), *d_y = input(t.x->type, s.rows, s.width, 0);
    Tensor *d_gate_up = s.width % 2 ? output(t.x->type, t.x->count) : t.x;
    Tensor *d_choices = output(TYPE_F32, s.window.tokens * s.window.k);
    SwigluArgs a = {.type = t.x->type,
                    .y = y->device,
                    .gate_up = t.x->device,
                    .d_y = d_y->device,
                    .d_gate_up = d_gate_up->device,
                    .d_choices = NULL,
                    .rows = s.rows,
                    .width = s.width,
                    .tanh_gelu = s.tanh_gelu,
                    .routes = routes_of(&t)};
    if (a.routes) a.d_choices = d_choices->device;
    if (s.has_logits) {
        t.logits = input(a.type, s.rows, 1, 0);
        a.logits = t.logits->device;
        a.d_logits = t.logits->device;
    }
    RUN(swiglu, &a);
    swiglu_forward(&t, y->want);
    verify();
    RUN(swiglu_backward, &a);
    swiglu_backward(&t, d_y->in, d_gate_up->want, d_choices->want);
    verify();
    verify_slope(swiglu_forward, &t, d_y, t.x, d_gate_up, false);
    if (t.logits) verify_slope(swiglu_forward, &t, d_y, t.logits, t.logits, false);
}

KERNEL_TEST(swiglu) {
    static const Shape with_gelu[] = {
        {.rows = 5, .width = 13, .size = 1, .tanh_gelu = true},
        {.rows = 40, .width = 136, .size = 4, .tanh_gelu = true},
        {.rows = 3, .width = 40, .size = 80, .tanh_gelu = true},
    };
    CHECK_SHAPES(check_swiglu, routed_shapes);
    CHECK_SHAPES(check_swiglu, with_gelu);
}

static void check_dropout(Shape s) {
    Case t = make_case(s, s.width);
    uint64_t keys[200];
    for (int i = 0; i < COUNT_OF(keys); i++) keys[i] = random_key(7, i);
    DropoutArgs a = {
        .type = t.x->type, .x = t.x->device, .salt = 5, .rows = s.rows, .width = s.width, .routes = routes_of(&t)};
    a.rate = s.rows == 3 ? 0 : 0.3f;
    a.accumulate = s.width % 3 == 1;
    Tensor *out = input_or_output(a.accumulate, a.type, s.rows, s.width, 0);
    a.out = out->device;
    a.keys = bytes(keys, 8 * (a.routes ? s.window.tokens : s.rows))->device;
    RUN(dropout, &a);
    for (int64_t i = 0; i < t.window.used * s.width; i++) {
        int64_t row = i / s.width, token = a.routes ? pair_of(&t.window, row) / s.window.k : row;
        bool kept = random_uniform(random_key(keys[token], a.salt), i % s.width) >= a.rate;
        out->want[i] = (a.accumulate ? out->in[i] : 0) + (kept ? t.x->in[i] / (1 - (double)a.rate) : 0);
    }
    verify();
}

KERNEL_TEST(dropout) { CHECK_SHAPES(check_dropout, routed_shapes); }

enum { MOST_LOSS_ROWS = 70 };

typedef struct {
    CrossEntropyArgs a;
    int64_t stride;
    Tensor *logits;
    int32_t labels[MOST_LOSS_ROWS];
} LossCase;

static double log_sum_of(const LossCase *t, int64_t row) {
    double sum = 0;
    for (int64_t c = 0; c < t->a.vocabulary; c++) sum += exp(t->logits->in[row * t->stride + c]);
    return log(sum);
}

static void loss_forward(const void *tensors, double *losses) {
    const LossCase *t = tensors;
    for (int64_t r = 0; r < t->a.rows; r++) losses[r] = log_sum_of(t, r) - t->logits->in[r * t->stride + t->labels[r]];
}

/* The first of the largest logits that are not NaN, or 0. */
static int32_t argmax_of(const LossCase *t, int64_t row) {
    const double *logits = t->logits->in + row * t->stride;
    int32_t best = 0;
    for (int32_t c = 1; c < t->a.vocabulary; c++)
        if (logits[c] > logits[best] || (isnan(logits[best]) && !isnan(logits[c]))) best = c;
    return best;
}

static void verify_predictions(const LossCase *t, Tensor *predictions) {
    const int32_t *got = result_bytes(predictions);
    for (int64_t r = 0; r < t->a.rows; r++) assert_int_equal(got[r], argmax_of(t, r));
}

/* Of every four rows, one has three equal largest logits and one its largest at the end. Row 8 is all NaN. */
static void plant_peaks(const LossCase *t, double peak) {
    int64_t n = t->a.vocabulary;
    for (int64_t r = 0; r < t->a.rows; r++) {
        for (int i = 0; r % 4 == 2 && i < 3; i++) set(t->logits, r * t->stride + below(n), peak);
        if (r % 4 == 3) set(t->logits, r * t->stride + n - 1, peak);
        for (int64_t c = 0; r == 8 && c < n; c++) set(t->logits, r * t->stride + c, NAN);
    }
}

static void check_predictions(CrossEntropyArgs a) {
    LossCase t = {.a = a, .stride = a.stride ? a.stride : a.vocabulary};
    t.logits = input(tested_type(), a.rows, a.vocabulary, a.stride);
    multiply_input(t.logits, 1, -5); /* all below 0 */
    plant_peaks(&t, -2);
    Tensor *predictions = bytes(NULL, 4 * a.rows);
    a.type = t.logits->type;
    a.losses = output(TYPE_F32, a.rows)->device;
    a.logits = t.logits->device;
    a.labels = bytes(t.labels, 4 * a.rows)->device;
    a.predictions = predictions->device;
    RUN(cross_entropy, &a);
    verify_predictions(&t, predictions);
}

KERNEL_TEST(predictions) {
    static const CrossEntropyArgs shapes[] = {
        {.rows = 5, .vocabulary = 37, .stride = 40},
        {.rows = 24, .vocabulary = 1021},
        {.rows = 9, .vocabulary = 9001},
        {.rows = 4, .vocabulary = 1},
    };
    CHECK_SHAPES(check_predictions, shapes);
}

static void check_cross_entropy(CrossEntropyArgs a) {
    LossCase t = {.a = a,
                  .stride = a.stride ? a.stride : a.vocabulary,
                  .logits = input(tested_type(), a.rows, a.vocabulary, a.stride),
                  .labels = {0}};
    multiply_input(t.logits, 4, a.rows == 3 ? 200 : 0); /* exp(200) is beyond fp32 */
    for (int64_t r = 0; r < a.rows; r++) t.labels[r] = r < 2 ? 0 : below(a.vocabulary);
    t.labels[0] = a.vocabulary - 1; /* and row 1 has the first token */
    Tensor *losses = output(TYPE_F32, a.rows), *weights = input(TYPE_F32, 1, a.rows, 0);
    a.type = t.logits->type;
    a.losses = losses->device;
    a.logits = t.logits->device;
    a.labels = bytes(t.labels, 4 * a.rows)->device;
    RUN(cross_entropy, &a);
    loss_forward(&t, losses->want);
    verify();
    blank_rows(losses, 0, 1);
    Tensor *predictions = bytes(NULL, 4 * a.rows);
    a.weights = weights->device;
    a.predictions = predictions->device;
    RUN(cross_entropy, &a);
    verify_predictions(&t, predictions);
    loss_forward(&t, losses->want);
    for (int64_t r = 0; r < a.rows; r++) {
        double log_sum = log_sum_of(&t, r);
        for (int64_t c = 0, at = r * t.stride; c < a.vocabulary; c++, at++)
            t.logits->want[at] = weights->in[r] * (exp(t.logits->in[at] - log_sum) - (c == t.labels[r]));
    }
    t.logits->slack = 1e-6 / (double)a.vocabulary; /* most of these gradients are tiny, and they count too */
    verify();
    verify_slope(loss_forward, &t, weights, t.logits, t.logits, false);
}

KERNEL_TEST(cross_entropy) {
    static const CrossEntropyArgs shapes[] = {
        {.rows = 5, .vocabulary = 37, .stride = 40},
        {.rows = 67, .vocabulary = 1024},
        {.rows = 3, .vocabulary = 4101},
        {.rows = 1, .vocabulary = 151674, .stride = 151680},
        {.rows = 2, .vocabulary = 151674},
        {.rows = 1, .vocabulary = 1},
        {.rows = 0, .vocabulary = 8},
    };
    CHECK_SHAPES(check_cross_entropy, shapes);
}

/* Preference pairs. The reference has each term as it is published, and its derivatives come from differences. */

enum { MOST_PAIRS = 5 };

typedef struct {
    PairWeightsArgs a;
    Tensor *losses, *references;
    int32_t first_label[2 * MOST_PAIRS + 1];
} PairsCase;

static double log_sigmoid(double x) { return x < 0 ? x - log1p(exp(x)) : -log1p(exp(-x)); }

/* With `more` added to the log-probabilities of the two answers. */
static double loss_of_pair(const PairsCase *t, int64_t pair, double more_chosen, double more_rejected) {
    const PairLoss *l = &t->a.loss;
    const int32_t *first = t->first_label + 2 * pair;
    double c = more_chosen, r = more_rejected, n = first[1] - first[0], k = first[2] - first[1];
    for (int i = first[0]; i < first[1]; i++) c -= t->losses->in[i];
    for (int i = first[1]; i < first[2]; i++) r -= t->losses->in[i];
    double p = (c - t->references->in[2 * pair]) / (l->per_label ? n : 1);
    double q = (r - t->references->in[2 * pair + 1]) / (l->per_label ? k : 1);
    double h = l->beta * (p - q) - l->margin;
    double terms[TERMS] = {[TERM_SIGMOID] = -(1 - l->smoothing) * log_sigmoid(h) - l->smoothing * log_sigmoid(-h),
                           [TERM_BCO_PAIR] =
                               -log_sigmoid(l->beta * p - l->mean_reward) - log_sigmoid(l->mean_reward - l->beta * q),
                           [TERM_HINGE] = h >= 1 ? 0 : 1 - h,
                           [TERM_IPO] = pow(p - q - 1 / (2 * l->beta), 2),
                           [TERM_SFT] = -c * pow(n, -l->length_power) / l->mean_label_weight,
                           [TERM_ODDS_RATIO] = -l->beta * log_sigmoid(p - q - log(1 - exp(p)) + log(1 - exp(q)))};
    double loss = 0;
    for (Term term = 0; term < TERMS; term++)
        if (l->weights[term] > 0) loss += l->weights[term] * terms[term];
    return loss;
}

static void check_pair_weights(PairWeightsArgs a) {
    static const int32_t lengths[2 * MOST_PAIRS] = {3, 1, 1, 7, 70, 33, 32, 5, 2, 2};
    PairsCase t = {.a = a};
    for (int64_t i = 0; i < 2 * a.pairs; i++) t.first_label[i + 1] = t.first_label[i] + lengths[i];
    int64_t labels = t.first_label[2 * a.pairs];
    t.losses = input(TYPE_F32, 1, labels, 0);
    t.references = input(TYPE_F32, 1, 2 * a.pairs, 0);
    multiply_input(t.losses, 0.1, 0.2);
    multiply_input(t.references, a.loss.weights[TERM_ODDS_RATIO] > 0 ? 0 : 2, 0);
    Tensor *weights = output(TYPE_F32, labels);
    a.weights = weights->device;
    a.losses = t.losses->device;
    a.references = t.references->device;
    a.first_label = bytes(t.first_label, 4 * (2 * a.pairs + 1))->device;
    RUN(pair_weights, &a);
    for (int64_t answer = 0; answer < 2 * a.pairs; answer++) {
        double step = 1e-5, c = answer % 2 ? 0 : step, r = step - c;
        double slope = (loss_of_pair(&t, answer / 2, c, r) - loss_of_pair(&t, answer / 2, -c, -r)) / (2 * step);
        for (int i = t.first_label[answer]; i < t.first_label[answer + 1]; i++) weights->want[i] = -slope;
    }
    verify();
}

#define PAIRS(count, ...)                                                                                              \
    {                                                                                                                  \
        .pairs = (count), .loss = {.mean_label_weight = 2.5, __VA_ARGS__ }                                             \
    }

KERNEL_TEST(pair_weights) {
    static const PairWeightsArgs shapes[] = {
        PAIRS(5, .weights = {[TERM_SIGMOID] = 1}, .beta = 0.3, .smoothing = 0.1),
        PAIRS(5, .weights = {[TERM_SIGMOID] = 1}, .beta = 500), /* whose exponentials are beyond a double */
        PAIRS(5, .weights = {[TERM_SIGMOID] = 0.8, [TERM_BCO_PAIR] = 0.2, [TERM_SFT] = 1}, .beta = 0.4,
              .mean_reward = 0.3),
        PAIRS(5, .weights = {[TERM_HINGE] = 2, [TERM_SFT] = 0.5}, .beta = 0.7, .length_power = 0.5),
        PAIRS(5, .weights = {[TERM_IPO] = 1}, .beta = 0.2, .per_label = true),
        PAIRS(5, .weights = {[TERM_SIGMOID] = 1}, .beta = 2, .margin = 1, .per_label = true),
        PAIRS(5, .weights = {[TERM_ODDS_RATIO] = 1, [TERM_SFT] = 1}, .beta = 0.6, .per_label = true, .length_power = 1),
        PAIRS(0, .weights = {[TERM_SIGMOID] = 1}, .beta = 0.1),
    };
    CHECK_SHAPES(check_pair_weights, shapes);
}
