#include "model/blocks/attention.h"

#include <math.h>

#include "model/blocks/inspect.h"
#include "model/blocks/projection.h"

static Projection declare_qkv(const Scope *s, const Attention *a, const AttentionNames *names, int64_t width) {
    ProjectionSpec fused = {
        .in = width, .linears = {{names->qkv, a->q_width + 2 * a->kv_width}}, .bias = a->config->qkv_bias};
    if (names->qkv_in_groups) fused.heads = (HeadGroups){a->config->kv_heads, a->config->heads / a->config->kv_heads};
    int64_t q_out = (a->config->gated ? 2 : 1) * a->q_width;
    ProjectionSpec apart = {.in = width,
                            .linears = {{names->q, q_out}, {names->k, a->kv_width}, {names->v, a->kv_width}},
                            .bias = a->config->qkv_bias};
    return declare_projection(s, names->qkv ? fused : apart);
}

Attention attention_declare(const Scope *s, const AttentionConfig *c, const AttentionNames *names, int64_t width,
                            double epsilon) {
    Attention a = {.config = c, .q_width = c->heads * c->head_dim, .kv_width = c->kv_heads * c->head_dim, .members = 1};
    a.qkv = declare_qkv(s, &a, names, width);
    if (c->qk_norm == QK_NORM_EACH_HEAD) {
        a.q_norm = norm_declare(scope_within(s, names->q_norm), c->qk_norm_kind, c->head_dim, epsilon);
        a.k_norm = norm_declare(scope_within(s, names->k_norm), c->qk_norm_kind, c->head_dim, epsilon);
    }
    if (c->qk_norm == QK_NORM_ALL_HEADS) {
        a.q_norm = norm_declare(scope_within(s, names->q_norm), c->qk_norm_kind, a.q_width, epsilon);
        a.k_norm = norm_declare(scope_within(s, names->k_norm), c->qk_norm_kind, a.kv_width, epsilon);
        a.q_norm.stride = a.qkv.out;
        a.k_norm.stride = a.qkv.out;
    }
    a.out =
        declare_projection(s, (ProjectionSpec){.in = a.q_width, .linears = {{names->out, width}}, .bias = c->out_bias});
    return a;
}

/* RoPE's kernel writes q and k packed. A norm alone leaves them as far apart as it found them. */
static int64_t qk_stride(const Attention *a) { return a->config->rope ? a->q_width + a->kv_width : a->qkv.out; }

/* Of one rank's heads, which lie as q, k and v. */
static int64_t own_q_width(const Attention *a) { return a->q_width / a->members; }
static int64_t own_kv_width(const Attention *a) { return own_kv_heads(a->config, a->members) * a->config->head_dim; }
static int64_t own_stride(const Attention *a) { return own_q_width(a) + 2 * own_kv_width(a); }

void attention_lay_out_saved(Attention *a, int64_t rows, Allocator saved) {
    bool changes_qk = a->config->rope || a->config->qk_norm != QK_NORM_NONE;
    a->projected = take(saved, rows * a->qkv.out);
    a->gated = a->config->gated ? take(saved, rows * a->q_width) : NULL;
    if (a->members == 1) {
        a->qk = changes_qk ? take(saved, rows * qk_stride(a)) : a->projected;
        return;
    }
    assert(a->config->rope); /* which leaves q and k in less room than this */
    a->qk = take(saved, a->members * rows * own_stride(a));
    a->attended = take(saved, rows * a->q_width);
}

void attention_lay_out_output(Attention *a, int64_t rows, Allocator saved) {
    a->own_attended = take(saved, rows * a->q_width);
    if (a->members == 1) a->attended = a->own_attended;
    a->lse = TAKE(saved, float, rows * a->config->heads);
}

void attention_lay_out_scratch(Attention *a, int64_t rows, Allocator scratch) {
    a->d_attended = take(scratch, rows * a->q_width);
    a->d_projected = take(scratch, rows * a->qkv.out);
    a->d_q = a->config->gated ? take(scratch, rows * a->qkv.out) : a->d_projected;
    a->d_lse = TAKE(scratch, float, rows * a->config->heads);
    if (a->members > 1) a->d_own_qkv = take(scratch, a->members * rows * own_stride(a));
}

/* The arguments of the kernels, which forward and backward share. */

static RopeArgs rope_of(const Pass *p, const Attention *a, Sequences s) {
    return (RopeArgs){.type = p->type,
                      .qk = row_at(p, a->qk, s.rows.first, qk_stride(a)),
                      .qkv = row_at(p, a->projected, s.rows.first, a->qkv.out),
                      .d_qkv = a->d_projected,
                      .d_q = a->d_q,
                      .q_weight = weight_of(p, a->q_norm.weight),
                      .k_weight = weight_of(p, a->k_norm.weight),
                      .d_q_weight = gradient_of(p, a->q_norm.weight),
                      .d_k_weight = gradient_of(p, a->k_norm.weight),
                      .positions = s.positions,
                      .cos_sin = s.cos_sin,
                      .rows = s.rows.count,
                      .heads = a->config->heads,
                      .kv_heads = a->config->kv_heads,
                      .head_dim = a->config->head_dim,
                      .rotary_dim = rotary_dim_of(a->config),
                      .epsilon = (float)a->q_norm.epsilon,
                      .weight_offset = a->q_norm.weight_offset,
                      .gated = a->config->gated};
}

/* Where k and v begin in rows that are laid out like `projected`. */
static void *k_in(const Pass *p, const Attention *a, const void *qkv) {
    return element_at(qkv, a->qkv.out - 2 * a->kv_width, p->type);
}
static void *v_in(const Pass *p, const Attention *a, const void *qkv) {
    return element_at(qkv, a->qkv.out - a->kv_width, p->type);
}

static AttentionArgs all_heads_of(const Pass *p, const Attention *a, Sequences s) {
    const void *qk = row_at(p, a->qk, s.rows.first, qk_stride(a));
    double divisor = a->config->score_divisor ? a->config->score_divisor : (double)a->config->head_dim;
    return (AttentionArgs){.type = p->type,
                           .out = row_at(p, a->attended, s.rows.first, a->q_width),
                           .lse = a->lse + a->config->heads * s.rows.first,
                           .q = qk,
                           .k = element_at(qk, a->q_width, p->type),
                           .v = v_in(p, a, row_at(p, a->projected, s.rows.first, a->qkv.out)),
                           .d_out = a->d_attended,
                           .d_q = a->d_q,
                           .d_k = k_in(p, a, a->d_projected),
                           .d_v = v_in(p, a, a->d_projected),
                           .d_scratch = a->d_lse,
                           .starts = s.starts,
                           .intervals = s.intervals,
                           .rows = s.rows.count,
                           .sequences = s.count,
                           .longest = s.longest,
                           .heads = a->config->heads,
                           .kv_heads = a->config->kv_heads,
                           .head_dim = a->config->head_dim,
                           .qk_stride = qk_stride(a),
                           .v_stride = a->qkv.out,
                           .d_stride = a->qkv.out,
                           .scale = (float)(1 / sqrt(divisor)),
                           .causal = a->config->causal,
                           .workspace = a->workspace,
                           .workspace_bytes = a->workspace_bytes};
}

static AttentionArgs attention_of(const Pass *p, const Attention *a, Sequences s) {
    AttentionArgs args = all_heads_of(p, a, s);
    if (a->members == 1) return args;
    int64_t k = own_q_width(a), v = k + own_kv_width(a);
    args.out = a->own_attended;
    args.k = element_at(a->qk, k, p->type);
    args.v = element_at(a->qk, v, p->type);
    args.d_q = a->d_own_qkv;
    args.d_k = element_at(a->d_own_qkv, k, p->type);
    args.d_v = element_at(a->d_own_qkv, v, p->type);
    args.heads /= a->members;
    args.kv_heads = own_kv_heads(a->config, a->members);
    args.qk_stride = own_stride(a);
    args.v_stride = own_stride(a);
    args.d_stride = own_stride(a);
    return args;
}

AttentionArgs attention_largest_call(const Attention *a) {
    return attention_of(&(Pass){.type = TYPE_BF16}, a, a->most);
}

void attention_lay_out_workspace(Attention *a, int64_t rows, int64_t longest, bool wanted, Allocator scratch) {
    a->most = (Sequences){.rows.count = rows, .count = CUDNN_SEQUENCES, .longest = longest};
    AttentionArgs largest = attention_largest_call(a);
    a->workspace_bytes = wanted ? cudnn_workspace_bytes(&largest) : 0;
    a->workspace = a->workspace_bytes ? TAKE(scratch, char, a->workspace_bytes) : NULL;
}

Crossing attention_inputs(const Pass *p, const Attention *a, bool gradients) {
    Sequences any = {0};
    const AttentionArgs sides[SIDES] = {all_heads_of(p, a, any), attention_of(p, a, any)};
    Columns q = {.heads = a->config->heads, .own_heads = sides[BY_HEADS].heads, .head_dim = a->config->head_dim};
    Columns k = {.heads = a->config->kv_heads, .own_heads = sides[BY_HEADS].kv_heads, .head_dim = q.head_dim}, v = k;
    for (Side side = 0; side < SIDES; side++) {
        const AttentionArgs *args = &sides[side];
        q.array[side] = gradients ? args->d_q : (void *)args->q;
        k.array[side] = gradients ? args->d_k : (void *)args->k;
        v.array[side] = gradients ? args->d_v : (void *)args->v;
        q.stride[side] = gradients ? args->d_stride : args->qk_stride;
        k.stride[side] = q.stride[side];
        v.stride[side] = gradients ? args->d_stride : args->v_stride;
    }
    return (Crossing){CHANNEL_ATTENTION_INPUTS, {q, k, v}};
}

Crossing attention_outputs(const Attention *a, bool gradients) {
    Columns out = {.array = {gradients ? a->d_attended : a->attended, gradients ? a->d_attended : a->own_attended},
                   .stride = {a->q_width, own_q_width(a)},
                   .heads = a->config->heads,
                   .own_heads = a->config->heads / a->members,
                   .head_dim = a->config->head_dim};
    return (Crossing){CHANNEL_ATTENTION_OUTPUTS, {out}};
}

static GateArgs gate_of(const Pass *p, const Attention *a, Rows rows) {
    int64_t d = a->config->head_dim;
    return (GateArgs){.type = p->type,
                      .y = row_at(p, a->gated, rows.first, a->q_width),
                      .x = row_at(p, a->attended, rows.first, a->q_width),
                      .gate = element_at(row_at(p, a->projected, rows.first, a->qkv.out), d, p->type),
                      .rows = rows.count,
                      .heads = a->config->heads,
                      .head_dim = d,
                      .gate_stride = a->qkv.out,
                      .gate_head_stride = 2 * d};
}

static const void *input_of_out(const Pass *p, const Attention *a, Rows rows) {
    return row_at(p, a->config->gated ? a->gated : a->attended, rows.first, a->q_width);
}

/* Forward */

void attention_project_inputs(const Pass *p, const Attention *a, Sequences s, const void *x) {
    int64_t rows = s.rows.count;
    void *projected = row_at(p, a->projected, s.rows.first, a->qkv.out);
    RopeArgs rope = rope_of(p, a, s);
    project(p, &a->qkv, s.rows, projected, x, OVERWRITE);
    inspect(p, "qkv", projected, rows * a->qkv.out);
    if (a->config->qk_norm == QK_NORM_ALL_HEADS) {
        norm_forward(p, &a->q_norm, rows, rope.qk, projected);
        norm_forward(p, &a->k_norm, rows, k_in(p, a, rope.qk), k_in(p, a, projected));
    }
    if (a->config->rope) RUN(p, rope, &rope);
}

void attention_mix(const Pass *p, const Attention *a, Sequences s) {
    AttentionArgs attention = attention_of(p, a, s);
    RUN(p, attention, &attention);
}

void attention_project_output(const Pass *p, const Attention *a, Rows rows, void *y) {
    if (a->config->gated) {
        GateArgs gate = gate_of(p, a, rows);
        RUN(p, gate, &gate);
    }
    project(p, &a->out, rows, y, input_of_out(p, a, rows), OVERWRITE);
    inspect(p, "attention output", y, rows.count * a->out.out);
}

void attention_forward(const Pass *p, const Attention *a, Sequences s, void *y, const void *x) {
    attention_project_inputs(p, a, s, x);
    attention_mix(p, a, s);
    attention_project_output(p, a, s.rows, y);
}

/* Backward */

void attention_project_output_backward(const Pass *p, const Attention *a, Rows rows, const void *d_y) {
    project_backward(p, &a->out, rows, a->d_attended, d_y, input_of_out(p, a, rows), OVERWRITE);
    if (!a->config->gated) return;
    GateArgs gate = gate_of(p, a, rows);
    gate.d_y = a->d_attended;
    gate.d_x = a->d_attended;
    gate.d_gate = element_at(a->d_projected, gate.head_dim, p->type);
    RUN(p, gate_backward, &gate);
}

void attention_mix_backward(const Pass *p, const Attention *a, Sequences s) {
    AttentionArgs attention = attention_of(p, a, s);
    RUN(p, attention_backward, &attention);
}

void attention_project_inputs_backward(const Pass *p, const Attention *a, Sequences s, void *d_x, const void *x) {
    const void *projected = row_at(p, a->projected, s.rows.first, a->qkv.out);
    RopeArgs rope = rope_of(p, a, s);
    if (a->config->rope) RUN(p, rope_backward, &rope);
    if (a->config->qk_norm == QK_NORM_ALL_HEADS) {
        void *d_k = k_in(p, a, a->d_projected);
        norm_backward(p, &a->q_norm, s.rows.count, a->d_q, a->d_q, projected, OVERWRITE);
        norm_backward(p, &a->k_norm, s.rows.count, d_k, d_k, k_in(p, a, projected), OVERWRITE);
    }
    project_backward(p, &a->qkv, s.rows, d_x, a->d_projected, x, OVERWRITE);
}

void attention_backward(const Pass *p, const Attention *a, Sequences s, void *d_x, const void *d_y, const void *x) {
    attention_project_output_backward(p, a, s.rows, d_y);
    attention_mix_backward(p, a, s);
    attention_project_inputs_backward(p, a, s, d_x, x);
}
