#include "model/blocks/gated_mlp.h"

#include "model/blocks/projection.h"

GatedMlp gated_mlp_declare(const Scope *s, const GatedMlpNames *names, int64_t width, int64_t hidden) {
    GatedMlp mlp = {0};
    mlp.gate_up = declare_projection(s, (ProjectionSpec){.in = width,
                                                         .linears = {{names->gate, hidden}, {names->up, hidden}},
                                                         .fused_name = names->fused_gate_up});
    mlp.down = declare_projection(
        s, (ProjectionSpec){.in = hidden, .linears = {{names->down, width}}, .fused_name = names->fused_down});
    return mlp;
}

void gated_mlp_lay_out_saved(GatedMlp *mlp, int64_t rows, Allocator saved) {
    mlp->saved_gate_up = take(saved, rows * mlp->gate_up.out);
    if (mlp->post_norm.weight) mlp->saved_result = take(saved, rows * mlp->down.out);
}

void gated_mlp_lay_out_scratch(GatedMlp *mlp, const ModelOptions *o, int64_t window_rows, Allocator scratch) {
    mlp->window_rows = window_rows;
    mlp->window_gate_up = take(scratch, mlp->window_rows * mlp->gate_up.out);
    mlp->activated = take(scratch, mlp->window_rows * mlp->down.in);
    if (o->training) mlp->d_activated = take(scratch, mlp->window_rows * mlp->down.in);
    if (mlp->share.weight) mlp->share_logits = take(scratch, mlp->window_rows);
    if (!mlp->post_norm.weight) return;
    mlp->window_result = take(scratch, mlp->window_rows * mlp->down.out);
    mlp->normed = take(scratch, mlp->window_rows * mlp->down.out);
}

static void *gate_up_of(const Pass *p, const GatedMlp *mlp, Rows window) {
    return mlp->saved_gate_up ? row_at(p, mlp->saved_gate_up, window.first, mlp->gate_up.out) : mlp->window_gate_up;
}

static void *result_of(const Pass *p, const GatedMlp *mlp, Rows window) {
    return mlp->saved_result ? row_at(p, mlp->saved_result, window.first, mlp->down.out) : mlp->window_result;
}

static SwigluArgs swiglu_of(const Pass *p, const GatedMlp *mlp, Rows window) {
    return (SwigluArgs){.type = p->type,
                        .y = mlp->activated,
                        .gate_up = gate_up_of(p, mlp, window),
                        .d_y = mlp->d_activated,
                        .d_gate_up = mlp->window_gate_up,
                        .logits = mlp->share_logits,
                        .d_logits = mlp->share_logits,
                        .rows = window.count,
                        .width = mlp->down.in,
                        .tanh_gelu = mlp->tanh_gelu,
                        .routes = window.routes};
}

void gated_window_forward(const Pass *p, const GatedMlp *mlp, Rows window, void *y, const void *x, WriteMode mode) {
    SwigluArgs swiglu = swiglu_of(p, mlp, window);
    project(p, &mlp->gate_up, window, gate_up_of(p, mlp, window), x, OVERWRITE);
    if (mlp->share.weight) project(p, &mlp->share, window, mlp->share_logits, x, OVERWRITE);
    RUN(p, swiglu, &swiglu);
    project(p, &mlp->down, window, y, mlp->activated, mode);
}

void gated_window_backward(const Pass *p, const GatedMlp *mlp, Rows window, void *d_x, float *d_choices,
                           const void *d_y, const void *x, WriteMode mode) {
    SwigluArgs swiglu = swiglu_of(p, mlp, window);
    swiglu.d_choices = d_choices;
    if (!mlp->saved_gate_up) project(p, &mlp->gate_up, window, mlp->window_gate_up, x, OVERWRITE);
    if (mlp->share.weight) project(p, &mlp->share, window, mlp->share_logits, x, OVERWRITE);
    RUN(p, swiglu, &swiglu);
    if (mlp->post_norm.weight) {
        if (!mlp->saved_result) project(p, &mlp->down, window, mlp->window_result, mlp->activated, OVERWRITE);
        norm_backward(p, &mlp->post_norm, window.count, mlp->normed, d_y, result_of(p, mlp, window), OVERWRITE);
        d_y = mlp->normed;
    }
    project_backward(p, &mlp->down, window, mlp->d_activated, d_y, mlp->activated, OVERWRITE);
    RUN(p, swiglu_backward, &swiglu);
    project_backward(p, &mlp->gate_up, window, d_x, swiglu.d_gate_up, x, mode);
    if (mlp->share.weight) project_backward(p, &mlp->share, window, d_x, mlp->share_logits, x, ACCUMULATE);
}

static Rows window_at(const Pass *p, const GatedMlp *mlp, Rows rows, int64_t first) {
    return (Rows){.count = min64(mlp->window_rows, rows.count - first),
                  .first = rows.first + first,
                  .keys = keys_from(p, rows.keys, first)};
}

static void add_window(const Pass *p, const GatedMlp *mlp, Rows window, void *y, const void *x) {
    if (!mlp->post_norm.weight) {
        gated_window_forward(p, mlp, window, y, x, ACCUMULATE);
        return;
    }
    gated_window_forward(p, mlp, window, result_of(p, mlp, window), x, OVERWRITE);
    norm_forward(p, &mlp->post_norm, window.count, mlp->normed, result_of(p, mlp, window));
    add_branch(p, y, mlp->normed, window.count, mlp->down.out);
}

void gated_mlp_forward(const Pass *p, const GatedMlp *mlp, Rows rows, void *y, const void *x) {
    int64_t H = mlp->gate_up.in;
    for (int64_t first = 0; first < rows.count; first += mlp->window_rows)
        add_window(p, mlp, window_at(p, mlp, rows, first), row_at(p, y, first, H), row_at(p, x, first, H));
}

void gated_mlp_backward(const Pass *p, const GatedMlp *mlp, Rows rows, void *d_x, const void *d_y, const void *x,
                        WriteMode mode) {
    int64_t H = mlp->gate_up.in;
    for (int64_t first = 0; first < rows.count; first += mlp->window_rows)
        gated_window_backward(p, mlp, window_at(p, mlp, rows, first), row_at(p, d_x, first, H), NULL,
                              row_at(p, d_y, first, H), row_at(p, x, first, H), mode);
}
