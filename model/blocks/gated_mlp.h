/* The decoder's MLP, and each expert: y = down(SiLU(gate(x)) ⊙ up(x)), or with GELU for SiLU.
 * Rows pass it in windows, which bounds the scratch. */
#pragma once
#include "model/blocks/norm.h"

typedef struct {
    Projection gate_up, down;
    bool tanh_gelu;
    Norm post_norm;   /* of a dense layer's result, if it has a weight */
    Projection share; /* of a shared expert: one logit for each row, whose sigmoid multiplies the result */

    /* Saved, or NULL if backward computes them again */
    void *saved_gate_up; /* (rows, gate_up.out) */
    void *saved_result;  /* (rows, H) the input of post_norm */

    /* Scratch, for one window */
    int64_t window_rows;
    void *window_gate_up; /* backward replaces it by its gradient */
    void *activated, *d_activated;
    void *share_logits;           /* backward replaces them by their gradient */
    void *window_result, *normed; /* around post_norm; backward replaces `normed` by the result's gradient */
} GatedMlp;

GatedMlp gated_mlp_declare(const Scope *scope, const GatedMlpNames *names, int64_t width, int64_t hidden);
void gated_mlp_lay_out_saved(GatedMlp *mlp, int64_t rows, Allocator saved);
void gated_mlp_lay_out_scratch(GatedMlp *mlp, const ModelOptions *options, int64_t window_rows, Allocator scratch);

/* Forward adds to y. */
void gated_mlp_forward(const Pass *p, const GatedMlp *mlp, Rows rows, void *y, const void *x);
void gated_mlp_backward(const Pass *p, const GatedMlp *mlp, Rows rows, void *d_x, const void *d_y, const void *x,
                        WriteMode mode);

/* One window. With routes, a row is weighted by its choice, and d_choices gets the gradient of that weight. */
void gated_window_forward(const Pass *p, const GatedMlp *mlp, Rows window, void *y, const void *x, WriteMode mode);
void gated_window_backward(const Pass *p, const GatedMlp *mlp, Rows window, void *d_x, float *d_choices,
                           const void *d_y, const void *x, WriteMode mode);
