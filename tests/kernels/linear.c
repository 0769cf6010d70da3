/* The three products, plain and grouped. */
#include "tests/kernels/harness.h"

typedef struct {
    LinearArgs a;
    bool bias;
    WindowShape window; /* no experts: not grouped */
} Shape;

typedef struct {
    LinearArgs a;
    Window window;
    int64_t x_stride, y_stride;
    Tensor *x, *weight, *bias;
} Case;

static int64_t weight_at(const Case *t, int64_t row, int64_t out) {
    const Routes *routes = &t->window.host;
    int64_t expert = t->a.routes ? routes->choices[pair_of(&t->window, row)].expert - routes->first_expert : 0;
    return expert * t->a.expert_stride + out * t->a.in;
}

static void forward(const void *tensors, double *y) {
    const Case *t = tensors;
    for (int64_t r = 0; r < t->window.used; r++)
        for (int64_t o = 0; o < t->a.out; o++) {
            const double *x = t->x->in + r * t->x_stride, *weight = t->weight->in + weight_at(t, r, o);
            double sum = 0, *result = &y[r * t->y_stride + o];
            for (int64_t i = 0; i < t->a.in; i++) sum += x[i] * weight[i];
            *result = (t->a.accumulate ? *result : 0) + t->a.scale * sum + (t->a.bias ? t->bias->in[o] : 0);
        }
}

static void check_input_grad(Case *t, const Tensor *d_y) {
    Tensor *d_x = input_or_output(t->a.accumulate, t->a.type, t->a.rows, t->a.in, t->a.x_stride);
    t->a.d_x = d_x->device;
    RUN(linear_input_grad, &t->a);
    for (int64_t r = 0; r < t->window.used; r++) {
        double *want = d_x->want + r * t->x_stride;
        if (!t->a.accumulate) memset(want, 0, t->a.in * sizeof *want);
        for (int64_t o = 0; o < t->a.out; o++) {
            const double *weight = t->weight->in + weight_at(t, r, o), d = t->a.scale * d_y->in[r * t->y_stride + o];
            for (int64_t i = 0; i < t->a.in; i++) want[i] += d * weight[i];
        }
    }
    verify();
    verify_slope(forward, t, d_y, t->x, d_x, t->a.accumulate);
}

static void check_weight_grad(Case *t, const Tensor *d_y, int64_t matrices) {
    Tensor *d_weight = input(TYPE_F32, matrices, t->a.out * t->a.in, t->a.expert_stride);
    t->a.d_weight = d_weight->device;
    RUN(linear_weight_grad, &t->a);
    for (int64_t r = 0; r < t->window.used; r++)
        for (int64_t o = 0; o < t->a.out; o++) {
            double *want = d_weight->want + weight_at(t, r, o), d = t->a.scale * d_y->in[r * t->y_stride + o];
            for (int64_t i = 0; i < t->a.in; i++) want[i] += d * t->x->in[r * t->x_stride + i];
        }
    verify();
    verify_slope(forward, t, d_y, t->weight, d_weight, true);
}

static void check_linear(Shape s) {
    if (s.bias && tested_type() == TYPE_BF16 && !on_cpu()) s.a.accumulate = false; /* the two together round twice */
    Case t = {.a = s.a,
              .window = {.used = s.a.rows},
              .x_stride = s.a.x_stride ? s.a.x_stride : s.a.in,
              .y_stride = s.a.y_stride ? s.a.y_stride : s.a.out,
              .x = NULL,
              .weight = NULL,
              .bias = NULL};
    LinearArgs *a = &t.a;
    int64_t matrices = s.window.experts ? s.window.experts : 1;
    if (s.window.experts) {
        t.window = make_window(s.window, a->rows);
        a->routes = &t.window.device;
    }
    a->type = tested_type();
    t.x = input(a->type, a->rows, a->in, a->x_stride);
    t.bias = input(a->type, 1, a->out, 0);
    t.weight = input(a->type, matrices, a->out * a->in, a->expert_stride);
    Tensor *y = input_or_output(a->accumulate, a->type, a->rows, a->out, a->y_stride);
    Tensor *d_y = input(a->type, a->rows, a->out, a->y_stride);
    blank_rows(t.x, t.window.used, t.x_stride);
    blank_rows(d_y, t.window.used, t.y_stride);
    a->x = t.x->device;
    a->weight = t.weight->device;
    a->bias = s.bias ? t.bias->device : NULL;
    a->y = y->device;
    RUN(linear, a);
    forward(&t, y->want);
    verify();
    a->d_y = d_y->device;
    check_input_grad(&t, d_y);
    check_weight_grad(&t, d_y, matrices);
    a->d_weight = NULL;
    RUN(linear_weight_grad, a);
    verify();
}

KERNEL_TEST(linear) {
    static const Shape shapes[] = {
        {{.rows = 5, .in = 13, .out = 7, .x_stride = 15, .y_stride = 10, .scale = 0.5f, .accumulate = true},
         .bias = true},
        {{.rows = 131, .in = 72, .out = 136, .scale = 1}, .bias = true},
        {{.rows = 64, .in = 64, .out = 16, .x_stride = 128, .y_stride = 48, .scale = 2, .accumulate = true},
         .bias = false},
        {{.rows = 1, .in = 33, .out = 1, .scale = 1}, .bias = false},
        {{.rows = 0, .in = 8, .out = 8, .scale = 1}, .bias = true},
        {{.rows = 3, .in = 0, .out = 5, .scale = 1}, .bias = true},
        {{.rows = 3, .in = 5, .out = 0, .scale = 1}, .bias = false},
    };
    static const Shape large[] = {
        {{.rows = 3, .in = 4200, .out = 5, .scale = 1}, .bias = true},
        {{.rows = 270, .in = 401, .out = 290, .y_stride = 300, .scale = 1}, .bias = true},
        {{.rows = 4300, .in = 17, .out = 9, .scale = 0.25f, .accumulate = true}, .bias = true},
    };
    CHECK_SHAPES(check_linear, shapes);
    if (on_cpu()) CHECK_SHAPES(check_linear, large);
}

KERNEL_TEST(grouped_linear) {
    static const Shape shapes[] = {
        {{.rows = 24, .in = 13, .out = 7, .scale = 1, .expert_stride = 95},
         .window = {.tokens = 12, .k = 2, .all_experts = 4, .experts = 4}},
        {{.rows = 400, .in = 72, .out = 136, .scale = 1, .expert_stride = 9800},
         .window = {.tokens = 190, .k = 2, .all_experts = 5, .experts = 5}},
        {{.rows = 70, .in = 136, .out = 64, .scale = 1, .expert_stride = 8704},
         .window = {.tokens = 90, .k = 3, .all_experts = 8, .first_expert = 2, .experts = 4, .first = 30}},
        {{.rows = 300, .in = 328, .out = 264, .x_stride = 336, .scale = 0.5f, .expert_stride = 86600},
         .window = {.tokens = 200, .k = 2, .all_experts = 5, .experts = 5, .first = 110}},
        {{.rows = 50,
          .in = 8,
          .out = 24,
          .x_stride = 16,
          .y_stride = 48,
          .scale = 2,
          .accumulate = true,
          .expert_stride = 400},
         .window = {.tokens = 60, .k = 2, .all_experts = 6, .experts = 6, .first = 70}},
        {{.rows = 640, .in = 328, .out = 4, .scale = 1, .expert_stride = 1312},
         .window = {.tokens = 400, .k = 2, .all_experts = 4, .experts = 4}},
        {{.rows = 150, .in = 40, .out = 8, .scale = 1, .expert_stride = 320},
         .window = {.tokens = 50, .k = 4, .all_experts = 37, .experts = 37, .first = 9}},
        {{.rows = 16, .in = 8, .out = 8, .scale = 1, .expert_stride = 64},
         .window = {.tokens = 4, .k = 2, .all_experts = 4, .experts = 4, .first = 16}},
        {{.rows = 1, .in = 16, .out = 8, .scale = 1, .expert_stride = 128},
         .window = {.tokens = 1, .k = 1, .all_experts = 3, .experts = 3}},
        {{.rows = 0, .in = 8, .out = 8, .scale = 1, .expert_stride = 64},
         .window = {.tokens = 0, .k = 2, .all_experts = 4, .experts = 4}},
    };
    CHECK_SHAPES(check_linear, shapes);
}
