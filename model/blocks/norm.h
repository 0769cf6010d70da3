/* LayerNorm and RMSNorm. Nothing is saved: backward computes the statistics again from x. */
#pragma once
#include "model/blocks/ops.h"

typedef struct {
    NormKind kind;
    int64_t width;
    int64_t stride; /* between rows; 0 means `width` */
    double epsilon;
    float weight_offset; /* is added to the weight where it is used, so that bf16 keeps a small weight's digits */
    Param weight, bias;
} Norm;

/* The scope is the norm's own module. */
Norm norm_declare(Scope scope, NormKind kind, int64_t width, double epsilon);

void norm_forward(const Pass *p, const Norm *norm, int64_t rows, void *y, const void *x);
/* The addition, and then y = norm(its sum), in one kernel. y may be its branch. */
void add_and_norm_forward(const Pass *p, const Norm *norm, void *y, const ResidualArgs *addition);
/* To overwrite, d_x may be d_y. */
void norm_backward(const Pass *p, const Norm *norm, int64_t rows, void *d_x, const void *d_y, const void *x,
                   WriteMode mode);
