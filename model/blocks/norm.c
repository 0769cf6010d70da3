#include "model/blocks/norm.h"

Norm norm_declare(Scope s, NormKind kind, int64_t width, double epsilon) {
    Norm norm = {.kind = kind, .width = width, .epsilon = epsilon, .weight_offset = kind == NORM_RMS_ZERO_CENTRED};
    norm.weight = declare_tensor(
        &s, (TensorSpec){.name = "weight", .shape = SHAPE(width), .init = {INIT_CONSTANT, 1 - norm.weight_offset}});
    if (kind == NORM_LAYER)
        norm.bias = declare_tensor(&s, (TensorSpec){.name = "bias", .shape = SHAPE(width), .init = {INIT_CONSTANT, 0}});
    return norm;
}

static NormArgs arguments_of(const Pass *p, const Norm *norm, int64_t rows, const void *x) {
    return (NormArgs){.type = p->type,
                      .x = x,
                      .weight = weight_of(p, norm->weight),
                      .bias = weight_of(p, norm->bias),
                      .d_weight = gradient_of(p, norm->weight),
                      .d_bias = gradient_of(p, norm->bias),
                      .rows = rows,
                      .width = norm->width,
                      .stride = norm->stride,
                      .epsilon = (float)norm->epsilon,
                      .weight_offset = norm->weight_offset,
                      .rms = norm->kind != NORM_LAYER};
}

void norm_forward(const Pass *p, const Norm *norm, int64_t rows, void *y, const void *x) {
    NormArgs args = arguments_of(p, norm, rows, x);
    args.y = y;
    RUN(p, norm, &args);
}

void add_and_norm_forward(const Pass *p, const Norm *norm, void *y, const ResidualArgs *addition) {
    NormArgs args = arguments_of(p, norm, addition->rows, addition->sum);
    args.y = y;
    args.first = addition;
    RUN(p, norm, &args);
}

void norm_backward(const Pass *p, const Norm *norm, int64_t rows, void *d_x, const void *d_y, const void *x,
                   WriteMode mode) {
    NormArgs args = arguments_of(p, norm, rows, x);
    args.d_x = d_x;
    args.d_y = d_y;
    args.accumulate = mode == ACCUMULATE;
    RUN(p, norm_backward, &args);
}
