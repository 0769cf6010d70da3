#include "model/blocks/deltanet.h"

#include <math.h>

#include "model/blocks/inspect.h"
#include "model/blocks/projection.h"

DeltaNet deltanet_declare(Scope s, const DeltaNetConfig *c, const DeltaNetNames *names, int64_t width, double epsilon) {
    int64_t channels = (2 * c->key_heads + c->heads) * c->head_dim, v_width = c->heads * c->head_dim;
    DeltaNet d = {.config = c};
    d.qkv = declare_projection(&s, (ProjectionSpec){.in = width, .linears = {{names->qkv, channels}}});
    d.gates =
        declare_projection(&s, (ProjectionSpec){.in = width, .linears = {{names->b, c->heads}, {names->a, c->heads}}});
    d.z = declare_projection(&s, (ProjectionSpec){.in = width, .linears = {{names->z, v_width}}});
    d.convolution =
        declare_tensor(&s, (TensorSpec){.name = names->convolution, .shape = SHAPE(channels, 1, TAPS), .decays = true});
    d.a_log = declare_tensor(
        &s, (TensorSpec){.name = names->a_log, .shape = SHAPE(c->heads), .init = {INIT_CONSTANT, 0}, .decays = true});
    d.dt_bias =
        declare_tensor(&s, (TensorSpec){.name = names->dt_bias, .shape = SHAPE(c->heads), .init = {INIT_CONSTANT, 1}});
    d.norm = norm_declare(scope_within(&s, names->norm), NORM_RMS, c->head_dim, epsilon);
    d.out = declare_projection(&s, (ProjectionSpec){.in = v_width, .linears = {{names->out, width}}});
    return d;
}

static int64_t size_of_states(const DeltaNet *d, const ModelOptions *o) {
    return delta_states(o->whole.rows, d->config->heads / o->sp_size, d->config->head_dim);
}

void deltanet_lay_out_saved(DeltaNet *d, const ModelOptions *o, Allocator saved) {
    int64_t T = o->capacity.rows, heads = d->config->heads;
    d->projected = take(saved, T * d->qkv.out);
    d->convolved = take(saved, T * d->qkv.out);
    d->gate_logits = take(saved, T * d->gates.out);
    d->mixed = take(saved, T * d->z.out);
    d->z_logits = take(saved, T * d->z.out);
    d->mixers = take(saved, T * heads * 2 * DELTA_CHUNK);
    d->log_decays = TAKE(saved, float, (heads * T));
    if (!o->training) return;
    d->states = take(saved, size_of_states(d, o));
    d->updates = take(saved, T * d->z.out);
}

void deltanet_lay_out_scratch(DeltaNet *d, const ModelOptions *o, Allocator scratch) {
    int64_t T = o->capacity.rows;
    d->gated = take(scratch, T * d->z.out);
    if (!o->training) return;
    d->d_convolved = take(scratch, T * d->qkv.out);
    d->d_gate_logits = take(scratch, T * d->gates.out);
    int64_t shared = scratch.arena->used; /* by the convolution's backward and what comes before it */
    d->d_projected = take(scratch, T * d->qkv.out);
    scratch.arena->used = shared;
    d->d_mixed = take(scratch, T * d->z.out);
    d->d_states = take(scratch, size_of_states(d, o));
    d->d_scratch = TAKE(scratch, float, (T * d->gates.out));
}

/* The kernels' arguments, which forward and backward share */

typedef enum { QUERIES, KEYS, VALUES, THIRDS } Third;

static ConvolutionArgs convolution_of(const Pass *p, const DeltaNet *d, Sequences s, Third third) {
    const DeltaNetConfig *c = d->config;
    const float lengths[THIRDS] = {[QUERIES] = 1 / sqrtf((float)c->head_dim), [KEYS] = 1};
    int64_t N = p->options->sp_size, heads = (third == VALUES ? c->heads : c->key_heads) / N;
    int64_t of_all = third * c->key_heads * c->head_dim, first = of_all / N;
    int64_t first_tap = (of_all + p->options->sp_rank * heads * c->head_dim) * TAPS;
    bool training = p->options->training;
    return (ConvolutionArgs){.type = p->type,
                             .y = element_at(d->convolved, first, p->type),
                             .d_x = training ? element_at(d->d_projected, first, p->type) : NULL,
                             .x = element_at(d->projected, first, p->type),
                             .d_y = training ? element_at(d->d_convolved, first, p->type) : NULL,
                             .weight = element_at(weight_of(p, d->convolution), first_tap, p->type),
                             .d_weight = element_at(gradient_of(p, d->convolution), first_tap, TYPE_F32),
                             .starts = s.starts,
                             .rows = s.rows.count,
                             .sequences = s.count,
                             .heads = heads,
                             .head_dim = c->head_dim,
                             .stride = d->qkv.out / N,
                             .length = lengths[third]};
}

static DeltaRuleArgs rule_of(const Pass *p, const DeltaNet *d, Sequences s, bool for_backward) {
    int64_t N = p->options->sp_size, heads = d->config->heads / N, first = p->options->sp_rank * heads;
    return (DeltaRuleArgs){.type = p->type,
                           .out = d->mixed,
                           .qkv = d->convolved,
                           .gates = d->gate_logits,
                           .a_log = element_at(weight_of(p, d->a_log), first, p->type),
                           .dt_bias = element_at(weight_of(p, d->dt_bias), first, p->type),
                           .d_out = d->d_mixed,
                           .d_qkv = d->d_convolved,
                           .d_gates = d->d_gate_logits,
                           .d_a_log = element_at(gradient_of(p, d->a_log), first, TYPE_F32),
                           .d_dt_bias = element_at(gradient_of(p, d->dt_bias), first, TYPE_F32),
                           .starts = s.starts,
                           .rows = s.rows.count,
                           .sequences = s.count,
                           .key_heads = d->config->key_heads / N,
                           .heads = heads,
                           .head_dim = d->config->head_dim,
                           .mixers = d->mixers,
                           .log_decays = d->log_decays,
                           .states = for_backward ? d->states : NULL,
                           .updates = for_backward ? d->updates : NULL,
                           .d_states = d->d_states,
                           .d_scratch = d->d_scratch};
}

static GateArgs gate_of(const Pass *p, const DeltaNet *d, Rows rows) {
    return (GateArgs){.type = p->type,
                      .y = d->gated,
                      .d_x = d->d_mixed,
                      .x = d->mixed,
                      .d_y = d->d_mixed,
                      .gate = d->z_logits,
                      .d_gate = d->gated,
                      .weight = weight_of(p, d->norm.weight),
                      .d_weight = gradient_of(p, d->norm.weight),
                      .rows = rows.count,
                      .heads = d->config->heads,
                      .head_dim = d->config->head_dim,
                      .gate_stride = d->z.out,
                      .gate_head_stride = d->config->head_dim,
                      .epsilon = (float)d->norm.epsilon,
                      .silu = true};
}

/* Some heads of an array whose rows have this width, from column `first` on. */
static Columns columns_of(const Pass *p, void *array, int64_t width, int64_t first, int64_t heads, int64_t head_dim) {
    int64_t N = p->options->sp_size;
    return (Columns){.array = {element_at(array, first, p->type), element_at(array, first / N, p->type)},
                     .stride = {width, width / N},
                     .heads = heads,
                     .own_heads = heads / N,
                     .head_dim = head_dim};
}

Crossing deltanet_inputs(const Pass *p, const DeltaNet *d, bool gradients) {
    const DeltaNetConfig *c = d->config;
    void *qkv = gradients ? d->d_projected : d->projected, *gates = gradients ? d->d_gate_logits : d->gate_logits;
    int64_t keys = c->key_heads * c->head_dim;
    return (Crossing){CHANNEL_DELTANET_INPUTS,
                      {columns_of(p, qkv, d->qkv.out, 0, c->key_heads, c->head_dim),
                       columns_of(p, qkv, d->qkv.out, keys, c->key_heads, c->head_dim),
                       columns_of(p, qkv, d->qkv.out, 2 * keys, c->heads, c->head_dim),
                       columns_of(p, gates, d->gates.out, 0, c->heads, 1),
                       columns_of(p, gates, d->gates.out, c->heads, c->heads, 1)}};
}

Crossing deltanet_outputs(const Pass *p, const DeltaNet *d, bool gradients) {
    void *mixed = gradients ? d->d_mixed : d->mixed;
    return (Crossing){CHANNEL_DELTANET_OUTPUTS,
                      {columns_of(p, mixed, d->z.out, 0, d->config->heads, d->config->head_dim)}};
}

/* Forward */

void deltanet_project_inputs(const Pass *p, const DeltaNet *d, Rows rows, const void *x) {
    project(p, &d->qkv, rows, d->projected, x, OVERWRITE);
    project(p, &d->gates, rows, d->gate_logits, x, OVERWRITE);
    project(p, &d->z, rows, d->z_logits, x, OVERWRITE);
    inspect(p, "qkv", d->projected, rows.count * d->qkv.out);
}

void deltanet_mix(const Pass *p, const DeltaNet *d, Sequences s, bool for_backward) {
    for (Third third = 0; third < THIRDS; third++) {
        ConvolutionArgs convolution = convolution_of(p, d, s, third);
        RUN(p, convolution, &convolution);
    }
    DeltaRuleArgs rule = rule_of(p, d, s, for_backward);
    RUN(p, delta_rule, &rule);
}

void deltanet_project_output(const Pass *p, const DeltaNet *d, Rows rows, void *y) {
    GateArgs gate = gate_of(p, d, rows);
    RUN(p, gate, &gate);
    project(p, &d->out, rows, y, d->gated, OVERWRITE);
    inspect(p, "DeltaNet output", y, rows.count * d->out.out);
}

/* Backward */

void deltanet_project_output_backward(const Pass *p, const DeltaNet *d, Rows rows, const void *d_y) {
    GateArgs gate = gate_of(p, d, rows);
    RUN(p, gate, &gate);
    project_backward(p, &d->out, rows, d->d_mixed, d_y, d->gated, OVERWRITE);
    RUN(p, gate_backward, &gate);
}

void deltanet_mix_backward(const Pass *p, const DeltaNet *d, Sequences s) {
    DeltaRuleArgs rule = rule_of(p, d, s, true);
    RUN(p, delta_rule_backward, &rule);
    for (Third third = 0; third < THIRDS; third++) {
        ConvolutionArgs convolution = convolution_of(p, d, s, third);
        RUN(p, convolution_backward, &convolution);
    }
}

void deltanet_project_inputs_backward(const Pass *p, const DeltaNet *d, Rows rows, void *d_x, const void *x) {
    project_backward(p, &d->gates, rows, d_x, d->d_gate_logits, x, OVERWRITE);
    project_backward(p, &d->z, rows, d_x, d->gated, x, ACCUMULATE);
    project_backward(p, &d->qkv, rows, d_x, d->d_projected, x, ACCUMULATE);
}
