#include "model/program.h"

#include <stdio.h>
#include <stdlib.h>

#include "model/blocks/inspect.h"

typedef enum {
    INPUT,
    PATCHES,
    POSITIONS,
    TOWER_LAYER,
    TOWER_NORM,
    EMBEDDING,
    CONNECTOR,
    ATTENTION,
    FEED_FORWARD,
    COMBINE,
    DEEPSTACK,
    LOADS,
    HEAD,
    SCORES,
    PAIRS_BACKWARD,
    DEEPSTACK_BACKWARD,
    RECOMPUTE,
    FEED_FORWARD_BACKWARD,
    ATTENTION_BACKWARD,
    CONNECTOR_BACKWARD,
    EMBEDDING_BACKWARD,
    TOWER_NORM_BACKWARD,
    TOWER_LAYER_BACKWARD,
    POSITIONS_BACKWARD,
    PATCHES_BACKWARD,
    LOSSES,
    OUTPUT,
} StageKind;

typedef struct StageCall {
    StageKind kind;
    int layer;
    Range parts; /* it runs for each: the slices of a feed-forward part, or the steps of attention */
} StageCall;

/* Running a stage */

static void upload_input(const Pass *p, const Network *n) {
    const HostPack *pack = p->pack;
    RUN(p, copy, n->input.block, pack->input.block, n->input.bytes);
    RUN(p, fill, n->output.block, 0, n->output.bytes);
    if (pack->new_tiles) RUN(p, copy, n->input.pixels, pack->pixels, pack->new_tiles * n->tower.tile.bytes);
    if (pack->tiles) tower_take_pack(p, &n->tower);
    decoder_take_pack(p, &n->decoder);
}

static void *tap_of(const Network *n, int deepstack) {
    return n->tower.layers[n->parameters->config->deepstack.tower_layers[deepstack]].tap;
}

static void run_head(const Pass *p, const Network *n, bool with_backward) {
    int64_t H = n->decoder.config->width;
    if (p->pack->spoiled) /* fault injection: bytes of 0xff are a NaN */
        RUN(p, fill, row_at(p, n->decoder.output, p->pack->input.label_rows[p->pack->own_labels.first], H), 0xff,
            H * type_bytes(p->type));
    decoder_sum_loads(p, &n->decoder);
    if (with_backward)
        head_forward_and_backward(p, &n->head, n->decoder.d_residual, n->decoder.output, false);
    else
        head_forward(p, &n->head, n->decoder.output);
}

/* The weights of a pair's labels follow from the losses of all of them, so the head runs a second time. */
static void run_pairs_backward(const Pass *p, const Network *n) {
    sequence_receive_losses(p, &n->decoder.exchange);
    PairWeightsArgs pairs = pack_pairs(p->pack, p->input, p->output, p->options);
    RUN(p, pair_weights, &pairs);
    bool scratch_is_untouched = p->options->sp_size == 1; /* the losses' channel lies there */
    head_forward_and_backward(p, &n->head, n->decoder.d_residual, n->decoder.output, scratch_is_untouched);
}

static void add_squares(const Pass *p, const void *gradient, int64_t count) {
    RUN(p, sum_squares,
        &(SumSquaresArgs){.type = p->type, .out = p->output->gradient_squares, .x = gradient, .count = count});
}

/* A NaN anywhere in backward runs down into the residual streams' gradients, which tells whose pack it came from. */
static void download_output(const Pass *p, const Network *n) {
    const HostPack *pack = p->pack;
    sequence_receive_losses(p, &n->decoder.exchange);
    if (pack->training) add_squares(p, n->decoder.d_residual, pack->rows * n->decoder.config->width);
    if (pack->training && n->connector.has_backward)
        add_squares(p, n->tower.features, pack->tiles * n->tower.tile.rows * n->tower.config->width);
    RUN(p, copy, pack->output.block, n->output.block, n->output.bytes);
}

static void run_call(const Pass *p, const Network *n, StageCall call, int part) {
    const Tower *tower = &n->tower;
    const Decoder *decoder = &n->decoder;
    switch (call.kind) {
    case INPUT: upload_input(p, n); break;
    case PATCHES: patches_forward(p, &n->patches, tower->input); break;
    case POSITIONS: position_table_forward(p, n->parameters->position_table, tower->input); break;
    case TOWER_LAYER: tower_layer_forward(p, tower, call.layer); break;
    case TOWER_NORM: tower_norm_forward(p, tower); break;
    case EMBEDDING: embedding_forward(p, &n->embedding, decoder->input); break;
    case CONNECTOR: connector_forward(p, &n->connector, decoder->input, tower->features); break;
    case ATTENTION: decoder_attention_forward(p, decoder, call.layer, part); break;
    case FEED_FORWARD: decoder_feed_forward(p, decoder, call.layer, part); break;
    case COMBINE: decoder_combine(p, decoder, call.layer); break;
    case DEEPSTACK:
        connector_forward(p, &n->deepstack[call.layer], decoder->layers[call.layer].y, tap_of(n, call.layer));
        break;
    case LOADS: sequence_send_loads(p, &decoder->exchange); break;
    case HEAD: run_head(p, n, p->pack->training); break;
    case SCORES: run_head(p, n, false); break;
    case PAIRS_BACKWARD: run_pairs_backward(p, n); break;
    case DEEPSTACK_BACKWARD:
        connector_backward(p, &n->deepstack[call.layer], tap_of(n, call.layer), decoder->d_residual);
        break;
    case RECOMPUTE: decoder_recompute(p, decoder, call.layer, part); break;
    case FEED_FORWARD_BACKWARD: decoder_feed_forward_backward(p, decoder, call.layer, part); break;
    case ATTENTION_BACKWARD: decoder_attention_backward(p, decoder, call.layer, part); break;
    case CONNECTOR_BACKWARD: connector_backward(p, &n->connector, tower->features, decoder->d_residual); break;
    case EMBEDDING_BACKWARD: embedding_backward(p, &n->embedding, decoder->d_residual); break;
    case TOWER_NORM_BACKWARD: tower_norm_backward(p, tower); break;
    case TOWER_LAYER_BACKWARD: tower_layer_backward(p, tower, call.layer); break;
    case POSITIONS_BACKWARD: position_table_backward(p, n->parameters->position_table, tower->features); break;
    case PATCHES_BACKWARD: patches_backward(p, &n->patches, tower->features); break;
    case LOSSES: sequence_send_losses(p, &decoder->exchange); break;
    case OUTPUT: download_output(p, n); break;
    }
}

void program_run(const Program *program, int index, const Pass *p, const Network *n) {
    const Stage *stage = &program->outline.stages[index];
    if (p->inspector) p->inspector->stage = stage;
    inspect_weights(p, stage->reads);
    StageCall call = program->calls[index];
    for (int part = (int)call.parts.first; part < call.parts.end; part++) run_call(p, n, call, part);
    inspect_gradients(p, stage->writes);
}

/* Listing the stages */

typedef struct {
    Program program;
    const Network *network;
    const ModelOptions *options;
    bool backward; /* the stages now being added */
} Builder;

static BufferList trained_among(const Parameters *table, BufferList buffers) {
    BufferList trained = {0};
    for (int i = 0; i < buffers.count; i++)
        if (table->buffers[buffers.at[i]].trained) trained.at[trained.count++] = buffers.at[i];
    return trained;
}

static void set_name(Stage *stage, const char *name) {
    snprintf(stage->name, sizeof stage->name, "%.*s", NAME_BYTES - 1, name);
}

/* Adds a stage that reads these buffers and, in backward, adds to the gradients of those that are trained. */
static Stage *add_named(Builder *b, StageKind kind, int layer, const char *name, BufferList reads) {
    Outline *outline = &b->program.outline;
    Stage stage = {.backward = b->backward, .reads = reads};
    if (b->backward) stage.writes = trained_among(b->network->parameters, reads);
    set_name(&stage, name);
    int n_calls = outline->n_stages;
    APPEND(b->program.calls, n_calls, ((StageCall){.kind = kind, .layer = layer, .parts = {0, 1}}));
    APPEND(outline->stages, outline->n_stages, stage);
    return &outline->stages[outline->n_stages - 1];
}

/* The usual stage: it reads the buffer that holds `param`, and that buffer's adapters, and takes its name. */
static Stage *add(Builder *b, StageKind kind, int layer, Param param) {
    const Parameters *table = b->network->parameters;
    int buffer = buffer_of(table, param), adapters = table->info[buffer].adapters;
    BufferList reads = {.count = adapters < 0 ? 1 : 2, .at = {buffer, adapters}};
    return add_named(b, kind, layer, table->buffers[buffer].name, reads);
}

static void set_parts(Builder *b, const Stage *stage, Range parts) {
    b->program.calls[stage - b->program.outline.stages].parts = parts;
}

static Range all_slices(const Builder *b, const DecoderLayer *l) {
    return (Range){0, is_exchanged(l, b->options) ? b->options->expert_slices : 0};
}

static ChannelSet outbound(const Builder *b, Range slices) {
    return exchange_outbound(b->program.outline.channels, slices, b->backward);
}

static ChannelSet inbound(const Builder *b, Range slices) {
    return exchange_inbound(b->program.outline.channels, slices, b->backward);
}

static void add_feed_forward(Builder *b, StageKind kind, int layer) {
    const DecoderLayer *l = &b->network->decoder.layers[layer];
    if (!is_exchanged(l, b->options)) add(b, kind, layer, feed_forward_param(l))->continues = true;
    for (int slice = 0; slice < all_slices(b, l).end; slice++) {
        Stage *stage = add(b, kind, layer, feed_forward_param(l));
        stage->continues = true;
        stage->consumes = outbound(b, (Range){slice, slice + 1});
        stage->fills = inbound(b, (Range){slice, slice + 1});
        set_parts(b, stage, (Range){slice, slice + 1});
    }
}

static Stage *add_mixer_steps(Builder *b, StageKind kind, int layer, Range steps) {
    Stage *stage = add(b, kind, layer, attention_param(&b->network->decoder.layers[layer]));
    set_parts(b, stage, steps);
    stage->continues = kind == ATTENTION_BACKWARD || steps.first > 0;
    if (kind != RECOMPUTE) return stage;
    set_name(stage, strf("layer.%d.again", layer).text);
    stage->writes.count = 0;
    return stage;
}

/* A layer's attention part is one stage, or three with all-to-alls between them. It takes and sends these channels. */
static void add_attention(Builder *b, StageKind kind, int layer, ChannelSet consumes, ChannelSet fills) {
    const Decoder *d = &b->network->decoder;
    bool has_deltanet = d->layers[layer].has_deltanet, is_backward = kind == ATTENTION_BACKWARD;
    bool is_split = b->options->sp_size > 1 && (kind != RECOMPUTE || recomputes(d, layer, b->options));
    ChannelSet inputs = channel_bit(has_deltanet ? CHANNEL_DELTANET_INPUTS : CHANNEL_ATTENTION_INPUTS);
    ChannelSet outputs = channel_bit(has_deltanet ? CHANNEL_DELTANET_OUTPUTS : CHANNEL_ATTENTION_OUTPUTS);
    ChannelSet before[MIXER_STEPS + 1] = {consumes, is_backward ? outputs : inputs, is_backward ? inputs : outputs,
                                          fills};
    for (int step = 0, steps = is_split ? 1 : MIXER_STEPS; step < MIXER_STEPS; step += steps) {
        Stage *stage = add_mixer_steps(b, kind, layer, (Range){step, step + steps});
        stage->consumes = before[step];
        stage->fills = before[step + steps];
    }
}

static void add_layer_forward(Builder *b, int layer) {
    const DecoderLayer *l = &b->network->decoder.layers[layer];
    add_attention(b, ATTENTION, layer, 0, outbound(b, all_slices(b, l)));
    add_feed_forward(b, FEED_FORWARD, layer);
    if (!is_exchanged(l, b->options)) return;
    Stage *stage = add_named(b, COMBINE, layer, strf("layer.%d.combine", layer).text, (BufferList){0});
    stage->continues = true;
    stage->consumes = inbound(b, all_slices(b, l));
}

static void add_layer_backward(Builder *b, int layer) {
    const DecoderLayer *l = &b->network->decoder.layers[layer];
    add_attention(b, RECOMPUTE, layer, 0, outbound(b, all_slices(b, l)));
    add_feed_forward(b, FEED_FORWARD_BACKWARD, layer);
    add_attention(b, ATTENTION_BACKWARD, layer, inbound(b, all_slices(b, l)), 0);
}

static void add_forward(Builder *b) {
    const Network *n = b->network;
    if (n->has_vision) {
        add(b, PATCHES, 0, n->patches.projection.weight);
        if (n->parameters->position_table) add(b, POSITIONS, 0, n->parameters->position_table);
        for (int i = 0; i < n->tower.n_layers; i++) add(b, TOWER_LAYER, i, n->tower.layers[i].attention.qkv.weight);
        if (n->tower.config->final_norm) add(b, TOWER_NORM, 0, n->tower.final_norm.weight);
    }
    add(b, EMBEDDING, 0, n->embedding.table);
    if (n->has_vision) add(b, CONNECTOR, 0, connector_param(&n->connector));
    for (int i = 0; i < n->decoder.config->layers; i++) {
        add_layer_forward(b, i);
        if (i < n->n_deepstack) add(b, DEEPSTACK, i, connector_param(&n->deepstack[i]));
    }
}

/* A table's gradient does not depend on the table. */
static void add_lookup_backward(Builder *b, StageKind kind, Param table) {
    if (table && has_gradient(b->network->parameters, table)) add(b, kind, 0, table)->reads.count = 0;
}

static void add_backward(Builder *b) {
    const Network *n = b->network;
    for (int i = n->decoder.config->layers - 1; i >= 0 && n->decoder.layers[i].has_backward; i--) {
        if (i < n->n_deepstack && n->deepstack[i].has_backward)
            add(b, DEEPSTACK_BACKWARD, i, connector_param(&n->deepstack[i]));
        add_layer_backward(b, i);
    }
    if (n->connector.has_backward) add(b, CONNECTOR_BACKWARD, 0, connector_param(&n->connector));
    add_lookup_backward(b, EMBEDDING_BACKWARD, n->embedding.table);
    if (!n->tower.has_backward) return;
    if (n->tower.config->final_norm) add(b, TOWER_NORM_BACKWARD, 0, n->tower.final_norm.weight);
    for (int i = n->tower.n_layers - 1; i >= 0 && n->tower.layers[i].has_backward; i--)
        add(b, TOWER_LAYER_BACKWARD, i, n->tower.layers[i].attention.qkv.weight);
    add_lookup_backward(b, POSITIONS_BACKWARD, n->parameters->position_table);
    Param patches = n->patches.projection.weight;
    if (has_gradient(n->parameters, patches)) add(b, PATCHES_BACKWARD, 0, patches);
}

/* Adds a stage that needs a result of the whole pack. Under sequence parallelism `sender` first gathers it. */
static void add_gathering(Builder *b, StageKind sender, SequenceChannel channel, StageKind kind, const char *name,
                          BufferList reads) {
    const Channel *gathered = &b->program.outline.channels[channel];
    if (gathered->count) add_named(b, sender, 0, gathered->name, (BufferList){0})->fills = channel_bit(channel);
    Stage *stage = add_named(b, kind, 0, name, reads);
    stage->continues = gathered->count > 0;
    stage->consumes = gathered->count ? channel_bit(channel) : 0;
}

/* The head's two sweeps are one visit. */
static void add_head_for_pairs(Builder *b, BufferList head) {
    Outline *outline = &b->program.outline;
    add_gathering(b, LOADS, CHANNEL_LOADS, SCORES, "head", head);
    int second = outline->n_stages;
    b->backward = true;
    add_gathering(b, LOSSES, CHANNEL_LOSSES, PAIRS_BACKWARD, "head", head);
    outline->stages[second].continues = true;
}

Program program_create(const Network *n, const ModelOptions *options, bool training) {
    const Parameters *table = n->parameters;
    BufferList head = {.count = 2,
                       .at = {buffer_of(table, n->head.norm.weight), buffer_of(table, n->head.lm_head.weight)}};
    Builder b = {.program.outline = {.buffers = table->buffers, .n_buffers = table->n_buffers},
                 .network = n,
                 .options = options};
    decoder_declare_channels(b.program.outline.channels, table, options, training);

    add_named(&b, INPUT, 0, "input", (BufferList){0})->takes_pack = true;
    add_forward(&b);
    if (training && options->pairs) {
        add_head_for_pairs(&b, head);
    } else {
        b.backward = training;
        add_gathering(&b, LOADS, CHANNEL_LOADS, HEAD, "head", head);
    }
    if (training) add_backward(&b);
    add_gathering(&b, LOSSES, CHANNEL_LOSSES, OUTPUT, "output", (BufferList){0});
    return b.program;
}

void program_free(Program *program) {
    free(program->outline.stages);
    free(program->calls);
}
