#include "model/blocks/decoder.h"

#include "model/blocks/inspect.h"

static Norm declare_norm(const Scope *s, const char *name) {
    const TextConfig *c = &s->parameters->config->text;
    return norm_declare(scope_within(s, name), c->norm, c->width, c->epsilon);
}

static GatedMlp declare_shared_expert(const Scope *s, const TextConfig *c) {
    Scope within = scope_within(s, c->names->shared_expert);
    GatedMlp mlp = gated_mlp_declare(&within, &c->names->gated_mlp, c->width, c->moe.shared_width);
    mlp.share = declare_projection(s, (ProjectionSpec){.in = c->width, .linears = {{c->names->shared_gate, 1}}});
    return mlp;
}

/* A layer is two buffers, so that the experts can have ranks of their own. */
static DecoderLayer declare_layer(Parameters *table, int index) {
    const TextConfig *c = &table->config->text;
    const DecoderNames *names = c->names;
    DecoderLayer l = {.has_deltanet = c->layer[index].has_deltanet,
                      .has_experts = c->layer[index].has_experts,
                      .has_shared_expert = c->layer[index].has_experts && c->moe.shared_width,
                      .reach = c->layer[index].reach};
    Module module = submodule(root_module(table, c->root), strf("%s.%d", names->layers, index).text);

    Scope s = declare_buffer(table, (BufferSpec){.name = strf("layer.%d", index).text,
                                                 .module = module,
                                                 .part = PART_TEXT,
                                                 .trained = table->options.train_text});
    l.norm1 = declare_norm(&s, names->norm1);
    if (l.has_deltanet)
        l.deltanet = deltanet_declare(scope_within(&s, names->deltanet.module), &c->deltanet, &names->deltanet,
                                      c->width, c->epsilon);
    else
        l.attention = attention_declare(&s, &c->attention, &names->attention, c->width, c->epsilon);
    if (c->sandwich_norms) l.attention_post_norm = declare_norm(&s, names->sandwich.after_attention);
    l.norm2 = declare_norm(&s, c->sandwich_norms ? names->sandwich.before_mlp : names->norm2);
    if (l.has_experts) l.router = router_declare(scope_within(&s, names->router), &c->moe, c->width);
    if (l.has_shared_expert) l.mlp = declare_shared_expert(&s, c);

    s = declare_buffer(table, (BufferSpec){.name = strf("layer.%d.%s", index, l.has_experts ? "experts" : "mlp").text,
                                           .module = module,
                                           .part = PART_TEXT,
                                           .experts = l.has_experts ? c->moe.experts : 0,
                                           .pool = 1,
                                           .trained = table->options.train_text});
    Scope within = scope_within(&s, l.has_experts ? names->experts : names->mlp);
    if (l.has_experts)
        l.experts =
            (Experts){.config = &c->moe, .mlp = gated_mlp_declare(&within, &names->gated_mlp, c->width, c->moe.width)};
    else
        l.mlp = gated_mlp_declare(&within, &names->gated_mlp, c->width, c->mlp_width);
    l.mlp.tanh_gelu = c->gelu_gate;
    if (c->sandwich_norms) l.mlp.post_norm = declare_norm(&s, names->sandwich.after_mlp);
    return l;
}

Decoder decoder_declare(Parameters *table) {
    const TextConfig *c = &table->config->text;
    Decoder d = {.config = c, .layers = NEW(DecoderLayer, c->layers)};
    for (int i = 0; i < c->layers; i++) d.layers[i] = declare_layer(table, i);
    return d;
}

void decoder_declare_channels(Channel channels[MAX_CHANNELS], const Parameters *table, const ModelOptions *o,
                              bool training) {
    exchange_declare(channels, table, o, training);
    sequence_declare(channels, &table->config->text, o);
}

/* Laying out */

static void lay_out_saved(DecoderLayer *l, const ModelOptions *o, int64_t H, Allocator saved) {
    int64_t T = o->capacity.rows;
    l->normed1 = take(saved, T * H);
    l->middle = take(saved, T * H);
    l->normed2 = take(saved, T * H);
    l->attention_result = l->attention_post_norm.weight ? take(saved, T * H) : l->normed2;
    if (l->has_deltanet)
        deltanet_lay_out_saved(&l->deltanet, o, saved);
    else
        attention_lay_out_saved(&l->attention, T, saved);
    if (l->has_experts) router_lay_out_saved(&l->router, T, saved);
    if (l->is_recomputed) return;
    if (l->mlp.down.weight) gated_mlp_lay_out_saved(&l->mlp, T, saved);
    /* An exchanged layer's experts may get every rank's rows, which is too much to keep room for. */
    if (l->has_experts && !is_exchanged(l, o))
        gated_mlp_lay_out_saved(&l->experts.mlp, most_pairs(o, l->experts.config), saved);
}

static void lay_out_scratch(DecoderLayer *l, const ModelOptions *o, const TextConfig *c, Allocator scratch) {
    int64_t T = o->capacity.rows, gradient_rows = o->training ? T : 0;
    l->d_normed = take(scratch, gradient_rows * c->width);
    l->d_choices = TAKE(scratch, float, gradient_rows * c->moe.top_k);

    int64_t shared = scratch.arena->used; /* each stage's own scratch starts here */
    if (l->has_deltanet) {
        deltanet_lay_out_scratch(&l->deltanet, o, scratch);
    } else {
        attention_lay_out_scratch(&l->attention, gradient_rows, scratch);
        attention_lay_out_workspace(&l->attention, o->whole.rows, o->whole.longest, o->cudnn_workspace, scratch);
    }
    if (l->has_experts) router_lay_out_scratch(&l->router, gradient_rows, scratch);
    scratch.arena->used = shared;
    if (l->has_experts) experts_lay_out_scratch(&l->experts, o, scratch);
    scratch.arena->used = shared;
    if (l->mlp.down.weight) gated_mlp_lay_out_scratch(&l->mlp, o, rows_per_window(o, T), scratch);
}

void decoder_lay_out(Decoder *d, const Parameters *table, const ModelOptions *o, Allocator saved, Allocator scratch) {
    const TextConfig *c = d->config;
    int64_t stream = o->capacity.rows * c->width;
    for (Reach reach = 0; reach < reaches_of(c); reach++) {
        const RopeConfig *rope = reach == REACH_WINDOW ? &c->window_rope : &c->rope;
        d->rope[reach] = rope_lay_out(rope, rotary_dim_of(&c->attention), o->capacity.longest, o->capacity.rows, saved);
    }
    d->d_residual = o->training ? take(saved, stream) : NULL;
    d->input = take(saved, stream);
    d->output = d->input;
    decoder_declare_channels(d->exchange.channels, table, o, o->training);
    exchange_lay_out(&d->exchange, scratch.arena);
    int64_t shared = scratch.arena->used;
    for (int i = 0; i < c->layers; i++) {
        DecoderLayer *l = &d->layers[i];
        l->x = d->output;
        l->y = l->has_backward ? take(saved, stream) : l->x;
        d->output = l->y;
        l->attention.members = o->sp_size;
        l->is_recomputed = recomputes(d, i, o);
        l->keeps_attention = l->has_backward && (!l->is_recomputed || i < o->kept_attention_layers);
        scratch.arena->used = shared;
        lay_out_saved(l, o, c->width, l->is_recomputed ? scratch : saved);
        if (!l->has_deltanet)
            attention_lay_out_output(&l->attention, o->capacity.rows, l->keeps_attention ? saved : scratch);
        lay_out_scratch(l, o, c, scratch);
    }
}

void decoder_upload_tables(const Pass *p, const Decoder *d) {
    for (Reach reach = 0; reach < reaches_of(d->config); reach++) rope_upload_table(p, &d->rope[reach]);
}

void decoder_take_pack(const Pass *p, const Decoder *d) {
    Coordinates own = p->input->views.of_text;
    for (Axis axis = 0; axis < AXES; axis++)
        if (own.along[axis]) own.along[axis] += p->pack->first_row;
    rope_take_pack(p, &d->rope[REACH_ALL], own, p->pack->rows);
}

/* What both directions start from */

static Rows rows_of(const Pass *p) {
    return (Rows){.count = p->pack->rows, .keys = keys_from(p, p->input->keys, p->pack->first_row)};
}

/* For RoPE. */
static Sequences positions_of(const Pass *p, const Decoder *d, const DecoderLayer *l) {
    const Rope *rope = &d->rope[l->reach];
    return (Sequences){.rows = rows_of(p),
                       .positions = rope->of_rows ? NULL : p->input->positions + p->pack->first_row,
                       .cos_sin = rope->of_rows ? rope->of_rows : rope->tables};
}

/* For the mixer, which sees the whole pack. */
static Sequences samples_of(const Pass *p, const DecoderLayer *l) {
    return (Sequences){.rows = {.count = p->pack->all_rows},
                       .starts = p->input->starts,
                       .count = p->pack->n_sequences,
                       .longest = p->pack->longest,
                       .intervals = p->pack->is_causal[l->reach] ? NULL : p->input->intervals[l->reach]};
}

static Crossing inputs_of(const Pass *p, const DecoderLayer *l, bool gradients) {
    return l->has_deltanet ? deltanet_inputs(p, &l->deltanet, gradients)
                           : attention_inputs(p, &l->attention, gradients);
}

static Crossing outputs_of(const Pass *p, const DecoderLayer *l, bool gradients) {
    return l->has_deltanet ? deltanet_outputs(p, &l->deltanet, gradients) : attention_outputs(&l->attention, gradients);
}

/* The pack's own rows, for the experts. Their gradients are left out in forward. */
static ExpertRows routed_rows(const Pass *p, const DecoderLayer *l) {
    return (ExpertRows){
        .count = p->pack->rows, .choices = l->router.choices, .keys = rows_of(p).keys, .x = l->normed2, .y = l->y};
}

static ExpertRows routed_gradients(const Pass *p, const Decoder *d, const DecoderLayer *l) {
    ExpertRows rows = routed_rows(p, l);
    rows.d_x = l->d_normed;
    rows.d_y = d->d_residual;
    rows.d_choices = l->d_choices;
    return rows;
}

/* Forward */

static void project_inputs(const Pass *p, const Decoder *d, const DecoderLayer *l) {
    norm_forward(p, &l->norm1, p->pack->rows, l->normed1, l->x);
    if (l->has_deltanet)
        deltanet_project_inputs(p, &l->deltanet, rows_of(p), l->normed1);
    else
        attention_project_inputs(p, &l->attention, positions_of(p, d, l), l->normed1);
    sequence_send(p, &d->exchange, inputs_of(p, l, false), BY_ROWS);
}

static void mix(const Pass *p, const Decoder *d, const DecoderLayer *l, bool again) {
    sequence_receive(p, &d->exchange, inputs_of(p, l, false), BY_HEADS);
    if (l->has_deltanet)
        deltanet_mix(p, &l->deltanet, samples_of(p, l), again || (p->pack->training && !l->is_recomputed));
    else if (!again || !l->keeps_attention)
        attention_mix(p, &l->attention, samples_of(p, l));
    sequence_send(p, &d->exchange, outputs_of(p, l, false), BY_HEADS);
}

static void project_output(const Pass *p, const Decoder *d, const DecoderLayer *l) {
    sequence_receive(p, &d->exchange, outputs_of(p, l, false), BY_ROWS);
    if (l->has_deltanet)
        deltanet_project_output(p, &l->deltanet, rows_of(p), l->attention_result);
    else
        attention_project_output(p, &l->attention, rows_of(p), l->attention_result);
}

/* From the attention block's result to the feed-forward part's input. `load` may be NULL. */
static void add_and_route(const Pass *p, const Decoder *d, const DecoderLayer *l, float *load) {
    if (l->attention_post_norm.weight)
        norm_forward(p, &l->attention_post_norm, p->pack->rows, l->normed2, l->attention_result);
    ResidualArgs addition = {.type = p->type,
                             .sum = l->middle,
                             .x = l->x,
                             .branch = l->normed2,
                             .rows = p->pack->rows,
                             .width = d->config->width};
    add_and_norm_forward(p, &l->norm2, l->normed2, &addition);
    if (l->has_experts) router_forward(p, &l->router, rows_of(p), load, l->normed2);
}

/* The next stage adds to y. The residual stream is to be rounded only once, so with a shared expert it comes last. */
static void begin_output(const Pass *p, const Decoder *d, const DecoderLayer *l) {
    if (!l->has_shared_expert) {
        copy_elements(p, l->y, l->middle, p->pack->rows * d->config->width);
        return;
    }
    zero_elements(p, l->y, p->pack->rows * d->config->width);
    gated_mlp_forward(p, &l->mlp, rows_of(p), l->y, l->normed2);
}

static void finish_output(const Pass *p, const Decoder *d, const DecoderLayer *l) {
    if (l->has_shared_expert) add_branch(p, l->y, l->middle, p->pack->rows, d->config->width);
}

void decoder_attention_forward(const Pass *p, const Decoder *d, int layer, MixerStep step) {
    const DecoderLayer *l = &d->layers[layer];
    if (step == BEFORE_MIXER) project_inputs(p, d, l);
    if (step == IN_MIXER) mix(p, d, l, false);
    if (step != AFTER_MIXER) return;
    project_output(p, d, l);
    add_and_route(p, d, l, p->output->load + layer * 2 * d->config->moe.experts);
    begin_output(p, d, l);
    if (is_exchanged(l, p->options)) exchange_send(p, &d->exchange, routed_rows(p, l));
}

void decoder_feed_forward(const Pass *p, const Decoder *d, int layer, int slice) {
    const DecoderLayer *l = &d->layers[layer];
    int64_t H = d->config->width;
    if (is_exchanged(l, p->options)) {
        ExpertRows rows = exchange_gathered(p, &d->exchange, slice);
        zero_elements(p, rows.y, rows.count * H);
        experts_forward(p, &l->experts, rows);
        inspect(p, "output", rows.y, rows.count * H);
        return;
    }
    if (l->has_experts)
        experts_forward(p, &l->experts, routed_rows(p, l));
    else
        gated_mlp_forward(p, &l->mlp, rows_of(p), l->y, l->normed2);
    finish_output(p, d, l);
    inspect(p, "output", l->y, p->pack->rows * H);
}

/* Adds the sum of every rank's experts. */
void decoder_combine(const Pass *p, const Decoder *d, int layer) {
    exchange_receive(p, &d->exchange, routed_rows(p, &d->layers[layer]));
    finish_output(p, d, &d->layers[layer]);
}

void decoder_sum_loads(const Pass *p, const Decoder *d) {
    int64_t count = 2 * d->config->moe.experts;
    if (!count) return;
    sequence_receive_loads(p, &d->exchange);
    RUN(p, sum,
        &(SumArgs){.out_type = TYPE_F32,
                   .in_type = TYPE_F32,
                   .out = p->output->total_load,
                   .in = p->output->load,
                   .count = count,
                   .parts = d->config->layers,
                   .stride = count});
}

/* Backward */

void decoder_recompute(const Pass *p, const Decoder *d, int layer, MixerStep step) {
    const DecoderLayer *l = &d->layers[layer];
    if (l->is_recomputed && step == BEFORE_MIXER) project_inputs(p, d, l);
    if (l->is_recomputed && step == IN_MIXER) mix(p, d, l, true);
    if (step != AFTER_MIXER) return;
    if (l->is_recomputed) {
        project_output(p, d, l);
        add_and_route(p, d, l, NULL);
    }
    if (is_exchanged(l, p->options)) exchange_send(p, &d->exchange, routed_gradients(p, d, l));
}

void decoder_feed_forward_backward(const Pass *p, const Decoder *d, int layer, int slice) {
    const DecoderLayer *l = &d->layers[layer];
    if (is_exchanged(l, p->options)) {
        ExpertRows rows = exchange_gathered(p, &d->exchange, slice);
        RUN(p, fill, rows.d_choices, 0, rows.count * d->config->moe.top_k * sizeof(float));
        experts_backward(p, &l->experts, rows);
    } else if (l->has_experts) {
        experts_backward(p, &l->experts, routed_gradients(p, d, l));
    } else {
        gated_mlp_backward(p, &l->mlp, rows_of(p), l->d_normed, d->d_residual, l->normed2, OVERWRITE);
    }
}

/* Returns the gradient of the attention block's result. */
static const void *add_and_route_backward(const Pass *p, const Decoder *d, const DecoderLayer *l) {
    int64_t T = p->pack->rows, H = d->config->width;
    if (is_exchanged(l, p->options)) exchange_receive_gradients(p, &d->exchange, routed_gradients(p, d, l));

    inspect(p, "feed-forward input gradient", l->d_normed, T * H);
    if (l->has_shared_expert)
        gated_mlp_backward(p, &l->mlp, rows_of(p), l->d_normed, d->d_residual, l->normed2, ACCUMULATE);
    if (l->has_experts) router_backward(p, &l->router, rows_of(p), l->d_normed, l->d_choices, l->normed2);
    norm_backward(p, &l->norm2, T, d->d_residual, l->d_normed, l->middle, ACCUMULATE);
    if (!l->attention_post_norm.weight) return d->d_residual;
    norm_backward(p, &l->attention_post_norm, T, l->d_normed, d->d_residual, l->attention_result, OVERWRITE);
    return l->d_normed;
}

static void project_output_backward(const Pass *p, const Decoder *d, const DecoderLayer *l, const void *d_result) {
    if (l->has_deltanet)
        deltanet_project_output_backward(p, &l->deltanet, rows_of(p), d_result);
    else
        attention_project_output_backward(p, &l->attention, rows_of(p), d_result);
    sequence_send(p, &d->exchange, outputs_of(p, l, true), BY_ROWS);
}

static void mix_backward(const Pass *p, const Decoder *d, const DecoderLayer *l) {
    sequence_receive(p, &d->exchange, outputs_of(p, l, true), BY_HEADS);
    if (l->has_deltanet)
        deltanet_mix_backward(p, &l->deltanet, samples_of(p, l));
    else
        attention_mix_backward(p, &l->attention, samples_of(p, l));
    sequence_send(p, &d->exchange, inputs_of(p, l, true), BY_HEADS);
}

static void project_inputs_backward(const Pass *p, const Decoder *d, const DecoderLayer *l) {
    sequence_receive(p, &d->exchange, inputs_of(p, l, true), BY_ROWS);
    if (l->has_deltanet)
        deltanet_project_inputs_backward(p, &l->deltanet, rows_of(p), l->d_normed, l->normed1);
    else
        attention_project_inputs_backward(p, &l->attention, positions_of(p, d, l), l->d_normed, l->normed1);
    norm_backward(p, &l->norm1, p->pack->rows, d->d_residual, l->d_normed, l->x, ACCUMULATE);
    inspect(p, "input gradient", d->d_residual, p->pack->rows * d->config->width);
}

void decoder_attention_backward(const Pass *p, const Decoder *d, int layer, MixerStep step) {
    const DecoderLayer *l = &d->layers[layer];
    if (step == BEFORE_MIXER) project_output_backward(p, d, l, add_and_route_backward(p, d, l));
    if (step == IN_MIXER) mix_backward(p, d, l);
    if (step == AFTER_MIXER) project_inputs_backward(p, d, l);
}
