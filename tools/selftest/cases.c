/* The arguments with which the self-test tries each kernel: those of a training step, at a given shape.
 * A forward kernel and its backward share one function. Each draws its tensors in statements of their own or within one
 * initialiser, whose order is the compiler's, and so the same for both back ends. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "tools/selftest/trial.h"

static void *values(Trial *t, int64_t count) { return drawn(t, (Holds)t->type, count, -1, 1); }
static float *floats(Trial *t, int64_t count) { return drawn(t, HOLDS_F32, count, -1, 1); }

/* The tensor whose size is the unit of a case's work. */
static void *main_values(Trial *t, int64_t count) {
    t->bytes = (double)(count * type_bytes(t->type));
    return values(t, count);
}

/* Its meaning is the back end's own. */
static void *own_values(Trial *t, Holds holds, int64_t count) {
    void *array = drawn(t, holds, count, -1, 1);
    t->tensors[t->n_tensors - 1].private_units = true;
    return array;
}

/* Element i is (i * times / over) % below. */
static int32_t *indices(Trial *t, int64_t count, int64_t times, int64_t over, int64_t below) {
    int32_t *host = NEW(int32_t, count);
    for (int64_t i = 0; i < count; i++) host[i] = (int32_t)(i * times / over % below);
    int32_t *device = given(t, HOLDS_BYTES, count * (int64_t)sizeof *host, host);
    free(host);
    return device;
}

/* Unevenly, as a trained router does: the first expert gets no row, and the next ones get the most. */
static Choice *choices(Trial *t) {
    const TrialShape *s = t->shape;
    Choice *host = NEW(Choice, s->routed_rows * s->k);
    for (int64_t i = 0; i < s->routed_rows * s->k; i++) {
        int64_t first = min64(random_below(1, i / s->k, s->experts), random_below(3, i / s->k, s->experts));
        host[i] = (Choice){1 + (first + i % s->k) % (s->experts - 1), random_uniform(2, i)};
    }
    Choice *device = given(t, HOLDS_CHOICES, s->routed_rows * s->k, host);
    free(host);
    return device;
}

static Routes unsorted(Trial *t) {
    const TrialShape *s = t->shape;
    int64_t pairs = s->routed_rows * s->k;
    t->bytes = (double)(pairs * (int64_t)sizeof(Choice));
    return (Routes){.choices = choices(t),
                    .offsets = indices(t, s->experts + 1, 0, 1, 1),
                    .pair_at = indices(t, pairs, 0, 1, 1),
                    .place_of = indices(t, pairs, 0, 1, 1),
                    .tokens = s->routed_rows,
                    .k = s->k,
                    .experts = s->experts};
}

/* The middle window, which most experts have no row in. It starts a little late, so that if it is the only one, its
 * last rows hold no pair. */
static const Routes *sorted(Trial *t) {
    t->routes = unsorted(t);
    t->backend->sort_routes(&t->routes, t->stream);
    t->routes.first = (t->routes.tokens * t->routes.k - t->shape->window) / 2 + 3;
    return &t->routes;
}

static void for_sort(Trial *t) { t->arguments.sort_routes = unsorted(t); }

static void for_sum(Trial *t) {
    int64_t n = t->shape->rows * t->shape->width;
    t->arguments.sum = (SumArgs){.out_type = TYPE_F32,
                                 .in_type = t->type,
                                 .out = floats(t, n),
                                 .in = main_values(t, 8 * n),
                                 .count = n,
                                 .parts = 8,
                                 .stride = n,
                                 .accumulate = true};
}

static void for_take_parts(Trial *t) {
    int64_t n = t->shape->rows * t->shape->width;
    t->arguments.take_parts =
        (TakePartsArgs){.type = t->type, .out = main_values(t, 2 * n), .in = floats(t, 2 * n), .count = n, .parts = 2};
}

static void for_column_sums(Trial *t) {
    int64_t rows = t->shape->rows, width = t->shape->width;
    t->arguments.column_sums = (ColumnSumsArgs){
        .type = t->type, .out = floats(t, width), .x = main_values(t, rows * width), .rows = rows, .width = width};
}

static void for_sum_squares(Trial *t) {
    int64_t n = 8 * t->shape->rows * t->shape->width;
    t->arguments.sum_squares = (SumSquaresArgs){
        .type = t->type, .out = given(t, HOLDS_F64, 1, &(double){1}), .x = main_values(t, n), .count = n};
}

static void for_move_rows(Trial *t) {
    int64_t rows = t->shape->rows, width = t->shape->width;
    t->arguments.move_rows = (MoveRowsArgs){.out_type = TYPE_F32,
                                            .in_type = t->type,
                                            .out = floats(t, rows * width),
                                            .in = main_values(t, rows * width),
                                            .to = indices(t, rows, 1, 3, rows),
                                            .from = indices(t, rows, 7919, 1, rows),
                                            .count = rows,
                                            .width = width,
                                            .accumulate = true};
}

static void for_interpolation(Trial *t) {
    for_move_rows(t);
    t->arguments.move_rows.weights = floats(t, t->shape->rows);
}

/* The first third of each row, to rows half as far apart. */
static void for_columns(Trial *t) {
    for_move_rows(t);
    MoveRowsArgs *a = &t->arguments.move_rows;
    a->in_stride = a->width;
    a->out_stride = a->width / 2;
    a->width /= 3;
}

static void patches_of(Trial *t, int64_t tiles, int64_t size, int64_t patch, int64_t frames) {
    int64_t n = tiles * size * size * 3;
    t->arguments.patches = (PatchesArgs){.type = t->type,
                                         .out = main_values(t, n * frames),
                                         .pixels = drawn(t, HOLDS_BYTES, n, 0, 255.9f),
                                         .tiles = tiles,
                                         .size = size,
                                         .patch = patch,
                                         .frames = frames,
                                         .mean = {0.485f, 0.456f, 0.406f},
                                         .std = {0.229f, 0.224f, 0.225f}};
}

static void for_patches(Trial *t) { patches_of(t, t->shape->tiles, t->shape->tile_size, 14, 1); }
static void for_frames(Trial *t) { patches_of(t, t->shape->rows, 32, 16, 2); }

/* The gradients share their tensors with x and y, since no one kernel uses both. */
static void product(Trial *t, int64_t rows, int64_t in, int64_t out, int64_t matrices, bool bias) {
    int64_t stride = round_up(out, 8);
    void *x = values(t, rows * in), *y = values(t, rows * stride);
    t->arguments.linear = (LinearArgs){.type = t->type,
                                       .y = y,
                                       .d_x = x,
                                       .x = x,
                                       .d_y = y,
                                       .weight = values(t, matrices * out * in),
                                       .bias = bias ? values(t, out) : NULL,
                                       .d_weight = floats(t, matrices * out * in),
                                       .rows = rows,
                                       .in = in,
                                       .out = out,
                                       .y_stride = stride,
                                       .scale = 0.25f,
                                       .expert_stride = out * in};
    t->flops = 2.0 * (double)rows * (double)in * (double)out;
}

static int64_t vision_rows(const TrialShape *s) { return s->tiles * (s->tile_size / 14 * (s->tile_size / 14) + 1); }
static int64_t qkv_width(const TrialShape *s) { return (s->heads + 2 * s->kv_heads) * 128; }

static void for_qkv(Trial *t) { product(t, t->shape->rows, t->shape->width, qkv_width(t->shape), 1, false); }
static void for_patch(Trial *t) { product(t, vision_rows(t->shape), 3 * 14 * 14, t->shape->vision_width, 1, true); }
static void for_adapter(Trial *t) { product(t, t->shape->rows - 1, t->shape->width, 8, 1, false); }
static void for_one_output(Trial *t) {
    product(t, t->shape->rows, t->shape->width, 1, 1, false);
    t->arguments.linear.y_stride = 1;
}
static void for_head(Trial *t) { product(t, t->shape->rows / 8, t->shape->width, t->shape->vocabulary, 1, false); }
static void for_square(Trial *t) { product(t, t->shape->square, t->shape->square, t->shape->square, 1, false); }

static void grouped_product(Trial *t, int64_t in, int64_t out) {
    product(t, t->shape->window, in, out, t->shape->experts, false);
    t->arguments.linear.routes = sorted(t);
}

static void for_gate_up(Trial *t) { grouped_product(t, t->shape->width, 2 * t->shape->expert_width); }
static void for_down(Trial *t) { grouped_product(t, t->shape->expert_width, t->shape->width); }

static void for_residual(Trial *t) {
    int64_t rows = t->shape->rows, width = t->shape->width, n = rows * width;
    t->arguments.residual = (ResidualArgs){.type = t->type,
                                           .sum = main_values(t, n),
                                           .d_branch = values(t, n),
                                           .x = values(t, n),
                                           .branch = values(t, n),
                                           .d_sum = values(t, n),
                                           .scale = values(t, width),
                                           .keep = floats(t, rows),
                                           .d_scale = floats(t, width),
                                           .rows = rows,
                                           .width = width,
                                           .rows_per_keep = 1};
}

static void for_layer_norm(Trial *t) {
    int64_t rows = vision_rows(t->shape), width = t->shape->vision_width, n = rows * width;
    t->arguments.norm = (NormArgs){.type = t->type,
                                   .y = main_values(t, n),
                                   .d_x = values(t, n),
                                   .x = values(t, n),
                                   .d_y = values(t, n),
                                   .weight = values(t, width),
                                   .bias = values(t, width),
                                   .d_weight = floats(t, width),
                                   .d_bias = floats(t, width),
                                   .rows = rows,
                                   .width = width,
                                   .epsilon = 1e-6f};
}

static void for_rms_norm(Trial *t) {
    int64_t rows = t->shape->rows, width = t->shape->width, n = rows * width;
    t->arguments.norm = (NormArgs){.type = t->type,
                                   .y = main_values(t, n),
                                   .d_x = values(t, n),
                                   .x = values(t, n),
                                   .d_y = values(t, n),
                                   .weight = values(t, width),
                                   .d_weight = floats(t, width),
                                   .rows = rows,
                                   .width = width,
                                   .epsilon = 1e-6f,
                                   .rms = true,
                                   .accumulate = true};
}

static void for_fused_norm(Trial *t) {
    for_rms_norm(t);
    NormArgs *a = &t->arguments.norm;
    t->residual = (ResidualArgs){.type = t->type,
                                 .sum = (void *)a->x,
                                 .x = a->d_x,
                                 .branch = a->d_y,
                                 .rows = a->rows,
                                 .width = a->width,
                                 .rows_per_keep = 1};
    a->first = &t->residual;
}

static void for_zero_centred_norm(Trial *t) {
    for_rms_norm(t);
    t->arguments.norm.weight_offset = 1;
}

/* Of the shape's heads of 128, or of fewer and wider ones. */
static void rope_of(Trial *t, int64_t head_dim, float weight_offset) {
    const TrialShape *s = t->shape;
    int64_t heads = s->heads * 128 / head_dim, qk_width = (heads + s->kv_heads) * head_dim;
    int64_t width = qk_width + s->kv_heads * head_dim;
    t->arguments.rope = (RopeArgs){.type = t->type,
                                   .qk = main_values(t, s->rows * qk_width),
                                   .qkv = values(t, s->rows * width),
                                   .d_qkv = values(t, s->rows * width),
                                   .q_weight = values(t, head_dim),
                                   .k_weight = values(t, head_dim),
                                   .d_q_weight = floats(t, head_dim),
                                   .d_k_weight = floats(t, head_dim),
                                   .positions = indices(t, s->rows, 1, 1, s->rows / 2),
                                   .cos_sin = floats(t, s->rows * head_dim),
                                   .rows = s->rows,
                                   .heads = heads,
                                   .kv_heads = s->kv_heads,
                                   .head_dim = head_dim,
                                   .rotary_dim = head_dim,
                                   .epsilon = 1e-6f,
                                   .weight_offset = weight_offset};
}

static void for_rope(Trial *t) { rope_of(t, 128, 0); }
static void for_wide_rope(Trial *t) { rope_of(t, 256, 1); }

/* As in Qwen3.5: half of the columns of q are gates, and a quarter of a head turns. */
static void for_partial_rope(Trial *t) {
    const TrialShape *s = t->shape;
    for_wide_rope(t);
    RopeArgs *a = &t->arguments.rope;
    int64_t n = s->rows * 2 * (a->heads + a->kv_heads) * a->head_dim;
    a->qkv = values(t, n);
    a->d_qkv = values(t, n);
    a->d_q = values(t, n);
    a->rotary_dim = 64;
    a->gated = true;
}

/* As in Qwen3-VL's tower: no norm, and each row has angles of its own. */
static void for_tower_rope(Trial *t) {
    rope_of(t, 72, 0);
    t->arguments.rope.q_weight = NULL;
    t->arguments.rope.k_weight = NULL;
    t->arguments.rope.positions = NULL;
}

/* It runs forward here, which backward needs. */
static void attend(Trial *t, AttentionArgs a) {
    int64_t k_at = a.heads * a.head_dim, v_at = k_at + a.kv_heads * a.head_dim, width = 2 * v_at - k_at;
    a.type = t->type;
    a.longest = ceil_div(a.rows, a.sequences);
    a.scale = 1 / sqrtf((float)a.head_dim);
    a.qk_stride = width;
    a.v_stride = width;
    a.d_stride = width;
    a.q = drawn(t, (Holds)t->type, a.rows * width, -2, 2);
    a.d_q = values(t, a.rows * width);
    a.k = element_at(a.q, k_at, a.type);
    a.d_k = element_at(a.d_q, k_at, a.type);
    a.v = element_at(a.q, v_at, a.type);
    a.d_v = element_at(a.d_q, v_at, a.type);
    a.out = values(t, a.rows * k_at);
    a.d_out = values(t, a.rows * k_at);
    a.starts = indices(t, a.sequences + 1, a.rows, a.sequences, a.rows + 1);
    a.lse = own_values(t, HOLDS_F32, 2 * a.heads * a.rows);
    a.d_scratch = a.lse + a.heads * a.rows;
    t->flops = (a.causal ? 1.0 : 2.0) * (double)(a.rows * a.longest * k_at);
    t->backend->attention(&a, t->stream);
    t->arguments.attention = a;
}

static void for_text_attention(Trial *t) {
    const TrialShape *s = t->shape;
    attend(t, (AttentionArgs){.rows = s->rows,
                              .sequences = 3,
                              .heads = s->heads,
                              .kv_heads = s->kv_heads,
                              .head_dim = 128,
                              .causal = true});
}

static void for_vision_attention(Trial *t) {
    const TrialShape *s = t->shape;
    attend(t, (AttentionArgs){.rows = vision_rows(s),
                              .sequences = s->tiles,
                              .heads = s->vision_heads,
                              .kv_heads = s->vision_heads,
                              .head_dim = 64});
}

/* Gemma 3 4B's 8 heads of 256, at the large shape. */
static AttentionArgs wide_heads(const TrialShape *s) {
    return (AttentionArgs){.rows = s->rows,
                           .sequences = 1,
                           .heads = 2 * s->kv_heads,
                           .kv_heads = s->kv_heads,
                           .head_dim = 256,
                           .causal = true};
}

static void for_wide_attention(Trial *t) { attend(t, wide_heads(t->shape)); }

/* A window of an eighth of the rows. Every third block of a quarter of that is a picture, which sees all of itself. */
static void for_sliding_attention(Trial *t) {
    AttentionArgs a = wide_heads(t->shape);
    int64_t window = a.rows / 8, block = window / 4, scores = 0;
    Interval *host = NEW(Interval, a.rows);
    for (int64_t row = 0; row < a.rows; row++) {
        int64_t end = row / block % 3 == 1 ? round_up(row + 1, block) : row + 1;
        host[row] = (Interval){max64(0, row + 1 - window), min64(end, a.rows)};
        scores += host[row].end - host[row].first;
    }
    a.intervals = given(t, HOLDS_BYTES, a.rows * (int64_t)sizeof *host, host);
    free(host);
    attend(t, a);
    t->flops = 2.0 * (double)(scores * a.heads * a.head_dim);
}

/* SigLIP's heads of 72, over tiles of twice the side. */
static void for_siglip_attention(Trial *t) {
    const TrialShape *s = t->shape;
    int64_t grid = 2 * s->tile_size / 14;
    attend(t, (AttentionArgs){.rows = 2 * grid * grid,
                              .sequences = 2,
                              .heads = s->vision_heads,
                              .kv_heads = s->vision_heads,
                              .head_dim = 72});
}

/* Qwen3.6-35B-A3B's DeltaNet has the large shape's 32 heads, and half as many key heads. */
static void gate_of(Trial *t, GateArgs a) {
    int64_t n = t->shape->rows * a.heads * a.head_dim;
    a.type = t->type;
    a.rows = t->shape->rows;
    a.gate_stride = a.heads * a.gate_head_stride;
    a.y = main_values(t, n);
    a.d_x = values(t, n);
    a.x = values(t, n);
    a.d_y = values(t, n);
    a.gate = drawn(t, (Holds)t->type, a.rows * a.gate_stride, -4, 4);
    a.d_gate = values(t, a.rows * a.gate_stride);
    t->arguments.gate = a;
}

static void for_attention_gate(Trial *t) {
    gate_of(t, (GateArgs){.heads = t->shape->heads / 2, .head_dim = 256, .gate_head_stride = 512});
}

static void for_gated_norm(Trial *t) {
    gate_of(t, (GateArgs){.weight = values(t, 128),
                          .d_weight = floats(t, 128),
                          .heads = t->shape->heads,
                          .head_dim = 128,
                          .gate_head_stride = 128,
                          .epsilon = 1e-6f,
                          .silu = true});
}

static void for_convolution(Trial *t) {
    int64_t rows = t->shape->rows, width = t->shape->heads * 128;
    t->arguments.convolution = (ConvolutionArgs){.type = t->type,
                                                 .y = main_values(t, rows * width),
                                                 .d_x = values(t, rows * width),
                                                 .x = values(t, rows * width),
                                                 .d_y = values(t, rows * width),
                                                 .weight = values(t, width * TAPS),
                                                 .d_weight = floats(t, width * TAPS),
                                                 .starts = indices(t, 4, rows, 3, rows + 1),
                                                 .rows = rows,
                                                 .sequences = 3,
                                                 .heads = t->shape->heads,
                                                 .head_dim = 128,
                                                 .stride = width,
                                                 .length = 1};
}

/* Keys are about 1 long, and a head remembers from a few tokens to some hundred. It runs forward here too. */
static void delta_rule_of(Trial *t, int64_t sequences) {
    Holds type = (Holds)t->type;
    int64_t rows = 2 * t->shape->rows, heads = t->shape->heads, n = rows * heads * 128;
    t->arguments.delta_rule = (DeltaRuleArgs){.type = t->type,
                                              .out = values(t, n),
                                              .qkv = drawn(t, type, 2 * n, -0.15f, 0.15f),
                                              .gates = values(t, rows * 2 * heads),
                                              .a_log = drawn(t, type, heads, -6, -1),
                                              .dt_bias = values(t, heads),
                                              .d_out = values(t, n),
                                              .d_qkv = values(t, 2 * n),
                                              .d_gates = values(t, rows * 2 * heads),
                                              .d_a_log = floats(t, heads),
                                              .d_dt_bias = floats(t, heads),
                                              .starts = indices(t, sequences + 1, rows, sequences, rows + 1),
                                              .rows = rows,
                                              .sequences = sequences,
                                              .key_heads = heads / 2,
                                              .heads = heads,
                                              .head_dim = 128,
                                              .mixers = own_values(t, type, rows * heads * 2 * DELTA_CHUNK),
                                              .log_decays = own_values(t, HOLDS_F32, heads * rows),
                                              .states = own_values(t, type, delta_states(rows, heads, 128)),
                                              .updates = own_values(t, type, n),
                                              .d_states = own_values(t, type, delta_states(rows, heads, 128)),
                                              .d_scratch = own_values(t, HOLDS_F32, rows * 2 * heads)};
    t->bytes = (double)(n * type_bytes(t->type));
    t->backend->delta_rule(&t->arguments.delta_rule, t->stream);
}

static void for_long_delta_rule(Trial *t) { delta_rule_of(t, 1); }
static void for_packed_delta_rule(Trial *t) { delta_rule_of(t, 13); }

static void for_gelu(Trial *t) {
    int64_t rows = vision_rows(t->shape), width = 4 * t->shape->vision_width, n = rows * width;
    t->arguments.gelu = (GeluArgs){.type = t->type,
                                   .y = main_values(t, n),
                                   .d = values(t, n),
                                   .x = drawn(t, (Holds)t->type, n, -4, 4),
                                   .bias = values(t, width),
                                   .d_bias = floats(t, width),
                                   .rows = rows,
                                   .width = width};
}

static void for_tanh_gelu(Trial *t) {
    for_gelu(t);
    t->arguments.gelu.tanh_form = true;
}

static void for_swiglu(Trial *t) {
    const Routes *routes = sorted(t);
    int64_t rows = t->shape->window, width = t->shape->expert_width, n = rows * width;
    t->arguments.swiglu = (SwigluArgs){.type = t->type,
                                       .y = main_values(t, n),
                                       .gate_up = values(t, 2 * n),
                                       .d_y = values(t, n),
                                       .d_gate_up = values(t, 2 * n),
                                       .d_choices = floats(t, routes->tokens * routes->k),
                                       .rows = rows,
                                       .width = width,
                                       .routes = routes};
}

static void for_gelu_gate(Trial *t) {
    for_swiglu(t);
    t->arguments.swiglu.tanh_gelu = true;
}

static void for_shared_swiglu(Trial *t) {
    for_swiglu(t);
    SwigluArgs *a = &t->arguments.swiglu;
    a->routes = NULL;
    a->logits = values(t, a->rows);
    a->d_logits = values(t, a->rows);
}

/* The logits are multiples of 1/8, so two are either tied or too far apart for rounding to swap them. */
static void for_route(Trial *t) {
    const TrialShape *s = t->shape;
    int64_t n = s->rows * s->experts;
    float *host = NEW(float, n);
    for (int64_t i = 0; i < n; i++) host[i] = (float)random_below(3, i, 64) / 8;
    void *logits = main_values(t, n);
    SumArgs cast = {.out_type = t->type,
                    .in_type = TYPE_F32,
                    .out = logits,
                    .in = given(t, HOLDS_F32, n, host),
                    .count = n,
                    .parts = 1};
    t->backend->sum(&cast, t->stream);
    free(host);
    t->arguments.route = (RouteArgs){.type = t->type,
                                     .choices = choices(t),
                                     .logits = logits,
                                     .d_logits = values(t, n),
                                     .d_choices = floats(t, s->rows * s->k),
                                     .load = floats(t, 2 * s->experts),
                                     .rows = s->rows,
                                     .experts = s->experts,
                                     .k = s->k,
                                     .balance = 1e-3f,
                                     .normalize = true};
    t->backend->route(&t->arguments.route, t->stream);
}

static void for_permute(Trial *t) {
    const Routes *routes = sorted(t);
    int64_t rows = t->shape->window, width = t->shape->width;
    t->arguments.permute = (PermuteArgs){.type = t->type,
                                         .tokens = values(t, routes->tokens * width),
                                         .sorted = main_values(t, rows * width),
                                         .rows = rows,
                                         .width = width,
                                         .routes = routes};
}

static void for_wide_permute(Trial *t) {
    for_permute(t);
    t->arguments.permute.tokens = floats(t, t->routes.tokens * t->shape->width);
    t->arguments.permute.wide_tokens = true;
}

static void for_dropout(Trial *t) {
    int64_t rows = t->shape->rows, width = t->shape->width;
    t->arguments.dropout = (DropoutArgs){.type = t->type,
                                         .out = main_values(t, rows * width),
                                         .x = values(t, rows * width),
                                         .keys = drawn(t, HOLDS_BYTES, 8 * rows, 0, 255.9f),
                                         .salt = 5,
                                         .rows = rows,
                                         .width = width,
                                         .rate = 0.1f};
}

static void for_cross_entropy(Trial *t) {
    int64_t rows = t->shape->rows / 8, vocabulary = t->shape->vocabulary, stride = round_up(vocabulary, 8);
    t->arguments.cross_entropy = (CrossEntropyArgs){.type = t->type,
                                                    .losses = floats(t, rows),
                                                    .logits = drawn(t, (Holds)t->type, rows * stride, -8, 8),
                                                    .labels = indices(t, rows, 7919, 1, vocabulary),
                                                    .weights = drawn(t, HOLDS_F32, rows, 8, 16),
                                                    .rows = rows,
                                                    .vocabulary = vocabulary,
                                                    .stride = stride,
                                                    .predictions = indices(t, rows, 0, 1, 1)};
    t->bytes = (double)(rows * stride * type_bytes(t->type));
}

static void for_pair_weights(Trial *t) {
    int64_t pairs = 3, answer = t->shape->rows / 8, labels = 2 * pairs * answer;
    t->arguments.pair_weights =
        (PairWeightsArgs){.weights = floats(t, labels),
                          .losses = drawn(t, HOLDS_F32, labels, 0, 2),
                          .first_label = indices(t, 2 * pairs + 1, answer, 1, INT32_MAX),
                          .references = drawn(t, HOLDS_F32, 2 * pairs, -(float)answer - 8, 8 - (float)answer),
                          .pairs = pairs,
                          .loss = {.weights = {[TERM_SIGMOID] = 0.8, [TERM_BCO_PAIR] = 0.2, [TERM_SFT] = 1},
                                   .beta = 0.1,
                                   .mean_reward = 0.3,
                                   .mean_label_weight = (double)answer}};
    t->bytes = (double)labels * sizeof(float);
}

static void for_adamw(Trial *t) {
    int64_t n = t->shape->rows * t->shape->width;
    t->arguments.adamw = (AdamWArgs){.type = t->type,
                                     .master = floats(t, n),
                                     .m = floats(t, n),
                                     .v = drawn(t, HOLDS_F32, n, 0.1f, 1),
                                     .gradient = floats(t, n),
                                     .copy = values(t, n),
                                     .count = n,
                                     .rate = 0.5f,
                                     .decay = 0.1f,
                                     .epsilon = 1e-8f,
                                     .gradient_scale = 0.5f,
                                     .correction1 = 0.9f,
                                     .correction2 = 0.5f,
                                     .beta1 = 0.9,
                                     .beta2 = 0.999};
    t->bytes = (double)(n * (32 + type_bytes(t->type)));
}

static void for_copy(Trial *t) {
    int64_t n = 2 * t->shape->square * t->shape->square;
    t->arguments.sum = (SumArgs){.out = values(t, n), .in = main_values(t, n)};
}

static void call_copy(Trial *t) {
    t->backend->copy(t->arguments.sum.out, t->arguments.sum.in, (int64_t)t->bytes, t->stream);
}

#define DEFINE_CALL(name, Arguments)                                                                                   \
    static void call_##name(Trial *t) { t->backend->name(&t->arguments.name, t->stream); }
KERNELS(DEFINE_CALL)

#define CASE(kernel, variant, filler, passes)                                                                          \
    { .name = #kernel variant, .call = call_##kernel, .prepare = (filler), .work = (passes) }
#define BOTH(kernel, variant, prepare, forward, backward)                                                              \
    CASE(kernel, variant, prepare, forward), CASE(kernel##_backward, variant, prepare, backward)
#define PRODUCTS(variant, prepare)                                                                                     \
    CASE(linear, variant, prepare, 1), CASE(linear_input_grad, variant, prepare, 1),                                   \
        CASE(linear_weight_grad, variant, prepare, 1)

const Case COPY_CEILING = {.name = "copy", .call = call_copy, .prepare = for_copy, .work = 2},
           PRODUCT_CEILING = CASE(linear, "", for_square, 1);

const Case SELFTEST_CASES[] = {
    CASE(sum, "", for_sum, 1.25),
    CASE(take_parts, "", for_take_parts, 5),
    CASE(column_sums, "", for_column_sums, 1),
    CASE(sum_squares, "", for_sum_squares, 1),
    CASE(move_rows, "", for_move_rows, 1.6),
    CASE(move_rows, ".weighted", for_interpolation, 1.6),
    CASE(move_rows, ".columns", for_columns, 0.53),
    CASE(patches, "", for_patches, 1.25),
    CASE(patches, ".frames", for_frames, 1.125),
    PRODUCTS(".qkv", for_qkv),
    PRODUCTS(".patch", for_patch),
    PRODUCTS(".adapter", for_adapter),
    PRODUCTS(".one_output", for_one_output),
    PRODUCTS(".head", for_head),
    PRODUCTS(".experts", for_gate_up),
    PRODUCTS(".experts_down", for_down),
    PRODUCTS(".experts_by_cublas", for_gate_up),
    BOTH(residual, "", for_residual, 3, 3),
    BOTH(norm, ".layer", for_layer_norm, 2, 3),
    BOTH(norm, ".rms", for_rms_norm, 2, 4),
    BOTH(norm, ".zero_centred", for_zero_centred_norm, 2, 4),
    CASE(norm, ".fused", for_fused_norm, 4),
    BOTH(rope, "", for_rope, 2, 3),
    BOTH(rope, ".tower", for_tower_rope, 2, 2),
    BOTH(rope, ".partial", for_partial_rope, 2, 3),
    BOTH(rope, ".256", for_wide_rope, 2, 3),
    BOTH(attention, ".text", for_text_attention, 2, 5),
    BOTH(attention, ".vision", for_vision_attention, 2, 5),
    BOTH(attention, ".72", for_siglip_attention, 2, 5),
    BOTH(attention, ".256", for_wide_attention, 2, 5),
    BOTH(attention, ".sliding", for_sliding_attention, 2, 5),
    BOTH(gate, ".attention", for_attention_gate, 3, 5),
    BOTH(gate, ".norm", for_gated_norm, 3, 5),
    BOTH(convolution, "", for_convolution, 2, 3),
    BOTH(delta_rule, ".long", for_long_delta_rule, 5, 7),
    BOTH(delta_rule, ".packed", for_packed_delta_rule, 5, 7),
    BOTH(gelu, "", for_gelu, 2, 3),
    BOTH(gelu, ".tanh", for_tanh_gelu, 2, 3),
    BOTH(swiglu, "", for_swiglu, 3, 5),
    BOTH(swiglu, ".gelu", for_gelu_gate, 3, 5),
    BOTH(swiglu, ".shared", for_shared_swiglu, 3, 5),
    BOTH(route, "", for_route, 1, 2),
    CASE(sort_routes, "", for_sort, 2),
    CASE(permute, "", for_permute, 1.125),
    CASE(unpermute, "", for_permute, 1.25),
    CASE(unpermute, ".wide", for_wide_permute, 1.5),
    CASE(dropout, "", for_dropout, 2),
    CASE(cross_entropy, "", for_cross_entropy, 2),
    CASE(pair_weights, "", for_pair_weights, 2),
    CASE(adamw, "", for_adamw, 1),
    {0},
};
